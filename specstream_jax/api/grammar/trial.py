"""Compiles a grammar in a child process, which can be limited and killed, and may crash.

llguidance recurses, and cannot be interrupted. So only a grammar that passed here is compiled in the engine's process.
This file is also the child's program, and so imports nothing of the package.
"""

import contextlib
import json
import os
import re
import resource
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

POLL_SECONDS = 0.02

_STACK_BYTES = 64 * 2**20
# Work, not time. A mask that uses up its fuel or its items takes a few seconds.
_PARSER_LIMITS: dict[str, Any] = {
    "initial_lexer_fuel": 10_000_000,
    "step_lexer_fuel": 10_000_000,
    "step_max_items": 1_000_000,
    "max_items_in_row": 100_000,
}
_LARK_START = re.compile(r"^[ \t]*+[?!]start[ \t]*+:", re.MULTILINE)  # llguidance would take it for GBNF
_stack_lock = threading.Lock()


def trial(grammar: str, seconds: int, memory: int, check: Callable[[], None]) -> str | None:
    """llguidance's error, which is empty for a sound grammar. None if it went past a limit. `check` may raise."""
    error: str | None = _in_child("compile", grammar, seconds, memory, check)
    return error


def in_lark(grammar: str, seconds: int, memory: int, check: Callable[[], None]) -> list[str] | None:
    """A grammar in GBNF or Lark as Lark, and the error if it is neither. That takes more than linear time."""
    converted: list[str] | None = _in_child("convert", grammar, seconds, memory, check)
    return converted


def _in_child(job: str, grammar: str, seconds: int, memory: int, check: Callable[[], None]) -> Any:
    command = [sys.executable, "-P", "-S", __file__, job, str(seconds), str(memory)]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    with tempfile.TemporaryFile() as source:
        source.write(grammar.encode())
        source.seek(0)
        # In a group of its own, since a Ctrl-C would pass for the schema's fault.
        with subprocess.Popen(
            command, stdin=source, stdout=subprocess.PIPE, stderr=subprocess.PIPE, env=environment, process_group=0
        ) as child:
            try:
                output, errors = _wait(child, check)
            finally:
                child.kill()
    if child.returncode > 0:
        raise RuntimeError(f"The process that checks grammars failed: {errors.decode(errors='replace')[-1000:]}")
    return None if child.returncode else json.loads(output)


def _wait(child: subprocess.Popen[bytes], check: Callable[[], None]) -> tuple[bytes, bytes]:
    while True:
        with contextlib.suppress(subprocess.TimeoutExpired):
            return child.communicate(timeout=POLL_SECONDS)
        check()


def start_compiling(vocabulary: Any, grammar: str, stack_bytes: int = 2 * _STACK_BYTES) -> Future[Any]:
    """The matcher, from a thread with a deep stack: by default, deeper than the child's. It drops the GIL."""
    import llguidance

    future: Future[Any] = Future()

    def run() -> None:
        try:
            limits = llguidance.LLParserLimits(verbose_errors=False, **_PARSER_LIMITS)
            matcher = llguidance.LLMatcher(vocabulary, grammar, log_level=0, limits=limits)
            matcher.compute_bitmask()  # some faults show only here
            future.set_result(matcher)
        except BaseException as error:
            future.set_exception(error)

    with _stack_lock:
        usual = threading.stack_size(stack_bytes)
        try:
            threading.Thread(target=run, name="grammar", daemon=True).start()
        finally:
            threading.stack_size(usual)
    return future


def _compile(grammar: str) -> str:
    import llguidance

    return str(start_compiling(llguidance.LLTokenizer("byte"), grammar, _STACK_BYTES).result().get_error())


def _convert(grammar: str) -> tuple[str, str]:
    from llguidance.gbnf_to_lark import any_to_lark

    if _LARK_START.search(grammar):
        return grammar, ""
    try:
        return any_to_lark(grammar), ""
    except Exception as error:  # it raises the base class itself
        return "", (" ".join(str(error).split()) or type(error).__name__)[:400]


def _main(job: str, seconds: int, memory: int) -> None:
    for kind, limit in ((resource.RLIMIT_CPU, seconds), (resource.RLIMIT_AS, memory), (resource.RLIMIT_CORE, 0)):
        with contextlib.suppress(ValueError):  # a lower one is in force
            resource.setrlimit(kind, (limit, limit))
    grammar = sys.stdin.buffer.read().decode()
    print(json.dumps(_convert(grammar) if job == "convert" else _compile(grammar)))


if __name__ == "__main__":
    _main(sys.argv[1], *map(int, sys.argv[2:]))
