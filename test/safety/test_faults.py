"""A quick part of ``python -m benchmarks.safety``."""

import itertools

import pytest

from benchmarks.safety import matrix, real_logs
from benchmarks.safety.faults import FAULTS, FLAWS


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


@pytest.mark.usefixtures("shared")
@pytest.mark.parametrize("folder", [*real_logs.FREE, real_logs.TOUCHING])
def test_real_logs_raise_a_stop_only_where_the_arm_met_something(folder):
    stopped = {bool(real_logs.first_stop(log)) for log in real_logs.real_logs(folder)}
    assert stopped == {folder == real_logs.TOUCHING}
