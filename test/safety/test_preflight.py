import math
import re

import pytest

from sim2real_calib.arm.lerobot_calibration import ArmCalibration
from sim2real_calib.arm.serial_driver import SerialDriver
from sim2real_calib.arm.virtual.arm import VirtualArm
from sim2real_calib.arm.virtual.hidden import HiddenArm
from sim2real_calib.arm.virtual.stepped import SteppedBus
from sim2real_calib.control.bridge import Bridge, BridgeSettings
from sim2real_calib.control.run import Phase
from sim2real_calib.errors import CalibError, InputError
from sim2real_calib.excitation.designs import find_design
from sim2real_calib.excitation.plan import fit_plan
from sim2real_calib.excitation.simulate import SimulatedRun
from sim2real_calib.safety.description import Workspace
from sim2real_calib.safety.preflight import RefusalError

HIDDEN = HiddenArm.from_seed(0)


def connect(arm, *reversed_joints):
    arm.advance_to(0.01)
    settings = BridgeSettings(reversed_joints=reversed_joints)
    driver = SerialDriver(SteppedBus(arm), arm.calibration)
    return Bridge(driver, settings, lambda: 1, lambda *_: None)


def refusal(arm, *reversed_joints):
    with pytest.raises(RefusalError) as error:
        fit_plan(find_design("full"), connect(arm, *reversed_joints).arm)
    return str(error.value)


def with_wrist_at(rest_deg, hidden=HIDDEN):
    return VirtualArm(hidden.changed(joints={"wrist_flex": {"rest_rad": math.radians(rest_deg)}}))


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
    with pytest.raises(
        RefusalError, match="shoulder_lift has an overload threshold that is too low"
    ):
        connect(arm)
    arm.put(1, "Unloading_Condition", 0)
    assert fit_plan(find_design("short"), connect(arm).arm).scale == 1


@pytest.mark.parametrize(
    ("name", "bad", "usable"),
    [
        ("Maximum_Velocity_Limit", 0, 20),
        ("Goal_Velocity", 300, 1000),
        ("Phase", 4, 12),
        ("Maximum_Acceleration", 1, 10),
        ("P_Coefficient", 1, 8),
        ("Torque_Limit", 100, 300),
        ("Overload_Torque", 10, 30),
        ("CW_Dead_Zone", 32, 8),
        ("CCW_Dead_Zone", 32, 8),
        ("DTs", 254, 60),
        ("Max_Temperature_Limit", 30, 45),
        ("Max_Voltage_Limit", 120, 125),
        ("Min_Voltage_Limit", 130, 120),
    ],
)
def test_a_setting_that_would_end_the_run_is_named_before_it(name, bad, usable):
    arm = VirtualArm(HIDDEN.changed(supply_v=12.2))
    for servo in 1, 4:
        arm.put(servo, name, bad)
    assert re.search(rf"shoulder_lift.* {name} \(register \d+\) is {bad}\b", refusal(arm))
    for servo in 1, 4:
        arm.put(servo, name, usable)
    arm.advance_to(0.02)
    run = SimulatedRun(arm, "short")
    assert (list(run)[-1], run.bridge.run.causes) == (Phase.PARKED, [])


def test_a_stored_voltage_limit_is_named_once_and_no_restart_is_advised():
    arm = VirtualArm(HIDDEN.changed(supply_v=12.2))
    for servo in range(6):
        arm.put(servo, "Max_Voltage_Limit", 120)
    _, problem = refusal(arm).splitlines()
    assert "all six servos report an alarm: voltage" in problem
    assert "4.0 to 12.0 V, and the supply is 12.2 V" in problem
    assert "off and on" not in problem


def test_a_torque_limit_is_traced_to_where_it_is_set():
    arm = VirtualArm(HIDDEN.changed(supply_v=5))
    arm.put(1, "Torque_Limit", 300)
    assert re.search(
        r"shoulder_lift would need .*Torque_Limit \(register 48\) is 300", refusal(arm)
    )
    for name, value in ("Lock", 0), ("Max_Torque_Limit", 100):
        arm.put(1, name, value)
    arm.power_cycle()
    assert "Max_Torque_Limit (register 16) is 100" in refusal(arm)


@pytest.mark.parametrize("seed", range(12))
def test_a_stowed_gripper_is_to_be_pointed_down_and_never_passes_as_reversed(seed):
    arm = with_wrist_at(-95, HiddenArm.from_seed(seed))
    assert "gripper pointing forwards and down" in refusal(arm)
    assert "reversed" not in refusal(arm)
    assert "contradicts naming it as reversed" in refusal(arm, "wrist_flex")


@pytest.mark.parametrize("joint", ["shoulder_lift", "elbow_flex", "wrist_flex"])
def test_a_declared_reversal_must_agree_with_the_folded_arm(joint):
    assert "contradicts naming it as reversed" in refusal(VirtualArm(HIDDEN), joint)
    backwards = VirtualArm(HIDDEN.changed(joints={joint: {"sign": -1}}))
    assert "counts backwards" in refusal(backwards)
    assert connect(backwards, joint).arm.signs.sum() == 4


@pytest.mark.parametrize("number", [21, 22])
def test_an_arm_homed_while_folded_is_told_to_start_in_the_middle_pose(owners_files, number):
    with pytest.raises(CalibError, match="Start it in the middle pose, not folded"):  # noqa: PT012
        arm = VirtualArm(HIDDEN)
        arm.calibration = ArmCalibration.from_json(owners_files[number], "its file")
        for servo, joint in enumerate(arm.calibration.joints):
            arm.put(servo, "Homing_Offset", joint.homing_offset)
            arm.put(servo, "Min_Position_Limit", joint.range_min)
            arm.put(servo, "Max_Position_Limit", joint.range_max)
        connect(arm)


@pytest.mark.parametrize(
    ("kind", "values"),
    [
        (BridgeSettings, {"rate_hz": 1000}),
        (BridgeSettings, {"command_timeout_s": 0.01}),
        (BridgeSettings, {"command_timeout_s": 0.08, "rate_hz": 50}),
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
