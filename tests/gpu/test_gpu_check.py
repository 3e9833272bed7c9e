"""The script for machines with a GPU. `make gpu-check` runs the small forms that are too slow for the suite."""

import dataclasses
import importlib
import json
import subprocess
import sys
from pathlib import Path

import pytest

from checkpoints_convert import read_config
from specstream_jax.diagnostics.findings import Finding
from specstream_jax.diagnostics.isolation import child_environment

CHECKS = """
import os, time
from specstream_jax.diagnostics.findings import Finding, Skip

def give(**figures):
    yield Finding("figure", "ok", "fine", figures=figures)

def crash():
    yield from give(error=float("nan"))
    os.kill(os.getpid(), 9)

def hang():
    time.sleep(60)

def skip():
    raise Skip("not here")
"""
WITHOUT_EXTRAS = """
import inspect, pkgutil, sys
sys.modules.update(dict.fromkeys(["zmq", "msgspec", "llguidance", "fastapi", "jax_triton"]))
import gpu_check, scripts.benchmarks.host_overhead
for stage in gpu_check.STAGES:
    for part in stage.parts:
        inspect.signature(pkgutil.resolve_name(part.check)).bind(**part.arguments)
"""


@pytest.fixture
def script(monkeypatch, tmp_path):
    (tmp_path / "made_up.py").write_text(CHECKS)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "scripts")
    monkeypatch.setenv("OUT", str(tmp_path))
    return importlib.import_module("gpu_check")


def test_a_part_that_crashes_or_hangs_fails_the_run_but_hides_no_other(script, tmp_path, monkeypatch, capsys):
    stages = [
        script.Stage(30, [script.Part("memory", "made_up:give", {"memory_bytes_per_s": 4})]),
        script.Stage(0.1, [script.Part("hang", "made_up:hang")]),
        script.Stage(30, [script.Part("crash", "made_up:crash"), script.Part("skip", "made_up:skip")]),
        script.Stage(30, [script.Part("attention", "made_up:give", {"kv_bytes_per_s": 3})]),
    ]
    monkeypatch.setattr(script, "STAGES", stages)
    assert script.main([]) == 1
    assert "say nothing about a GPU" in capsys.readouterr().out
    result = json.loads((tmp_path / "gpu-check.json").read_text())
    assert [result[key] for key in ("version", "on_gpu", "complete", "passed")] == [1, False, True, False]
    found = {name: part["findings"] for name, part in result["parts"].items()}
    assert {name: [each["status"] for each in findings] for name, findings in found.items()} == {
        "memory": ["ok"],
        "hang": ["failed"],
        "crash": ["ok", "failed"],
        "skip": ["skipped"],
        "attention": ["ok"],
    }
    assert found["crash"][0]["figures"] == {"error": None}
    assert found["attention"][0]["figures"]["share_of_memory"] == 0.75


def test_the_time_limits_come_to_under_ten_minutes_even_if_every_part_hangs(script, monkeypatch):
    clock = [0.0]

    def hang(name, check, arguments, seconds):
        clock[0] += seconds
        return [Finding(name, "failed", "")]

    monkeypatch.setattr(script, "run_isolated", hang)
    monkeypatch.setattr(script, "time", type("Clock", (), {"monotonic": lambda: clock[0]}))
    list(script.run_stages([stage._replace(parts=stage.parts[:1]) for stage in script.STAGES], 1))
    assert 500 < clock[0] + len(script.STAGES) < 600  # each has a second in which to end


def test_parts_are_chosen_by_name_or_group(script):
    chosen = [part.name for stage in script.choose(["modes", "link/raw"]) for part in stage.parts]
    assert chosen == ["machine/versions", "machine/devices", "machine/limits", "link/raw", "modes"]
    with pytest.raises(SystemExit, match="no part 'lnik'"):
        script.choose(["lnik"])


def test_every_part_can_be_called_without_the_optional_packages(script):
    subprocess.run([sys.executable, "-c", WITHOUT_EXTRAS], env=child_environment(), check=True)


def test_the_shapes_are_the_real_models(script, test_data):
    from scripts.gpu_parts import configs

    for name, config in {"32B": configs.QWEN3_32B, "8B": configs.QWEN3_8B, "0.6B": configs.QWEN3_06B}.items():
        assert configs.with_random_weights(config).config == read_config(test_data / f"models/configs/Qwen3-{name}")
    published = json.loads((test_data / "configs/Qwen3.6-27B-NVFP4/config.json").read_text())
    del published["quantization_config"]
    ours, theirs = (configs.with_random_weights(config).config for config in (configs.QWEN3_6_27B, published))
    assert ours == dataclasses.replace(theirs, family=ours.family)


