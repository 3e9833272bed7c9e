"""/tokenize and /detokenize, in vLLM's shapes."""

from specstream_jax.api.prompts import RequestMaker
from specstream_jax.core import checks
from specstream_jax.protocols import fields
from specstream_jax.protocols.chat import TEMPLATE_FIELDS, conversation_of, without_special_tokens
from specstream_jax.protocols.json_text import Json

_OF_TEXT = ("prompt", "add_special_tokens")

_LEAST_LIMIT = 1 << 18  # tokens; clients count a text that is too long, in order to cut it


def tokenize(body: Json, maker: RequestMaker) -> Json:
    tokenizer = maker.need_tokenizer("/tokenize")
    known = _OF_TEXT if body.get("messages") is None else TEMPLATE_FIELDS
    body = without_special_tokens(body) if known is TEMPLATE_FIELDS else body
    given = fields.read(body, ("model", "return_token_strs", *known), needed=known[:1])
    if "prompt" in given:
        tokenizer.check_length(given["prompt"], maker.max_context)
        ids = tokenizer.encode(given["prompt"], add_special_tokens=fields.flag(given, "add_special_tokens", True))
    else:
        ids = conversation_of(given).encode(maker)
    _check_count("The prompt", ids, maker)
    spelled = fields.flag(given, "return_token_strs")
    strings = [tokenizer.token_bytes(token).decode(errors="replace") for token in ids] if spelled else None
    return {"count": len(ids), "max_model_len": maker.max_model_len, "tokens": ids, "token_strs": strings}


def detokenize(body: Json, maker: RequestMaker) -> Json:
    tokenizer = maker.need_tokenizer("/detokenize")
    ids = fields.read(body, ("model", "tokens"), ["tokens"])["tokens"]
    if not isinstance(ids, list):
        raise checks.invalid("tokens", ids, "a list of token ids")
    _check_count("tokens", ids, maker)
    pieces = [tokenizer.token_bytes(checks.integer("Each of tokens", token, 0)) for token in ids]
    if b"" in pieces:
        raise ValueError(f"tokens holds the id {ids[pieces.index(b'')]}, which is not in the vocabulary.")
    return {"prompt": tokenizer.decode(ids, skip_special=False)}


def _check_count(name: str, ids: list[int], maker: RequestMaker) -> None:
    limit = max(_LEAST_LIMIT, 2 * maker.max_context)
    if len(ids) > limit:
        raise ValueError(f"{name} has {len(ids):,} tokens, and this route takes at most {limit:,}. Send it in parts.")
