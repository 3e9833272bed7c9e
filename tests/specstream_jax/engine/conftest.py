"""Engines that draft and offload, and a plain resident one to judge them."""

import pytest

from specstream_jax.core.proposal import Proposal
from specstream_jax.drafting import Drafter
from specstream_jax.drafting.width import WidthController
from specstream_jax.executor.program_set import GPU
from tests import tiny
from tests.specstream_jax.engine.helpers import but
from tests.tiny import engine_of


@pytest.fixture(scope="module")
def plain(talking_model):
    with tiny.load(talking_model, prefix_cache=False, **tiny.ALONE) as llm:
        yield llm


@pytest.fixture(scope="module")
def engines(talking_model, near_draft):
    """With a GPU's programs in small, with a CPU's, and with a GPU's as they ship."""
    as_on_a_gpu = tiny.OFFLOADED | {"device_kv_bytes": "16MiB", "pack_history": True}
    with (
        tiny.load(talking_model, tiny.small_gpu(), draft_model=near_draft, **tiny.OFFLOADED) as offloaded,
        tiny.load(talking_model, draft_model=near_draft, **tiny.CROWDED) as crowded,
        tiny.load(talking_model, GPU, draft_model=near_draft, **as_on_a_gpu) as gpu,
    ):
        yield {"gpu": gpu, "offloaded": offloaded, "crowded": crowded}


class KnowingDrafter(Drafter):
    """Proposes what plain decoding gives. With decoys, as a tree in which a wrong sibling precedes each right token."""

    def __init__(self, plain, decoys):
        self._plain, self._decoys, self._futures = plain, decoys, {}

    def open(self, request):
        endless = but(request.params, stop=(), stop_token_ids=(), ignore_eos=True, max_tokens=48)
        prompt = request.tokens[: request.prompt_length]
        self._futures[request] = prompt + self._plain.generate(prompt, endless)[0].token_ids

    def propose(self, requests, widths):
        return [self._tree(request, width) for request, width in zip(requests, widths, strict=True)]

    def _tree(self, request, width):
        tokens, parents = request.tokens[-1:], [-1]
        for right in self._futures[request][len(request.tokens) :]:
            children = [(right + 1) % 256, right] if self._decoys else [right]
            parents += [len(tokens) - 1] * len(children)
            tokens += children
        return Proposal(tokens[:width], parents[:width])


@pytest.fixture(scope="module")
def configure(engines, plain):
    models = {name: engine_of(llm).drafter for name, llm in engines.items()}

    def configure(placement="offloaded", drafter="model", widths=(4,)):
        others = {"none": Drafter(), "right": KnowingDrafter(plain, False), "tree": KnowingDrafter(plain, True)}
        engine = engine_of(engines[placement])
        engine.drafter, engine.widths = others.get(drafter, models[placement]), WidthController(widths)
        engine.warm_up.load_costs()
        engine.reset_stats()
        return engines[placement]

    return configure
