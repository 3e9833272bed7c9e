"""The bench command on the engine in this process."""

import dataclasses
import gzip
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from absl import flags as absl_flags

from launch import bench as bench_command
from launch import flag_sets
from launch.main import run
from pallas_kernels.runtime import Program
from scripts.benchmarks import compare_widths
from specstream_jax.bench import engine_client, in_process
from specstream_jax.bench.in_process import InProcessBenchmark
from specstream_jax.bench.prompt_store import PromptStore
from specstream_jax.bench.settings import Settings
from specstream_jax.drafting.head_windows import Windows
from specstream_jax.executor import DraftExecutor
from tests.tiny import few_buckets, small_gpu

ROOT = Path(__file__).parents[3]
TINY = ROOT / "tests/data/tiny"
MODELS = [f"--model={TINY / 'llama'}", f"--draft_model={TINY / 'llama3_rope'}"]
# A budget this small caps a pass at 32 rows. 97 to 111 tokens are five offloaded chunks.
SHAPES = ["--dtype=float32", "--chunk_tokens=16", "--tail_tokens=16", "--max_num_seqs=2", "--device_kv_bytes=700KB"]
WORKLOAD = ["--random_prompt_tokens=97", "--max_tokens=14"]
PAPER_MODES = ["ar", "sd", "sd_offload", "k1", "k2", "k3", "k4", "k5"]
# Compilation is nearly all of these tests' time, so a pass has one bucket.
LAYERWISE = few_buckets().ending_at(32)
FUSED = dataclasses.replace(small_gpu(buckets=(32,)), sampler_rows=8)


def parsed(*arguments):
    values = absl_flags.FlagValues()
    bench_command.define_flags(values)
    flag_sets.parse_flags(values, [*SHAPES, *arguments])
    return values


def bench(folder, *arguments, program_set=LAYERWISE):
    values = parsed(*arguments, f"--output={folder / 'report.json'}")
    assert bench_command.run(values, program_set) == 0
    return json.loads((folder / "report.json").read_text())


@pytest.fixture(scope="module")
def comparison(tmp_path_factory):
    """The report of all modes under a GPU's programs, and those that each ran on offloaded history, in shorthand."""
    shorthand = {
        r"transfer of (\d)": r"copy\1",
        r"streaming of (\d)": r"fold+\1",
        r"layer with (\d)": r"turn+\1",
        r"last half": "end",
    }
    calls, call, measure = {}, Program.__call__, InProcessBenchmark._run

    def recording_call(program, *arguments):
        for pattern, short in shorthand.items():
            if match := re.match(pattern, program.name):
                calls[next(reversed(calls))] += f" {match.expand(short)}"
        return call(program, *arguments)

    def recording_run(benchmark, name, limit):
        calls[name] = ""
        return measure(benchmark, name, limit)

    folder = tmp_path_factory.mktemp("comparison")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Program, "__call__", recording_call)
        patch.setattr(InProcessBenchmark, "_run", recording_run)
        flags = [f"--modes={','.join(PAPER_MODES)}", "--max_concurrency=2", f"--plot={folder / 'plot.png'}"]
        report = bench(folder, *MODELS, *WORKLOAD, *flags, program_set=FUSED)
    assert (folder / "plot.png").read_bytes().startswith(b"\x89PNG")
    return report, {row["mode"]: row for row in report["runs"]}, calls


def test_all_modes_give_the_same_tokens_with_nothing_compiled_or_cached_in_the_timing(comparison):
    report, runs, _ = comparison
    assert list(runs) == PAPER_MODES
    assert report["same_tokens"] is True and report["notes"] == []
    assert (report["version"], report["mode"], report["completed"], report["failed"]) == (1, "ar", 2, 0)
    for row in runs.values():
        assert (row["output_tokens"], row["prefill_tokens"], row["timed_compilations"]) == (28, 194, 0)


