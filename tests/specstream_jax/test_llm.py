"""The Python interface as users meet it, bad input included."""

import gc
import inspect
import os
import pydoc
import re
import subprocess
import sys
import weakref

import jax
import numpy as np
import pytest

from specstream_jax import LLM, SamplingParams
from specstream_jax.core.options import Options
from specstream_jax.engine.memory import working_bytes
from specstream_jax.executor.program_set import CPU
from tests import tiny

SHORT = SamplingParams(max_tokens=5, temperature=0, ignore_eos=True)
HELLO = [{"role": "user", "content": "Hi"}]


def live_bytes():
    return sum(array.nbytes for array in jax.live_arrays())


def nested(depth):
    return {"items": nested(depth - 1)} if depth else {}


DEEP_FORMAT = {"type": "json_schema", "json_schema": {"schema": nested(500)}}


@pytest.fixture(scope="module")
def llm(talking_model):
    with tiny.load(talking_model, **tiny.ALONE) as llm:
        yield llm


def test_a_bare_prompt_is_a_list_of_one_and_results_keep_their_order(llm):
    [text], [ids], [array] = (llm.generate(prompt, SHORT) for prompt in ("!#", [3, 5], np.array([3, 5])))
    assert text.token_ids == ids.token_ids == array.token_ids
    assert (text.prompt_tokens, text.finish_reason, text.rounds, text.logprobs) == (2, "length", 4, None)
    assert 0 < text.first_token_seconds < text.total_seconds
    batch = llm.generate(["other", [3, 5]], [SamplingParams(max_tokens=9, ignore_eos=True), SHORT])
    assert (len(batch[0].token_ids), batch[1].token_ids) == (9, text.token_ids)
    assert llm.generate([]) == []


def test_chat_and_stream_agree_with_the_rendered_prompt(llm):
    [plain] = llm.generate("<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n", SHORT)
    assert [result.token_ids for result in llm.chat(HELLO, SHORT) + llm.chat([HELLO], SHORT)] == [plain.token_ids] * 2
    deltas = list(llm.stream(HELLO, SHORT))
    assert [token for delta in deltas for token in delta.token_ids] == plain.token_ids
    assert ("".join(delta.text for delta in deltas), deltas[-1].finish_reason) == (plain.text, "length")


def test_sampling_fields_are_keywords_that_replace_those_of_the_params(llm):
    short = {"max_tokens": 5, "temperature": 0, "ignore_eos": True}
    [expected] = llm.chat(HELLO, SHORT)
    for [result] in (llm.chat(messages=HELLO, **short), llm.chat(conversations=[HELLO], **short)):
        assert result.token_ids == expected.token_ids
    assert [token for delta in llm.stream(HELLO, **short) for token in delta.token_ids] == expected.token_ids
    assert llm.chat(HELLO, SHORT, max_tokens=2, temperature=None)[0].token_ids == expected.token_ids[:2]
    results = llm.generate(["a", "b"], [SHORT, SamplingParams(max_tokens=3, ignore_eos=True)], seed=7)
    assert [(len(result.token_ids), result.seed) for result in results] == [(5, 7), (3, 7)]


def test_only_a_call_that_asks_gets_a_trace(llm):
    assert llm.generate("a", SHORT)[0].trace is None
    for [result] in (llm.generate("a", SHORT, trace=True), llm.chat(HELLO, SHORT, trace=True)):
        assert result.trace is not None


def test_the_tokenizer_gives_the_ids_that_generate_reads_and_the_text_that_it_returns(llm):
    tokenizer = llm.tokenizer
    text = "<|im_start|>Hi!"
    ids = tokenizer.encode(text)
    [result] = llm.generate(text, SHORT)
    assert (result.prompt_tokens, result.token_ids) == (len(ids), llm.generate(ids, SHORT)[0].token_ids)
    assert tokenizer.decode(result.token_ids) == result.text
    assert (tokenizer.decode(np.array(ids)), tokenizer.decode(ids, skip_special_tokens=False)) == ("Hi!", text)
    assert tokenizer.decode(ids[-1]) == "!"


def test_help_and_signatures_show_the_options_and_the_sampling_fields():
    options = inspect.signature(LLM).parameters
    assert (options["model"].default, options["tail_tokens"].default) == (inspect.Parameter.empty, 512)
    for method in (LLM.generate, LLM.chat, LLM.stream, LLM.prefill):
        assert inspect.signature(method).parameters["n"].default == 1
    shown = pydoc.render_doc(LLM, renderer=pydoc.plaintext)
    assert "gpu_memory_utilization: Share of each GPU's memory" in shown and "temperature: 0 always picks" in shown


