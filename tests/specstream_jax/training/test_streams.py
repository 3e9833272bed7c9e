"""Speculative streams, from a file of pairs to tokens."""

import contextlib
import dataclasses
import errno
import json
import random
import shutil
from functools import partial
from unittest import mock

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from checkpoints_convert import Streams, add_streams, convert, open_checkpoint, orbax_items
from checkpoints_convert.shapes import stream_shapes
from checkpoints_convert.streams import fingerprints, write_streams
from launch.main import run
from pallas_kernels.runtime import Devices, Program
from specstream_jax import SamplingParams
from specstream_jax.drafting.width import WidthController
from specstream_jax.models import ShardedConfig
from specstream_jax.training.batches import Pack, PackShape, Sample, batches
from specstream_jax.training.forward import forward, read_frozen
from specstream_jax.training.learner import Learner, joint_loss
from specstream_jax.training.pairs import Pair
from tests import tiny
from tests.tiny import TINY, engine_of, random_prompt

QWEN3 = TINY / "qwen3"
# Written by the first release that trained streams: 60 steps on the model's own completions of PROMPTS.
STORED = TINY.parent / "streams_v1"
PROMPTS = [random_prompt(length, 5) for length in (70, 61, 50, 9, 3, 1)]
GREEDY = SamplingParams(max_tokens=24, temperature=0, ignore_eos=True)
OFFLOADED = tiny.OFFLOADED | {"drafter": "streams", "widths": 8}


def random_streams(folder, model, main_rank=0, size=0.1, layers=1):
    base, streams, rng = open_checkpoint(model), Streams(3, layers, 4, 8, main_rank), np.random.default_rng(0)
    shapes = stream_shapes(base.config, streams)
    tensors = {name: size * rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    write_streams(folder, streams, tensors, fingerprints(base), "the tiny model")
    return folder


def for_training(model, folder):
    base = open_checkpoint(model)
    tuned = add_streams(base, folder)
    architecture = ShardedConfig(tuned.config, Devices.first(1), "float32", tuned.config.context_length)
    return architecture, *jax.device_put((read_frozen(architecture, base), dict(tuned.stream_tensors)))


def tokens(llm, prompts, params=GREEDY):
    return [result.token_ids for result in llm.generate(prompts, params)]


@pytest.fixture(scope="module")
def plain():
    with tiny.load(QWEN3, tiny.few_buckets(), prefix_cache=False, **tiny.ALONE) as llm:
        yield llm


@pytest.fixture(scope="module")
def trained():
    with tiny.load(QWEN3, tiny.few_buckets(), speculative_streams=STORED, **OFFLOADED) as llm:
        yield llm


def deepened(folder, family):
    """With four layers, so that several lie on each side of the streams' start."""
    tensors = load_file(tiny.variant(folder, of=family, num_hidden_layers=4) / "model.safetensors")
    for old, new in (("layers.0.", "layers.2."), ("layers.1.", "layers.3.")):
        tensors |= {name.replace(old, new): tensor[::-1].copy() for name, tensor in tensors.items() if old in name}
    save_file(tensors, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"layer_types": None}))
    return folder


