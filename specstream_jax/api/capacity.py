"""How long a request may be, known before any weights are loaded, and the flags that admit a longer one."""

import contextlib
import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

from checkpoints_convert import context_remedy
from specstream_jax.core.options import Options
from specstream_jax.engine.memory import MemoryPlan

_GROWTH = 1.25
_TRIALS = 16


class Capacity(NamedTuple):
    options: Options
    plan: MemoryPlan
    replan: Callable[[Options], MemoryPlan]

    def shortfall(self, tokens: int, spare: int) -> str | None:
        """Why so many tokens do not fit, and the flags that would hold them with `spare` more. None if they fit."""
        model = self.plan.target.model
        wanted = tokens + spare
        if tokens <= model.config.longest_context:
            wanted = min(wanted, model.config.longest_context)  # spare room is not worth a stretched RoPE
        if tokens > model.max_context:
            return f"the maximum context length is {model.max_context:,}. {context_remedy(model.config, wanted)}"
        if tokens > self.plan.longest_request:
            remedy = self._budget_remedy(min(wanted, model.max_context))
            return f"the KV budgets give a maximum context length of {self.plan.longest_request:,}. {remedy}"
        return None

    def _budget_remedy(self, tokens: int) -> str:
        """Rounding, snapshots and a draft take their share of a budget, so each size is tried on the planner."""
        plan = self.plan
        missing = (tokens - plan.longest_request) * plan.target.layout.token_bytes
        on_host = plan.host_kv_bytes + plan.host_snapshot_bytes + missing * plan.target.model.devices.count
        for name, least in (("host_kv_bytes", on_host), ("device_kv_bytes", plan.device_kv_bytes + missing)):
            for mebibytes in sorted({math.ceil(least * _GROWTH**trial / 2**20) for trial in range(_TRIALS)}):
                budget: dict[str, Any] = {name: mebibytes * 2**20}
                with contextlib.suppress(ValueError):  # more than the machine has
                    if self.replan(dataclasses.replace(self.options, **budget)).longest_request >= tokens:
                        return f"Pass --{name}={mebibytes}MiB or more."
        return "This machine has too little free memory for a --host_kv_bytes or --device_kv_bytes that would hold it."
