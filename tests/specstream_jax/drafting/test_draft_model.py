"""The inline draft model, also where it does not quite match its target."""

import pytest

from specstream_jax import SamplingParams
from specstream_jax.core.request import Request
from specstream_jax.drafting import DraftModel
from tests import tiny
from tests.tiny import random_prompt

GREEDY = SamplingParams(max_tokens=20, temperature=0, ignore_eos=True)


def test_a_draft_with_a_short_context(talking_model, tmp_path, caplog):
    draft, prompt = tiny.variant(tmp_path, max_position_embeddings=64), random_prompt(60)
    with (
        tiny.load(talking_model, draft_model=draft, widths=4, **tiny.ALONE) as llm,
        tiny.load(talking_model, **tiny.ALONE) as plain,
    ):
        assert llm.generate(prompt, GREEDY)[0].token_ids == plain.generate(prompt, GREEDY)[0].token_ids
        assert llm.stats().draft_tokens > 2 * llm.stats().rounds
    assert "The draft model sees" in caplog.text


@pytest.mark.parametrize("narrow", ["model", "draft_model"])
def test_padded_vocabularies(tmp_path, narrow):
    cut = tiny.variant(
        tmp_path, vocab_size=256, change=lambda _, tensor: tensor[:256] if len(tensor) == 272 else tensor
    )
    models = {"model": tiny.TINY / "qwen3", "draft_model": tiny.TINY / "qwen3"} | {narrow: cut}
    params = SamplingParams(max_tokens=100, temperature=3, seed=0, ignore_eos=True)
    with tiny.load(**models, widths=2, **tiny.ALONE) as llm, tiny.load(models["model"], **tiny.ALONE) as alone:
        [result] = llm.generate([5, 6], params)
        assert result.token_ids == alone.generate([5, 6], params)[0].token_ids
        assert (max(result.token_ids) >= 256) == (narrow == "draft_model")
        assert llm.stats().accept_length > 1.5


def test_the_draft_model_keeps_its_kv_right(talking_model):
    """A draft that equals its target is wrong only if its own history is."""
    with tiny.load(talking_model, draft_model=talking_model, widths=4, **tiny.ALONE | {"max_num_seqs": 2}) as llm:
        llm.generate(
            [random_prompt(70), random_prompt(5)],
            SamplingParams(max_tokens=41, seed=0, ignore_eos=True, temperature=1, presence_penalty=1),
        )
        assert llm.stats().accept_length == 4


def test_a_window_that_shrinks_below_the_tokens_to_leave_prefills_nothing(talking_model, tmp_path):
    draft = tiny.variant(tmp_path, max_position_embeddings=64)
    with tiny.load(talking_model, draft_model=draft, widths=4, **tiny.ALONE) as llm:
        model = DraftModel(tiny.engine_of(llm).drafter.executors[0])
        request = Request(random_prompt(60), GREEDY, 200)
        model.open(request)
        request.tokens += random_prompt(40)
        assert not model.prefill({request: 60})
        assert model.pending(request) <= 50