@pytest.mark.parametrize(
    ("family", "main_rank", "program_set", "options"),
    [
        ("qwen3_moe", 0, tiny.few_buckets(), OFFLOADED),
        ("qwen2", 4, tiny.small_gpu(buckets=(32,)), tiny.ALONE | {"tensor_parallel": 2}),
        pytest.param("granite", 0, tiny.few_buckets(), OFFLOADED, marks=pytest.mark.slow),
    ],
    ids=["lossless, experts, offloaded", "fine-tuned, two devices, a GPU's programs", "multipliers"],
)
def test_training_and_decoding_agree_on_every_streams_logits(tmp_path, family, main_rank, program_set, options):
    """At the prompt's end and at every node that survives pruning, accepted or not. And on which nodes survive."""
    base, found, prunings = deepened(tmp_path / "base", family), {}, []
    folder = random_streams(tmp_path / "streams", base, main_rank, layers=2)
    with tiny.load(base, program_set, speculative_streams=folder, **options | {"drafter": "auto", "widths": 6}) as llm:
        executor = engine_of(llm).executor
        start = executor._forward.start

        def recording(batch, proposals, *others):
            started = start(batch, proposals, *others)
            [entry], (_, rows, [kept], streams) = batch.entries, started.kept()
            drafted = proposals[0] if proposals else kept
            logits = np.concatenate(list(executor._logits(started.target.finish(), range(32))))
            root, stem = tuple(entry.request.tokens[: entry.history.length + len(entry.known)]), len(entry.known) - 1
            for path, first, count in zip(kept.paths(), rows[stem:], streams[stem:], strict=True):
                found.update({root + path: logits[first : first + 1 + count]} if count else {})
            prunings.extend([(root, drafted, kept)] * (len(kept.tokens) < len(drafted.tokens)))
            return started

        executor._forward.start = recording
        llm.generate(random_prompt(52), dataclasses.replace(GREEDY, max_tokens=9))
    assert len(found) > 15 and min(map(len, found)) == 52 and len(prunings) > 3

    texts = list({**found, **{root + path: None for root, drafted, _ in prunings for path in drafted.paths()}})
    model, frozen, learned = for_training(base, folder)
    [batch] = batches([Pair(text, (0,)) for text in texts], PackShape(160, 96, 3), packs=1)
    main, streams, early = jax.jit(partial(forward, model))(frozen, learned, Pack(*(part[0] for part in batch)))
    head = np.asarray(frozen.shared.get("head", frozen.shared["embedding"]))
    expected = np.concatenate([main[:, None], streams], 1) @ head.T
    np.testing.assert_allclose(list(found.values()), expected[: len(found)], atol=5e-4)

    for root, drafted, kept in prunings:
        paths, scores = drafted.paths(), [0.0]
        for token, parent, chance in list(zip(*drafted[:3], strict=True))[1:]:
            odds = np.exp(head @ np.asarray(early, np.float64)[texts.index(root + paths[parent])])
            scores.append(scores[parent] + np.log(chance * odds[token] / odds[list(set(drafted.tokens))].sum()))
        assert set(kept.paths()) == {paths[node] for node in np.argsort(scores)[-len(kept.tokens) :]}
    assert any(kept.paths() != drafted.paths()[: len(kept.tokens)] for _, drafted, kept in prunings)


@pytest.mark.parametrize("seed", range(12))
def test_lossless_streams_give_plain_decodings_tokens(trained, plain, seed):
    rng = random.Random(seed)
    engine_of(trained).widths = WidthController({rng.choice([8, 4]), rng.choice([8, 3, 2, 1])})
    prompts = rng.sample(PROMPTS, rng.randint(1, 5))
    choices = {"max_tokens": [20, 9, 2], "temperature": [0, 0.3], "top_k": [0, 5], "presence_penalty": [0, 0, -2]}
    choices["stop_token_ids"] = [[], range(0, 256, 9)]
    params = [
        SamplingParams(seed=rng.getrandbits(64), **{name: rng.choice(of) for name, of in choices.items()})
        for _ in prompts
    ]
    assert tokens(trained, prompts, params) == tokens(plain, prompts, params)
    assert trained.stats().host_kv_used_bytes == 0


def test_streams_under_a_grammar(talking_model):
    found, params = [], SamplingParams(max_tokens=12, seed=0, response_format={"type": "json_object"})
    for options in (tiny.ALONE | {"prefix_cache": False}, OFFLOADED | {"speculative_streams": STORED}):
        with tiny.load(talking_model, tiny.few_buckets(), **options) as llm:
            found.append(tokens(llm, "JSON:", params))
    assert found[0] == found[1]


@pytest.mark.parametrize("temperature", [0, 0.3])
def test_streams_are_accepted_and_move_no_bytes_of_their_own(trained, temperature):
    engine_of(trained).widths = WidthController([8])
    engine_of(trained).executor.cache.clear()
    trained.reset_stats()
    trained.generate(PROMPTS[0], dataclasses.replace(GREEDY, max_tokens=10, temperature=temperature, seed=1))
    stats = trained.stats()
    assert stats.accept_length > (1 if temperature else 2)
    assert stats.streamed_bytes == stats.rounds * 3 * engine_of(trained).executor.shape.layout.offloaded_bytes


@pytest.mark.slow
def test_nothing_is_compiled_after_warm_up(plain):
    with tiny.load(QWEN3, speculative_streams=STORED, **tiny.ALONE | {"drafter": "auto", "widths": (1, 4)}) as llm:
        listed, used, call = set(engine_of(llm).warm_up.programs.all), set(), Program.__call__
        with mock.patch.object(
            Program, "__call__", lambda program, *given: (used.add(program), call(program, *given))[1]
        ):
            found = tokens(llm, PROMPTS[2:4])
    assert found == tokens(plain, PROMPTS[2:4])
    assert {"pruning of 8 tokens into 16"} < {program.name for program in used} and used <= listed