def test_an_attribute_that_nothing_reads_cannot_be_set(llm, monkeypatch):
    for owner, name, remedy in (
        (llm, "temperature", "Pass temperature=... to generate"),
        (llm, "max_context", "make a new LLM with max_context="),
        (llm, "tokenizer", "make a new LLM with tokenizer="),
        (llm, "colour", "Options are keywords of LLM"),
        (llm.tokenizer, "chat_template", "make a new LLM with chat_template="),
    ):
        with pytest.raises(AttributeError, match=remedy):
            setattr(owner, name, 0)
    monkeypatch.setattr(llm, "warm_up", lambda: "replaced")
    assert llm.warm_up() == "replaced"
    subclassed = object.__new__(type("Mine", (LLM,), {}))
    subclassed.model = "mine"
    assert subclassed.model == "mine"


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda llm: llm.generate("a", max_token=3), "no keyword 'max_token'. Did you mean max_tokens?"),
        (lambda llm: llm.chat(message=HELLO), "Did you mean messages?"),
        (lambda llm: llm.stream("a", temperature=-1), "temperature must be"),
        (lambda llm: llm.generate("a", {"seed": 1}, max_tokens=3), "must be a SamplingParams"),
        (lambda llm: llm.chat(), "needs its messages once"),
        (lambda llm: llm.chat(HELLO, conversations=HELLO), "needs its messages once"),
        (lambda llm: llm.tokenizer.encode(["a"]), "Pass a string"),
        (lambda llm: llm.tokenizer.decode("12"), "a token id or a list"),
        (lambda llm: llm.tokenizer.decode([[1, 2]]), "must be a whole number"),
        (lambda llm: llm.tokenizer.decode([-100]), "ids go from 0 to"),
    ],
)
def test_bad_keywords_and_bad_input_to_the_tokenizer_are_refused(llm, call, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        call(llm)


def test_without_max_tokens_a_request_runs_to_the_end_of_the_context(llm):
    [result] = llm.generate(tiny.random_prompt(1000), SamplingParams(ignore_eos=True))
    assert (len(result.token_ids), result.finish_reason) == (24, "length")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda llm: llm.generate(""), "prompt is empty"),
        (lambda llm: llm.generate(["fine", []]), "Prompt 1: The prompt is empty"),
        (lambda llm: llm.generate([1, 272]), "token id 272.*0 to 271"),
        (lambda llm: llm.generate([1, -1]), "token id -1"),
        (lambda llm: llm.generate([1, 2.5]), "token id must be a whole number"),
        (lambda llm: llm.generate(None), "must be a list"),
        (lambda llm: llm.generate([HELLO]), "chat"),
        (lambda llm: llm.generate(HELLO), r"is a message.*chat\(\)"),
        (lambda llm: llm.generate([5] * 1024), "maximum context length is 1024.*--rope_scaling=.*--max_context=1025"),
        (lambda llm: llm.stream([5] * 1020, SHORT), "1020 of prompt and 5 of output.*lower max_tokens"),
        (lambda llm: llm.generate(["a", "b"], [SHORT]), "1 SamplingParams for 2 prompts"),
        (lambda llm: llm.generate("a", {"max_tokens": 1}), "must be a SamplingParams"),
        (lambda llm: llm.generate("a", SamplingParams(logit_bias={999: 1})), "logit_bias holds the token id 999"),
        (lambda llm: llm.chat([[{"content": "Hi"}]]), "role"),
        (lambda llm: llm.generate("word " * 10**6), "5000000 characters make more than"),
        (lambda llm: llm.chat([{"role": "user", "content": "word " * 10**6}]), "characters make more than"),
        (lambda llm: llm.chat(HELLO * 10**6), "1000000 messages, but the maximum context length is 1024"),
        (lambda llm: llm.chat(HELLO, chat_template_kwargs=nested(101)), "nested more than 100"),
        (lambda llm: llm.chat(HELLO, tools=[nested(500)], tool_choice="required"), "nested more than 100"),
        (lambda _: SamplingParams(response_format=DEEP_FORMAT), "nested more than 100"),
        (lambda _: SamplingParams(stop=["a"] * 257), "at most 256 strings"),
        (lambda _: SamplingParams(stop="a" * 4097), "up to 4096 characters"),
    ],
)
def test_bad_input_is_refused_before_anything_runs(llm, call, message):
    llm.reset_stats()
    with pytest.raises(ValueError, match=message):
        call(llm)
    assert llm.stats().prefill_tokens == 0
    assert len(llm.generate("still fine", SHORT)[0].token_ids) == 5


