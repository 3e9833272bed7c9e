"""The least time that a model's layers take on one GPU, by its data sheet."""

import functools
from dataclasses import dataclass

from specstream_jax.executor.shapes import ExecutorShape
from specstream_jax.models import layer_specs, shared_specs, spec_bytes
from specstream_jax.planning.hardware import Gpu

_MLP = ("gate_up", "down")
_STATE_PRODUCTS = 3  # that a token makes with each value of the recurrent state: its key's, its update's, its query's


@dataclass(frozen=True)
class Roofline:
    shape: ExecutorShape
    gpu: Gpu

    def seconds(self, requests: int, rows: float, context: float, kv_share: float = 1) -> float:
        """For `rows` new tokens of each request, which attend to `context` tokens at this share of their size."""
        model = self.shape.model
        config = model.config
        used_share = config.experts.per_token / config.experts.count if config.experts else 1
        touched = 1 - (1 - used_share) ** (requests * rows)  # if rows pick their experts at random
        mlp_bytes, other_bytes = self._weight_bytes
        kv_bytes = context * kv_share * self.shape.layout.token_bytes
        read = other_bytes + touched * mlp_bytes + requests * (kv_bytes + self.shape.state_bytes)
        scores = 2 * context * model.kv_layers * model.kv_heads * model.group * config.head_dim
        flops = 2 * requests * rows * (self._products + scores)
        return max(read / (self.gpu.bandwidth * 1e9), flops / (self.gpu.tflops * 1e12))

    def commit_seconds(self, requests: int, width: float) -> float:
        """To write each request's recurrent state. After a round with drafts, that reads it once more."""
        transfers = 2 if width > 1 else 1
        return transfers * requests * self.shape.state_bytes / (self.gpu.bandwidth * 1e9)

    @functools.cached_property
    def _products(self) -> int:
        """The multiplications of one row, but for those with its context."""
        model = self.shape.model
        config = model.config
        hidden = config.hidden_size
        query_matrices = 3 if config.gated_attention else 2  # with the output's
        attention = hidden * config.head_dim * model.kv_heads * (query_matrices * model.group + 2)
        used = config.experts.per_token if config.experts else 1
        mlp = 3 * hidden * (used * model.intermediate_size + model.shared_expert_size)
        products = model.kv_layers * attention + config.layers * mlp
        if sizes := model.delta_net:
            values = sizes.value_heads * sizes.value_dim
            projections = hidden * (sizes.channels + 2 * values)
            products += model.recurrent_layers * (projections + _STATE_PRODUCTS * values * sizes.key_dim)
        return products

    @functools.cached_property
    def _weight_bytes(self) -> tuple[int, int]:
        """Of all layers' MLPs or routed experts, and of the rest of them, as the device stores them."""
        model = self.shape.model
        mlp = whole = 0
        for form in set(model.forms):
            block = layer_specs(model, model.forms.index(form))
            layers = [*block.get("recurrent", ()), block]
            count = model.forms.count(form)
            mlp += count * spec_bytes([layer[name] for layer in layers for name in _MLP])
            whole += count * spec_bytes(block)
        if model.is_mtp_head:  # beside one layer, the logits are most of a step
            shared = shared_specs(model)
            whole += spec_bytes([shared["fc"], shared.get("head", shared["embedding"])])
        return mlp, whole - mlp
