"""LeRobot's calibration file, and the arm's own frame that follows from it."""

import json
import os
from dataclasses import asdict, dataclass, fields
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np

from sim2real_calib.arm.so101 import JOINTS, ROLL, SERVO_IDS
from sim2real_calib.arm.sts3215 import RAD_PER_TICK, TICKS_PER_TURN
from sim2real_calib.arrays import Floats, Ints
from sim2real_calib.errors import InputError

_ROBOT_FOLDERS = ("so_follower", "so101_follower")  # LeRobot renamed the second in 0.4.3.
_MAX_HOMING_OFFSET_TICKS = 2047
_MAX_ROLL_TRAVEL_TICKS = 3980
"""Derived: 350° lies between the real travel and the whole turn that an unswept roll stores.
A sweep across the seam also stores nearly a whole turn."""

RECALIBRATE = (
    "Run lerobot-calibrate, and type c if it offers the old file. Start it in the middle pose, not "
    "folded: upper arm upright, forearm and gripper level and pointing forwards. Then move each "
    "joint from stop to stop."
)
"""LeRobot centres the encoders on the first pose. From a folded one, ranges cross the seam."""


@dataclass(frozen=True)
class JointCalibration:
    """One joint's entry, under LeRobot's names. The range includes the homing offset."""

    id: int
    drive_mode: int
    homing_offset: int
    range_min: int
    range_max: int


@dataclass(frozen=True)
class ArmCalibration:
    """Converts between encoder ticks and the arm's frame.

    In the arm's frame every joint, the gripper too, is zero in the middle of its range and grows
    with its ticks. Like LeRobot's degrees, it ignores ``drive_mode``. Arrays hold the joints on
    their last axis, in the order of ``JOINTS``.
    """

    joints: tuple[JointCalibration, ...]

    @classmethod
    def load(cls, path: Path) -> Self:
        """Read and check a calibration file."""
        try:
            return cls.from_json(path.read_bytes(), str(path))
        except OSError as error:
            raise InputError(
                f"cannot read the LeRobot calibration {path}: {error.strerror}"
            ) from error

    @classmethod
    def from_json(cls, text: str | bytes, source: str) -> Self:
        """Parse and check the text of a calibration file, which messages call ``source``."""
        try:
            entries = json.loads(text)  # Given bytes, this also skips a byte order mark.
        except (ValueError, RecursionError) as error:
            raise InputError(f"{source} is not JSON: {error}") from error
        if not isinstance(entries, dict):
            raise InputError(f"{source} is not a LeRobot calibration: it has no entry per joint")
        if "motor_names" in entries:
            raise InputError(
                f"{source} is in LeRobot's old format of parallel lists, which has no joint "
                f"ranges. {RECALIBRATE}"
            )
        if missing := [joint for joint in JOINTS if joint not in entries]:
            raise InputError(
                f"{source} is not the calibration of an SO-101: it lacks {', '.join(missing)}"
            )
        return cls(
            tuple(
                _parse_joint(entries[joint], servo_id, f"{source}: {joint}")
                for joint, servo_id in zip(JOINTS, SERVO_IDS, strict=True)
            )
        )

    def to_json(self) -> str:
        """Return the text of a file that LeRobot reads."""
        return json.dumps(dict(zip(JOINTS, map(asdict, self.joints), strict=True)), indent=4)

    @cached_property
    def min_ticks(self) -> Ints:
        return np.array([joint.range_min for joint in self.joints])

    @cached_property
    def max_ticks(self) -> Ints:
        return np.array([joint.range_max for joint in self.joints])

    @cached_property
    def zero_ticks(self) -> Floats:
        """The middle of each range, which may lie between two ticks."""
        return (self.min_ticks + self.max_ticks) / 2

    @cached_property
    def half_range_rad(self) -> Floats:
        """Each joint travels from minus this angle to plus this angle."""
        return self.to_rad(self.max_ticks)

    @property
    def roll_was_swept(self) -> bool:
        """Whether the roll's range ends at its stops. Since 0.4.3, LeRobot stores a whole turn."""
        return bool(self.max_ticks[ROLL] - self.min_ticks[ROLL] < _MAX_ROLL_TRAVEL_TICKS)

    def to_rad(self, ticks: Ints) -> Floats:
        return (ticks - self.zero_ticks) * RAD_PER_TICK

    def to_ticks(self, angles_rad: Floats) -> Ints:
        """Return the nearest ticks, without clamping them to the range."""
        return np.rint(angles_rad / RAD_PER_TICK + self.zero_ticks).astype(np.int64)


def find_calibration(arm_id: str) -> Path:
    """Return the file in which LeRobot keeps the calibration of the follower ``arm_id``."""
    folders = [_calibration_root() / "robots" / name for name in _ROBOT_FOLDERS]
    for folder in folders:
        if (path := folder / f"{arm_id}.json").is_file():
            return path
    known = sorted({path.stem for folder in folders for path in folder.glob("*.json")})
    advice = f"Calibrated arms: {', '.join(known)}." if known else "Run lerobot-calibrate first."
    raise InputError(f"no LeRobot calibration for the arm '{arm_id}' in {folders[0]}. {advice}")


def _calibration_root() -> Path:
    cache = os.environ.get("XDG_CACHE_HOME", "~/.cache")
    hub = os.path.expandvars(os.environ.get("HF_HOME", f"{cache}/huggingface"))
    lerobot = os.environ.get("HF_LEROBOT_HOME", f"{hub}/lerobot")
    return Path(os.environ.get("HF_LEROBOT_CALIBRATION", f"{lerobot}/calibration")).expanduser()


def _parse_joint(entry: object, servo_id: int, where: str) -> JointCalibration:
    keys = [field.name for field in fields(JointCalibration)]
    if not isinstance(entry, dict) or any(type(entry.get(key)) is not int for key in keys):
        raise InputError(f"{where} needs a whole number for each of {', '.join(keys)}")
    joint = JointCalibration(*(entry[key] for key in keys))
    if joint.id != servo_id:
        raise InputError(f"{where} has id {joint.id}, but on an SO-101 it is servo {servo_id}")
    if joint.drive_mode not in (0, 1):
        raise InputError(f"{where} has drive_mode {joint.drive_mode}, which must be 0 or 1")
    if abs(joint.homing_offset) > _MAX_HOMING_OFFSET_TICKS:
        raise InputError(
            f"{where} has homing_offset {joint.homing_offset}, but a servo stores at most "
            f"±{_MAX_HOMING_OFFSET_TICKS}. {RECALIBRATE}"
        )
    if not 0 <= joint.range_min < joint.range_max < TICKS_PER_TURN:
        raise InputError(
            f"{where} has the range {joint.range_min}..{joint.range_max}, which must rise within "
            f"0..{TICKS_PER_TURN - 1}. {RECALIBRATE}"
        )
    return joint