def test_modes_differ_only_as_the_paper_says(comparison):
    _, runs, _ = comparison
    assert runs["ar"]["draft_tokens"] == 0 < runs["sd"]["draft_tokens"] == runs["k1"]["draft_tokens"]
    assert runs["k4"]["draft_tokens"] != runs["k3"]["draft_tokens"]
    assert runs["ar"]["peak_host_kv_bytes"] == runs["sd"]["peak_host_kv_bytes"] == 0 < runs["k1"]["peak_host_kv_bytes"]
    assert len({runs[name]["streamed_bytes"] for name in ("sd_offload", "k1", "k2", "k3")}) == 1
    assert runs["k1"]["peak_device_kv_bytes"] > runs["k2"]["peak_device_kv_bytes"] == runs["k3"]["peak_device_kv_bytes"]


@pytest.mark.parametrize(
    ("mode", "two_layers"),
    [
        ("k1", "copy4 copy1 copy4 copy1 fold+0 fold+0 fold+0 end copy4 copy1 copy4 copy1 fold+0 fold+0 fold+0 end"),
        ("sd_offload", "copy4 copy1 copy4 copy1 fold+4 fold+1 fold+4 turn+1 fold+0 fold+0 fold+0 end"),
        ("k2", "copy4 fold+0 copy1 fold+0 copy4 fold+0 copy1 end copy4 fold+0 copy1 fold+0 copy4 fold+0 copy1 end"),
        ("k3", "copy4 fold+1 fold+4 fold+1 turn+4 fold+1 fold+4 fold+1 end"),
        ("k4", "copy4 fold+1 fold+4 fold+1 turn+4 fold+1 fold+4 fold+1 end"),
        ("k5", "copy4 fold+4 fold+2 turn+4 fold+4 fold+2 end"),
    ],
)
def test_order_of_copies_and_attention_for_two_requests_of_five_chunks(comparison, mode, two_layers):
    assert f"end {two_layers}" in comparison[2][mode]


@pytest.mark.slow
def test_the_baselines_give_the_same_tokens_under_a_cpus_programs(tmp_path):
    report = bench(tmp_path, *MODELS, *WORKLOAD, "--modes=k3,k2,k1,sd_offload", "--max_concurrency=2")
    assert report["same_tokens"] is True and report["notes"] == []
    assert len({row["streamed_bytes"] for row in report["runs"]}) == 1


@pytest.mark.parametrize("prompt_tokens", [96, 97, 103])
def test_stored_prompts_spare_both_models_the_prefill_and_change_no_token(tmp_path, monkeypatch, prompt_tokens):
    draft_chunks, submit = [], DraftExecutor.submit

    def recording_submit(executor, batch):
        draft_chunks.extend(len(entry.known) for entry in batch.entries)
        return submit(executor, batch)

    def run_k1(**more):
        settings = Settings(modes="k1", random_prompt_tokens=prompt_tokens, num_requests=2, max_tokens=6, **more)
        options = flag_sets.options(parsed(*MODELS))
        return list(InProcessBenchmark(settings, options, LAYERWISE).runs())

    [computed] = run_k1(max_concurrency=[2])
    monkeypatch.setattr(DraftExecutor, "submit", recording_submit)
    stored = run_k1(max_concurrency=[1, 2], decode_only=True)
    last_page = (prompt_tokens - 1) % 16 + 1
    # Each run reads the two prompts twice: to store them, and timed. Only the first reading computes them.
    assert 2 * prompt_tokens - 32 <= sum(draft_chunks) <= 2 * prompt_tokens + 6 * (last_page + 1)
    for each in stored:
        assert [one.output for one in each.exchanges] == [one.output for one in computed.exchanges]
        assert (each.counters["prefill_tokens"], each.counters["timed_compilations"]) == (2 * last_page, 0)