@pytest.mark.parametrize(
    "field",
    [
        {"max_tokens": -1},
        {"max_tokens": True},
        {"temperature": -1},
        {"temperature": float("nan")},
        {"top_p": -0.1},
        {"top_k": -2},
        {"min_p": 2},
        {"seed": 2**64},
        {"stop": [3]},
        {"stop_token_ids": 3},
        {"presence_penalty": 3},
        {"repetition_penalty": 0},
        {"logit_bias": {"a": 1}},
        {"logprobs": 21},
    ],
    ids=str,
)
def test_sampling_fields_out_of_range(field):
    with pytest.raises(ValueError, match=f"{next(iter(field))} must be"):
        SamplingParams(**field)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"chunk_tokens": 100}, "chunk_tokens must be a power of two"),
        ({"chunk_token": 16}, "Did you mean chunk_tokens"),
        ({"widths": [4, 65]}, "widths must be a whole number from 1 to 64"),
        ({"residency": "cpu"}, "one of gpu_first, offload"),
        ({"drafter": "model"}, "Set draft_model"),
        ({"gpu_memory_utilization": 90}, "at most 1"),
        ({"rope_scaling": "yarn"}, "JSON object"),
        ({"device_kv_bytes": "lots"}, "such as 40.5GiB"),
        ({"device_kv_bytes": "10KiB"}, "too small.*Raise device_kv_bytes"),
        ({"device_kv_bytes": "900TiB"}, "Lower it"),
        ({"host_kv_bytes": "900TiB"}, "Lower it"),
        ({"max_context": 5000}, "--rope_scaling="),
        ({"tensor_parallel": 5}, "JAX has 4"),
        ({"draft_model": "./no/such/folder"}, "no/such/folder"),
    ],
    ids=str,
)
def test_options_out_of_range(options, message):
    with pytest.raises(ValueError, match=message):
        LLM(tiny.TINY / "qwen3", **options)


def test_sizes_as_people_write_them():
    sizes = [Options(model="m", host_kv_bytes=size).host_kv_bytes for size in ("40.5GiB", "2 gb", "512", 1e9)]
    assert sizes == [81 * 2**29, 2 * 10**9, 512, 10**9]


def test_a_draft_with_another_tokenizer_is_refused(talking_model, tmp_path):
    with pytest.raises(ValueError, match="tokenizer"):
        LLM(talking_model, draft_model=tiny.add_byte_tokenizer(tiny.variant(tmp_path), reverse=True))


def test_a_request_that_can_never_fit_is_refused_with_the_numbers(talking_model, caplog):
    with tiny.load(talking_model, device_kv_bytes="256KiB", **tiny.ALONE) as llm:
        assert "224 tokens at most" in caplog.text
        with pytest.raises(ValueError, match=r"needs 305 tokens.*length of 224.*host_kv_bytes"):
            llm.generate([5] * 300, SHORT)


def test_unset_fields_and_stop_tokens_come_from_the_generation_config(llm, tmp_path):
    greedy = llm.generate([5], SHORT)[0].token_ids
    (tiny.variant(tmp_path) / "generation_config.json").write_text(f'{{"top_k": 1, "eos_token_id": [{greedy[3]}]}}')
    with tiny.load(tmp_path, **tiny.ALONE) as configured:
        [result] = configured.generate([5])
        assert (result.token_ids, result.text) == (greedy[:4], "")
        assert configured.generate([5], SamplingParams(top_k=0, seed=0, max_tokens=4))[0].token_ids != greedy[:4]
        with pytest.raises(ValueError, match="needs a tokenizer"):
            configured.generate("text")


def test_the_templates_end_of_turn_stops_though_no_config_names_it(tmp_path):
    folder = tiny.add_byte_tokenizer(tiny.variant(tmp_path, eos_token_id=0))
    (folder / "tokenizer_config.json").write_text("{}")
    with tiny.load(folder, chat_template=tiny.TEMPLATE, **tiny.ALONE) as llm:
        [result] = llm.chat(HELLO, SamplingParams(logit_bias={2: 100}, max_tokens=5))
    assert (result.token_ids, result.text, result.finish_reason) == ([2], "", "stop")


