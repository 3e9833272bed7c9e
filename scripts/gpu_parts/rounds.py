"""The engine's forward pass over made-up histories, which need no prefill."""

import dataclasses
import sys
from typing import NamedTuple

import jax

from offload import Chunk, CopyShape, Directory, History, PrefixKeys, Staging, fetch_program
from offload.pages import PageAllocator
from pallas_kernels import Backend
from pallas_kernels.runtime import Devices, compile_together, zeros
from scripts.gpu_parts import configs
from scripts.gpu_parts.drawn_weights import draw_weights
from specstream_jax.core.options import Options
from specstream_jax.core.proposal import Proposal
from specstream_jax.diagnostics.link import RandomChunks
from specstream_jax.engine.assembly import tuned_settings
from specstream_jax.engine.memory import staging_slots, without_pool
from specstream_jax.engine.state_budget import state_shape
from specstream_jax.executor import ExecutorShape
from specstream_jax.executor.ends import embedding_program
from specstream_jax.executor.forward import Forward
from specstream_jax.executor.fused import fused_programs
from specstream_jax.executor.metadata import count_tokens, lay_out
from specstream_jax.executor.passes import Pass
from specstream_jax.executor.program_set import GPU, default_program_set
from specstream_jax.executor.sampler_programs import sampled_spec
from specstream_jax.executor.shapes import PassShape
from specstream_jax.executor.streaming import Streaming
from specstream_jax.models import ShardedConfig, Weights, load_weights

_DISTINCT_ARRAYS = 32 * GPU.transfer_chunks  # in host memory; they outgrow any cache, and then repeat


class Load(NamedTuple):
    """Each request's share of a round. Together their offloaded chunks must fill whole small transfer batches."""

    requests: int
    width: int
    offloaded_chunks: int
    chunk_tokens: int
    resident_tokens: int
    copy_share: float = 0.0  # of the offloaded bytes, in a draft copy that each pass refreshes

    @property
    def history_tokens(self) -> int:
        return self.offloaded_chunks * self.chunk_tokens + self.resident_tokens


class Round:
    """All blocks have the same random weights, and the vocabulary is cut, since the pass ends before the logits."""

    def __init__(
        self, config: configs.Config, load: Load, devices: Devices, packs: bool = False, backend: Backend | None = None
    ) -> None:
        model, weights = _model(config, load, devices)
        self.shape = _shape(model, load, packs, backend)
        layout = self.shape.layout
        self.staging = Staging(layout, self.shape.staging_slots)
        self._store = self.shape.new_store()
        self._forward = Forward(self.shape, weights, self._store, self.staging, Streaming())
        self._sampled = zeros(sampled_spec(devices, self.shape.program_set))

        count = load.requests * load.offloaded_chunks
        self.streamed_bytes = count * layout.offloaded_bytes  # by each device, in one pass
        chunks = self._offload(count) if count else []
        pages = layout.pages_for(load.resident_tokens)
        allocator = PageAllocator(self.shape.pool_pages)
        histories = []
        for index in range(load.requests):
            history = History(PrefixKeys([], layout.page_tokens, shared=False), length=load.history_tokens)
            history.chunks = chunks[index * load.offloaded_chunks : (index + 1) * load.offloaded_chunks]
            history.pages = allocator.take(pages)
            if self.shape.state:
                history.slot = index
            histories.append(history)
        self._draft_copy = None
        if self.shape.copy:
            self._draft_copy = Directory(self.shape.copy, allocator)
            self._draft_copy.resize(self.shape.copy.most_pages)
        self._segments = lay_out(histories, [Proposal.chain(list(range(load.width)))] * load.requests)
        if count:
            self._compile_streaming()

    def start(self) -> Pass:
        return self._forward.exact(self._segments, self._sampled, self._draft_copy)

    def copy_is_full(self) -> bool:
        """Whether the passes have filled every cell of the draft copy's last layer."""
        return bool(jax.device_get(self._store.tables[-1].written).all())

    def last_batch_arrived(self) -> bool:
        bucket = self._streamed_bucket
        *_, last = Streaming().batches(self._segments.histories, bucket.small_batch, bucket.large_batch)
        return self._chunks.arrived([chunk.host[-1] for chunk in last], self.staging.current)

    @property
    def _streamed_bucket(self) -> PassShape:
        return self.shape.exact_pass(count_tokens(self._segments), streamed=True)

    def _offload(self, count: int) -> list[Chunk]:
        layout = self.shape.layout
        self._chunks = RandomChunks(layout, _DISTINCT_ARRAYS)
        arrays = self._chunks.layers
        chunks = []
        for index in range(count):
            host = tuple(arrays[(layer * count + index) % len(arrays)] for layer in range(layout.layers))
            chunks.append(Chunk(b"", host=host))
        return chunks

    def _compile_streaming(self) -> None:
        """Together, which is sooner than one by one as the first pass calls them."""
        shape = self.shape
        programs = fused_programs(self._streamed_bucket, False)
        copying = [programs.turn(self._streamed_bucket.small_batch), *map(programs.step, programs.step_sizes)]
        others = [programs.begin(), programs.finish(), embedding_program(shape), fetch_program(shape.layout, 1)]
        list(compile_together(copying + others))


def _model(config: configs.Config, load: Load, devices: Devices) -> tuple[ShardedConfig, Weights]:
    layers = config["num_hidden_layers"]
    block_layers = config.get("full_attention_interval", 1)
    checkpoint = configs.with_random_weights({**config, "vocab_size": 256, "num_hidden_layers": block_layers})
    one_block = ShardedConfig(checkpoint.config, devices, "bfloat16", load.history_tokens + load.width)
    make_weights = draw_weights if block_layers > 1 else load_weights  # the host is too slow for so many
    weights = make_weights(one_block, checkpoint, "a block")
    model = dataclasses.replace(one_block, config=dataclasses.replace(checkpoint.config, layers=layers))
    return model, Weights(weights.shared, weights.layers * model.kv_layers)


def _shape(model: ShardedConfig, load: Load, packs: bool, backend: Backend | None) -> ExecutorShape:
    """A GPU pads the pass as its engine does. A CPU runs a GPU's programs too, but with no padding."""
    options = Options(model="none", chunk_tokens=load.chunk_tokens, max_num_seqs=load.requests)
    tuned = tuned_settings(options, model)
    on_gpu = model.devices.platform == "gpu"
    program_set = default_program_set(model) if on_gpu else GPU.ending_at(load.requests * load.width)
    program_set = dataclasses.replace(program_set, transfer_bytes=tuned.transfer_bytes or program_set.transfer_bytes)
    shape = without_pool(options, model, program_set, tuned)
    layout = dataclasses.replace(shape.layout, packs=packs)
    chunks = load.requests * load.offloaded_chunks
    copy_pages = int(load.copy_share * chunks * layout.chunk_pages)
    return dataclasses.replace(
        shape,
        copy=CopyShape(layout, copy_pages, chunks) if copy_pages else None,
        backend=backend or shape.backend,
        layout=layout,
        pool_pages=load.requests * layout.pages_for(load.resident_tokens) + copy_pages,
        staging_slots=staging_slots(layout, program_set, sys.maxsize) if load.offloaded_chunks else 0,
        state=state_shape(model, load.requests, load.requests * load.width),
    )