def test_a_later_command_takes_the_prompts_from_disk_but_not_for_other_weights(tmp_path, monkeypatch):
    saved, save = [], PromptStore.save
    monkeypatch.setattr(PromptStore, "save", lambda *given, **more: saved.append(given[1]) or save(*given, **more))

    def records_computed(name, *more):
        saved.clear()
        (tmp_path / name).mkdir()
        flags = ["--modes=k1", "--max_concurrency=2", "--decode_only", f"--disk_kv_dir={tmp_path / 'kv'}"]
        report = bench(tmp_path / name, *MODELS, *WORKLOAD, *flags, "--link_gbps=2.5", *more)
        assert (report["prefill_tokens"], report["emulated_link_bytes_per_s"]) == (2, 2.5e9)
        return len(saved), report["runs"][0]["requests"][0]["output_digest"]

    count, output = records_computed("first")
    assert count > 0 and records_computed("second") == (0, output)
    assert records_computed("other", "--random_weights")[0] == count


def test_random_weights_at_a_set_acceptance_rate(tmp_path):
    for name in ("llama", "llama3_rope"):
        (tmp_path / name).mkdir()
        shutil.copy(TINY / name / "config.json", tmp_path / name)
    models = [f"--model={tmp_path / 'llama'}", f"--draft_model={tmp_path / 'llama3_rope'}", "--random_weights"]
    workload = ["--random_prompt_tokens=8", "--max_tokens=100", "--max_concurrency=2"]
    report = bench(tmp_path, *models, *workload, "--modes=k3,k2", "--acceptance_rate=0.7")
    assert report["accept_length"] == pytest.approx(1 + 0.7 + 0.7**2 + 0.7**3, abs=0.3)
    assert report["runs"][1]["accept_length"] == report["accept_length"]
    assert (report["random_weights"], report["acceptance_rate"], report["same_tokens"]) == (True, 0.7, None)
    assert "random" in report["notes"][0] and "0.7" in report["notes"][1]


@pytest.mark.slow
def test_the_mtp_head_takes_the_draft_models_place_also_from_stored_prompts(tmp_path, monkeypatch):
    seen, before_root = [], Windows.before_root
    monkeypatch.setattr(Windows, "before_root", lambda *given: seen.append(before_root(*given)) or seen[-1])
    flags = [f"--model={TINY / 'qwen3_5_moe'}", "--drafter=mtp", "--modes=chain,suffix", "--decode_only"]
    report = bench(tmp_path, *flags, *WORKLOAD, "--num_requests=1", "--device_kv_bytes=2MB")
    assert report["same_tokens"] is True
    assert {(row["prefill_tokens"], row["timed_compilations"]) for row in report["runs"]} == {(1, 0)}
    assert max(history.length for history in seen) > 97 and not any(history.skipped for history in seen)


@pytest.mark.slow
def test_the_steps_beyond_the_paper_from_stored_prompts_over_an_emulated_link(tmp_path):
    flags = ["--modes=k1,packed", "--decode_only", "--link_slowdown=2000", "--max_concurrency=2"]
    report = bench(tmp_path, *MODELS, *WORKLOAD, *flags)
    k1, packed = report["runs"]
    assert report["same_tokens"] and "emulated" in report["notes"][0] and "beforehand" in report["notes"][1]
    assert packed["tokens_per_streamed_gib"] > 2 * k1["tokens_per_streamed_gib"]
    assert k1["peak_draft_copy_bytes"] == 0 < packed["peak_draft_copy_bytes"]
    for row in (k1, packed):
        assert (row["prefill_tokens"], row["timed_compilations"]) == (2, 0)
        link_bound = row["tokens_per_streamed_gib"] * report["emulated_link_bytes_per_s"] / 2**30
        assert 0 < row["throughput_after_first_token"] <= link_bound


@pytest.mark.slow
def test_warm_up_finds_every_bucket_and_the_trace_names_the_steps(tmp_path):
    workload = ["--random_prompt_tokens=47", "--max_tokens=6", "--widths=2", "--residency=offload"]
    report = bench(tmp_path, *MODELS, *workload, f"--trace={tmp_path / 'trace'}", program_set=None)
    assert report["streamed_bytes"] > 0
    assert (report["timed_compilations"], report["cached_tokens"], report["output_tokens"]) == (0, 0, 6)
    (trace,) = (tmp_path / "trace/specstream-all").rglob("perfetto_trace.json.gz")
    names = {event.get("name") for event in json.loads(gzip.decompress(trace.read_bytes()))["traceEvents"]}
    assert names >= {"schedule", "prefill", "propose", "verify", "accept", "commit", "offload"}


