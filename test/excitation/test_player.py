import numpy as np
import pytest

from sim2real_calib.arm.virtual.arm import VirtualArm
from sim2real_calib.control.run import Phase
from sim2real_calib.excitation.simulate import SimulatedRun
from sim2real_calib.logs.recording import arm_motion
from sim2real_calib.logs.windows import cut, duration_s


def stalling_run(hidden_arm, plan, stalls_in):
    run = SimulatedRun(VirtualArm(hidden_arm), plan)
    for cycle, _ in enumerate(run, 1):
        if stalls_in(cycle):
            run.bus.sleep(0.12)
    return run


@pytest.mark.parametrize("plan", ["full", "short"])
def test_stalls_that_leave_no_window_park_the_arm(hidden_arm, plan):
    run = stalling_run(hidden_arm, plan, lambda cycle: cycle % 145 == 0)
    assert "This host is too busy" in run.bridge.run.ending
    assert run.bridge.run.phase is Phase.PARKED
    assert run.bus.now() < 35


def test_random_stalls_that_leave_little_to_score_on_park_the_arm_early(hidden_arm):
    random = np.random.default_rng(1)
    run = stalling_run(hidden_arm, "full", lambda _: random.random() < 0.015)
    assert "This host is too busy" in run.bridge.run.ending
    assert run.bus.now() < 45


def test_stalls_that_leave_enough_to_fit_and_to_score_on_do_not(hidden_arm):
    run = stalling_run(hidden_arm, "full", lambda cycle: cycle % 200 == 0)
    assert not run.bridge.run.causes
    recording = run.recording()
    windows = cut([recording], [arm_motion(recording)], fitted=1)
    assert duration_s([window for window in windows if not window.held_out]) > 30
    assert duration_s([window for window in windows if window.held_out]) > 2
