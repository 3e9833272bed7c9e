"""The spread of repeats, and reports that were saved."""

import json
from pathlib import Path

import pytest

from launch.main import run
from specstream_jax.bench.modes import MEANINGS, MODES
from specstream_jax.bench.plots import plot_report
from specstream_jax.bench.settings import Settings
from specstream_jax.bench.spread import spread_of
from specstream_jax.bench.table import format_table

RELEASED = Path(__file__).parents[2] / "data/report_v1.json"  # written by release 0.1.0


def test_modes_take_turns():
    turns = Settings(random_prompt_tokens=4, modes="k1,k5", repeats=2).turns
    assert [(turn.mode, turn.repeat) for turn in turns] == [("k1", 1), ("k5", 1), ("k1", 2), ("k5", 2)]


def test_a_speed_up_is_taken_within_a_repeat_and_shown_with_its_spread():
    speeds = {1: (10, 20), 2: (5, 15), 3: (8, 12)}
    runs = [
        {"mode": mode, "max_concurrency": None, "repeat": repeat, "output_throughput": speed}
        for repeat, pair in speeds.items()
        for mode, speed in zip(("k1", "k5"), pair, strict=True)
    ]
    summary = spread_of(runs, "output_throughput")
    assert summary[1]["speed_up"] == {"median": 2, "low": 1.5, "high": 3}
    report = {"model": "m", "settings": {}, "summary": summary, "notes": [], "same_tokens": None}
    assert "| 2.00 (1.50-3.00) | 15.00 (12.00-20.00) |" in format_table(report)
    speed_up = plot_report(report).axes[0]
    assert speed_up.get_title() == "Speed-up over k1"
    assert [bar.get_width() for bar in speed_up.patches] == [1, 2]
    assert speed_up.collections[0].get_segments()[1][:, 0].tolist() == [1.5, 3]


def test_every_mode_is_explained():
    assert MODES.keys() <= MEANINGS.keys()


def test_a_released_report_prints_and_plots_again(tmp_path, capsys):
    assert run(["bench", f"--report={RELEASED}", f"--plot={tmp_path / 'plot.svg'}"]) == 0
    assert "| 32.04 |" in " ".join(capsys.readouterr().out.split())
    drawn = (tmp_path / "plot.svg").read_text()
    assert MEANINGS["k1"] in drawn and "Tokens for each GiB" in drawn


@pytest.mark.parametrize(
    ("changes", "arguments", "message"),
    [
        ({"version": 2}, [], "needs a newer SpecStream"),
        ({"runs": []}, [], "no runs"),
        ({"runs": [{}]}, [], "runs are damaged"),
        ({"notes": None}, [], "notes is missing"),
        ({}, ["--modes=k1"], "--modes would have no effect"),
    ],
)
def test_refusals(tmp_path, capsys, changes, arguments, message):
    (tmp_path / "report.json").write_text(json.dumps(json.loads(RELEASED.read_text()) | changes))
    assert run(["bench", f"--report={tmp_path / 'report.json'}", *arguments]) == 2
    assert message in capsys.readouterr().err
