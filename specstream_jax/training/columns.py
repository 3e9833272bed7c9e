"""Which columns of a CSV file, or fields of a JSON record, make the prompt and the completion."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from specstream_jax.core import checks
from specstream_jax.files.records import plain_name
from specstream_jax.files.requests import RequestLine

CHOOSE = "choose columns with --prompt_columns=NAME,NAME and --completion_column=NAME"
NO_HEADER = f"Start it with the header prompt,completion or prompt. If it has a header, {CHOOSE}."

_PROMPTS = ("prompt", "question", "instruction", "query", "input", "source", "mr")  # the first that is there counts
_COMPLETIONS = ("completion", "answer", "response", "output", "target", "reference", "ref")
_ID = re.compile(r"([a-z]+_)?id|idx|index|unnamed:_0")
_SNAKE_CASE = re.compile(r"[a-z]+(_[a-z\d]+)+")
_TAGS = {"category", "split"}
_ALPACA = {"instruction", "input", "output", "text"}  # whose text only repeats the others
_OF_REQUESTS = {*RequestLine.FIELDS, "completion_ids"} - {"prompt"}
_ONLY_IN_JSON = {"prompt_ids", "completion_ids", "messages", "system"}
# These tell a header from a first pair such as "Hello,Hi".
_HEADER_WORDS = {*_PROMPTS, *_COMPLETIONS, "col", "column", "src", "tgt", "text", "sentence", "content", "label"}
_HEADER_WORDS |= {"article", "document", "summary", "title", "problem", "solution", "original", "translation", "note"}
_HEADER_WORDS |= {"user", "human", "assistant", "bot", "message", "request", "reply", "context", "continuation"}
_HEADER_WORDS |= {"english", "french", "german", "spanish", "chinese", "en", "fr", "de", "es", "zh", "category"}


class Roles(NamedTuple):
    """Of the names in one record."""

    prompt: tuple[str, ...]  # joined by blank lines
    completion: str | None
    left_out: tuple[str, ...]

    def apply(self, record: Mapping[str, Any]) -> dict[str, Any]:
        """The record with the fields of a request, and `completion`."""
        for name in (*self.prompt, self.completion):
            if name and not isinstance(record[name], str | None) and self.prompt != (name,):
                raise checks.invalid(name, record[name], "text")
        taken = {*self.prompt, self.completion, *self.left_out}
        pair = {name: value for name, value in record.items() if name not in taken}
        parts = [record[name] for name in self.prompt if record[name]]
        if parts:
            pair["prompt"] = parts[0] if len(parts) == 1 else "\n\n".join(parts)
        elif self.prompt and not (pair.get("messages") or pair.get("prompt_ids")):
            raise ValueError(
                f"The column {self.prompt[0]!r} is empty, so there is no prompt. Fill it in, or delete the line."
            )
        if self.completion:
            pair["completion"] = record[self.completion]
        return pair

    def describe(self) -> str:
        roles = {"as the prompt": self.prompt, "as the completion": [self.completion], "not at all": self.left_out}
        return "; ".join(f"{', '.join(map(repr, names))} {role}" for role, names in roles.items() if any(names))


@dataclass(frozen=True)
class Columns:
    """Those that the user chose. With none they go by their names, and one that might matter is never left out."""

    prompt: Sequence[str] = ()
    completion: str | None = None
    first_line_is_header: bool = False  # whatever it holds

    def __post_init__(self) -> None:
        if self.completion and not self.prompt:
            raise ValueError("--completion_column needs --prompt_columns. Name the prompt's too.")

    def is_header(self, cells: list[str]) -> bool:
        names = [plain_name(cell) for cell in cells]
        known = {*map(plain_name, self.prompt), *_PROMPTS, *_COMPLETIONS, *_ONLY_IN_JSON}
        if self.first_line_is_header or not known.isdisjoint(names):
            return True
        is_marked = names[0] == "id" or all(map(_SNAKE_CASE.fullmatch, cells))
        return _in_order(names) is not None and (is_marked or all(map(_is_common, names)))

    def roles(self, names: Sequence[str], is_csv: bool) -> Roles:
        """`names` are plain. Those of a JSON record may also be a request's fields, which take no role."""
        free = [name for name in names if is_csv or name not in _OF_REQUESTS]
        if self.prompt:
            return self._chosen(free)
        if is_csv and (structured := _ONLY_IN_JSON.intersection(names)):
            raise ValueError(f"CSV cannot hold the column {min(structured)!r}. For that, use JSON Lines with messages.")
        prompt, completion = _by_name(free)
        if not is_csv and {"messages", "prompt_ids"}.intersection(names) and "prompt" not in prompt:
            prompt = ()
        if is_csv and not prompt and not completion:
            prompt, completion = _in_order(free) or ((), None)
        left_out = tuple(name for name in free if name not in (*prompt, completion))
        for name in left_out:
            is_tag = name in _TAGS and (completion or not is_csv)  # or it may be the completion
            is_copy = name == "text" and _ALPACA.issubset(names)
            if not (_ID.fullmatch(name) or is_tag or is_copy):
                raise _unplaced(name, is_csv)
        if is_csv and not prompt:
            raise ValueError(f"No column holds the prompt. Name one prompt, or {CHOOSE}.")
        return Roles(prompt, completion, left_out)

    def _chosen(self, names: Sequence[str]) -> Roles:
        prompt = tuple(map(plain_name, self.prompt))
        completion = plain_name(self.completion) if self.completion else None
        chosen = [*prompt, completion] if completion else prompt
        checks.known_names("column", chosen, names)
        return Roles(prompt, completion, tuple(name for name in names if name not in chosen))


def _by_name(names: Sequence[str]) -> tuple[tuple[str, ...], str | None]:
    """A context comes before the question, and Alpaca's input after its instruction."""
    completion = next((name for name in _COMPLETIONS if name in names), None)
    main = next((name for name in _PROMPTS if name in names), None)
    parts = dict.fromkeys(["context", main, "input"]) if main else ()
    return tuple(name for name in parts if name and name in names), completion


def _in_order(names: Sequence[str]) -> tuple[tuple[str, ...], str | None] | None:
    """If there are one or two columns."""
    columns = [name for name in names if not _ID.fullmatch(name)]
    if len(columns) not in (1, 2):
        return None
    return (columns[0],), columns[1] if len(columns) == 2 else None


def _is_common(name: str) -> bool:
    words = name.rstrip("0123456789").rstrip("_").split("_")
    return bool(_ID.fullmatch(name)) or all(word in _HEADER_WORDS or re.fullmatch("[a-z]", word) for word in words)


def _unplaced(name: str, is_csv: bool) -> ValueError:
    if not is_csv:
        try:
            checks.known_names("field", [name], ["prompt", "completion", *sorted(_OF_REQUESTS)])
        except ValueError as error:
            return ValueError(f"{error} Or {CHOOSE}.")
    return ValueError(f"The column {name!r} would be left out. Delete it, or {CHOOSE}.")
