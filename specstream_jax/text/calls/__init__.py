"""The formats in which models write tool calls. A new one is a file here, and its place in `FORMATS`."""

from specstream_jax.text.calls.hermes import HERMES
from specstream_jax.text.calls.interface import CallFormat
from specstream_jax.text.calls.internlm import INTERNLM
from specstream_jax.text.calls.llama3 import LLAMA3
from specstream_jax.text.calls.qwen_xml import QWEN_XML

FORMATS = (QWEN_XML, HERMES, INTERNLM, LLAMA3)


def recognise(sample: str) -> CallFormat | None:
    """From what a template writes for a tool and a call of it."""
    return next((each for each in FORMATS if each.sign.search(sample)), None)
