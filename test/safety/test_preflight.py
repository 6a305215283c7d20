import pytest

from sim2real_calib.arm.virtual.arm import VirtualArm
from sim2real_calib.arm.virtual.hidden import HiddenArm
from sim2real_calib.arm.virtual.stepped import SteppedBus
from sim2real_calib.errors import InputError
from sim2real_calib.excitation.designs import find_design
from sim2real_calib.excitation.plan import fit_plan
from sim2real_calib.safety.bridge import Bridge, BridgeSettings
from sim2real_calib.safety.preflight import RefusalError
from sim2real_calib.safety.workspace import Workspace

HIDDEN = HiddenArm.from_seed(0)


def connect(arm):
    arm.advance_to(0.01)
    return Bridge(SteppedBus(arm), arm.calibration, BridgeSettings(), lambda: 1, lambda *_: None)


def test_gains_other_than_lerobots_are_remarked_on():
    assert not connect(VirtualArm(HIDDEN)).arm.notes
    assert "not LeRobot's" in connect(VirtualArm(HIDDEN.changed(p_gain=32))).arm.notes[0]


def test_mixed_firmware_and_counted_turns_are_remarked_on():
    arm = VirtualArm(HIDDEN.changed(quirks=["firmware_3_9"]))
    arm._memories[2, 1] = 10  # The bus cannot write this one.
    arm.put(4, "Phase", 28)
    turns, firmware = connect(arm).arm.notes
    assert turns.startswith("wrist_roll reports whole turns")
    assert "shoulder_lift 3.9, elbow_flex 3.10" in firmware


def test_an_overload_threshold_of_0_matters_only_where_the_servo_acts_on_it():
    arm = VirtualArm(HIDDEN)
    arm.put(1, "Overload_Torque", 0)
    with pytest.raises(RefusalError, match="shoulder_lift has a gain or torque limit of 0"):
        connect(arm)
    arm.put(1, "Unloading_Condition", 0)
    assert fit_plan(find_design("short"), connect(arm).arm).scale == 1


def test_a_speed_limit_that_would_pass_for_an_obstacle_is_named():
    arm = VirtualArm(HIDDEN)
    arm.put(0, "Goal_Velocity", 2400)
    connect(arm)
    arm.put(0, "Goal_Velocity", 300)
    with pytest.raises(RefusalError, match="shoulder_pan was limited to a speed"):
        connect(arm)


@pytest.mark.parametrize(
    ("kind", "values"),
    [
        (BridgeSettings, {"rate_hz": 1000}),
        (BridgeSettings, {"reversed_joints": ["knee"]}),
        (Workspace, {"table_height_m": float("nan")}),
        (Workspace, {"payload_kg": 50}),
        (Workspace, {"keep_in_m": (0.3, 0.5, -0.4, 0.4, 0.6)}),
        (Workspace, {"keep_in_m": (-0.3, 0.5)}),
    ],
)
def test_bad_settings_are_refused(kind, values):
    with pytest.raises(InputError):
        kind(**values)
