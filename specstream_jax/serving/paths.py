"""Which route a request is for."""

from starlette.types import Scope


def route_of(scope: Scope) -> str:
    """Its path, without the prefix under which Ray may have mounted the app."""
    return scope["path"].removeprefix(scope.get("root_path", ""))
