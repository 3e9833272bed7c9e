import dataclasses
import json
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import jax
import numpy as np
import pytest

from checkpoints_convert import open_checkpoint
from launch.main import run
from offload import HostCopy, KVCache, KVStore, Refresh, Staging
from pallas_kernels.runtime import Devices
from scripts.gpu_parts import configs
from specstream_jax import SamplingParams
from specstream_jax.core.options import Options
from specstream_jax.core.request import Request
from specstream_jax.engine.scheduler import Scheduler
from specstream_jax.engine.warm_up import planned_programs
from specstream_jax.models import load_weights, weight_bytes
from specstream_jax.planning.hardware import GPUS, choose_gpu
from specstream_jax.planning.planner import predict

GIB = 2**30
ROOT = Path(__file__).parents[3]
TINY = ROOT / "tests/data/tiny/qwen3"
SMALL = {"model": TINY, "chunk_tokens": 64, "tail_tokens": 32, "device_kv_bytes": "2MiB", "host_kv_bytes": "1MiB"}
PAIRS = {"qwen3": ("Qwen3-32B", "Qwen3-0.6B"), "internlm": ("internlm2_5-20b-chat", "internlm2_5-1_8b-chat")}


def papers_machine(test_data, pair, **options):
    model, draft = (test_data / "models/configs" / name for name in PAIRS[pair])
    both = Options(model=model, draft_model=draft, tensor_parallel=2, host_kv_bytes="120GB", **options)
    return predict(both, GPUS["a800"], 32768)


def cache_without_arrays(plan):
    store = SimpleNamespace(layout=plan.target.layout, pool_pages=plan.target.pool_pages, copy_shape=plan.target.copy)
    store.state = None
    store.copy_to_host = lambda *_: HostCopy(())
    store.add_to_copy = lambda *_: None
    return KVCache(store, plan.tiering)


def after_fitting_the_copy(plan, requests, tokens):
    """Of the engine's own cache: the chunks in host memory, and the draft copy's share of their bytes."""
    cache = cache_without_arrays(plan)
    for number in range(requests):
        history = cache.open(cache.keys_for([number] * tokens))
        for step in np.diff([*range(0, tokens - 1, 64), tokens - 1]).tolist():
            assert cache.reserve(history, step)
            cache.grow(history, step)
            cache.placement.offload_ahead(spare_pages=0)
    cache.placement.copy_pays = lambda histories: True
    cache.placement.fit_copy(cache.histories, requests * (cache.layout.pages_for(plan.limits.max_width) + 1))
    chunks = sum(len(history.offloaded_chunks()) for history in cache.histories)
    return chunks, len(cache.draft_copy.pages) / (chunks * cache.layout.chunk_pages)


def planned(capsys, *flags):
    assert run(["plan", *map(str, flags), "--json"]) == 0
    return json.loads(capsys.readouterr().out)


@pytest.fixture
def awq(tmp_path):
    """The flagfile of Qwen3-32B-AWQ, on a config at hand."""
    return (
        f"--flagfile={ROOT}/launch/qwen3_32b_awq_128k.flags",
        f"--model={configs.write(configs.QWEN3_32B_AWQ, tmp_path)}",
    )


# The paper measures at a few concurrencies, so offloading began after the one before that which it names.
@pytest.mark.parametrize(
    ("pair", "pool", "resident", "offloading"), [("qwen3", 40.5, 4, 8), ("internlm", 52.15, 8, 16)]
)
def test_figure_6(test_data, pair, pool, resident, offloading):
    ours = papers_machine(test_data, pair).memory
    assert 0 < pool - ours.device_kv_bytes / GIB < 3  # ours is 90% of the card, less working space
    theirs = papers_machine(test_data, pair, device_kv_bytes=f"{pool}GiB", gpu_memory_utilization=0.95)
    assert theirs.memory.device_kv_bytes / GIB == pytest.approx(pool, abs=0.01)
    assert resident < theirs.first_offloading <= offloading


