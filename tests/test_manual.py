"""The README's examples run, and the other pages name only what exists."""

import importlib
import io
import re
import shlex
import sys
from pathlib import Path

import pytest
from absl import flags

from launch import flag_sets
from launch.main import COMMANDS, run
from scripts.option_reference import reference
from specstream_jax.executor import program_set
from tests import tiny

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.M | re.S)


def commands(page):
    lines = "".join(blocks(page, "sh")).replace("\\\n", " ").splitlines()
    return [
        shlex.split(found[1], comments=True)
        for line in lines
        if (found := re.search(r"(?<![:\w])specstream (.*)", line))
    ]


@pytest.fixture
def small_world(tmp_path, monkeypatch):
    """A folder takes precedence over a hub name, so each model of the README is the tiny one here."""
    for name in set(re.findall(r"\b(?:Qwen|HuggingFaceTB)/[\w.-]+", PAGES[0].read_text())):
        tiny.add_byte_tokenizer(tiny.variant(tmp_path / name, torch_dtype="float32", max_position_embeddings=320))
    for name in ("report.txt", "LICENSE"):
        (tmp_path / name).write_text("Sales rose.")
    monkeypatch.setenv("HOME", str(tmp_path))  # for disk_kv_dir
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "stdin", io.StringIO("Hi\n"))
    monkeypatch.setattr(program_set, "CPU", tiny.few_buckets())


@pytest.mark.parametrize("arguments", commands(PAGES[0]), ids=lambda arguments: arguments[0])
def test_the_readmes_commands_run(small_world, capsys, arguments):
    assert run(arguments) == 0
    assert "tokens in" in capsys.readouterr().err


def test_the_readmes_python_runs(small_world):
    [example], names = blocks(PAGES[0], "python"), {}
    exec(example, names)
    assert names["delta"].finish_reason


def test_the_readmes_make_targets_exist():
    targets = re.findall(r"\bmake ([a-z-]+)(?:`|  )", "".join(page.read_text() for page in PAGES))
    assert (
        {"install", "demo", "test"}
        <= set(targets)
        <= set(re.findall(r"^([a-z-]+):", (ROOT / "Makefile").read_text(), re.M))
    )


def test_the_option_reference_is_that_of_the_code():
    assert (ROOT / "docs" / "options.md").read_text() == reference() + "\n", "see the top of the page"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_flags_and_links_exist(page, monkeypatch):
    monkeypatch.chdir(ROOT)
    for name, *arguments in commands(page):
        assert name in COMMANDS
        importlib.import_module(f"launch.{name}").define_flags(values := flags.FlagValues())
        flag_sets.parse_flags(values, [each for each in arguments if each.startswith("--") and "$" not in each])
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            titles = re.findall(r"^#+ (.*)", linked.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]
