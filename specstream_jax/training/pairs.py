"""Training pairs: read from a file as token ids, completed by the model where need be, and split."""

import logging
import random
from collections.abc import Sequence
from typing import Any, NamedTuple

from specstream_jax.api.prompts import RequestMaker
from specstream_jax.core import checks
from specstream_jax.files.records import json_or_csv_records, plain_names
from specstream_jax.files.requests import RequestFile, RequestLine
from specstream_jax.text.messages import normalize_messages
from specstream_jax.training.columns import NO_HEADER, Columns, Roles

Tokens = tuple[int, ...]

LONGEST_PAIR = 4096  # tokens; attention in training takes memory in its square
_HELD_OUT_SHARE, _MOST_HELD_OUT = 0.05, 64  # of the distinct prompts

_log = logging.getLogger("specstream")


class Pair(NamedTuple):
    prompt: Tokens
    completion: Tokens  # empty until the model has given its own


def read_pairs(
    file: RequestFile,
    maker: RequestMaker,
    own_completions: bool = False,
    columns: Columns | None = None,
    given: Sequence[Any] | None = None,
) -> list[Pair]:
    """A bad line stops it, since training would take long and then be of less use.

    Records that are `given` take the place of the file's lines.
    """
    columns = columns or Columns()
    if given is None:
        records, is_csv = json_or_csv_records(file.path, columns.is_header, NO_HEADER)
    else:
        records, is_csv = enumerate(given), False
    roles: dict[tuple[str, ...], Roles] = {}
    pairs = []
    for number, record in records:
        try:
            if isinstance(record, dict):
                record = plain_names(record)
                if (names := tuple(record)) not in roles:
                    roles[names] = columns.roles(names, is_csv)
                record = roles[names].apply(record)
            pairs.append(_pair(file, number, record, maker, own_completions))
        except ValueError as error:
            place = f", line {number}" if given is None else f"[{number}]"
            raise ValueError(f"{file.path}{place}: {error}") from None
    if not pairs:
        remedy = "Give JSON Lines, or CSV with a header line." if given is None else "Give some prompts."
        raise ValueError(f"{file.path} holds no pairs. {remedy}")
    for each in dict.fromkeys(roles.values()):
        if not {*each.prompt, each.completion, *each.left_out} <= {"prompt", "completion", None}:
            _log.info("Reading %s.", each.describe())
    return pairs


def hold_out(pairs: Sequence[Pair]) -> tuple[list[Pair], list[Pair]]:
    """Those to learn from, and one for each of a few other prompts."""
    by_prompt = {pair.prompt: pair for pair in pairs}
    count = min(max(1, round(_HELD_OUT_SHARE * len(by_prompt))), _MOST_HELD_OUT, len(by_prompt) - 1)
    held = dict.fromkeys(random.Random(0).sample(list(by_prompt), count))
    return [pair for pair in pairs if pair.prompt not in held], [by_prompt[prompt] for prompt in held]


def _pair(file: RequestFile, number: int, record: Any, maker: RequestMaker, own_completions: bool) -> Pair:
    text = ids = None
    if isinstance(record, dict):
        text, ids = record.pop("completion", None), record.pop("completion_ids", None)
        match record.get("messages"):  # the usual form of chat data has the answer as its last message
            case [*asked, {"role": "assistant"} as answer] if asked and text is None and ids is None:
                record["messages"], text = asked, None if own_completions else _answer(answer)
    line = RequestLine(file, number, record)
    prompt = line.prompt(maker)
    maker.make(prompt, None)
    if own_completions:
        text = ids = None
    if text is not None and ids is not None:
        raise ValueError("A pair takes completion or completion_ids, not both.")
    if ids is not None and not isinstance(ids, list):
        raise checks.invalid("completion_ids", ids, "a list of token ids")
    completion = _encode(text, maker, "messages" in line.fields()) if text else maker.encode(ids or [])
    maker.check_ids("The completion", completion)
    if (length := len(prompt) + max(len(completion), 2)) > (most := min(LONGEST_PAIR, maker.max_context)):
        raise ValueError(f"The pair needs {length} tokens, and training takes at most {most}. Shorten it.")
    return Pair(tuple(prompt), tuple(completion))


def _answer(message: dict[str, Any]) -> str | None:
    if any(message.get(name) for name in ("tool_calls", "reasoning", "reasoning_content")):
        raise ValueError("The last message has calls or thoughts. Give it as completion, as the model would write it.")
    return normalize_messages([message])[0]["content"]


def _encode(text: str, maker: RequestMaker, is_turn: bool) -> list[int]:
    """With the token that ends it."""
    tokenizer = maker.need_tokenizer("A completion in text")
    end = maker.template.end_of_turn_id if is_turn and maker.template else None
    end = tokenizer.eos_token_id if end is None else end
    ids = tokenizer.encode_plain(text) if is_turn else tokenizer.encode(text, add_special_tokens=False)
    return ids if end is None or ids[-1:] == [end] else [*ids, end]
