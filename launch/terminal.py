"""A chat's turns, from a terminal with line editing or from a pipe."""

import contextlib
import sys
from collections.abc import Iterator

from prompt_toolkit import PromptSession
from prompt_toolkit.application import create_app_session, get_app
from prompt_toolkit.filters import Condition, is_searching
from prompt_toolkit.history import InMemoryHistory
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.keys import Keys
from prompt_toolkit.output import create_output
from prompt_toolkit.patch_stdout import patch_stdout

from launch import console

CLEAR = "/clear"


def turns() -> Iterator[str]:
    """Until Ctrl-D or the end of the input."""
    with contextlib.suppress(EOFError):
        yield from filter(str.strip, _typed() if sys.stdin.isatty() else iter(input, None))


def _typed() -> Iterator[str]:
    console.say(f"[{CLEAR} starts over, Alt-Enter adds a line, Ctrl-C stops an answer, and Ctrl-D leaves]")
    with create_app_session(output=create_output(always_prefer_tty=True)):  # stdout may be a file of the answers
        # Questions are private, so their history is never written to a file.
        session: PromptSession[str] = PromptSession("> ", history=InMemoryHistory(), key_bindings=_key_bindings())
        while True:
            with console.warnings_only(), patch_stdout():
                text = session.prompt()
            yield text.strip("\n")


def _key_bindings() -> KeyBindings:
    bindings = KeyBindings()

    @bindings.add("escape", "enter")
    @bindings.add("enter", filter=_in_unmarked_paste & ~is_searching)
    def add_line(event: KeyPressEvent) -> None:
        event.current_buffer.insert_text("\n")

    @bindings.add("c-c", filter=_has_text & ~is_searching)
    def discard(event: KeyPressEvent) -> None:
        event.current_buffer.reset()

    return bindings


@Condition
def _has_text() -> bool:
    return bool(get_app().current_buffer.text)


@Condition
def _in_unmarked_paste() -> bool:
    """A terminal marks no paste while the model loads or answers. More text then waits behind each line's end."""
    app = get_app()
    if app.current_buffer.text.strip() == CLEAR:
        return False
    for press in app.key_processor.input_queue:
        if press.key not in (Keys.Enter, Keys.ControlJ, Keys.Tab, Keys.CPRResponse):
            return not isinstance(press.key, Keys)
    return False
