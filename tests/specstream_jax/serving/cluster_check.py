"""Two replicas on a local Ray cluster. `make test-cluster` runs this file; by its name, `make test` does not."""

import itertools
import os
import re
import socket
import tempfile
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import anthropic
import openai
import psutil
import pytest

from specstream_jax.serving.clients import KEY_ID, key_id
from tests import tiny
from tests.specstream_jax.serving.servers import (
    HI,
    KEY,
    LEGACY_COMPLETIONS,
    OTHER_KEY,
    ROOT,
    SMALL,
    Endpoint,
    eventually,
    gather,
)

pytestmark = [LEGACY_COMPLETIONS, pytest.mark.filterwarnings("ignore::DeprecationWarning:ray")]

LONG = {"model": "m", "max_tokens": None, "stream": True, "extra_body": {"ignore_eos": True}}


@pytest.fixture(scope="module")
def cluster(talking_model, tmp_path_factory):
    environment = {
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system, this takes loopback as the node's address
        "RAY_USAGE_STATS_ENABLED": "0",
        "SPECSTREAM_API_KEY": KEY,
        "SPECSTREAM_API_KEYS": OTHER_KEY,
        "PYTHONPATH": str(ROOT),
    }
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    # Ray's sockets need a shorter path than pytest's folders have.
    with mock.patch.dict(os.environ, environment), tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        import ray
        from ray import serve

        from specstream_jax.serving.cluster import build

        # Even with no dashboard and no usage statistics, Ray's API server asks the clouds' metadata addresses
        # where it runs. There is no switch for that, and nothing here needs that process.
        with mock.patch("ray._private.node.Node.start_api_server"):
            ray.init(
                "local",
                num_cpus=4,
                include_dashboard=False,
                object_store_memory=100 << 20,
                _temp_dir=folder,
                runtime_env={"worker_process_setup_hook": "tests.specstream_jax.serving.ray_loopback.set_up_worker"},
            )
        try:
            serve.start(http_options={"host": "127.0.0.1", "port": port})
            arguments = SMALL | {"model": talking_model, "served_model_name": "m", "host_kv_bytes": "64MiB"}
            arguments |= {"replicas": 2, "gpus_per_replica": 0, "max_num_seqs": 2, "max_queued_requests": 1}
            arguments |= {"residency": "offload", "disk_kv_dir": tmp_path_factory.mktemp("kv")}
            serve.run(build({name: str(value) for name, value in arguments.items()}))
            yield Endpoint(f"http://127.0.0.1:{port}")
        finally:
            serve.shutdown()
            ray.shutdown()


def ask(cluster, document, question=0):
    """The replica that answered, and how many tokens it had already."""
    prompt = tiny.random_prompt(200, document) + tiny.random_prompt(9, question)
    response = cluster.client.completions.with_raw_response.create(model="m", prompt=prompt, max_tokens=2)
    return response.headers["x-specstream-replica"], response.parse().usage.prompt_tokens_details.cached_tokens


def test_the_cluster_stays_on_loopback(cluster):
    ours = {child.pid for child in psutil.Process().children(recursive=True)}
    hosts = {each.laddr.ip for each in psutil.net_connections() if each.pid in ours and each.status == "LISTEN"}
    assert {host.removeprefix("::ffff:") for host in hosts} == {"127.0.0.1"}


def test_the_cluster_serves_the_client(cluster):
    call = {"model": "m", "messages": HI, "seed": 3, "max_tokens": 12}
    (streamed,) = gather(cluster.client.chat.completions.create(**call, stream=True))
    assert streamed["content"] == cluster.client.chat.completions.create(**call).choices[0].message.content != ""
    with pytest.raises(openai.BadRequestError, match="temperature"):
        cluster.client.chat.completions.create(**call, temperature=-1)
    assert [cluster.call(path, key="wrong")[0] for path in ("/v1/models", "/health")] == [401, 200]
    assert len({sample.labels["replica"] for sample in cluster.samples()}) == 2


def test_the_gateway_logs_each_request(cluster, capfd):
    ask(cluster, 50)
    cluster.call("/v1/completions", {}, key="wrong")
    shown = []

    def logged():
        shown.extend(capfd.readouterr())
        lines = (r"POST /v1/completions 200 .*prompt 209", "POST /v1/completions 401")
        return all(re.search(line, "".join(shown)) for line in lines)

    assert eventually(logged, 20)


def test_a_repeated_document_finds_its_replica(cluster):
    homes = [ask(cluster, document)[0] for document in range(20)]
    assert len(set(homes)) == 2
    for document, home in enumerate(homes):
        replica, cached = ask(cluster, document, question=1)
        assert replica == home and cached >= 128


