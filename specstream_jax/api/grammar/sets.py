"""Enforces uniqueItems, which no grammar can: it follows the JSON, and forbids tokens that must end in a repeat."""

import itertools
import json
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from specstream_jax.api.grammar.schemas import DEFINITIONS, UNIQUE, Schema
from specstream_jax.api.grammar.vocabulary import Mask, Vocabulary
from specstream_jax.text.calls.hermes import CALL

_QUOTE, _BACKSLASH, _COMMA, _COLON, _BRACKET = b'"\\,:['
_CALL = CALL.encode()
_GUESSES = b"Qz79"  # one of these usually sets a member apart, which saves trying all 256
_GUESSING_STEPS = 32

Trie = dict[int, "Trie"]  # by byte
NextBytes = Callable[[bytes, Iterable[int]], Iterable[int]]  # which of the bytes the grammar takes after the text


class Opening(NamedTuple):
    """The text by which a JSON value is found in a reply."""

    heading: bytes  # earlier in the same call, if `before` does not name the function
    before: bytes

    @classmethod
    def of(cls, heading: str, before: str) -> "Opening":
        return cls(heading.encode(errors="replace"), before.encode(errors="replace"))


@dataclass
class _Open:
    """An array or object. Its fields are replaced and never changed, so copies can share them."""

    schemas: list[Schema]  # all that it may have to fit
    is_array: bool
    unique: bool
    start: int  # of the current member
    index: int = 0
    key: str = ""
    values: frozenset[bytes] = frozenset()
    repeats: Trie | None = None  # the members so far, from after a comma up to the next or the bracket
    echo: Trie | None = None  # how far the current member has followed one of them


@dataclass
class Reader:
    roots: dict[Opening, Schema]
    repeated: bool = False
    in_string: bool = False
    _escaped: bool = False
    _blank: bool = True  # whether all that was read is white space
    _heading: bytes = b""  # of the current call
    _text: bytes = b""  # the latest, as far back as it may be needed
    _definitions: Schema = field(default_factory=dict)
    _open: list[_Open] = field(default_factory=list)

    def after(self, data: bytes) -> "Reader":
        reader = Reader(**vars(self))
        reader._open = [_Open(**vars(each)) for each in self._open]
        reader.read(data)
        return reader

    def read(self, data: bytes) -> None:
        for byte in data:
            if self._open:
                self._inside(byte)
            else:
                self._outside(byte)
                self._blank = self._blank and byte in b" \n"

    def in_a_set(self) -> bool:
        return any(each.unique for each in self._open)

    def echoes(self) -> list[Trie]:
        """The ways from here that would make the current member of a set a repeat."""
        return [each.echo for each in self._open if each.echo]

    def _outside(self, byte: int) -> None:
        if byte in b"[{":
            for opening, root in self.roots.items():
                found = self._text.endswith(opening.before) if opening.before else self._blank
                if found and opening.heading == self._heading:
                    self._definitions = root["$defs"]
                    self._text = bytes([byte])
                    self._begin([root], byte)
                    return
        longest = max(len(_CALL), *map(len, itertools.chain(*self.roots)))
        self._text = self._text[-longest:] + bytes([byte])
        if self._text.endswith(_CALL):
            self._heading = b""
        for heading, _ in self.roots:
            if heading and self._text.endswith(heading):
                self._heading = heading

    def _inside(self, byte: int) -> None:
        top = self._open[-1]
        for each in self._open:
            each.echo = each.echo and each.echo.get(byte)
        self._text += bytes([byte])
        if self.in_string:
            self.in_string = self._escaped or byte != _QUOTE
            self._escaped = byte == _BACKSLASH and not self._escaped
        elif byte == _QUOTE:
            self.in_string = True
        elif byte == _COLON:
            top.key = json.loads(self._text[top.start : -1])
        elif byte in b"[{":
            self._begin(_members(top), byte)
        elif byte in b",]}":
            self._end_member(top)
            if byte != _COMMA:
                self._open.pop()

    def _begin(self, schemas: list[Any], byte: int) -> None:
        schemas = _expanded(schemas, self._definitions)
        unique = byte == _BRACKET and any(UNIQUE in schema for schema in schemas)
        self._open.append(_Open(schemas, byte == _BRACKET, unique, len(self._text)))

    def _end_member(self, top: _Open) -> None:
        member = self._text[top.start : -1].strip() if top.unique else b""
        if member:
            value = _canonical(member)
            self.repeated |= value in top.values
            top.values |= {value}
            for spelling in (b"0", b"-0") if member in (b"0", b"-0") else (member,):
                top.repeats = _with_member(top.repeats or {}, b" " + spelling)
        top.echo = top.repeats
        if not self.in_a_set():
            self._text = b""
        top.start = len(self._text)
        top.index += 1


