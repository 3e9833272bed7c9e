"""/tokenize and /detokenize, in vLLM's shapes."""

from specstream_jax.api.prompts import RequestMaker
from specstream_jax.core import checks
from specstream_jax.protocols import fields
from specstream_jax.protocols.chat import without_special_tokens
from specstream_jax.protocols.json_text import Json
from specstream_jax.text.effort import EFFORT, with_effort

_OF_TEXT = ("prompt", "add_special_tokens")
_OF_CHAT = ("messages", "tools", "chat_template_kwargs", EFFORT, "add_generation_prompt")

_LEAST_LIMIT = 1 << 18  # tokens; clients count a text that is too long, in order to cut it


def tokenize(body: Json, maker: RequestMaker) -> Json:
    tokenizer = maker.need_tokenizer("/tokenize")
    known = _OF_TEXT if body.get("messages") is None else _OF_CHAT
    body = without_special_tokens(body) if known is _OF_CHAT else body
    given = fields.read(body, ("model", "return_token_strs", *known), needed=known[:1])
    if "prompt" in given:
        tokenizer.check_length(given["prompt"], maker.max_context)
        ids = tokenizer.encode(given["prompt"], add_special_tokens=fields.flag(given, "add_special_tokens", True))
    else:
        variables = {"add_generation_prompt": fields.flag(given, "add_generation_prompt", True)}
        variables |= with_effort(fields.json_object(given, "chat_template_kwargs"), given.get(EFFORT))
        ids = maker.encode_chat(given["messages"], given.get("tools"), variables)
    _check_count("The prompt", ids, maker)
    spelled = fields.flag(given, "return_token_strs")
    strings = [tokenizer.token_bytes(token).decode(errors="replace") for token in ids] if spelled else None
    return {"count": len(ids), "max_model_len": maker.max_model_len, "tokens": ids, "token_strs": strings}


def detokenize(body: Json, maker: RequestMaker) -> Json:
    """Special tokens are spelled out, so that a prompt can be read back."""
    tokenizer = maker.need_tokenizer("/detokenize")
    ids = fields.read(body, ("model", "tokens"), ["tokens"])["tokens"]
    if not isinstance(ids, list):
        raise checks.invalid("tokens", ids, "a list of token ids")
    _check_count("tokens", ids, maker)
    pieces = [tokenizer.token_bytes(checks.integer("Each of tokens", token, 0)) for token in ids]
    if b"" in pieces:
        raise ValueError(f"tokens holds the id {ids[pieces.index(b'')]}, which is not in the vocabulary.")
    text = b"".join(pieces).decode(errors="replace")
    return {"prompt": text.removeprefix(" ") if tokenizer.dummy_prefix else text}


def _check_count(name: str, ids: list[int], maker: RequestMaker) -> None:
    limit = max(_LEAST_LIMIT, 2 * maker.max_context)
    if len(ids) > limit:
        raise ValueError(f"{name} has {len(ids):,} tokens, and this route takes at most {limit:,}. Send it in parts.")