def test_bounds_agree_with_arithmetic_on_published_sizes(test_data):
    model = test_data / "models/configs/Qwen3-32B"
    options = Options(model=model, tensor_parallel=2, residency="offload", drafter="none")
    packed, options = predict(options, GPUS["a800"], 32768), dataclasses.replace(options, pack_history=False)
    long, short = (predict(options, GPUS["a800"], tokens) for tokens in (32768, 2048))
    # 15 offloaded chunks at 128 KiB a token and GPU; 31.2 billion parameters besides the embeddings.
    assert (
        long.decoding(1).link_bound == long.decoding(4).link_bound == pytest.approx(31.5e9 / (15 * 2048 * 128 * 1024))
    )
    assert packed.decoding(1).link_bound / long.decoding(1).link_bound == pytest.approx(16 / 12.2, rel=0.01)
    assert short.decoding(1).gpu_bound == pytest.approx(1935e9 / (31.2e9 + 2048 * 128 * 1024), rel=0.01)
    attention = 4 * 64 * 64 * 128 * 32768**2 / 2
    assert long.first_token_seconds == pytest.approx((2 * 31.2e9 * 32768 + attention) / (2 * 312e12), rel=0.01)
    # On a slow link the 16 prefill chunks wait for 0, 0, 1, ... 14 chunks.
    slow = predict(options, choose_gpu("a800", link=0.1), 32768)
    assert slow.first_token_seconds == pytest.approx(105 * 2048 * 128 * 1024 / 0.1e9, rel=0.01)


def test_a_mixture_of_experts_reads_only_those_it_uses(test_data):
    prediction = predict(Options(model=test_data / "models/configs/Qwen3-30B-A3B"), GPUS["h100"], 1)
    active = 3.3e9 - 2 * 151936 * 2048  # as published, less the embeddings
    assert prediction.decoding(1).gpu_bound == pytest.approx(3350e9 / (2 * active), rel=0.03)


@pytest.mark.parametrize("devices", [1, 2])
def test_predicted_bytes_are_those_that_the_engine_allocates(devices):
    options = Options(**SMALL | {"device_kv_bytes": "4MiB"}, draft_model=TINY, tensor_parallel=devices)
    plan, checkpoint = predict(options, GPUS["a800"]).memory, open_checkpoint(TINY)

    def held(arrays):
        return sum(array.addressable_shards[0].data.nbytes for array in jax.tree.leaves(arrays))

    kv_bytes = 0
    for shape in (plan.target, plan.draft):  # the GPU's shapes, on CPU devices
        model = dataclasses.replace(shape.model, devices=Devices.first(devices))
        weights = load_weights(model, checkpoint, "the model")
        assert held(weights) == weight_bytes(shape.model)
        layout = model.kv_layout(64)
        copy = shape.copy and dataclasses.replace(shape.copy, layout=layout)
        refresh = copy and Refresh(copy, model.group, 1, loops=True)
        store = KVStore(layout, shape.pool_pages, shape.frontier_pages, refresh=refresh)
        staging = Staging(layout, shape.staging_slots)
        kv_bytes += held([store.pool, store.frontier, store.tables, staging.current, staging.spare])
    assert plan.target.offloading.behind
    kv_bytes += plan.target.layout.offloaded_bytes  # a chunk that is leaving, which exists only as it crosses
    assert kv_bytes == plan.device_kv_bytes > 3.9 * 2**20


@pytest.mark.parametrize("residency", ["gpu_first", "offload"])
@pytest.mark.parametrize(("tokens", "device"), [(40, "2MiB"), (500, "2MiB"), (500, "3MiB"), (1000, "4MiB")])
def test_requests_and_offloading_are_those_of_the_scheduler(residency, tokens, device):
    prediction = predict(Options(**SMALL | {"device_kv_bytes": device}, residency=residency), GPUS["a800"], tokens)
    plan = prediction.memory
    cache = cache_without_arrays(plan)
    scheduler = Scheduler(cache, plan.limits, plan.target.program_set)
    for number in range(plan.limits.max_requests):
        scheduler.add(Request([number] * tokens, SamplingParams(), tokens))
    scheduler.admit()
    assert len(scheduler.running) == prediction.most_requests < plan.limits.max_requests

    streamed = []
    for request in scheduler.running:
        assert cache.reserve(scheduler.history(request), tokens)
        cache.grow(scheduler.history(request), tokens)
        cache.placement.offload_ahead(spare_pages=0)
        streamed.append(cache.chunks.host_bytes)
    assert streamed == [prediction.host_bytes(requests + 1) for requests in range(len(streamed))]
    assert prediction.first_offloading == next((place for place, size in enumerate(streamed, 1) if size), None)


