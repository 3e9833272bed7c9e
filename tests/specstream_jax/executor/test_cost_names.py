"""A cost table is found by a digest of its machine and model, which must outlast the config's growth."""

from dataclasses import replace
from types import SimpleNamespace

import pytest

from checkpoints_convert import Experts, ModelConfig, Rope, Scheme, Schemes
from specstream_jax.executor.costs import LinkCost, remembered

DENSE = ModelConfig("qwen3", 256, 64, 128, 1, 4, 2, 16, 1e-6, Rope(1e6), 512, "float32")
SCHEMES = Schemes.of({}, [{"down": Scheme.symmetric(4, 32, "float16")}])
QUANTISED_EXPERTS = replace(DENSE, experts=Experts(4, 2, True), schemes=SCHEMES)


@pytest.mark.parametrize(
    ("config", "name"),  # as written before there were hybrid models
    [(DENSE, "d3bb0bfd6aafa8fb"), (QUANTISED_EXPERTS, "ede93c1696038729")],
)
def test_a_stored_table_serves_its_model_and_no_other(tmp_path, monkeypatch, config, name):
    monkeypatch.setattr("platform.machine", lambda: "x86_64")
    monkeypatch.setattr("os.cpu_count", lambda: 2)
    (tmp_path / f"LinkCost-v1-{name}.json").write_text('{"seconds":1.0}')

    def seconds(config):
        devices = SimpleNamespace(mesh=SimpleNamespace(devices=[SimpleNamespace(device_kind="cpu")]), count=1)
        model = SimpleNamespace(devices=devices, config=config, dtype="float32")
        layout = SimpleNamespace(chunk_tokens=16, packs=False)
        shape = SimpleNamespace(model=model, backend="xla", program_set=(), layout=layout)
        return remembered(tmp_path, shape, LinkCost, measure=lambda: LinkCost(2.0)).seconds

    assert seconds(config) == 1
    assert seconds(replace(config, gated_attention=True)) == 2
    assert seconds(replace(config, experts=Experts(4, 2, True, shared_size=32))) == 2
