"""Finds what a `$ref` names within its own schema. Nothing is ever fetched."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple
from urllib.parse import unquote, urljoin

_ROOT_URI = "file:///schema"  # any absolute URI, for a relative $id to be joined to
_LONGEST_URI = 2048
_DATA = ("const", "enum", "default", "examples")
_NAMED = ("properties", "patternProperties", "$defs", "definitions")


class Located(NamedTuple):
    """A part of a schema."""

    value: Any
    path: tuple[str | int, ...] = ()
    base: str = _ROOT_URI

    def pointer(self) -> str:
        steps = (str(key)[:80].replace("~", "~0").replace("/", "~1") for key in self.path)
        return "/".join(["#", *steps])

    def child(self, *keys: str | int) -> "Located":
        found = self
        for key in keys:
            found = Located(found.value[key], (*found.path, key), found.base).with_own_base()
        return found

    def children(self, keyword: str) -> list["Located"]:
        holder = self.child(keyword)
        keys = holder.value if isinstance(holder.value, Mapping) else range(len(holder.value))
        return [holder.child(key) for key in keys]

    def with_own_base(self) -> "Located":
        identifier = self.identifier()
        if not identifier:
            return self
        return self._replace(base=_joined(self.base, identifier.partition("#")[0]))

    def identifier(self) -> str:
        names = [self.value.get("$id"), self.value.get("id")] if isinstance(self.value, Mapping) else []
        return next((name for name in names if isinstance(name, str)), "")


class References:
    def __init__(self, root: Located) -> None:
        self._root = root
        self._named: dict[tuple[str, str], Located] = {}  # by URI and anchor

    def target(self, source: Located) -> Located | None:
        """Of the `$ref` in `source`."""
        uri, _, fragment = source.value["$ref"].partition("#")
        uri = _joined(source.base, uri) if uri else source.base
        fragment = unquote(fragment)
        if not fragment.startswith("/"):
            return self._find(uri, fragment)
        found = self._find(uri, "")
        for step in fragment.split("/")[1:]:
            key = step.replace("~1", "/").replace("~0", "~")
            try:
                found = found and found.child(key if isinstance(found.value, Mapping) else int(key))
            except (LookupError, TypeError, ValueError):
                return None
        return found

    def _find(self, uri: str, anchor: str) -> Located | None:
        if not self._named:
            self._named[self._root.base, ""] = self._root
            for part in self._parts():
                address, _, own_anchor = part.identifier().partition("#")
                anchors = ["" if address else None, own_anchor or None, part.value.get("$anchor")]
                for name in anchors:
                    if isinstance(name, str):
                        self._named.setdefault((part.base, name), part)
        return self._named.get((uri, anchor))

    def _parts(self) -> Iterator[Located]:
        pending = [self._root]
        while pending:
            part = pending.pop()
            if not isinstance(part.value, Mapping):
                continue
            yield part
            for keyword, value in part.value.items():
                if keyword in _DATA:
                    continue
                if isinstance(value, list) or (keyword in _NAMED and isinstance(value, Mapping)):
                    pending += part.children(keyword)
                elif isinstance(value, Mapping):
                    pending.append(part.child(keyword))


def _joined(base: str, uri: str) -> str:
    try:
        return urljoin(base, uri)[:_LONGEST_URI]
    except ValueError:  # no URI, though it may serve as a name
        return uri[:_LONGEST_URI]
