"""The loss and the optimiser, data-parallel over all devices."""

from collections.abc import Iterable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jaxtyping import Array, Float, Int

from checkpoints_convert.shapes import stream_shapes
from pallas_kernels.runtime import AXIS, Devices
from specstream_jax.models import ShardedConfig
from specstream_jax.training.batches import NO_TARGET, Pack, Sample
from specstream_jax.training.forward import Frozen, Tensors, forward, insertion_size

STREAM_WEIGHT = 0.1  # of each stream in the loss, where the next token has 1
_MAIN_RATE, _ENDS_RATE = 0.3, 3.0  # against the streams' adapters: the model needs a nudge, and the ends start blank
_WARM_UP = 0.05  # of the steps


class State(NamedTuple):
    learned: Tensors
    moments: Any


class Learner:
    def __init__(
        self, model: ShardedConfig, devices: Devices, frozen: Frozen, first_batch: Pack, steps: int, rate: float
    ) -> None:
        """`model` describes one device, since each of `devices` holds all of it."""
        self._model, self._devices, self._frozen = model, devices, devices.upload(frozen)
        self._packs = jax.NamedSharding(devices.mesh, jax.P(AXIS))
        start = jax.jit(partial(insertion_size, model))(self._frozen, Pack(*(part[0] for part in first_batch)))
        self._sizes, self._steps, self._rate = _natural_sizes(model, frozen, float(start)), steps, rate
        self._adam = optax.chain(optax.clip_by_global_norm(1.0), optax.scale_by_adam(b2=0.98))
        self._step = jax.jit(self._update, donate_argnums=1)
        self._count = jax.jit(partial(_count_hits, model))

    def first_state(self, seed: int) -> State:
        """Every adapter starts as no change."""
        assert self._model.config.streams
        rng, learned = np.random.default_rng(seed), {}
        for name, shape in stream_shapes(self._model.config, self._model.config.streams).items():
            random = rng.standard_normal(shape, np.float32) * self._sizes[name]
            learned[name] = random * np.float32(name.endswith("_a") + 0.1 * (name == "embeddings"))
        learned["exit_gate"] += 0.5
        return self._devices.upload(State(learned, self._adam.init(learned)))

    def step(self, state: State, number: int, batch: Pack, sample: Sample) -> tuple[State, float]:
        """Returns the new state, and the loss before it. The old state is used up."""
        warm = max(1.0, _WARM_UP * self._steps)
        rate = self._rate * min((number + 1) / warm, (self._steps - number) / max(self._steps - warm, 1), 1)
        state, loss = self._step(self._frozen, state, jax.device_put(batch, self._packs), sample, np.float32(rate))
        return state, float(loss)

    def accuracy(self, state: State, batches: Iterable[Pack]) -> Float[np.ndarray, "1+streams+1"]:
        """Over the whole vocabulary: of the next token, of each stream, and of the early exit."""
        counts = [self._count(self._frozen, state.learned, jax.device_put(each, self._packs)) for each in batches]
        hits, tried = np.sum(jax.device_get(counts), 0)
        return hits / np.maximum(tried, 1)

    def _update(self, frozen: Frozen, state: State, batch: Pack, sample: Sample, rate: Array) -> tuple[State, Array]:
        loss, gradients = jax.value_and_grad(joint_loss, 2)(self._model, frozen, state.learned, batch, sample)
        # In units of each weight's natural size, so that one rate and one clipping bound suit every model.
        natural = {name: gradient * self._sizes[name] for name, gradient in gradients.items()}
        moves, moments = self._adam.update(natural, state.moments)
        steps = {name: -rate * _share(name) * self._sizes[name] * move for name, move in moves.items()}
        return State(optax.apply_updates(state.learned, steps), moments), loss


def joint_loss(model: ShardedConfig, frozen: Frozen, learned: Tensors, batch: Pack, sample: Sample) -> Float[Array, ""]:
    """The paper's, with the early exit as one more stream. A frozen model's own term is constant, and left out."""
    main, streams, early = jax.vmap(partial(forward, model, frozen, learned))(batch)
    guesses, targets = _with_early(streams, early), _with_early(batch.targets[..., 1:], batch.targets[..., 0])
    loss = STREAM_WEIGHT * _cross_entropy(guesses, targets, _head(frozen), sample)
    if model.config.streams and model.config.streams.main_rank:
        loss += _cross_entropy(main, batch.targets[..., 0], _head(frozen))
    return loss / jnp.maximum((batch.targets[..., 0] != NO_TARGET).sum(), 1)


def _cross_entropy(
    normal: Float[Array, "*rows hidden"], targets: Int[Array, "*rows"], head: Array, sample: Sample | None = None
) -> Float[Array, ""]:
    logits = _logits(normal, head) if sample is None else _logits(normal, head[sample.ids]) + sample.log_weights
    right = jnp.sum(normal.astype(head.dtype).astype(jnp.float32) * head[targets], -1)
    return jnp.where(targets == NO_TARGET, 0, jax.nn.logsumexp(logits, -1) - right).sum()


def _count_hits(model: ShardedConfig, frozen: Frozen, learned: Tensors, batch: Pack) -> Int[Array, "2 1+streams+1"]:
    main, streams, early = jax.vmap(partial(forward, model, frozen, learned))(batch)
    normal = jnp.moveaxis(_with_early(jnp.concatenate([main[:, :, None], streams], 2), early), 2, 0)
    best = lax.map(lambda rows: _logits(rows, _head(frozen)).argmax(-1), normal)
    targets = jnp.moveaxis(_with_early(batch.targets, batch.targets[..., 0]), 2, 0)
    return jnp.stack([(best == targets).sum((1, 2)), (targets != NO_TARGET).sum((1, 2))])


def _with_early(streams: Array, early: Array) -> Array:
    return jnp.concatenate([streams, early[:, :, None]], 2)


def _head(frozen: Frozen) -> Float[Array, "vocab hidden"]:
    return frozen.shared.get("head", frozen.shared["embedding"])


def _logits(normal: Array, head: Array) -> Array:
    return jnp.einsum("...h,vh->...v", normal.astype(head.dtype), head, preferred_element_type=jnp.float32)


def _share(name: str) -> float:
    return _MAIN_RATE if name.startswith("main_") else 1.0 if name.startswith("stream_") else _ENDS_RATE


def _natural_sizes(model: ShardedConfig, frozen: Frozen, start: float) -> dict[str, np.float32]:
    """For each learned tensor, the size of entries with which it would matter as much as what it is added to."""
    assert model.config.streams
    sizes = {"embeddings": start, "exit_gate": 1.0}
    for name, shape in stream_shapes(model.config, model.config.streams).items():
        if name.endswith("_a") or name == "exit_b":
            sizes[name] = shape[-1] ** -0.5
        elif name.endswith("_b"):
            matrix = np.asarray(frozen.upper[name.partition("_")[2].removesuffix("_b")][0], np.float32)
            sizes[name] = np.sqrt(np.mean(matrix**2) * matrix.shape[1] / shape[-1])
    return {name: np.float32(size) for name, size in sizes.items()}