def test_a_compilation_in_the_timed_part_is_reported(tmp_path, monkeypatch):
    send = engine_client.EngineClient.send

    def compiling_send(client, exchange):
        monkeypatch.setattr(Program, "compiled", Program.compiled + 1)
        send(client, exchange)

    monkeypatch.setattr(engine_client.EngineClient, "send", compiling_send)
    report = bench(tmp_path, *MODELS, "--random_prompt_tokens=4", "--max_tokens=2", "--modes=k3")
    assert report["timed_compilations"] == 1
    assert "compiled inside the timed part" in report["notes"][0] and "nothing was streamed" in report["notes"][1]


def test_compare_widths(tmp_path, capsys):
    lines = [{"prompt_ids": list(range(start, start + 40)), "max_tokens": 99, "ignore_eos": True} for start in (3, 9)]
    (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, lines)))
    flags = [f"--input={tmp_path / 'in.jsonl'}", "--max_tokens=8", "--widths=1,2", "--residency=offload"]
    compare_widths.main([*MODELS, *SHAPES, *flags], LAYERWISE)
    rows = [line.strip("| ").split(" | ") for line in capsys.readouterr().out.splitlines()[2:]]
    assert [(row[0], row[-1]) for row in rows] == [("1", "2 of 2"), ("2", "2 of 2"), ("dynamic", "2 of 2")]
    assert rows[0][3] == "1.00" and "100.0%" in (rows[0][2], rows[1][2])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (MODELS, "one workload"),
        ([*MODELS, *WORKLOAD, "--modes=k6"], "no mode 'k6'"),
        ([MODELS[0], *WORKLOAD, "--modes=ar,K1"], "k1 speculates"),
        ([MODELS[0], *WORKLOAD, "--modes=triforce"], "triforce speculates"),
        ([MODELS[0], *WORKLOAD, "--modes=k3", "--drafter=mtp"], "no mtp.* tensors"),
        ([MODELS[0], *WORKLOAD, "--modes=serial", "--drafter=mtp"], "in its own process"),
        ([*MODELS, *WORKLOAD, "--modes=k3,k4", "--widths=3"], "widths would have no effect"),
        ([*MODELS, *WORKLOAD, "--modes=ar", "--acceptance_rate=0.5"], "needs a mode that drafts"),
        ([*MODELS, *WORKLOAD, "--acceptance_rate=80"], "at most 1"),
        ([*MODELS, *WORKLOAD, "--max_concurrency=2,0"], "max_concurrency must be"),
        ([*MODELS, "--random_prompt_tokens=1000"], "maximum context length is 1024"),
        (
            [*MODELS, "--random_prompt_tokens=700", "--modes=k5,sd"],
            "In the mode sd: The random prompts, line 1: The request needs 956",
        ),
        ([*MODELS, *WORKLOAD, "--link_gbps=1", "--link_slowdown=60"], "Leave out one"),
        ([*MODELS, *WORKLOAD, "--disk_kv_dir=unused"], "Add decode_only"),
        ([*MODELS, *WORKLOAD, f"--output={__file__}"], "exists"),
        ([*MODELS, *WORKLOAD, f"--output={TINY}/absent/report.json"], "not a folder"),
        ([*MODELS, *WORKLOAD, f"--plot={TINY}/plot.txt"], "End its name in"),
        ([*MODELS, *WORKLOAD, f"--trace={__file__}"], "another --trace"),
    ],
)
def test_bad_input_is_refused_before_any_weights_load(arguments, message, monkeypatch, capsys):
    monkeypatch.setattr(in_process, "load_weights", lambda *_: pytest.fail("the weights were loaded"))
    assert run(["bench", *SHAPES, *arguments]) == 2
    assert message in capsys.readouterr().err


def test_help_does_not_import_jax():
    code = "import sys; from launch.main import run; sys.exit(run(['bench', '--help']) or 'jax' in sys.modules)"
    done = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0 and "--modes" in done.stdout