def test_streams_that_overflow_do_not_reach_the_main_stream(tmp_path, plain):
    folder = random_streams(tmp_path / "streams", QWEN3, size=1e30)
    with tiny.load(QWEN3, tiny.few_buckets(), speculative_streams=folder, **OFFLOADED) as llm:
        assert tokens(llm, PROMPTS[:2]) == tokens(plain, PROMPTS[:2])


def test_a_fine_tune_changes_the_model_under_every_drafter(tmp_path, plain):
    folder, found = random_streams(tmp_path / "streams", QWEN3, main_rank=4), []
    for options in (tiny.ALONE | {"prefix_cache": False}, tiny.ALONE | {"drafter": "suffix"}):
        with tiny.load(QWEN3, tiny.few_buckets(), speculative_streams=folder, **options) as llm:
            found.append(tokens(llm, PROMPTS[3]))
    assert found[0] == found[1] != tokens(plain, PROMPTS[3])


@pytest.mark.parametrize("changed", ["layers.0.mlp.up", "layers.1.self_attn.v_proj", "embed_tokens"])
def test_streams_are_refused_on_another_model(tmp_path, changed):
    other = tiny.variant(tmp_path, change=lambda name, tensor: tensor * (1.02 if changed in name else 1))
    with pytest.raises(ValueError, match="were trained on qwen3, and this model has other weights"):
        tiny.load(other, speculative_streams=STORED, **OFFLOADED)


@pytest.mark.parametrize("family", ["granite", "smollm3"])
def test_training_sees_the_model_that_its_reference_code_runs(tmp_path, family):
    expected = tiny.expected(family)
    model, frozen, learned = for_training(TINY / family, random_streams(tmp_path / "streams", TINY / family))
    pair = Pair(tuple(expected["prompt_ids"]), tuple(expected["greedy_ids"]))
    [batch] = batches([pair], PackShape(176, 24, 3), packs=1)
    main = jax.jit(lambda *given: forward(model, *given).main)(frozen, learned, Pack(*(part[0] for part in batch)))
    logits = np.asarray(main, np.float64) @ np.asarray(frozen.shared.get("head", frozen.shared["embedding"])).T
    np.testing.assert_allclose(logits.max(1) - np.logaddexp.reduce(logits, 1), expected["greedy_logprobs"], atol=1e-4)


def test_a_hybrid_is_refused_by_name(tmp_path, capsys):
    hybrid = TINY / "qwen3_5"
    with pytest.raises(ValueError, match=r"streams.*qwen3_5|qwen3_5.*streams"):
        tiny.load(hybrid, speculative_streams=STORED, **OFFLOADED)
    (tmp_path / "pairs").write_text(json.dumps({"prompt_ids": PROMPTS[3]}))
    assert run(["train_streams", str(hybrid), f"--input={tmp_path / 'pairs'}", f"--output={tmp_path / 'out'}"]) == 2
    assert "do not support qwen3_5" in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["pairs"]


def test_streams_fit_their_model_in_another_format(tmp_path):
    tuned = add_streams(open_checkpoint(convert(QWEN3, tmp_path / "converted", dtype="float16")), STORED)
    assert tuned.read_shared() and tuned.read_layer(1) and tuned.config.streams == Streams(3, 1, 16, 8)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: (folder / "streams.json").unlink(), "holds no streams.json"),
        (lambda folder: (folder / "streams.json").write_text('{"format_version": 2}'), "Upgrade"),
        (lambda folder: (folder / "weights/_METADATA").write_text("{"), "truncated or changed"),
    ],
)
def test_a_damaged_folder_is_named(tmp_path, damage, message):
    damage(shutil.copytree(STORED, tmp_path / "streams"))
    with pytest.raises(ValueError, match=message):
        tiny.load(QWEN3, speculative_streams=tmp_path / "streams", **OFFLOADED)


