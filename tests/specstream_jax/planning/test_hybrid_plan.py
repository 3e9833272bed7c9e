"""The budgets of models with recurrent layers, against arithmetic on their published sizes."""

import json
from pathlib import Path

import pytest

from launch.main import run
from scripts.gpu_parts import configs
from specstream_jax.core.options import Options
from specstream_jax.planning.hardware import GPUS
from specstream_jax.planning.planner import predict

MIB = 2**20
GIB = 2**30
FLAGFILE = f"--flagfile={Path(__file__).parents[3]}/launch/qwen3_6_27b_int4_256k.flags"
STATE = 48 * (48 * 128 * 128 * 4 + 3 * 10240 * 2)  # of the 27B: 48 layers' matrices, and their convolutions' inputs
TOKEN = 16 * 2 * 4 * 256 * 2  # of its KV


@pytest.fixture
def model(tmp_path):
    return configs.write(configs.QWEN3_6_27B, tmp_path)


def planned(capsys, *flags):
    assert run(["plan", *map(str, flags), "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def on_a_4090(model, **options):
    return predict(Options(model=model, quantization="int4", **options), GPUS["rtx4090"], 1000)


def test_the_27b_in_4_bits_fits_an_rtx_4090_at_its_whole_context(model, capsys):
    flags = [FLAGFILE, f"--model={model}", "--gpu=rtx4090", "--request_tokens=262144"]
    figures = planned(capsys, *flags)
    memory = figures["memory"]
    state = figures["state"]
    assert memory["longest_context"] == 262144
    assert memory["weight_bytes"] + memory["device_kv_bytes"] < 0.95 * 24564 * MIB - GIB
    assert memory["mtp_head_bytes"] and memory["draft_tokens"]
    assert (state["slots"], state["request_bytes"]) == (4, STATE)
    assert memory["device_tokens"] * TOKEN + state["device_bytes"] < memory["device_kv_bytes"]
    assert memory["host_kv_bytes"] == memory["host_tokens_unpacked"] * TOKEN
    assert state["snapshot_bytes"] == state["snapshots"] * STATE >= 12 * STATE
    assert 19.8 * GIB < memory["host_kv_bytes"] + state["snapshot_bytes"] <= 20 * GIB

    assert run(["plan", *flags]) == 0
    printed = capsys.readouterr().out
    assert "4 x 146.8 MiB for requests" in printed and "MTP head" in printed


def test_by_default_states_leave_most_of_the_budget_to_kv(model):
    prediction = on_a_4090(model, device_kv_bytes="4GiB")
    assert prediction.most_requests == GIB // STATE == prediction.memory.target.state.slots
    assert prediction.requests_limit == "state"
    assert 3.9 * GIB < prediction.memory.device_kv_bytes <= 4 * GIB
    assert predict(Options(model=model), GPUS["h200"], 1000).most_requests == 64


def test_a_given_number_of_requests_is_kept_or_refused(model):
    assert on_a_4090(model, device_kv_bytes="4GiB", max_num_seqs=16).memory.target.state.slots == 16
    with pytest.raises(ValueError, match=r"recurrent state \(64 x 146.8 MiB\).* lower max_num_seqs"):
        on_a_4090(model, max_num_seqs=64)


@pytest.mark.parametrize(
    ("options", "snapshots"),
    [
        ({"host_kv_bytes": "64GiB"}, 16 * GIB // STATE),
        ({"host_kv_bytes": "18GiB"}, 2 * GIB // STATE),  # what one request of 262,144 tokens leaves
        ({"host_kv_bytes": "16GiB"}, GIB // STATE),
        ({"host_kv_bytes": "1GiB"}, 2),
        ({"host_kv_bytes": 0}, 0),
        ({"prefix_cache": False}, 0),
    ],
)
def test_snapshots_come_out_of_the_hosts_budget(model, options, snapshots):
    prediction = on_a_4090(model, **options)
    memory = prediction.memory
    assert memory.tiering.snapshots == snapshots
    if (budget := prediction.options.host_kv_bytes) is not None:
        assert 0 <= budget - memory.host_kv_bytes - snapshots * STATE < 2048 * TOKEN


def test_a_hybrid_draft_has_slots_and_snapshots_of_its_own(model):
    memory = predict(Options(model=model, draft_model=model, tensor_parallel=2), GPUS["h200"]).memory
    assert memory.draft.state.slots == memory.target.state.slots == memory.limits.max_requests
    assert memory.host_snapshot_bytes == 2 * STATE * memory.draft_tiering.snapshots > 0


def test_the_bounds_count_the_state_and_only_attentions_kv(model):
    options = Options(model=model, drafter="none")
    layers = 26.9e9 - 2 * 248320 * 5120  # the parameters as published, less the embeddings
    read = 2 * layers + 8 * (32768 * TOKEN + 2 * STATE)
    assert predict(options, GPUS["h200"], 32768).decoding(8).gpu_bound == pytest.approx(8 * 4800e9 / read, rel=0.005)
    attention = 4 * 16 * 24 * 256 * 32768**2 / 2
    prefill = (2 * layers * 32768 + attention) / 989e12
    assert predict(options, GPUS["h200"], 32768).first_token_seconds == pytest.approx(prefill, rel=0.01)


@pytest.mark.parametrize(
    ("name", "devices", "token_kib", "state_mib"),
    [
        ("Qwen3.5-0.8B", 1, 12, 18.6),
        ("Qwen3.5-35B-A3B", 1, 20, 61.4),
        ("Qwen3-Next-80B-A3B", 2, 24, 73.7),
        ("Qwen3.8-2.4T-A95B-FP8", 4, 92, 560.1),
    ],
)
def test_real_configs(test_data, capsys, name, devices, token_kib, state_mib):
    card = ["--gpu=h200", "--gpu_memory=1000GiB", f"--tensor_parallel={devices}"]
    figures = planned(capsys, test_data / "configs" / name, *card)
    memory = figures["memory"]
    assert memory["host_kv_bytes"] / memory["host_tokens_unpacked"] == token_kib * 1024
    assert devices * figures["state"]["request_bytes"] / MIB == pytest.approx(state_mib, abs=0.1)
