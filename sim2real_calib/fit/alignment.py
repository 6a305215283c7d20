"""Signs and offsets from poses that were set by hand, and the file that keeps their readings."""

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from sim2real_calib.arm.lerobot_calibration import ArmCalibration
from sim2real_calib.arm.robot import Robot
from sim2real_calib.arm.so101 import SO101
from sim2real_calib.arrays import Floats
from sim2real_calib.errors import InputError

FORMAT = 1

POSES_RAD = np.array(SO101.alignment_poses_rad, dtype=float)
"""The SO-101's poses, by pose and joint. NaN is the open gripper, which shows only its sign."""


@dataclass(frozen=True)
class AlignmentConfig:
    """How well a person sets a pose. Tuned by judgement."""

    link_sigma_deg: float = 0.7  # Of one link's direction, in one pose.
    # What no repetition averages out: a biased eye, sag within the backlash, and how the jaws meet.
    bias_sigma_deg: float = 0.5
    gripper_bias_sigma_deg: float = 1.0
    least_opening_rad: float = math.radians(30)
    most_disagreement_rad: float = math.radians(6)


ALIGNMENT = AlignmentConfig()


@dataclass(frozen=True)
class Alignment:
    """What the poses say of each joint. Model angle = sign × reported angle + offset."""

    signs: Floats
    offsets_rad: Floats  # Within half a turn of zero.
    sigmas_rad: Floats  # Each offset's standard deviation.
    readings_rad: Floats  # The reported angles, by pose and joint.
    calibration: ArmCalibration | None = None  # LeRobot's at the time. They hold for no other.
    robot: Robot = SO101

    @classmethod
    def from_readings(
        cls,
        readings_rad: ArrayLike,
        calibration: ArmCalibration | None = None,
        robot: Robot = SO101,
    ) -> Self:
        """Solve for the arm that reported these angles in its poses, or raise InputError."""
        readings = np.array(readings_rad, dtype=float)
        poses, joints = len(robot.alignment_poses_rad), len(robot.joints)
        if poses < 2:
            raise InputError(f"the description of {robot.name} needs two alignment poses or more")
        if readings.shape != (poses, joints) or not np.isfinite(readings).all():
            raise InputError(f"expected {joints} angles for each of {poses} poses")
        if problems := contradictions(readings, robot):
            raise InputError(f"no sign and offset explain the readings: {'; '.join(problems)}")
        signs, offsets_rad, residuals_rad = _solve(readings, robot)
        # People set links against the table, so a joint between two such links has both errors.
        links = 1 + np.isin(range(joints), robot.gravity_loaded[1:])
        pose_sigma_rad = np.radians(ALIGNMENT.link_sigma_deg * np.sqrt(links))
        # A few readings can agree by luck, so their scatter only ever widens the interval.
        scatter_rad = np.maximum(np.nanstd(residuals_rad, axis=0, ddof=1), pose_sigma_rad)
        counts = np.isfinite(residuals_rad).sum(axis=0)
        bias_deg = np.where(
            robot.is_arm, ALIGNMENT.bias_sigma_deg, ALIGNMENT.gripper_bias_sigma_deg
        )
        sigmas_rad = np.hypot(scatter_rad / np.sqrt(counts), np.radians(bias_deg))
        return cls(signs, offsets_rad, sigmas_rad, readings, calibration, robot)

    @classmethod
    def load(cls, path: str | Path, robot: Robot = SO101) -> Self:
        """Read a file that ``align`` wrote, and solve its readings anew."""
        try:
            document = json.loads(Path(path).read_bytes())
            if document["format"] != FORMAT:
                raise InputError(
                    f"it has format {document['format']}, but this version of sim2real_calib "
                    f"reads {FORMAT}. Upgrade it."
                )
            readings_rad = [
                [pose[j] for j in robot.joint_names] for pose in document["readings_rad"]
            ]
            calibration = None
            if (entries := document["lerobot_calibration"]) is not None:
                calibration = ArmCalibration.from_json(json.dumps(entries), "lerobot_calibration")
            return cls.from_readings(readings_rad, calibration, robot)
        except OSError as error:
            raise InputError(f"cannot read the alignment {path}: {error.strerror}") from error
        except KeyError as error:
            raise InputError(f"{path} is not an alignment: it lacks {error}") from error
        except (InputError, ValueError, TypeError) as error:
            raise InputError(f"cannot use the alignment {path}: {error}") from error

    def to_json(self) -> str:
        """Return the text of the file."""
        joints = self.robot.joint_names
        document = {
            "format": FORMAT,
            "readings_rad": [dict(zip(joints, pose, strict=True)) for pose in self.readings_rad],
            "lerobot_calibration": self.calibration and json.loads(self.calibration.to_json()),
        }
        return json.dumps(document, indent=1) + "\n"


def contradictions(readings_rad: Floats, robot: Robot = SO101) -> list[str]:
    """Name the joints that no sign and offset explain. Poses not yet read are rows of NaN."""
    residuals_rad = _solve(readings_rad, robot).residuals_rad
    spreads_rad = np.fmax.reduce(residuals_rad) - np.fmin.reduce(residuals_rad)
    problems = []
    if apart := [
        f"{joint} by {math.degrees(spread_rad):.0f}°"
        for joint, spread_rad in zip(robot.joint_names, spreads_rad, strict=True)
        if spread_rad > ALIGNMENT.most_disagreement_rad
    ]:
        problems.append(f"the poses disagree on {', '.join(apart)}")
    for joint, shut, wide in _openings(robot):
        if abs(readings_rad[wide, joint] - readings_rad[shut, joint]) < ALIGNMENT.least_opening_rad:
            name = robot.joint_names[joint]
            problems.append(
                f"the {name} must be shut in pose {shut + 1} and wide open in pose {wide + 1}"
            )
    return problems


class _Solution(NamedTuple):
    signs: Floats
    offsets_rad: Floats
    residuals_rad: Floats


def _solve(readings_rad: Floats, robot: Robot) -> _Solution:
    poses_rad = np.array(robot.alignment_poses_rad, dtype=float)

    def with_signs(signs: Floats) -> _Solution:
        # On the unit circle, because an encoder may pass its seam between two poses.
        implied = np.exp(1j * (poses_rad - signs * readings_rad))
        offsets_rad = np.angle(np.nansum(implied, axis=0))
        return _Solution(signs, offsets_rad, np.angle(implied * np.exp(-1j * offsets_rad)))

    forwards, backwards = (
        np.nansum(with_signs(np.full(len(robot.joints), sign)).residuals_rad ** 2, axis=0)
        for sign in (1.0, -1.0)
    )
    signs = np.where(forwards <= backwards, 1.0, -1.0)
    for joint, shut, wide in _openings(robot):
        signs[joint] = -1.0 if readings_rad[wide, joint] < readings_rad[shut, joint] else 1.0
    return with_signs(signs)


def _openings(robot: Robot) -> Iterator[tuple[int, int, int]]:
    """Yield a gripper's index, the first pose that shuts it, and each pose that opens it wide."""
    wide_open = np.isnan(np.array(robot.alignment_poses_rad, dtype=float))
    for pose, joint in np.argwhere(wide_open).tolist():
        yield joint, int(wide_open[:, joint].argmin()), pose
