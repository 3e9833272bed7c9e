"""Shows a trace: as coloured text, and as a plot."""

import html
from collections import Counter
from typing import TYPE_CHECKING

from specstream_jax.core import checks
from specstream_jax.core.sizes import format_bytes
from specstream_jax.core.trace import TARGET, Trace

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_SOURCES = {  # with a colour and a label
    TARGET: ("#999999", "target, with no draft"),
    "suffix": ("#e69f00", "copied from the context"),
    "model": ("#0072b2", "draft model"),
    "mtp": ("#0072b2", "MTP head"),
    "suffix+model": ("#009e73", "copied, and the draft model agreed"),
    "suffix+mtp": ("#009e73", "copied, and the MTP head agreed"),
    "self": ("#cc79a7", "self-drafted"),
    "streams": ("#56b4e9", "speculative streams"),
    "function": ("#d55e00", "drafter function"),
}
_OTHER_COLOUR = "#f0e442"
_OPACITY = "59"  # of a background, so that text reads on light and dark themes


def coloured_text(trace: Trace) -> str:
    """HTML. In a <pre>, a notebook keeps white space, and does not typeset what lies between dollar signs."""
    sources = trace.sources
    pieces = trace.pieces if any(trace.pieces) else [f"{token} " for token in trace.token_ids]
    tokens = map(_span, pieces, sources, _origins(trace))
    counts = Counter(sources)
    legend = [_span(f"{_look(source)[1]}: {counts[source]}", source, source) for source in _in_order(sources)]
    text = f'<pre style="white-space: pre-wrap; line-height: 1.5">{"".join(tokens)}</pre>'
    return f'{text}<div style="margin-top: 0.5em">{" &nbsp; ".join(legend)}</div><div>{_totals(trace)}</div>'


def plot_accept_length(trace: Trace, axes: "Axes | None") -> "Axes":
    """A bar for each round, as wide as its time."""
    checks.need_extra("bench", "A plot", "matplotlib")
    from matplotlib import pyplot
    from matplotlib.ticker import MaxNLocator

    if axes is None:
        axes = pyplot.subplots(figsize=(9, 3.5), layout="constrained")[1]
    axes.set(title="Accept length", xlabel="seconds since the request arrived", ylabel="tokens a round")
    axes.yaxis.set_major_locator(MaxNLocator(integer=True))
    rounds = trace.rounds
    if not rounds:
        return axes
    starts = [each.ended - each.seconds for each in rounds]
    seconds = [each.seconds for each in rounds]
    below = [0] * len(rounds)
    outline = 0.5 if len(rounds) <= 200 else 0  # between more bars, it would hide them
    for source in _in_order([source for each in rounds for source in each.sources]):
        colour, label = _look(source)
        counts = [each.sources.count(source) for each in rounds]
        axes.bar(starts, counts, seconds, below, align="edge", color=colour, label=label, edgecolor="white", lw=outline)
        below = [height + count for height, count in zip(below, counts, strict=True)]
    widths = [each.width for each in rounds]
    axes.hlines(widths, starts, [each.ended for each in rounds], color="black", label="width")
    mean = _accept_length(trace)
    axes.axhline(mean, color="black", linestyle=":", label=f"mean, {mean:.2f}")
    axes.set_ylim(0, 1.08 * max(widths))
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    return axes


def _look(source: str) -> tuple[str, str]:
    return _SOURCES.get(source, (_OTHER_COLOUR, source))


def _in_order(sources: list[str]) -> list[str]:
    return sorted(set(sources), key=lambda source: (source != TARGET, source))


def _span(text: str, source: str, title: str) -> str:
    style = f"background: {_look(source)[0]}{_OPACITY}"
    return f'<span style="{style}" title="{html.escape(title)}">{html.escape(text)}</span>'


def _origins(trace: Trace) -> list[str]:
    """What hovering over each token says."""
    origins = ["prefill"] * len(trace.token_ids)
    for index, each in enumerate(trace.rounds):
        outcome = f"width {each.width}, {len(each.accepted)} of {len(each.proposed)} drafts accepted"
        for position, source in enumerate(each.sources, each.position):
            origins[position] = f"{source}; round {index}: {outcome}"
    return origins


def _accept_length(trace: Trace) -> float:
    return sum(len(each.token_ids) for each in trace.rounds) / len(trace.rounds)


def _totals(trace: Trace) -> str:
    if not trace.rounds:
        return "No round of decoding."
    streamed = format_bytes(sum(each.streamed_bytes for each in trace.rounds))
    seconds = sum(each.seconds for each in trace.rounds)
    rounds = f"Rounds: {len(trace.rounds)}, in {seconds:.2f} s"
    return f"{rounds}. Accept length: {_accept_length(trace):.2f}. Streamed: {streamed}."
