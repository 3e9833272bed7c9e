from types import SimpleNamespace

import pytest

from offload import KVCache, KVLayout, Tiering
from specstream_jax.core.request import Request
from specstream_jax.core.sampling_params import SamplingParams
from specstream_jax.drafting.draft_context import Contexts

DOCUMENT = list(range(3000))


def draft(pool_pages, max_context=10_000):
    """Opens and prefills requests, and returns each one's context and the tokens that it had to compute."""
    layout = KVLayout(None, 1, 1, 16, "float32", 256)
    store = SimpleNamespace(layout=layout, pool_pages=pool_pages, copy_shape=None, state=None)
    cache = KVCache(store, Tiering(0, 0, False, True))
    contexts = Contexts(cache, max_context)

    def prefill(tokens, ratio=1.0):
        contexts.open(request := Request(tokens, SamplingParams(), 10_000), ratio)
        assert contexts.make_room([request]) == [request]
        context, computed = contexts[request], len(contexts[request].pending)
        cache.grow(context.history, computed)
        return context, computed

    return prefill


def test_questions_on_one_document_take_its_room_once():
    prefill = draft(pool_pages=70)
    prefill([*DOCUMENT, 0])
    for question in range(1, 8):
        context, computed = prefill([*DOCUMENT, question])
        assert (context.skipped, computed) == (0, 3001 % 64)


def test_the_next_turn_finds_the_same_window():
    prefill = draft(pool_pages=70, max_context=2000)
    context, _ = prefill(DOCUMENT)
    assert context.tokens == DOCUMENT[:64] + DOCUMENT[64 + context.skipped :]
    assert 1200 < len(context.tokens) <= 1500
    assert prefill(DOCUMENT + [7] * 30)[1] < 30 + 64


@pytest.mark.parametrize(("tokens", "kept"), [(DOCUMENT, DOCUMENT[:300] + DOCUMENT[-300:]), ([5], [5])])
def test_a_ratio_keeps_head_and_tail(tokens, kept):
    assert draft(pool_pages=70)(tokens, 0.2)[0].tokens == kept
