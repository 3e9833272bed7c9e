"""Where KV lives and how it moves: the page pool, offloaded chunks in pinned host memory, and staging.

Its names are imported at their first use, so that `offload.disk` can be used without JAX.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from offload.interface import *  # noqa: F403
else:

    def __getattr__(name: str) -> Any:
        return getattr(importlib.import_module("offload.interface"), name)
