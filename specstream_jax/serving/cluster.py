"""The same app as replicas on Ray Serve, behind a gateway that sends a document to the replica that holds it.

serve run specstream_jax.serving.cluster:build model=Qwen/Qwen3-8B replicas=2
"""

import contextlib
import dataclasses
import json
from collections.abc import Mapping
from typing import Any

from specstream_jax.core import checks
from specstream_jax.core.options import Options
from specstream_jax.serving.clients import accepted_key_ids
from specstream_jax.serving.options import ServerOptions

_ROUTER = "ray.serve.experimental.consistent_hash_router.ConsistentHashRouter"
_OF_THE_CLUSTER = ("replicas", "gpus_per_replica")
_OF_RAY = ("host", "port", "draft_listen")  # only its proxy listens, as its http_options say


def build(arguments: Mapping[str, Any]) -> Any:
    """Ray Serve's application builder. It takes the flags of `specstream serve`, replicas and gpus_per_replica."""
    checks.need_extra("ray", "Serving", "ray", "fastapi", "prometheus_client")
    from ray import serve

    from specstream_jax.serving.gateway import Gateway
    from specstream_jax.serving.replica import Replica

    of_engine, of_server = ([field.name for field in dataclasses.fields(kind)] for kind in (Options, ServerOptions))
    known = [name for name in (*of_engine, *of_server, *_OF_THE_CLUSTER) if name not in _OF_RAY]
    checks.known_names("argument", arguments, known)
    given = {name: _typed(value) for name, value in arguments.items()}
    options = Options(**{name: given[name] for name in of_engine if name in given})
    server = ServerOptions(**{name: given[name] for name in of_server if name in given})
    count = checks.integer("replicas", given.get("replicas", 1), 1)
    gpus = checks.integer("gpus_per_replica", given.get("gpus_per_replica", options.tensor_parallel), 0)

    replicas = serve.deployment(
        Replica,
        num_replicas=count,
        ray_actor_options={"num_gpus": gpus},
        max_ongoing_requests=options.most_requests,  # past which a document's requests go to the next replica
        max_queued_requests=max(1, count * server.max_queued_requests),
        graceful_shutdown_timeout_s=server.shutdown_timeout,
        request_router_config={"request_router_class": _ROUTER},
        logging_config={"enable_access_log": False},
    )
    gateway = serve.deployment(
        serve.ingress()(Gateway),
        ray_actor_options={"num_cpus": 0},
        max_ongoing_requests=1 << 20,  # the replicas' queue is the one that answers 429
        graceful_shutdown_timeout_s=server.shutdown_timeout,
        logging_config={"enable_access_log": False},
    )
    # A prompt shorter than about half a chunk is cheaper to compute again than to queue for.
    return gateway.bind(replicas.bind(options, server), server, 2 * options.chunk_tokens, accepted_key_ids())


def _typed(value: Any) -> Any:
    """Ray's command line gives every value as text."""
    if isinstance(value, str):
        with contextlib.suppress(ValueError):
            return json.loads(value)
    return value
