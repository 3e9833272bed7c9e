"""Serve OpenAI's and Anthropic's APIs. It also takes vLLM's common flags, which docs/options.md lists."""

from absl import flags

from launch import console, flag_sets
from specstream_jax.core import checks
from specstream_jax.core.options import Options
from specstream_jax.serving.options import ServerOptions


def define_flags(values: flags.FlagValues) -> None:
    flag_sets.define_fields(values, Options)
    flag_sets.define_fields(values, ServerOptions)
    description = (
        "A key that clients must send. Unlike SPECSTREAM_API_KEY, which it replaces, it shows in the process list."
    )
    flag_sets.define(values, "api_key", None, description, list)


def run(values: flags.FlagValues) -> int:
    options, server_options = flag_sets.options(values), ServerOptions(**flag_sets.given(values, ServerOptions))
    checks.need_extra("serve", "Serving", "fastapi", "uvicorn", "prometheus_client")
    from specstream_jax.serving.server import serve

    with console.with_times():
        serve(options, server_options, values.api_key or ())
    return 0
