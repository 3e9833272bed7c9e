"""Training pairs: read from a file as token ids, completed by the model where need be, and split."""

import logging
import random
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from specstream_jax import checks
from specstream_jax.files.records import csv_records, is_json, json_records, plain_names
from specstream_jax.files.requests import RequestFile, RequestLine
from specstream_jax.prompts import RequestMaker

Tokens = tuple[int, ...]

LONGEST_PAIR = 4096  # tokens; attention in training takes memory in its square
_HELD_OUT_SHARE, _MOST_HELD_OUT = 0.05, 64  # of the distinct prompts

_log = logging.getLogger("specstream")


class Pair(NamedTuple):
    prompt: Tokens
    completion: Tokens  # empty until the model has given its own


def read_pairs(file: RequestFile, maker: RequestMaker) -> list[Pair]:
    """A bad line stops it, since training would take long and then be of less use."""
    pairs = []
    for number, record in json_records(file.path) if is_json(file.path) else _csv_pairs(file):
        try:
            pairs.append(_pair(file, number, record, maker))
        except ValueError as error:
            raise ValueError(f"{file.path}, line {number}: {error}") from None
    if not pairs:
        raise ValueError(f"{file.path} holds no pairs. Give JSON Lines, or CSV with a header line.")
    return pairs


def hold_out(pairs: Sequence[Pair]) -> tuple[list[Pair], list[Pair]]:
    """Those to learn from, and one for each of a few other prompts."""
    by_prompt = {pair.prompt: pair for pair in pairs}
    count = min(max(1, round(_HELD_OUT_SHARE * len(by_prompt))), _MOST_HELD_OUT, len(by_prompt) - 1)
    held = dict.fromkeys(random.Random(0).sample(list(by_prompt), count))
    return [pair for pair in pairs if pair.prompt not in held], [by_prompt[prompt] for prompt in held]


def _csv_pairs(file: RequestFile) -> Iterator[tuple[int, Any]]:
    """Columns named prompt and completion, or else at most two of any name, in that order."""
    columns: dict[str, str] = {}
    for number, record in csv_records(file.path):
        if isinstance(record, dict):
            columns = columns or _columns(file, list(record))
            record = {role: record[name] for role, name in columns.items()}
        yield number, record


def _columns(file: RequestFile, names: list[str]) -> dict[str, str]:
    others = [name for name in names if name not in ("prompt", "completion", "id")]
    roles = [role for role in ("prompt", "completion") if role not in names]
    if (roles and not ("prompt" in names or others)) or (roles and len(others) > len(roles)):
        raise ValueError(
            f"{file.path} has the columns {', '.join(names)}. Name one of them prompt, and another completion."
        )
    guessed = dict(zip(roles, others, strict=False))
    if guessed:
        _log.info("Reading %s.", " and ".join(f"the column {name!r} as the {role}" for role, name in guessed.items()))
    return {name: name for name in ("prompt", "completion") if name in names} | guessed


def _pair(file: RequestFile, number: int, record: Any, maker: RequestMaker) -> Pair:
    text = ids = None
    if isinstance(record, dict):
        record = plain_names(record)
        checks.known_names("field", record, (*RequestLine.FIELDS, "completion", "completion_ids"))
        text, ids = record.pop("completion", None), record.pop("completion_ids", None)
        match record.get("messages"):  # the usual form of chat data has the answer as its last message
            case [*asked, {"role": "assistant", "content": str(answer)}] if asked and text is None and ids is None:
                record["messages"], text = asked, answer
    line = RequestLine(file, number, record)
    prompt = line.prompt(maker)
    maker.make(prompt, None)
    if text is not None and ids is not None:
        raise ValueError("A pair takes completion or completion_ids, not both.")
    if text is not None and not isinstance(text, str):
        raise checks.invalid("completion", text, "text")
    if ids is not None and not isinstance(ids, list):
        raise checks.invalid("completion_ids", ids, "a list of token ids")
    completion = _encode(text, maker, "messages" in line.fields()) if text else maker.encode(ids or [])
    maker.check_ids("The completion", completion)
    if (length := len(prompt) + max(len(completion), 2)) > (most := min(LONGEST_PAIR, maker.max_context)):
        raise ValueError(f"The pair needs {length} tokens, and training takes at most {most}. Shorten it.")
    return Pair(tuple(prompt), tuple(completion))


def _encode(text: str, maker: RequestMaker, is_turn: bool) -> list[int]:
    """With the token that ends it."""
    tokenizer = maker.need_tokenizer("A completion in text")
    end = maker.template.end_of_turn_id if is_turn and maker.template else None
    end = tokenizer.eos_token_id if end is None else end
    ids = tokenizer.encode_plain(text) if is_turn else tokenizer.encode(text, add_special_tokens=False)
    return ids if end is None or ids[-1:] == [end] else [*ids, end]
