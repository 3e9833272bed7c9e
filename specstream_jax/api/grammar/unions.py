"""Discriminated unions: a oneOf whose members differ in type or in a tag is an anyOf, once the tag is required."""

import enum
import json
from collections.abc import Mapping

from specstream_jax.text.references import Located, References

_ANNOTATIONS = {"title", "description", "default", "examples", "discriminator", "deprecated", "$comment"}
_MAX_STEPS = 10_000  # ends a cycle of references


class _Own(enum.Enum):
    """Tags that are no property."""

    TYPE = enum.auto()
    VALUE = enum.auto()


Tags = dict[str | _Own, frozenset[str]]  # the values that each may have


def tagged_members(union: Located, references: References) -> list[tuple[Located, list[str]]] | None:
    """Its members, each with the properties to require. None if tags do not tell them apart."""
    members = _members(union, references)
    if members is None:
        return None
    tags = [_tags(member, references) for member in members]
    required: list[list[str]] = [[] for _ in members]
    # Split by one tag, and then each group that shares its value by another, as in a union of unions.
    groups = [list(range(len(members)))]
    while groups:
        group = groups.pop()
        if len(group) < 2:
            continue
        for name in tags[group[0]]:
            if parts := _split(group, name, tags):
                break
        else:
            return None
        for index in group:
            required[index] += [name] if isinstance(name, str) else []
        groups += parts
    return list(zip(members, required, strict=True))


def _members(union: Located, references: References) -> list[Located] | None:
    """With references followed and inner unions opened."""
    members: dict[object, Located] = {}
    pending = union.children("oneOf")[::-1]
    for _ in range(_MAX_STEPS):
        if not pending:
            return list(members.values())
        part = _followed(pending.pop(), references)
        if part is None:
            return None
        if part.value.keys() - _ANNOTATIONS == {"oneOf"} and isinstance(part.value["oneOf"], list | tuple):
            pending += part.children("oneOf")[::-1]
        elif part.path in members:
            return None
        else:
            members[part.path] = part
    return None


def _followed(part: Located | None, references: References) -> Located | None:
    for _ in range(8):
        if part is None or not isinstance(part.value, Mapping):
            return None
        if part.value.keys() - _ANNOTATIONS != {"$ref"} or not isinstance(part.value["$ref"], str):
            return part
        part = references.target(part)
    return None


def _tags(member: Located, references: References) -> Tags:
    kind = member.value.get("type")
    tags: Tags = {}
    if isinstance(kind, str):
        tags[_Own.TYPE] = frozenset(["number" if kind == "integer" else kind])
    if values := _values(member):
        tags[_Own.VALUE] = values
    if kind == "object" and isinstance(member.value.get("properties"), Mapping):
        for name, part in zip(member.value["properties"], member.children("properties"), strict=True):
            if values := _values(_followed(part, references)):
                tags[name] = values
    return tags


def _values(part: Located | None) -> frozenset[str] | None:
    schema = part.value if part else {}
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    if isinstance(values, list | tuple) and all(isinstance(value, str | int | None) for value in values):
        return frozenset(map(json.dumps, values))
    return None


def _split(group: list[int], name: str | _Own, tags: list[Tags]) -> list[list[int]] | None:
    parts: dict[frozenset[str], list[int]] = {}
    for index in group:
        if name not in tags[index]:
            return None
        parts.setdefault(tags[index][name], []).append(index)
    disjoint = sum(map(len, parts)) == len(frozenset().union(*parts))
    return list(parts.values()) if disjoint and len(parts) > 1 else None