@pytest.mark.parametrize("residency", ["gpu_first", "offload"])
def test_the_draft_copy_is_as_large_as_the_engine_makes_it(tmp_path, residency):
    model = configs.write(configs.QWEN3_8B, tmp_path)
    options = Options(model=model, drafter="self", residency=residency, device_kv_bytes="2GiB")
    whole = predict(options, GPUS["rtx4090"]).self_drafting_tokens
    shares = []
    for requests, tokens in ((1, whole), (1, whole + 64), (1, 40000), (2, 40000)):
        prediction = predict(options, GPUS["rtx4090"], tokens)
        decoding = prediction.decoding(requests)
        chunks, share = after_fitting_the_copy(prediction.memory, requests, tokens)
        assert decoding.copy_share == share
        assert decoding.streamed_bytes == chunks * prediction.memory.target.layout.offloaded_bytes
        shares.append(share)
    assert 0 < shares[-1] < shares[-2] < 0.28
    if residency == "offload":  # otherwise some resident history may be worth more than the copy's last pages
        assert shares[1] < 8 / 28 <= shares[0]


def test_a_smaller_copy_is_predicted_to_be_slower(awq, capsys):
    flags = [*awq, "--gpu=rtx4090", "--request_tokens=131072"]
    rows = [planned(capsys, *flags, f"--draft_copy_share={share}")["decoding"][0] for share in (0, 0.02, 0.05)]
    assert [row["copy_share"] for row in rows] == [None, pytest.approx(0.02, rel=0.03), pytest.approx(0.05, rel=0.03)]
    assert rows[0]["predicted"] < rows[1]["predicted"] < rows[2]["predicted"]
    assert all(row["predicted"] <= min(row["link_bound"], row["gpu_bound"]) for row in rows)


@pytest.mark.parametrize("drafter", ["self", "auto"])
def test_an_accept_length_of_self_drafting_holds_only_with_a_copy(awq, capsys, drafter):
    flags = [*awq, "--gpu=rtx4090", f"--drafter={drafter}", "--accept_length=30"]
    for tokens, expected in ((1000, 1), (100_000, 30)):
        alone = planned(capsys, *flags, f"--request_tokens={tokens}")["decoding"][0]
        assert alone["accept_length"] == expected
        assert alone["gpu_bound"] < 1008e9 / 16e9  # every token takes a pass, drafted or not
    assert alone["link_bound"] == pytest.approx(30 * 31.5e9 / alone["streamed_bytes"])


@pytest.mark.parametrize("card", ["--gpu=rtx4090", "--gpu=rtx3090", "--gpu=rtx5090", "--gpu=l4"])
def test_qwen3_32b_awq_fits_one_small_card_at_128k(awq, capsys, card):
    figures = planned(capsys, *awq, *card.split(), "--request_tokens=131072")
    memory = figures["memory"]
    assert figures["specstream_plan"] == 1 and memory["longest_context"] == 131072
    table = 151936 * 5120 * 2
    assert memory["host_embedding_bytes"] == table
    # 31.2 billion weights in the layers, with a scale and a zero point for each 128, and the head.
    assert memory["weight_bytes"] - table == pytest.approx(31.2e9 * (4 + 24 / 128) / 8, rel=0.02)
    assert memory["host_kv_bytes"] + table < 40 * GIB


def test_quantised_weights_are_read_sooner(awq, capsys):
    figures = planned(capsys, *awq, "--gpu=rtx4090", "--request_tokens=1")
    layers = figures["memory"]["weight_bytes"] - figures["memory"]["host_embedding_bytes"]  # the head is as large
    assert figures["decoding"][0]["gpu_bound"] == pytest.approx(1008e9 / layers, rel=0.001)


def test_a_pool_that_is_too_small_to_offload_is_named(awq, capsys):
    small = [*awq, "--gpu=l4", "--device_kv_bytes=1.5GiB"]
    assert run(["plan", *small]) == 0
    assert "set by a pool too small to offload from" in capsys.readouterr().out
    assert run(["plan", *small, "--request_tokens=9000"]) == 2
    assert "gpu_memory_utilization" in capsys.readouterr().err


