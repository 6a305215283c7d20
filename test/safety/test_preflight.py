import numpy as np
import pytest

from sim2real_calib.arm.bus import BusError
from sim2real_calib.arm.virtual.arm import VirtualArm
from sim2real_calib.arm.virtual.hidden import HiddenArm
from sim2real_calib.arm.virtual.stepped import SteppedBus
from sim2real_calib.errors import InputError
from sim2real_calib.safety.bridge import Bridge, BridgeSettings
from sim2real_calib.safety.preflight import RefusalError

HIDDEN = HiddenArm.from_seed(0)


def connect(arm):
    arm.advance_to(0.01)
    return Bridge(SteppedBus(arm), arm.calibration, BridgeSettings(), lambda: 1, lambda *_: None)


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda arm: arm.drives["supply_v"].fill(4.2), "supply voltage is 4.2 V"),
        (lambda arm: arm.drives["temperature_c"].put(2, 62), "elbow_flex is hot"),
        (lambda arm: arm.put(3, "Operating_Mode", 1), "wrist_flex is in mode 1"),
        (lambda arm: arm.put(1, "Homing_Offset", 5), "disagrees .* shoulder_lift"),
        (lambda arm: arm.place(np.zeros(6)), "Fold the arm"),
    ],
)
def test_an_unfit_arm_is_refused_and_stays_limp(spoil, cause):
    arm = VirtualArm(HIDDEN)
    spoil(arm)
    with pytest.raises(RefusalError, match=cause):
        connect(arm)
    assert not any(arm.get(servo, "Torque_Enable") for servo in range(6))


@pytest.mark.parametrize("joint", ["shoulder_lift", "elbow_flex"])
def test_an_undeclared_reversed_joint_is_noticed_at_rest(joint):
    with pytest.raises(RefusalError, match=f"{joint} .* counts backwards"):
        connect(VirtualArm(HIDDEN.changed(joints={joint: {"sign": -1}})))


def test_a_silent_servo_is_named():
    arm = VirtualArm(HIDDEN)
    arm.silent.add(4)
    with pytest.raises(BusError, match="wrist_roll"):
        connect(arm)


def test_gains_other_than_lerobots_are_remarked_on():
    assert not connect(VirtualArm(HIDDEN)).arm.notes
    assert "not LeRobot's" in connect(VirtualArm(HIDDEN.changed(p_gain=32))).arm.notes[0]


@pytest.mark.parametrize(
    "values", [{"rate_hz": 1000}, {"table_height_m": float("nan")}, {"reversed_joints": ["knee"]}]
)
def test_bad_settings_are_refused(values):
    with pytest.raises(InputError):
        BridgeSettings(**values)
