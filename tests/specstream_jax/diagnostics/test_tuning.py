"""`specstream tune`, through Pallas's interpreter. Times are scripted, but every timed program runs."""

import dataclasses
import json
import logging
import shutil
from pathlib import Path

import jax
import pytest

from checkpoints_convert import read_config
from launch.main import run
from pallas_kernels.blocks import Launch, Launches
from pallas_kernels.pallas_fold import PallasBackend
from specstream_jax import SamplingParams
from specstream_jax.core.options import Options
from specstream_jax.diagnostics import machine
from specstream_jax.diagnostics.tuning import contest, launches, transfers
from specstream_jax.diagnostics.tuning.contest import Contest, Trial
from specstream_jax.diagnostics.tuning.tuner import tune
from specstream_jax.engine import assembly, runtime
from specstream_jax.engine.kernels import tuned
from specstream_jax.engine.kernels.comparing import KernelError
from tests import tiny

QWEN3 = tiny.TINY / "qwen3"
GIVEN = tiny.OFFLOADED | {"attention_backend": "pallas", "dtype": "float32", "host_kv_bytes": "1MiB"}
GIVEN |= {"drafter": "none", "max_num_seqs": 1}
CHUNK_BYTES = 16 * 2 * 2 * 32 * 4  # of one layer
PROGRAMS = tiny.small_gpu(transfer_chunks=1, buckets=(32,), transfer_bytes=CHUNK_BYTES)
SAMPLE = Path(__file__).parents[2] / "data" / "tuned_v1"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(runtime, "costs_folder", lambda: tmp_path / "costs")
    monkeypatch.setattr(launches, "HISTORY_BYTES", 6 * CHUNK_BYTES)
    monkeypatch.setattr(transfers, "MULTIPLES", (2,))
    monkeypatch.setattr(contest, "_ROUNDS", 1)
    return tmp_path / "costs"


def options(**changes):
    return Options(model=str(QWEN3), **GIVEN | changes)


def planned(**changes):
    return assembly.plan_for_this_machine(options(**changes), read_config(QWEN3), None, PROGRAMS).target


def script_times(monkeypatch, seconds):
    def timed(run, trial):
        jax.block_until_ready(run(trial))
        return seconds(trial.setting)

    monkeypatch.setattr(contest, "_seconds", timed)


@pytest.mark.slow
def test_the_fastest_sound_settings_are_stored_where_the_engine_finds_them(folder, monkeypatch):
    default = planned().backend.launches(32, "float32")
    refused, wrong, fast = (default.decode._replace(stages=stages) for stages in (6, 7, 8))
    first_fold = PallasBackend.first_fold

    def by_setting(self, rows, queries, sources, work):
        if self.tuned.decode == refused:
            raise RuntimeError("too much shared memory")
        return first_fold(self, rows, 2 * queries if self.tuned.decode == wrong else queries, sources, work)

    def thorough_check(shape, uses):
        checked.append((shape.backend.tuned.decode, shape.staging_slots, [use.form.name for use in uses]))

    checked = []
    loads = launches._loads
    monkeypatch.setattr(launches, "_loads", lambda *given: loads(*given)[1:])
    monkeypatch.setattr(PallasBackend, "first_fold", by_setting)
    monkeypatch.setattr(launches, "neighbours", lambda *_, **__: [refused, wrong, fast])
    monkeypatch.setattr(launches, "first_fault", thorough_check)
    monkeypatch.setattr(transfers, "first_fault", thorough_check)
    script_times(monkeypatch, lambda setting: {refused: 0.1, wrong: 0.1, fast: 0.5}.get(setting, 1.0))

    said = " ".join(word for news in tune(options(), PROGRAMS) for word in str(news).split())
    assert "stages 6 it does not compile (too much shared memory)" in said
    assert "stages 7 it differs from XLA's" in said
    assert checked == [(fast, 1, ["RESIDENT", "STREAMED"]), (fast, 2, ["STREAMED"])]
    shape = planned()
    assert shape.backend.tuned == default._replace(decode=fast)
    assert shape.staging_slots == 2
    assert planned(dtype="float16").backend.tuned is None
    (finding,) = machine.judge_tuning(options(), shape.model.devices, folder)
    assert "are in use for models of the shape of" in finding.detail
    (finding,) = machine.judge_tuning(options(attention_backend="auto"), shape.model.devices, folder)
    assert "no tuned settings are in use" in finding.detail


