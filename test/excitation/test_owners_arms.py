"""The full plan on arms that have the ranges of real owners' calibration files."""

import math

import pytest

from sim2real_calib.arm.lerobot_calibration import ArmCalibration
from sim2real_calib.arm.so101 import JOINTS
from sim2real_calib.arm.virtual.arm import VirtualArm
from sim2real_calib.arm.virtual.hidden import STOPS_DEG, HiddenArm
from sim2real_calib.excitation.simulate import SimulatedRun


def owners_arm(text, seed):
    """Return an arm with this file's ranges. A short sweep lacks all of its travel on one side."""
    calibration, drawn = ArmCalibration.from_json(text, "its file"), HiddenArm.from_seed(seed)
    joints = {}
    for name, half_rad, middle_ticks in zip(
        JOINTS, calibration.half_range_rad.tolist(), calibration.zero_ticks, strict=True
    ):
        low_rad, high_rad = map(math.radians, STOPS_DEG[name])
        from_low = {"shoulder_lift": True, "elbow_flex": False, "gripper": True}.get(name, seed % 2)
        joints[name] = {
            "range_rad": 2 * half_rad,
            "middle_ticks": round(middle_ticks),
            "offset_rad": low_rad + half_rad if from_low else high_rad - half_rad,
        }
    if not calibration.roll_was_swept:
        joints["wrist_roll"] = {"range_rad": math.tau}
    return drawn.changed(joints=joints)


@pytest.mark.parametrize(
    "number",
    [1, 7, 10, 13, 17],
    ids=["gripper 71°", "wrist 174°", "wrist homed 60° off", "pan 140°", "lift 224°"],
)
def test_the_oddest_files_complete_the_plan_and_touch_nothing(owners_files, number):
    run = SimulatedRun(VirtualArm(owners_arm(owners_files[number], number)))
    touching = {run.player.activity for _ in run if run.bus.arm.data.ncon}
    assert all(activity.endswith(" rest") for activity in touching)
    assert not run.bridge.run.causes
