"""The engine's forward pass over made-up histories, which need no prefill."""

import dataclasses
import itertools
from typing import NamedTuple

from specstream_jax.executor.programs import pass_programs
from specstream_jax.executor.runner import Runner

from offload import Chunk, History, PrefixKeys, Tiering
from pallas_kernels import Backend, choose_backend
from pallas_kernels.runtime import Devices, compile_together
from scripts.gpu_parts import configs
from specstream_jax.diagnostics.link import RandomChunks
from specstream_jax.engine.memory import GPU_SLOTS
from specstream_jax.executor.metadata import Segment
from specstream_jax.executor.passes import Pass
from specstream_jax.executor.shapes import RunnerShape, bucket
from specstream_jax.models import ShardedConfig, Weights, load_weights

_DISTINCT_ARRAYS = 32 * GPU_SLOTS  # in host memory; they outgrow any cache, and then repeat


class Load(NamedTuple):
    """Each request's share of a round. Together their offloaded chunks must fill whole transfer batches."""

    requests: int
    width: int
    offloaded_chunks: int
    chunk_tokens: int
    resident_tokens: int


class Round:
    """All layers have the same random weights, and the vocabulary is cut, since the pass ends before the logits."""

    def __init__(
        self, config: configs.Config, load: Load, devices: Devices, packs: bool = False, backend: Backend | None = None
    ) -> None:
        checkpoint = configs.with_random_weights({**config, "vocab_size": 256, "num_hidden_layers": 1})
        length, layers = load.offloaded_chunks * load.chunk_tokens + load.resident_tokens, config["num_hidden_layers"]
        one_layer = ShardedConfig(checkpoint.config, devices, "bfloat16", length + load.width)
        shared, layer = load_weights(one_layer, checkpoint, "a layer")
        model = dataclasses.replace(one_layer, config=dataclasses.replace(checkpoint.config, layers=layers))
        layout = dataclasses.replace(model.kv_layout(load.chunk_tokens), packs=packs)
        pages, self._rows = layout.pages_for(load.resident_tokens), bucket(load.requests * load.width)
        backend, slots = backend or choose_backend("auto", devices.platform), GPU_SLOTS * bool(load.offloaded_chunks)
        shape = RunnerShape(model, backend, layout, load.requests * pages, slots, self._rows, load.requests)
        self.runner = Runner(shape, Weights(shared, layer * layers), Tiering(0, 0, False, False))

        count = load.requests * load.offloaded_chunks
        self.streamed_bytes = count * layout.offloaded_bytes  # by each device, in one pass
        chunks = iter(self._offload(count) if count else [])
        self._segments = []
        for index in range(load.requests):
            history = History(PrefixKeys([], layout.page_tokens, shared=False), length=length)
            history.chunks = list(itertools.islice(chunks, load.offloaded_chunks))
            history.pages = list(range(index * pages, (index + 1) * pages))
            self._segments.append(Segment(history, range(load.width), range(-1, load.width - 1), index * load.width))

    def start(self) -> Pass:
        return self.runner.start(self._segments, self._rows)

    def last_batch_arrived(self) -> bool:
        return self._chunks.arrived(self.runner.staging.current)

    def _offload(self, count: int) -> list[Chunk]:
        layout = self.runner.shape.layout
        self._chunks = RandomChunks(layout, _DISTINCT_ARRAYS)
        list(compile_together(self.runner.streamed_programs(pass_programs(self.runner.shape, self._rows))))
        arrays, layers = self._chunks.layers, range(layout.layers)
        return [
            Chunk(b"", host=tuple(arrays[(layer * count + index) % len(arrays)] for layer in layers))
            for index in range(count)
        ]