@pytest.mark.slow
def test_every_contest_runs_and_the_tuned_engine_gives_the_recorded_tokens(monkeypatch):
    given = GIVEN | {"drafter": "self", "widths": [4], "device_kv_bytes": 2_000_000}
    programs = dataclasses.replace(PROGRAMS, buckets=(32, 512), streamed_buckets=(32, 512), quantised_buckets=(32,))
    monkeypatch.setattr(
        launches, "neighbours", lambda launch, own_tile: [Launch(16 if own_tile else launch.tile, 8, 8)]
    )
    script_times(monkeypatch, lambda setting: 0.5 if getattr(setting, "stages", 0) == 8 else 1.0)
    contests = [each for each in tune(Options(model=str(QWEN3), **given), programs) if isinstance(each, Contest)]
    assert [each.winner is each.trials[1] for each in contests] == [True] * 4
    expected = tiny.expected("qwen3")
    with tiny.load(QWEN3, programs, **given) as llm:
        assert tiny.engine_of(llm).executor.shape.backend.tuned.prefill == Launch(16, 8, 8)
        (result,) = llm.generate(
            [expected["prompt_ids"]], SamplingParams(max_tokens=24, temperature=0, ignore_eos=True)
        )
    assert result.token_ids == expected["greedy_ids"]


@pytest.mark.parametrize(
    ("default", "other", "winner"),
    [
        ([1.0, 1.1], [0.9, 0.95], "other"),
        ([1.0, 1.0], [0.98, 0.98], "default"),
        ([1.0, 1.3], [0.7, 1.05], "default"),
        ([1.0, 1.0], [2.0, 2.0], "default"),
    ],
)
def test_the_default_wins_ties_within_noise(default, other, winner):
    assert contest.ranked([Trial(0, "default", "", default), Trial(1, "other", "", other)])[0].label == winner


def test_one_that_fails_the_last_check_gives_way_and_with_none_left_it_is_an_error(monkeypatch):
    monkeypatch.setattr("specstream_jax.diagnostics.timing._SAMPLE_SECONDS", 0)

    def hold(*faulty):
        trials = [Trial(number, str(number)) for number in range(3)]
        return contest.hold("Kernel", trials, lambda _: None, lambda trial: "is wrong" * (trial.setting in faulty))

    assert hold(0, 1).winner.setting == 2
    with pytest.raises(KernelError, match=r"nothing was stored\. The default is wrong"):
        hold(0, 1, 2)


def test_there_are_a_handful_of_settings_and_each_can_be_read_back(folder):
    from pallas_kernels.blocks import ARCHITECTURES

    subject = tuned.subject_of(planned())
    defaults = {launch for row in ARCHITECTURES.values() for launch in (*row.usual, *row.wide)}
    for default in defaults:
        found = launches.neighbours(default, own_tile=True)
        assert 4 <= len(found) <= 6
        for launch in found:
            file = tuned.TunedFile(subject, "model", tuned.Tuned(Launches(launch, launch, launch), 5))
            assert tuned.TunedFile.read(file.save(folder)) == file


def test_a_file_of_version_1_is_read(folder):
    shutil.copytree(SAMPLE, folder)
    shape = planned()
    assert shape.backend.tuned == Launches(Launch(32, 4, 3), Launch(128, 8, 2), Launch(64, 4, 2))
    assert shape.staging_slots == 3


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda text: text[:40], "cannot be used"),
        (lambda text: "[]", "cannot be used"),
        (lambda text: text.replace('"version":1', '"version":2'), "has version 2"),
        (lambda text: text.replace('"tile":32', '"tile":48'), "tile must be a power of two"),
        (lambda text: text.replace('"stages":3', '"stages":0'), "stages must be"),
        (lambda text: text.replace('"prefill"', '"other"'), "lacks 'prefill'"),
        (lambda text: text.replace('"cpu"', '"H100"'), "another card"),
        (lambda text: json.dumps(json.loads(text) | {"transfer_bytes": -1}), "transfer_bytes must be"),
    ],
)
def test_a_damaged_file_gets_a_warning_and_the_defaults(folder, caplog, damage, cause):
    shutil.copytree(SAMPLE, folder)
    (path,) = folder.iterdir()
    path.write_text(damage(path.read_text()))
    with caplog.at_level(logging.WARNING, "specstream"):
        shape = planned()
    assert (shape.backend.tuned, shape.staging_slots) == (None, 1)
    assert str(path) in caplog.text and cause in caplog.text and "specstream tune" in caplog.text
    findings = machine.judge_tuning(options(), shape.model.devices, folder)
    assert [each.status for each in findings] == ["warning", "ok"]


def test_an_unwritable_folder_is_refused_before_any_timing(folder):
    folder.touch()
    with pytest.raises(ValueError, match="JAX_COMPILATION_CACHE_DIR"):
        next(tune(options(), PROGRAMS))


def test_without_a_gpu_there_is_nothing_to_tune(folder, capsys):
    assert run(["tune", str(QWEN3)]) == 0
    assert "nothing to tune" in capsys.readouterr().out
    assert not folder.exists()
