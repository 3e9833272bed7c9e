"""A real model with a draft writes JSON that fits a schema."""

import json

import jsonschema
import pytest

from tests.specstream_jax.serving.servers import FORMAT, SCHEMA, serving


@pytest.mark.slow
def test_smollm2_with_a_draft_writes_valid_json(test_data, tmp_path):
    model = "HuggingFaceTB/SmolLM2-135M-Instruct"
    flags = {"draft_model": model, "widths": 4, "max_context": 128, "device_kv_bytes": "10MiB", "host_kv_bytes": 0}
    with serving(model, tmp_path, {"XLA_FLAGS": ""}, **flags) as server:
        messages = [{"role": "user", "content": "Describe the capital of France, in JSON."}]
        call = {"model": "m", "messages": messages, "temperature": 0, "response_format": FORMAT}
        answer = json.loads(server.client.chat.completions.create(**call).choices[0].message.content)
        jsonschema.validate(answer, SCHEMA)
        assert answer["city"] == "Paris"
        assert server.metric("vllm:spec_decode_num_accepted_tokens_total") > 5
