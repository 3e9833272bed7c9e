import signal

import pytest

from launch import bench, eval, generate, train_streams
from launch.main import run
from specstream_jax.api.interrupts import deferring_interrupt


@pytest.mark.parametrize("command", [generate, eval, train_streams, bench], ids=lambda module: module.__name__)
@pytest.mark.parametrize("ctrl_c", [signal.default_int_handler, signal.SIG_IGN], ids=["foreground", "background"])
def test_sigterm_waits_for_the_step_and_lets_the_command_save(monkeypatch, capsys, command, ctrl_c):
    happened = []

    def work(_):
        try:
            with deferring_interrupt():
                signal.raise_signal(signal.SIGTERM)
                signal.raise_signal(signal.SIGTERM)  # once more, for the process group
                happened.append("step")
            happened.append("next step")
        except KeyboardInterrupt:
            happened.append("save")
            raise

    monkeypatch.setattr(command, "run", work)
    handlers = signal.signal(signal.SIGINT, ctrl_c), signal.getsignal(signal.SIGTERM)
    try:
        assert run([command.__name__.removeprefix("launch.")]) == 143
        assert (signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM)) == (ctrl_c, handlers[1])
    finally:
        signal.signal(signal.SIGINT, handlers[0])
    assert happened == ["step", "save"] and capsys.readouterr().err == "specstream: Terminated.\n"
