"""The disk tier as an operator sees it: its figures, and which client finds what after a restart."""

import pytest
from prometheus_client.parser import text_string_to_metric_families

from specstream_jax import SamplingParams
from specstream_jax.serving.metrics import Metrics
from tests import tiny
from tests.specstream_jax.serving.servers import KEY, OTHER_KEY, SMALL, serving

PROMPT = tiny.random_prompt(100)


def test_an_unloaded_llm_comes_back_with_its_kv_and_counts_it(tmp_path):
    options = tiny.ALONE | {"disk_kv_dir": tmp_path, "disk_kv_bytes": "8MiB"}
    params = SamplingParams(temperature=0, max_tokens=2)
    with tiny.load(tiny.TINY / "qwen3", tiny.few_buckets(), **options) as llm:
        (cold,) = llm.generate(PROMPT, params)
        llm._llm_engine.unload()
        metrics = Metrics(llm._llm_engine, "m")
        (restored,) = llm.generate(PROMPT, params)
        assert (restored.token_ids, restored.cached_tokens) == (cold.token_ids, 96)

        stats = llm.stats()
        kv_bytes = 96 * llm._llm_engine.plan.target.layout.token_bytes
        assert (stats.disk_restored_tokens, stats.disk_read_bytes, stats.disk_written_bytes) == (96, kv_bytes, 0)
        assert kv_bytes < stats.disk_kv_used_bytes < stats.disk_kv_capacity_bytes == 8 << 20
        assert "disk_read_bytes" in str(stats)
        families = text_string_to_metric_families(metrics.exposition().decode())
        samples = {sample.name: sample.value for family in families for sample in family.samples}
        assert samples["specstream:disk_restored_tokens_total"] == 96
        assert samples["specstream:disk_read_bytes_total"] == kv_bytes

        llm.reset_stats()
        assert (llm.stats().disk_read_bytes, llm.stats().disk_kv_used_bytes) == (0, stats.disk_kv_used_bytes)


@pytest.mark.slow
def test_clients_stay_apart_across_a_restart_with_other_keys(talking_model, tmp_path):
    flags = SMALL | {"disk_kv_dir": tmp_path / "kv", "drafter": "none", "host_kv_bytes": 0}
    with serving(talking_model, tmp_path, **flags) as server:
        assert server.cached_tokens(PROMPT, user="ann") == 0
        server.process.terminate()
        assert server.process.wait(60) == 0
    keys = {"SPECSTREAM_API_KEYS": f"a-new-key,{OTHER_KEY},{KEY}"}  # the new one has the first one's place
    with serving(talking_model, tmp_path, keys, **flags) as server:
        assert server.cached_tokens(PROMPT, "a-new-key", user="ann") == 0
        assert server.cached_tokens(PROMPT, OTHER_KEY, user="ann") == 0
        assert server.cached_tokens(PROMPT, user="bob") == 0
        assert server.cached_tokens(PROMPT, user="ann", cache_salt="s") == 0
        assert server.cached_tokens(PROMPT, user="ann") == 96