def test_timed_attention_fails_if_it_skips_keys(script, monkeypatch):
    from scripts.gpu_parts import attention

    monkeypatch.setattr(attention, "seconds_per_call", lambda *_: 1.0)
    assert [each.status for each in attention.measure_backend("xla")] == ["ok", "ok"]
    work = attention.Splits.work
    monkeypatch.setattr(attention.Splits, "work", lambda self, spans, first: work(self, spans - [0, 32], first))
    assert [each.status for each in attention.measure_backend("xla")] == ["failed", "failed"]


@pytest.mark.slow
def test_a_timed_matmul_fails_if_its_products_are_wrong(script, monkeypatch):
    from scripts.gpu_parts import matmuls

    monkeypatch.setattr(matmuls, "seconds_per_call", lambda *_: 1.0)
    monkeypatch.setattr(matmuls, "MANY_ROWS", 40)
    pack = matmuls.pack
    monkeypatch.setattr(matmuls, "pack", lambda layout, plain: pack(layout, plain._replace(codes=plain.codes ^ 1)))
    found = [(each.figures["form"], each.status) for each in matmuls.measure_matmuls()]
    assert found == [("bfloat16", "ok"), ("AWQ", "failed")] * 2


def test_each_goal_stands_beside_its_peers_and_a_miss_is_a_warning(script):
    def measured(status="ok", **figures):
        return Finding("", status, "", figures=figures)

    work = {"decode_bytes_per_token": 20e9, "prefill_flops_per_token": 25e9}
    findings = [
        measured(memory_bytes_per_s=3e12),
        measured(matmul_flops_per_s=750e12),
        measured(subject="engine", load="long", decode_tokens_per_s=130, prefill_tokens_per_s=19_000, **work),
        measured(subject="transformers, offloaded cache", load="long", decode_tokens_per_s=4, cache_bytes_per_s=20e9),
        measured(subject="pallas", share_of_memory=0.9),
        measured(subject="pallas", share_of_memory=0.7),
        measured(subject="cuDNN", share_of_memory=0.85),
        measured("failed", subject="cuDNN", share_of_memory=0.1),
        measured(form="bfloat16"),
        measured(form="AWQ", weight_bytes_per_s=2.7e12),
        measured(form="AWQ", weight_bytes_per_s=2.4e12),
        measured(form="AWQ", share_of_bfloat16=0.8),
        measured(form="Q6_K", share_of_bfloat16=0.6),
        measured(subject="engine", packs=True, share_of_link=0.92, link_bytes_per_s=50e9),
        measured(subject="hybrid", packs=True, share_of_link=0.5),
        measured(subject="hybrid", load="long", decode_tokens_per_s=9, decode_bytes_per_token=1e9),
    ]
    alone, long, batch, prefill, attention, few_rows, many_rows, link = script.judge_goals(findings, on_gpu=True)
    assert (few_rows.status, few_rows.figures["beside"]) == ("ok", {"AWQ": 0.8})
    assert (many_rows.status, many_rows.figures["measured"]) == ("warning", 0.6)
    assert [each.status for each in (alone, batch)] == ["skipped"] * 2
    assert [each.status for each in (long, prefill, attention, link)] == ["ok", "warning", "warning", "ok"]
    assert long.figures["beside"] == {"transformers, offloaded cache": 4, "the card's limit": 150}
    assert prefill.figures == {"measured": 19_000, "goal": 20_000, "beside": {"the card's limit": 30_000}}
    assert attention.figures == {"measured": 0.7, "goal": 0.8, "beside": {"cuDNN": 0.85}}
    assert link.figures["beside"] == {"transformers, offloaded cache": 0.4, "a hybrid's": 0.5}
    assert {each.status for each in script.judge_goals(findings, on_gpu=False)} == {"skipped"}


@pytest.mark.parametrize("packs", [False, True])
def test_a_made_up_round_streams_its_chunks_through_a_gpus_programs(script, packs):
    from scripts.gpu_parts import streaming

    round_ = streaming.target_round(streaming.first_device(), packs)
    round_.start().finish()
    assert round_.shape.program_set.fused
    assert round_.staging.streamed_bytes == round_.streamed_bytes
    assert round_.last_batch_arrived()
    assert not packs or round_.copy_is_full()


@pytest.mark.slow
def test_a_made_up_round_of_a_hybrid_streams_only_its_attention_layers(script):
    from scripts.gpu_parts import streaming

    round_ = streaming.hybrid_round(streaming.first_device())
    round_.start().finish()
    assert (round_.shape.layout.layers, round_.shape.state.layout.layers) == (2, 2)
    assert round_.staging.streamed_bytes == round_.streamed_bytes
    assert round_.last_batch_arrived()