def forbid_repeats(allowed: Mask, reader: Reader, vocabulary: Vocabulary, next_bytes: NextBytes) -> None:
    if reader.repeated:
        allowed[:] = False
    if reader.repeated or not reader.in_a_set():
        return
    # Only a token that follows an earlier member, or that can end this one, may lead to a repeat.
    may_end = allowed & vocabulary.holding(b",]")
    suspects = set(np.flatnonzero(may_end & vocabulary.holding(b'"') if reader.in_string else may_end).tolist())
    pending = [(b"", echo) for echo in reader.echoes()]
    while pending:
        text, echo = pending.pop()
        if text in vocabulary.ids:
            suspects.add(vocabulary.ids[text])
        if len(text) < vocabulary.longest:
            pending += [(text + bytes([byte]), rest) for byte, rest in echo.items()]
    for token in suspects:
        if allowed[token]:
            allowed[token] = _has_way_out(reader, vocabulary.spellings[token], next_bytes)


def _has_way_out(reader: Reader, data: bytes, next_bytes: NextBytes) -> bool:
    """Whether, after `data`, the grammar lets the member differ from all earlier ones."""
    reader = reader.after(data)
    guesses = _search(reader, data, next_bytes, _GUESSES)
    return any(itertools.islice(guesses, _GUESSING_STEPS)) or any(_search(reader, data, next_bytes, range(256)))


def _search(reader: Reader, data: bytes, next_bytes: NextBytes, tried: Iterable[int]) -> Iterator[bool]:
    """Follows the earlier members. At each step, tells whether one of the `tried` bytes leaves them."""
    pending = [(reader, data)]
    while pending:
        reader, data = pending.pop()
        if reader.repeated:
            continue
        along = set().union(*reader.echoes())
        others = (byte for byte in tried if byte not in along)
        yield not along or any(True for _ in next_bytes(data, others))
        pending += [(reader.after(bytes([byte])), data + bytes([byte])) for byte in next_bytes(data, along)]


def _with_member(trie: Trie, spelling: bytes) -> Trie:
    """A new trie, which shares what is unchanged."""
    root = node = dict(trie)
    for byte in spelling:
        child = dict(node.get(byte, {}))
        node[byte] = child
        node = child
    node.update({end: {} for end in b",]"})
    return root


def _expanded(schemas: Iterable[Any], definitions: Schema) -> list[Schema]:
    """With all that they refer to or combine."""
    found = {}
    pending = list(schemas)
    while pending:
        schema = pending.pop()
        if isinstance(schema, dict) and id(schema) not in found:
            found[id(schema)] = schema
            pending += [*schema.get("anyOf", ()), *schema.get("oneOf", ()), *schema.get("allOf", ())]
            pending.append(definitions.get(schema.get("$ref", "").removeprefix(DEFINITIONS)))
    return list(found.values())


def _members(container: _Open) -> list[Any]:
    """The schemas that its current member may have to fit."""
    members = []
    for schema in container.schemas:
        if container.is_array:
            leading = schema.get("prefixItems", ())
            members.append(leading[container.index] if container.index < len(leading) else schema.get("items"))
        else:
            members.append(schema.get("properties", {}).get(container.key, schema.get("additionalProperties")))
            members += schema.get("patternProperties", {}).values()
    return members


def _canonical(member: bytes) -> bytes:
    """Equal where JSON Schema says so: 1 is 1.0 but not true, and keys have no order."""
    try:
        return json.dumps(json.loads(member, parse_float=_number), sort_keys=True).encode()
    except (RecursionError, ValueError):  # deeper, or with more digits, than Python reads
        return member


def _number(digits: str) -> int | float:
    value = float(digits)
    return int(value) if value.is_integer() else value
