"""Random problems for the kernels that read a model's quantised matrices, and its embedding table on the host."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from pallas_kernels.host_rows import read_host_rows
from pallas_kernels.quantised import Layout, Packed, kernel, pack
from pallas_kernels.quantised.launches import Launch, choose_launch
from pallas_kernels.quantised.reference import exact_weights, random_plain
from pallas_kernels.quantised.words import STEP
from pallas_kernels.runtime import Devices, Program
from specstream_jax.engine.kernels.problems import TwoWays, all_buckets, expert_tiles, program_of, repeated_normal
from specstream_jax.executor import ExecutorShape
from specstream_jax.models import ShardedConfig, layer_specs, shared_specs

_STEPS = 10  # for each of two splits, more than a pipeline has
_TABLE_ROWS = 50


class MatmulUse(NamedTuple):
    """One way in which an executor launches the quantised matmul, on a small matrix that takes the same path."""

    layout: Layout
    launch: Launch


def matmul_uses(shape: ExecutorShape) -> list[MatmulUse]:
    model = shape.model
    layers = [layer_specs(model, model.forms.index(form)) for form in dict.fromkeys(model.forms)]
    found = []
    for specs, sizes in ((shared_specs(model), shape.program_set.head_buckets), (layers, all_buckets(shape))):
        for layout in _layouts(specs):
            if len(layout.shape) == 2:
                launches = [choose_launch(layout, rows) for rows in sizes]
            else:
                launches = [choose_launch(layout, tile, tile) for tile in expert_tiles(shape)]
            found += [_small(layout, launch) for launch in launches]
    return list(dict.fromkeys(found))


def _layouts(specs: Any) -> list[Layout]:
    leaves = jax.tree.leaves(specs, is_leaf=lambda each: isinstance(each, Packed))
    return [each.layout for each in leaves if isinstance(each, Packed) and each.layout.target.pallas]


def _small(layout: Layout, launch: Launch) -> MatmulUse:
    """It keeps the ragged edges, which decide the kernel's masks."""
    outputs = min(layout.outputs, launch.block + (layout.outputs % launch.block or launch.block))
    inputs = min(layout.inputs, _STEPS * STEP + layout.inputs % STEP)
    form = dataclasses.replace(layout.form, group=min(layout.form.group, inputs), reordered=False)
    small = dataclasses.replace(layout, form=form, shape=(*(2 for _ in layout.shape[:-2]), outputs, inputs))
    return MatmulUse(small, launch._replace(splits=min(launch.splits, 1 + (inputs > STEP))))


def matmul_problem(devices: Devices, use: MatmulUse) -> TwoWays:
    """Two tiles of rows. With experts, each has its own."""
    (layout, launch), random = use, np.random.default_rng(0)
    plain = random_plain(layout.form, layout.shape, random)
    weights = exact_weights(layout.form, plain).astype(np.float32)
    groups = np.array([1, 0], np.int32) if len(layout.shape) > 2 else None
    x = repeated_normal(random, (2, launch.tile, layout.inputs), layout.dtype)

    def by_kernel(x: Array, packed: Packed, groups: Array | None) -> Array:
        return kernel.partial_products(x.reshape(-1, layout.inputs), packed, launch, groups).sum(0)[None]

    def by_xla(x: Array, weights: Array) -> Array:
        return jnp.matmul(x, weights.mT, precision=lax.Precision.HIGHEST).reshape(1, -1, layout.outputs)

    kind = "FP8" if layout.form.fp8 else f"{layout.form.bits}-bit"
    name = f"{kind} {'matrices' if groups is None else 'experts'} in groups of {layout.form.group}, {launch.tile} rows"
    arguments = devices.upload((x, pack(layout, plain), groups))
    wide = devices.upload((x, weights if groups is None else weights[groups]))
    return TwoWays(
        name, program_of(name, devices, by_kernel, arguments), _reference(name, devices, by_xla, wide), arguments, wide
    )


def host_rows_problem(model: ShardedConfig) -> TwoWays:
    devices, name = model.devices, "the embedding table in host memory"
    table = repeated_normal(np.random.default_rng(0), (_TABLE_ROWS, model.config.hidden_size), model.dtype)
    rows = np.array([_TABLE_ROWS - 1, 0, -1, 7, 7, _TABLE_ROWS], np.int32)
    specs = devices.spec(table.shape, table.dtype, host=True), devices.spec(rows.shape, rows.dtype)
    arguments = jax.device_put((table, rows), tuple(spec.sharding for spec in specs))
    plain = devices.upload((table, rows))

    def by_kernel(table: Array, rows: Array) -> Array:
        return read_host_rows(table, rows, interpret=devices.platform != "gpu").reshape(1, 1, -1)

    def by_xla(table: Array, rows: Array) -> Array:
        return table.at[rows].get(mode="fill", fill_value=0, wrap_negative_indices=False).reshape(1, 1, -1)

    program = Program(name, devices, by_kernel, specs, devices.spec((1,), jnp.float32, split=0))
    return TwoWays(name, program, _reference(name, devices, by_xla, plain), arguments, plain)


def _reference(name: str, devices: Devices, function: Callable[..., Array], arguments: Any) -> Program:
    return program_of(f"{name} (xla)", devices, function, arguments)
