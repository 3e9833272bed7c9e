"""A real model on a real long prompt, through the command line, against transformers' recorded tokens."""

import json
import os
import subprocess
import sys

import pytest

from tests import tiny


@pytest.mark.slow
def test_smollm2_with_a_draft_and_offloading_gives_transformers_tokens(test_data, tmp_path):
    expected = json.loads((tiny.TINY.parent / "smollm2_360m_long.json").read_text())
    requests = map(json.loads, (test_data / "workloads" / "long.jsonl").read_text().splitlines())
    request = next(request for request in requests if request["id"] == expected["id"])
    (tmp_path / "in").write_text(json.dumps(request | {"max_tokens": len(expected["greedy_ids"])}))
    flags = {
        "model": "HuggingFaceTB/SmolLM2-360M-Instruct",
        "draft_model": "HuggingFaceTB/SmolLM2-135M-Instruct",
        "dtype": "float32",
        "residency": "offload",
        "tail_tokens": 256,
        "chunk_tokens": 256,
        "widths": 4,
        "input": tmp_path / "in",
        "output": tmp_path / "out",
    }
    command = [sys.executable, "-m", "launch", "generate", *(f"--{name}={value}" for name, value in flags.items())]
    done = subprocess.run(command, env=os.environ | {"XLA_FLAGS": ""}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert json.loads((tmp_path / "out").read_text())["token_ids"] == expected["greedy_ids"]
    assert "GiB streamed" in done.stderr
    assert "accept length 1.0" not in done.stderr
