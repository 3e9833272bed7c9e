"""Finds the subcommand, parses its flags, and turns failures into one line on stderr."""

import contextlib
import importlib
import os
import sys

from absl import flags

from launch import console
from launch.flag_sets import blaming_lines, parse_flags
from launch.signals import Terminated, sigterm_as_interrupt
from specstream_jax import __version__
from specstream_jax.core import checks
from specstream_jax.core.cuda_notices import import_jax_quietly

COMMANDS = {
    "generate": "Continue a prompt, or answer a file of requests.",
    "chat": "Talk with a model in the terminal.",
    "cache": "List or clear the KV that is kept on disk.",
    "convert": "Convert a Hugging Face model to an Orbax checkpoint.",
    "serve": "Serve OpenAI's and Anthropic's APIs.",
    "train_streams": "Train speculative streams, which draft with no draft model.",
    "bench": "Measure this engine, or any OpenAI-compatible server.",
    "eval": "Score a model on GSM8K, LongBench v2 or MRCR, or by perplexity.",
    "calibrate": "Measure how a draft and its target share the GPUs.",
    "tune": "Find the fastest kernel settings for a model on this GPU.",
    "plan": "Predict what fits on a GPU, and how fast it runs.",
    "doctor": "Check that this machine is right for SpecStream.",
}
_OWN_SIGTERM = ("serve", "chat")  # one drains its requests, and in the other Ctrl-C ends only an answer


def main() -> None:
    sys.exit(run(sys.argv[1:]))


def run(arguments: list[str]) -> int:
    """Returns the exit status: 2 for bad input, 1 for another failure."""
    try:
        status = _dispatch(arguments)
        sys.stdout.flush()
        return status
    except (ValueError, flags.Error) as error:
        return _fail(error, 2)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python fails again as it flushes at exit
        return 141
    except (OSError, MemoryError) as error:
        return _fail(error, 1)
    except Terminated:
        return _fail("Terminated.", 143)
    except KeyboardInterrupt:
        return _fail("Interrupted.", 130)


def _dispatch(arguments: list[str]) -> int:
    if not arguments or arguments[0] in ("-h", "--help", "help"):
        listing = "\n".join(f"  {name:15}{summary}" for name, summary in COMMANDS.items())
        print(f"Usage: specstream COMMAND [--flag=value ...]\n\n{listing}\n")
        print("specstream COMMAND --help lists its flags, and specstream --version prints the version.")
        return 0 if arguments else 2
    if arguments[0] in ("-v", "--version"):
        print(f"specstream {__version__}")
        return 0
    name, *rest = arguments
    checks.known_names("command", [name], COMMANDS)
    command, values = importlib.import_module(f"launch.{name}"), flags.FlagValues()
    command.define_flags(values)
    if "--help" in rest or "-h" in rest:
        print(f"specstream {name}: {command.__doc__}\n{values.get_help(include_special_flags=False)}\n")
        print("  --flagfile: Read more flags from this file, one on each line.")
        return 0
    signals = contextlib.nullcontext() if name in _OWN_SIGTERM else sigterm_as_interrupt()
    with signals, blaming_lines() as origins, console.showing_progress():
        parse_flags(values, rest, origins)
        import_jax_quietly()
        return command.run(values) or 0


def _fail(error: object, status: int) -> int:
    print(f"specstream: {error}", file=sys.stderr)
    return status
