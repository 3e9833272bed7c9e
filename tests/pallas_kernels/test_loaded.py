"""Compiled programs do not pile up until the process runs out of memory mappings."""

import sys
import weakref

import numpy as np
import pytest

from pallas_kernels.runtime import Devices, Program, loaded

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux limits them")


@pytest.fixture
def adders(monkeypatch):
    monkeypatch.setattr(loaded, "_loaded", weakref.WeakSet())
    monkeypatch.setattr(loaded, "KEPT_PROGRAMS", 3)
    devices = Devices.first(1)
    spec = devices.spec((4,), np.float32)
    return [Program(f"adding {n}", devices, lambda x, n=n: x + n, (spec,), spec) for n in range(1, 9)]


def run_with_the_first_in_between(programs):
    for program in programs:
        programs[0](np.zeros(4, np.float32))
        program(np.zeros(4, np.float32))
    return [program.ready for program in programs]


def test_all_stay_while_there_is_room(adders, monkeypatch):
    monkeypatch.setattr(loaded, "MOST_MAPPINGS", sys.maxsize)
    assert all(run_with_the_first_in_between(adders))


def test_the_least_recently_used_go_and_still_work(adders, monkeypatch):
    monkeypatch.setattr(loaded, "MOST_MAPPINGS", 0)
    assert run_with_the_first_in_between(adders) == [True, *[False] * 5, True, True]
    assert adders[1](np.zeros(4, np.float32)).tolist() == [2] * 4