@pytest.mark.slow
def test_the_loss_is_the_papers_and_four_devices_step_like_one(tmp_path):
    model, frozen, learned = for_training(QWEN3, random_streams(tmp_path / "streams", QWEN3, main_rank=4))
    pairs = [Pair(tuple(random_prompt(5, seed)), tuple(random_prompt(3 + seed, seed))) for seed in range(4)]
    [batch], everything = batches(pairs, PackShape(12, 6, 3), 4), Sample(np.arange(272), np.zeros(272, np.float32))
    main, streams, early = jax.jit(jax.vmap(partial(forward, model, frozen, learned)))(batch)
    head, total = np.asarray(frozen.shared["head"], np.float64), 0

    def cost(normal, token):
        return np.log(np.exp(head @ np.asarray(normal)).sum()) - head[token] @ np.asarray(normal)

    for pack, (_, completion) in enumerate(pairs):
        for site, token in enumerate(completion):
            ahead = zip(streams[pack, site], completion[site + 1 :], strict=False)
            total += cost(main[pack, site], token) + 0.1 * cost(early[pack, site], token)
            total += 0.1 * sum(cost(*each) for each in ahead)
    loss = float(jax.jit(partial(joint_loss, model))(frozen, learned, batch, everything))
    assert loss == pytest.approx(total / 18, rel=1e-5)

    moments = []
    for count in (1, 4):
        learner = Learner(model, Devices.first(count), frozen, batch, steps=10, rate=0.01)
        state = learner.first_state(0)._replace(learned=Devices.first(count).upload(jax.device_get(learned)))
        state, found = learner.step(state, 0, batch, everything)
        assert found == pytest.approx(loss, rel=1e-5)
        moments.append(jax.device_get(state.moments[1].mu))
    for name, gradient in moments[0].items():
        assert np.any(gradient)
        np.testing.assert_allclose(moments[1][name], gradient, atol=1e-6)


@pytest.mark.slow
def test_the_command_learns_the_models_own_completions_and_resumes(tmp_path, capsys):
    (tmp_path / "pairs").write_text("\n".join(json.dumps({"prompt_ids": prompt}) for prompt in PROMPTS[3:]))
    command = ["train_streams", str(QWEN3), f"--input={tmp_path / 'pairs'}", "--steps=12", "--max_tokens=12"]
    step, numbers, compiled = Learner.step, [], []

    def interrupted_once(learner, state, number, *rest):
        numbers.append(number)
        if numbers == [*range(6)]:
            raise KeyboardInterrupt
        compiled.append((learner._step, learner._count))
        learner._step, learner._count = compiled[0]  # the same functions, so they need not be compiled again
        return step(learner, state, number, *rest)

    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(Learner, "step", interrupted_once))
        stack.enter_context(mock.patch("specstream_jax.training.batches._FEWEST_ROWS", 32))
        with mock.patch("os.path.ismount", return_value=True):
            assert run([*command, f"--output={tmp_path}"]) == 2 and "folder inside it" in capsys.readouterr().err
        assert run([*command, "--batch_tokens=1", f"--output={tmp_path / 'resumed'}"]) == 130
        assert not (tmp_path / "resumed").exists()
        assert run([*command, "--batch_tokens=1", "--seed=1", f"--output={tmp_path / 'resumed'}"]) == 2
        assert "seed was 0, and is now 1" in capsys.readouterr().err
        assert run([*command, "--batch_tokens=1", f"--output={tmp_path / 'resumed'}"]) == 0
        log = capsys.readouterr().err
        with mock.patch.object(orbax_items, "write", side_effect=OSError(errno.ENOSPC, "No space left on device")):
            assert run([*command, "--batch_tokens=1", f"--output={tmp_path / 'whole'}"]) == 1
        assert "whole: [Errno 28] No space left" in capsys.readouterr().err and not (tmp_path / "whole").exists()
        assert run([*command, "--batch_tokens=1", f"--output={tmp_path / 'whole'}"]) == 0  # with no step taken again
    assert numbers == [*range(6), *range(5, 12), *range(12)]
    assert "Completing" not in log and "on 4 cpu" in log and "Held-out accuracy: next token 100%, stream 1" in log
    assert sorted(path.name for path in tmp_path.iterdir()) == ["pairs", "resumed", "whole"]
    resumed, whole = (
        add_streams(open_checkpoint(QWEN3), tmp_path / name).stream_tensors for name in ("resumed", "whole")
    )
    np.testing.assert_equal(resumed, whole)
    assert not any(name.startswith("main") for name in whole) and all(np.any(tensor) for tensor in whole.values())
    losses = [float(line.split()[3][:-1]) for line in log.splitlines() if line.startswith("Step ")]
    assert losses[-1] < losses[0]
    resumed, whole = (json.loads((tmp_path / name / "training.json").read_text()) for name in ("resumed", "whole"))
    assert (
        resumed == whole and len(whole["losses"]) == whole["settings"]["steps"] == whole["accuracy"][-1]["step"] == 12
    )
    assert whole["losses"][-1] == pytest.approx(losses[-1], abs=1e-3)
    assert run([*command, f"--output={tmp_path / 'whole'}"]) == 2
