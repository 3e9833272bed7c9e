"""Several LLMs in one process, as when a notebook's cell runs again: an idle one gives way to a new one."""

import logging
import weakref
from collections.abc import Callable
from typing import Protocol

from specstream_jax.engine.memory import MemoryPlan, Room

_log = logging.getLogger("specstream")


class Tenant(Protocol):
    def idle_room(self) -> Room | None:
        """What `unload` would give back. None while it is in use, or unloaded."""

    def unload(self) -> None: ...


tenants: "weakref.WeakSet[Tenant]" = weakref.WeakSet()


def plan_with_room(plan: Callable[[Room], MemoryPlan]) -> MemoryPlan:
    """`plan` takes the memory that it may count on beyond what is free."""
    try:
        return plan(Room())
    except ValueError:
        idle = {tenant: room for tenant in tenants if (room := tenant.idle_room())}
        if not idle:
            raise
    held = Room(*map(sum, zip(*idle.values(), strict=True)))
    plan(held)  # nobody is turned out for a model that is refused all the same
    _log.warning("Unloading an earlier LLM to make room. It loads again when it is next used, with nothing cached.")
    for tenant in idle:
        tenant.unload()
    try:
        return plan(Room())
    except ValueError:  # XLA keeps pinned memory for its next user, so the system does not list it as free
        return plan(Room(host=held.host))
