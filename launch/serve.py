"""Serve the OpenAI API. If SPECSTREAM_API_KEY or SPECSTREAM_API_KEYS is set, clients must send such a key."""

from absl import flags

from launch import flag_sets
from specstream_jax.core import checks
from specstream_jax.core.options import Options
from specstream_jax.serving.options import ServerOptions


def define_flags(values: flags.FlagValues) -> None:
    flag_sets.define_fields(values, Options)
    flag_sets.define_fields(values, ServerOptions)


def run(values: flags.FlagValues) -> int:
    options, server_options = flag_sets.options(values), ServerOptions(**flag_sets.given(values, ServerOptions))
    checks.need_extra("serve", "Serving", "fastapi", "uvicorn", "prometheus_client")
    from specstream_jax.serving.server import serve

    serve(options, server_options)
    return 0
