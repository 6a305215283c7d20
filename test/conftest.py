import csv
import json
import os
from collections import defaultdict
from pathlib import Path

import pytest

from sim2real_calib.arm.so101 import JOINTS
from sim2real_calib.arm.virtual.hidden import HiddenArm
from sim2real_calib.calibrate import calibrate
from sim2real_calib.excitation.simulate import record_virtual
from sim2real_calib.logs.csv_log import write_csv
from sim2real_calib.logs.read import read_log
from sim2real_calib.logs.recording import arm_motion

SHARED = Path(__file__).resolve().parents[2] / "shared"


@pytest.fixture(scope="session")
def shared():
    """The folder of other people's recordings and models, which lies beside the checkout."""
    if not SHARED.is_dir():
        reason = f"needs the real recordings and models in {SHARED}"
        if os.environ.get("CI") == "true":
            pytest.fail(reason)
        pytest.skip(reason)
    return SHARED


@pytest.fixture(scope="session")
def owners_files(shared):
    """The text of 27 owners' LeRobot calibration files. Arms 21 and 22 were homed while folded."""
    arms = defaultdict(dict)
    table = (shared / "recordings/calibration/ranges.csv").read_text(encoding="utf-8")
    for row in csv.DictReader(table.splitlines()):
        arm, joint = arms[row.pop("arm")], row.pop("joint")
        arm[joint] = {"id": len(arm) + 1, "drive_mode": 0} | {k: int(v) for k, v in row.items()}
    return [json.dumps(arm) for arm in arms.values()]


@pytest.fixture(scope="session")
def hidden_arm():
    return HiddenArm.from_seed(0).changed(payload_kg=0.05)


@pytest.fixture(scope="session")
def virtual_bag(hidden_arm, tmp_path_factory):
    """The full plan on the virtual arm, whose physics the fit does not share."""
    bag = tmp_path_factory.mktemp("virtual") / "bag"
    record_virtual(hidden_arm, bag)
    return bag


@pytest.fixture(scope="session")
def calibrated(virtual_bag):
    """That bag's calibration folder."""
    calibrate([virtual_bag], virtual_bag.parent)
    return virtual_bag.parent


@pytest.fixture(scope="session")
def virtual_motion(virtual_bag):
    """The part of that bag in which the arm is clear of its rest pose."""
    recording = read_log(virtual_bag)
    clear = [segment for segment in recording.segments if segment.role != "transit"]
    return arm_motion(recording).between(clear[0].start_s, clear[-1].end_s)


@pytest.fixture
def save_log(tmp_path):
    """Return a function that writes a motion as a CSV log."""

    def save(motion, name="log.csv", joints=JOINTS):
        columns = {"cmd": motion.commands_at(motion.time_s), "pos": motion.readings}
        named = {
            f"{j}_{kind}": x[:, JOINTS.index(j)] for j in joints for kind, x in columns.items()
        }
        write_csv(tmp_path / name, motion.time_s, named)
        return tmp_path / name

    return save