def test_an_agents_next_turn_finds_its_replica(cluster):
    client = anthropic.Anthropic(base_url=cluster.url, api_key=KEY, max_retries=0, timeout=120)

    def message(turn, history):
        system = f"x-anthropic-billing-header: cch={turn};\nBe brief."
        raw = client.messages.with_raw_response.create(model="m", max_tokens=1, system=system, messages=history)
        return raw.headers["x-specstream-replica"], raw.parse().usage.cache_read_input_tokens

    def response(turn, history):
        call = {"model": "m", "max_output_tokens": 16, "instructions": "Be short.", "input": history}
        raw = cluster.client.responses.with_raw_response.create(**call)
        return raw.headers["x-specstream-replica"], raw.parse().usage.input_tokens_details.cached_tokens

    for send, session in itertools.product((message, response), range(5)):
        history = [{"role": "user", "content": f"Task {session}. " * 14}]
        home, _ = send(0, history)
        history += [{"role": "assistant", "content": "Yes."}, {"role": "user", "content": "A long file. " * 30}]
        replica, cached = send(1, history)
        assert replica == home and cached >= 96
    with pytest.raises(anthropic.AuthenticationError) as refused:
        client.with_options(api_key="wrong").messages.count_tokens(model="m", messages=HI)
    assert refused.value.body["type"] == "error"
    assert client.messages.count_tokens(model="m", messages=HI).input_tokens > 0
    with client.messages.stream(model="m", max_tokens=4, messages=HI) as events:
        assert events.get_final_message().usage.output_tokens > 0


def test_clients_are_kept_apart_whatever_headers_they_send(cluster):
    prompt = tiny.random_prompt(200, 99)
    assert [cluster.cached_tokens(prompt) > 0 for _ in range(2)] == [False, True]
    # Of so many, some reach the replica that holds the prompt.
    assert not any(cluster.cached_tokens(prompt, user=str(user)) for user in range(8))
    for document in range(100, 108):
        prompt = tiny.random_prompt(200, document)
        cluster.cached_tokens(prompt)
        answer = cluster.client.with_options(api_key=OTHER_KEY).completions.create(
            model="m", prompt=prompt, max_tokens=1, extra_headers={KEY_ID: key_id(KEY.encode())}
        )
        assert answer.usage.prompt_tokens_details.cached_tokens == 0


def test_a_large_response_and_a_refused_body_pass_the_gateway(cluster):
    call = {"model": "m", "messages": HI, "max_tokens": 100, "logprobs": True, "top_logprobs": 20}
    (choice,) = cluster.client.chat.completions.create(**call, extra_body={"ignore_eos": True}).choices
    assert len(choice.logprobs.content) > 90
    status, text = cluster.call("/v1/completions", {"prompt": [[1]] * 2_000_000})
    assert status == 400 and "arrays" in text


def test_an_overloaded_replica_passes_a_document_on_and_a_disconnect_cancels(cluster):
    home, _ = ask(cluster, 0)
    streams = [cluster.client.completions.create(**LONG, prompt=tiny.random_prompt(200, 0)) for _ in range(3)]
    assert [stream.response.headers["x-specstream-replica"] == home for stream in streams] == [True, True, False]
    for stream in streams:
        stream.close()
    eventually(lambda: cluster.metric("vllm:request_success_total", finished_reason="abort") == 3)


def test_a_full_queue_answers_429(cluster):
    body = {"prompt": "a", "max_tokens": 120, "ignore_eos": True}
    with ThreadPoolExecutor(12) as pool:
        assert set(pool.map(lambda _: cluster.call("/v1/completions", body)[0], range(12))) == {200, 429}


def test_requests_succeed_after_a_replica_is_killed(cluster):
    import ray

    victim, _ = ask(cluster, 0)
    eventually(lambda: not cluster.metric("specstream:disk_queued_bytes"))
    stream = cluster.client.completions.create(**LONG, prompt=tiny.random_prompt(200, 0))
    (actor,) = [actor for actor in ray.util.list_named_actors(all_namespaces=True) if victim in actor["name"]]
    ray.kill(ray.get_actor(**actor))
    with pytest.raises(openai.APIError, match="has died"):
        list(stream)
    assert ask(cluster, 0, question=5)[1] >= 192  # from the folder that the replicas share
    for document, question in itertools.product(range(4), range(2)):
        assert ask(cluster, document, question)[0] != victim
    assert cluster.call("/health")[0] == 200
