"""Several LLMs in one process, as when a notebook's cell runs again: an idle one gives way to a new one."""

import logging
import weakref
from collections.abc import Callable
from typing import Protocol

from specstream_jax.engine.memory import MemoryPlan

_log = logging.getLogger("specstream")


class Tenant(Protocol):
    def idle_bytes(self) -> int:
        """What `unload` would give back on each device."""

    def unload(self) -> None: ...


tenants: "weakref.WeakSet[Tenant]" = weakref.WeakSet()


def plan_with_room(plan: Callable[[int], MemoryPlan]) -> MemoryPlan:
    """`plan` takes the bytes of each device that it may count on beyond the free ones."""
    try:
        return plan(0)
    except ValueError:
        idle = {tenant: size for tenant in tenants if (size := tenant.idle_bytes())}
        if not idle:
            raise
    plan(sum(idle.values()))  # nobody is turned out for a model that is refused all the same
    _log.warning("Unloading an earlier LLM to make room. It loads again when it is next used, with nothing cached.")
    for tenant in idle:
        tenant.unload()
    return plan(0)
