"""Lists the programs that an executor of some shape can run. It needs no device, so it can also predict."""

from offload import fetch_program, movers, refresh_program, state_programs
from pallas_kernels.runtime import Program
from specstream_jax.executor import mtp_programs
from specstream_jax.executor.commit import commit_program
from specstream_jax.executor.ends import embedding_program, head_program
from specstream_jax.executor.fused import FusedPrograms, fused_programs
from specstream_jax.executor.layerwise import LayerwisePrograms, layerwise_programs
from specstream_jax.executor.pruning import branching_program
from specstream_jax.executor.sampler_programs import SamplerPrograms, sampler_programs
from specstream_jax.executor.shapes import ExecutorShape, PassShape
from specstream_jax.executor.state_commit import state_commit_program
from specstream_jax.executor.stream_forward import lower_buckets


def resident_programs(shape: ExecutorShape, vocab_size: int) -> list[Program]:
    """All that rounds need while nothing is offloaded. The slowest to compile come first."""
    program_set = shape.program_set
    arrays = (shape.layout, shape.pool_pages, shape.frontier_pages)
    programs = _pass_programs(shape, streamed=False)
    if shape.model.is_mtp_head:
        programs += mtp_programs.all_programs(shape)
    else:
        programs += (commit_program(shape, size) for size in program_set.commit_buckets)
    programs += (head_program(shape, rows, vocab_size) for rows in program_set.head_buckets)
    programs += _sampler(shape, vocab_size).for_target
    programs.append(movers.allocation_program(*arrays))
    if shape.state:
        programs += [state_commit_program(shape), *state_programs(shape.state)]
    if not (program_set.fused or shape.model.is_mtp_head):
        programs.append(embedding_program(shape))
    return programs


def ranking_program(shape: ExecutorShape, vocab_size: int) -> Program:
    """What growing a tree adds, for a draft model or for speculative streams."""
    return _sampler(shape, vocab_size).rank


def moving_programs(shape: ExecutorShape) -> list[Program]:
    """Those that move KV between the pool and a tier below the prefix cache."""
    makers = (movers.restore_program, movers.page_saving_program, movers.page_restoring_program)
    offload = movers.offload_program(shape.layout, shape.pool_pages, shape.offloading)
    return [offload, *(make(shape.layout, shape.pool_pages) for make in makers)]


def streaming_programs(shape: ExecutorShape) -> list[Program]:
    """What offloaded history adds. The slowest to compile come first."""
    return [
        *_pass_programs(shape, streamed=True),
        movers.offload_program(shape.layout, shape.pool_pages, shape.offloading),
        fetch_program(shape.layout, 1),
        embedding_program(shape),
        movers.read_program(shape.layout, shape.pool_pages),
        movers.write_program(shape.layout, shape.pool_pages),
    ]


def self_drafting_programs(shape: ExecutorShape) -> list[Program]:
    programs = [refresh_program(shape.refresh(shape.small_batch), shape.pool_pages)]
    for size in shape.program_set.quantised_buckets:
        programs += _of_bucket(shape.quantised_pass(size)).for_self_drafting()
    return programs


def _pass_programs(shape: ExecutorShape, streamed: bool) -> list[Program]:
    def through(layers: range, bucket: PassShape, streams: bool = False) -> list[Program]:
        programs = _of_bucket(bucket, streams)
        return programs.for_streaming() if streamed else programs.for_resident(layers)

    buckets = shape.exact_buckets(streamed)
    programs = []
    for size in reversed(buckets):
        bucket = shape.exact_pass(size, streamed)
        if not shape.model.config.streams:
            programs += through(range(shape.layout.layers), bucket)
            continue
        lower, upper = shape.split_layers()
        programs += through(lower, bucket)
        programs += through(upper, bucket, streams=True)
        for lower_size in lower_buckets(size, buckets):
            programs.append(branching_program(shape.exact_pass(lower_size, streamed), bucket))
    return programs


def _of_bucket(bucket: PassShape, streams: bool = False) -> FusedPrograms | LayerwisePrograms:
    make = fused_programs if bucket.executor.program_set.fused else layerwise_programs
    return make(bucket, streams)


def _sampler(shape: ExecutorShape, vocab_size: int) -> SamplerPrograms:
    return sampler_programs(shape.model.devices, vocab_size, shape.program_set)
