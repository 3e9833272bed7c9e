"""What a round costs on a GPU, as far as that can be counted without one."""

import dataclasses
import re

from specstream_jax.executor.commit import commit_program
from specstream_jax.executor.ends import head_program
from specstream_jax.executor.fused import fused_programs
from specstream_jax.executor.program_set import cover
from specstream_jax.executor.sampler_programs import sampler_programs
from specstream_jax.models import shared_specs
from tests.gpu.coverage import imbalance
from tests.gpu.machine_code import attention_programs, usage

LAYER_KERNELS = "Kernels in a resident decoding layer"
HOST_WAITS = "Host waits in a round: plain, suffix, or a chain of 8 from a draft model"
IMBALANCE = "Busiest thread block against the mean, for one 30K history among 63 short ones"
HEAD_READS = "Reads of the head for 256 rows"
SPILLS = "Kernels with register spills"
LIMITS = {LAYER_KERNELS: 14, HOST_WAITS: 1, IMBALANCE: 2, HEAD_READS: 1, SPILLS: 0}

_SHORT_HISTORIES = (1, 30, 100, 300, 1000, 2000)
_DEPTHS = (2, 3)  # a lone layer would compute for itself what more layers share


class Counts:
    """For a model of this shape on this card. Each program is compiled once."""

    def __init__(self, card, shape):
        self._card = card
        self._shape = shape
        self._vocab_size = shape.model.config.vocab_size
        self._schedules = {}

    def layer_kernels(self, tokens=1):
        """What one more layer adds to the program."""
        shallow, deep = (len(self._compiled(self._resident(depth, tokens)).kernels) for depth in _DEPTHS)
        return deep - shallow

    def waits_in_programs(self):
        """For each kind of program of a round, its branches and loops for which the host must ask the device."""
        shape = self._shape
        program_set = shape.program_set
        # Each layer's pool is written alike.
        two_layers = dataclasses.replace(shape, layout=dataclasses.replace(shape.layout, layers=2))
        sampler = sampler_programs(shape.model.devices, self._vocab_size, program_set)
        programs = [
            self._resident(_DEPTHS[0], tokens=1),
            *self._heads(rows=256),
            sampler.greedy,
            sampler.draw,
            sampler.log_probabilities,
            commit_program(two_layers, program_set.commit_buckets[0]),
        ]
        return {kind_of(program.name): len(self._compiled(program).host_decisions()) for program in programs}

    def imbalance(self, long=30_000):
        """The worst over some lengths of the short ones."""
        return max(imbalance(self._shape, [long] + [short] * 63) for short in _SHORT_HISTORIES)

    def head_reads(self, rows=256):
        weights = shared_specs(self._shape.model)
        head = weights.get("head", weights["embedding"])
        return sum(len(self._compiled(program).readers_of(head)) for program in self._heads(rows))

    def spilling_kernels(self, backend):
        """Of SpecStream's own. XLA tunes its matmuls on the card, so theirs cannot be known here."""
        programs = attention_programs(self._card, self._card.backend(backend), self._shape)
        return spilling(self._card, programs.values())

    def _resident(self, depth, tokens):
        return fused_programs(self._shape.exact_pass(tokens), False).resident(depth, embeds=True)

    def _heads(self, rows):
        """As `Executor` calls them."""
        runs = cover(range(rows), self._shape.program_set.head_buckets)
        return [head_program(self._shape, bucket, self._vocab_size) for bucket, _ in runs]

    def _compiled(self, program):
        if program not in self._schedules:
            # Nothing that is counted here depends on LLVM's work.
            self._schedules[program] = self._card.compile(program, xla_backend_optimization_level=0)
        return self._schedules[program]


def spilling(card, programs, *assembler_flags):
    return sum(usage(card, program, *assembler_flags).spilled_bytes > 0 for program in programs)


def host_waits(rounds, waits_in_programs):
    """The most in any of these rounds: the host's own reads, and those in the programs that it calls."""

    def waits(noted):
        return noted.reads + sum(calls * waits_in_programs[kind_of(name)] for name, calls in noted.programs.items())

    return max(map(waits, rounds))


def kind_of(name):
    """A program's name without its sizes."""
    return re.sub(r"\d+", "N", name)
