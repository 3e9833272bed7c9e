"""Which progress bar stays when steps nest."""

from launch import console
from specstream_jax.core.progress import report_progress


def test_the_bar_of_perplexity_outlasts_the_reading_of_each_window(capsys):
    with console.showing_progress():
        for window in (1, 2):
            report_progress("Scoring", window, 3, "window")
            report_progress("Reading the prompt", 256, 2048, "token")
    shown = capsys.readouterr().err
    assert "Scoring" in shown and "Reading the prompt" not in shown
