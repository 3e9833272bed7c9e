"""The policies, on simulated time."""

import math

import msgspec
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from specstream_jax.draft_worker import protocol
from specstream_jax.draft_worker.admission import MARGIN_SECONDS, Admission, Estimate, Regime
from specstream_jax.draft_worker.breaker import CircuitBreaker
from specstream_jax.draft_worker.profile import read_profile
from specstream_jax.draft_worker.spectre import FairShare, ModeSwitch, critical_ratio

REGIME, LAYERS = Regime.of(1, 16384, 8), 64
# The paper prints no times, so these follow from its set-up. One 16K request of Qwen3-32B moves 2 GiB to each of two
# GPUs at 25 GB/s, and hiding seven draft steps gains up to 43.6% (its Figure 10).
VERIFY = 2**31 / 25e9
STEP = 0.436 * VERIFY / 7


def simulate(admission, delays, seed=0):
    """One round for each delay, the time that a draft step then takes from the target. Gives slowdowns and steps."""
    rng, now, slowdowns, steps = np.random.default_rng(seed), 0.0, [], []
    for delay in delays:
        alone = VERIFY * rng.normal(1, 0.01)
        start, done, count = now, 0.0, 0
        admission.begin(REGIME, STEP, now)
        while count < 8 and admission.latest_start(int(min(done / alone, 1) * LAYERS), LAYERS, now):
            admission.granted()
            seconds = STEP * rng.normal(1, 0.05)
            now, done, count = now + seconds, done + seconds - delay, count + 1
            admission.acknowledged(seconds)
        now = max(now, start + alone + count * delay)
        admission.end(now, STEP)
        slowdowns.append((now - start) / alone - 1)
        steps.append(count)
    return np.array(slowdowns), np.array(steps)


@pytest.mark.parametrize("interference", [0.02, 0.1, 0.3, 1.0])
def test_the_target_slows_by_no_more_than_the_budget(interference):
    slowdowns, steps = simulate(Admission(), [interference * STEP] * 500)
    assert slowdowns.mean() <= 0.05
    affordable = min(8, int(0.05 * VERIFY / (interference * STEP)), int(VERIFY / STEP) - 1)
    assert steps.mean() >= 0.6 * affordable


def test_grants_stop_when_interference_jumps_and_resume_when_it_falls():
    slowdowns, steps = simulate(Admission(), [0.03 * STEP] * 200 + [0.9 * STEP] * 200 + [0.03 * STEP] * 200)
    assert slowdowns[200:400].max() > 0.2  # the round in which it jumps
    assert (slowdowns[203:400] > 0.15).sum() == 0
    assert slowdowns[200:400].mean() <= 0.05
    assert steps[200:400].mean() < 0.25 * steps[:200].mean()
    assert steps[450:].mean() > 0.8 * steps[:200].mean()


def test_one_long_stall_does_not_end_grants_for_good():
    assert simulate(Admission(), [0] * 20 + [5] + [0] * 150)[1][-10:].sum() > 0


def test_without_the_budget_the_same_simulation_breaks_it():
    assert simulate(Admission(budget=math.inf), [0.9 * STEP] * 100)[0].mean() > 0.2


def test_the_window_follows_the_devices_progress():
    admission = Admission({REGIME._replace(requests=1): Estimate(step_seconds=0.01, step_cost=0.0)})
    admission.begin(REGIME, 0.01, now=0)
    assert admission.latest_start(0, 10, now=0) is None  # the target has never been timed alone
    admission.end(0.1, 0.01)
    admission.begin(REGIME, 0.01, now=1)
    assert admission.latest_start(0, 10, now=1) == pytest.approx(1 + 0.1 - 0.01 - MARGIN_SECONDS)
    assert admission.latest_start(5, 10, now=2) == pytest.approx(2 + 0.05 - 0.01 - MARGIN_SECONDS)
    assert admission.latest_start(9, 10, now=2) is None


@given(st.integers(2, 16), st.floats(1.01, 8), st.floats(1e-3, 0.05), st.floats(0.01, 1))
def test_at_the_critical_ratio_both_modes_are_equally_fast(width, length, step, verify):
    ratio = critical_ratio(width, length, step, verify)
    assert (ratio + (1 - ratio) * length) / verify == pytest.approx(length / (verify + (width - 1) * step))


def test_the_mode_follows_the_rollback_ratio_and_the_bottleneck():
    switch = ModeSwitch()
    switch.record(0.1, [3] * 4, [True, False, False, False])  # r* is 0.35 for steps of 10 ms
    assert switch.favours_parallel(4, 0.01)
    assert (switch.draft_is_the_bottleneck(4, 0.01), switch.draft_is_the_bottleneck(4, 0.03)) == (False, True)
    switch.record(0.1, [3] * 4, [True, True, False, False])
    assert not switch.favours_parallel(4, 0.01)


def test_users_get_a_round_after_every_ten_draft_steps():
    share = FairShare()
    assert [share.drafts_next(True, True) for _ in range(22)] == ([True] * 10 + [False]) * 2
    assert all(share.drafts_next(True, False) for _ in range(30))
    assert not share.drafts_next(False, True)


def test_the_breaker_opens_probes_and_backs_off():
    breaker = CircuitBreaker()
    assert [breaker.missed() for _ in range(3)] == [False, False, True]
    breaker.open(now=0)
    assert [breaker.probe_due(now) for now in (0.4, 0.5, 0.6, 1.0)] == [False, True, False, True]
    breaker.close()
    assert breaker.missed()
    breaker.open(now=10)
    assert [breaker.probe_due(now) for now in (10.9, 11)] == [False, True]


def test_version_one_of_the_protocol_stays_as_it_is():
    data = msgspec.msgpack.encode(
        [1, {"type": "Sync", "sequence": 3, "round": 2, "updates": [[0, 5, [7], 5, 9, None]]}]
    )
    assert protocol.encode(protocol.Sync(3, 2, [protocol.Update(0, 5, [7], 5, 9)])) == data
    with pytest.raises(protocol.OtherVersion, match="version 2"):
        protocol.decode(msgspec.msgpack.encode([2, {}]))


@given(st.integers(0, 60), st.binary(max_size=8))
def test_a_damaged_message_is_malformed_or_still_well_typed(place, noise):
    data = protocol.encode(protocol.Drafts(1, 2, 3, 4, [protocol.Guess(0, 5, [7, 8], True, False)], 0.1, 0, None))
    try:
        message = protocol.decode(data[:place] + noise + data[place + 1 :])
    except protocol.Malformed:
        return
    assert all(token >= 0 for guess in message.guesses for token in guess.tokens)


def test_a_profile_of_version_one_opens(tmp_path):
    record = (
        '{"regime": [1, 2, 4], "step_seconds": 0.01, "step_cost_seconds": 0.001, "verify_seconds": 1, "slowdown": 0}'
    )
    text = f"""{{"version": 1, "model": "m", "draft_model": "d", "device": "A100", "default_tpcs": 34,
        "serial_tokens_per_s": 9, "allocations": [{{"tpcs": 34, "decode_tokens_per_s": 10, "records": [{record}]}}]}}"""
    (tmp_path / "profile").write_text(text, "utf-16")
    assert read_profile(tmp_path / "profile").estimates(30) == {Regime(1, 2, 4): Estimate(0.01, 0.001)}
    for bad, message in ((text.replace('"version": 1', '"version": 2'), "version 2"), (text[:-9], "no draft profile")):
        (tmp_path / "profile").write_text(bad)
        with pytest.raises(ValueError, match=message):
            read_profile(tmp_path / "profile")