def test_logits_that_are_not_finite_are_an_error(tmp_path):
    broken = tiny.variant(tmp_path, change=lambda name, tensor: tensor * np.nan if "lm_head" in name else tensor)
    with tiny.load(broken, **tiny.ALONE) as llm, pytest.raises(ValueError, match="not finite"):
        llm.generate([5], SHORT)


@pytest.mark.parametrize("closes", [True, False], ids=["closed", "forgotten"])
def test_an_llm_that_has_ended_frees_every_array(talking_model, closes):
    gc.collect()
    before = len(jax.live_arrays())
    llm = tiny.load(talking_model, draft_model=talking_model, widths=2, **tiny.ALONE)
    stream = llm.stream("a", SHORT)
    next(stream)
    if closes:
        llm.close()
        with pytest.raises(ValueError, match="closed"):
            llm.generate("a", SHORT)
    else:
        del llm
        assert len(jax.live_arrays()) > before + 20 and list(stream)[-1].finish_reason
    assert len(jax.live_arrays()) == before


def test_an_idle_llm_gives_way_to_a_new_one_and_comes_back(talking_model, monkeypatch, caplog):
    """On a device that one LLM fills, as on a GPU."""
    monkeypatch.setattr("specstream_jax.api.tenancy.tenants", weakref.WeakSet())
    options = tiny.ALONE | {"device_kv_bytes": "1MiB"}
    gc.collect()
    others = live_bytes()
    with tiny.load(talking_model, **options) as first:
        one = live_bytes() - others
        size = one + working_bytes(first._llm_engine.plan.target.model, CPU) + 200_000
        monkeypatch.setattr("specstream_jax.engine.runtime.free_device_bytes", lambda _: size + others - live_bytes())
        expected, stream = first.generate("a", SHORT)[0].token_ids, first.stream("a", SHORT)
        next(stream)
        with pytest.raises(ValueError, match="no room for KV"):
            tiny.load(talking_model, **options)
        stream.close()
        with tiny.load(talking_model, **options) as second:
            assert "Unloading an earlier LLM" in caplog.text and live_bytes() - others == one
            assert [llm.generate("a", SHORT)[0].token_ids for llm in (second, first, second)] == [expected] * 3
            assert live_bytes() - others == one


def test_an_interrupted_load_holds_no_memory_though_its_traceback_is_kept(talking_model, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    gc.collect()
    before = live_bytes()
    monkeypatch.setattr("specstream_jax.engine.assembly.Scheduler", interrupt)
    with pytest.raises(KeyboardInterrupt) as kept:
        tiny.load(talking_model, **tiny.ALONE)
    assert live_bytes() == before and kept.tb


def test_results_and_stats_print_briefly(llm):
    llm.reset_stats()
    [result] = llm.generate("ab", SamplingParams(max_tokens=40, ignore_eos=True, seed=7, logprobs=2))
    assert "... 40 in all], finish_reason='length'" in repr(result) and len(repr(result)) < 800
    assert str(result).startswith(f"{result.text}\n[2 tokens in, 40 out, cut off; first after")
    assert re.search(r"^output_tokens +40$", str(llm.stats()), re.M) and re.search(
        r"used_bytes .* KiB", str(llm.stats())
    )


@pytest.mark.parametrize(("preset", "share"), [({}, "0.5"), ({"XLA_PYTHON_CLIENT_MEM_FRACTION": "0.3"}, "None")])
def test_memory_limits_and_the_cache_are_set_before_jax_starts_unless_the_user_did(preset, share, tmp_path):
    script = """
import os, sys, specstream_jax
assert "jax" not in sys.modules
from specstream_jax.core import options
from specstream_jax.engine import runtime
runtime.start_jax(options.Options(model="m", gpu_memory_utilization=0.5, host_kv_bytes="100GiB"))
import jax
jax.jit(lambda x: x + 1)(1)
print(os.environ.get("XLA_CLIENT_MEM_FRACTION"), os.environ["XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB"])
"""
    env = {name: value for name, value in os.environ.items() if not name.startswith("XLA_")} | preset
    env |= {"XDG_CACHE_HOME": str(tmp_path), "JAX_COMPILATION_CACHE_DIR": ""}
    done = subprocess.run([sys.executable, "-c", script], env=env, capture_output=True, text=True, check=True)
    assert done.stdout.split() == [share, "104"]
    assert list((tmp_path / "specstream" / "xla").iterdir())
