"""A quick part of ``python -m benchmarks.safety``."""

import itertools

import pytest

from scenarios import matrix, tracking
from scenarios.faults import FAULTS, FLAWS


@pytest.mark.parametrize("name", FLAWS)
def test_a_flawed_arm_is_refused_untouched(name):
    assert not matrix.judge_flaw(FLAWS[name])


@pytest.mark.parametrize(("name", "moment"), list(zip(FAULTS, itertools.cycle(matrix.MOMENTS))))
def test_a_fault_ends_safely_and_is_named(name, moment):
    assert not matrix.judge_fault(FAULTS[name], moment)


@pytest.mark.parametrize("servo", range(6))
def test_a_jam_is_no_longer_pushed_after_200_simulated_ms(servo):
    assert max(matrix.jam_latencies_s(servo, 0.5)) <= 0.2


def test_the_emergency_stop_and_a_dead_commander_act_in_time():
    assert matrix.stop_latency_s("the emergency stop", 0.62)[1] <= 0.02
    assert max(matrix.stop_latency_s("the commander dies", 0.62)) <= 0.2


@pytest.mark.parametrize("folder", ["arm_a/fit", "arm_a/earlier", "arm_b", "arm_a/touching"])
def test_real_logs_raise_a_stop_only_where_the_arm_met_something(folder, shared):
    logs = (shared / "recordings" / folder).glob("*.csv")
    assert {bool(tracking.first_stop(log)) for log in logs} == {folder == "arm_a/touching"}