@pytest.mark.parametrize("packing", ["--pack_history", "--nopack_history"])
def test_token_counts_and_requests_at_once_agree(tmp_path, capsys, packing):
    flags = [configs.write(configs.QWEN3_8B, tmp_path), "--gpu=rtx4090", packing]
    assert planned(capsys, *flags)["requests"]["most_set_by"] == "tails"
    figures = planned(capsys, *flags, "--host_kv_bytes=32GiB")
    memory = figures["memory"]
    assert figures["requests"]["most"] == (memory["device_tokens"] + memory["host_tokens"]) // 32768
    gain = 16 / 12.2 if packing == "--pack_history" else 1
    assert memory["host_tokens"] / memory["host_tokens_unpacked"] == pytest.approx(gain, rel=0.01)


def test_the_command_needs_only_a_config(tmp_path, capsys):
    shutil.copy(TINY / "config.json", tmp_path)
    card = ["--gpu_memory=24GiB", "--gpu_bandwidth=1000", "--gpu_tflops=165", "--link=pcie4", "--nopack_history"]
    card.append("--accept_length=1")
    assert run(["plan", str(tmp_path), *card, "--tensor_parallel=8", "--residency=offload", "--chunk_tokens=64"]) == 0
    printed = " ".join(capsys.readouterr().out.split())
    assert printed.startswith("A prediction") and "8 x GPU: 24.0 GiB, 1000 GB/s, 165 TFLOP/s" in printed
    assert "1,024 tokens, set by max_context" in printed and "Offloading starts with request 1" in printed
    assert f"1 - 1.0 112.0 KiB {31.5e9 / (112 * 1024):,.1f}" in printed  # 7 chunks of 64 tokens, at 256 bytes


@pytest.mark.parametrize(("draft", "most"), [(None, 35), (configs.QWEN3_06B, 55)], ids=["alone", "with a draft"])
def test_the_command_counts_the_programs(tmp_path, capsys, draft, most):
    model = configs.write(configs.QWEN3_8B, tmp_path / "model")
    draft_model = draft and configs.write(draft, tmp_path / "draft")
    flags = [f"--draft_model={draft_model}"] if draft else []
    assert run(["plan", str(model), "--gpu=h100", *flags]) == 0
    programs = planned_programs(predict(Options(model=model, draft_model=draft_model), GPUS["h100"]).memory)
    printed = " ".join(capsys.readouterr().out.split())
    assert f"Programs to compile To start {len(programs.resident)}, " in printed
    assert f"In all {len(programs.all)} " in printed
    assert len(programs.resident) < len(programs.all) <= most


def test_the_command_starts_no_device():
    code = (
        "import sys; from launch.main import run; from specstream_jax.engine.runtime import jax_has_started; "
        f"sys.exit(run(['plan', {str(TINY)!r}, '--gpu=h100']) or jax_has_started())"
    )
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=True)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "No GPU was given"),
        ("--gpu=t4 --gpu_memory=16GiB", "'t4' is not in the table"),
        ("--gpu=H100 --link=fast", "link must be one of pcie3"),
        ("--gpu=h100 --gpu_tflops=0", "gpu_tflops must be"),
        ("--gpu=h100 --gpu_memory=100MB", "leave no room for KV"),
        ("--gpu=h100 --request_tokens=2000", "past the longest context, 1024"),
        ("--gpu=h100 --accept_length=3 --drafter=none", "choose a drafter"),
    ],
)
def test_bad_input(flags, message, capsys):
    assert run(["plan", str(TINY), *flags.split()]) == 2 and message in capsys.readouterr().err


def test_a_request_on_disk(test_data, capsys):
    model = test_data / "models/configs/Qwen3-32B"
    flags = ["--gpu=h100", "--tensor_parallel=2", "--nopack_history", "--disk_kv_dir=kv", "--disk_kv_bytes=20GiB"]
    assert run(["plan", str(model), *flags, "--disk_bandwidth=2"]) == 0
    text = capsys.readouterr().out
    size = 32768 * 64 * 2 * 8 * 128 * 2  # tokens, layers, K and V, heads, their size, bytes
    assert f"{size / GIB} GiB; disk_kv_bytes holds 2 whole" in text
    assert f"at least {size / 2e9:.3g} s at 2 GB/s" in text
    assert run(["plan", str(model), "--gpu=h100", "--disk_bandwidth=0"]) == 2
