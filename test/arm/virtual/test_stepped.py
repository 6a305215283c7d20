import numpy as np
import pytest

from sim2real_calib.arm.bus import BusError
from sim2real_calib.arm.virtual.arm import VirtualArm
from sim2real_calib.arm.virtual.hidden import HiddenArm
from sim2real_calib.arm.virtual.stepped import SteppedBus, play

COMMANDS_RAD = 0.3 * np.sin(np.outer(np.arange(300) / 100, [1, 1.2, 1.4, 1.6, 1.8, 2]))


@pytest.mark.parametrize("seed", range(5))
def test_a_drawn_arm_follows_slow_commands(seed):
    log = play(HiddenArm.from_seed(seed), COMMANDS_RAD, rate_hz=100)
    assert log.time_s == pytest.approx(np.arange(300) / 100)
    assert log.positions_rad == pytest.approx(COMMANDS_RAD, abs=0.25)
    assert np.ptp(log.positions_rad, axis=0).min() > 0.15


def test_the_same_arm_and_commands_give_the_same_log():
    first, again, other = (
        play(HiddenArm.from_seed(seed), COMMANDS_RAD, 100).positions_rad for seed in (1, 1, 2)
    )
    assert np.array_equal(first, again)
    assert not np.array_equal(first, other)


def test_motion_does_not_depend_on_how_time_is_cut():
    whole, cut = (SteppedBus(VirtualArm(HiddenArm.from_seed(0))) for _ in range(2))
    for bus, naps in (whole, 1), (cut, 333):
        bus.write_goals(np.full(6, 2000))
        for _ in range(naps):
            bus.sleep(0.5 / naps)
    assert np.array_equal(whole.arm.model_rad, cut.arm.model_rad)


def test_a_silent_servo_is_named(arm):
    arm.silent.add(3)
    with pytest.raises(BusError, match="no answer from wrist_flex") as caught:
        SteppedBus(arm).read_feedback()
    assert caught.value.silent_joints == ("wrist_flex",)
