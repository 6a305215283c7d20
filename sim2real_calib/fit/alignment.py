"""Signs and offsets from poses that were set by hand, and the file that keeps their readings."""

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from sim2real_calib.arm.lerobot_calibration import ArmCalibration
from sim2real_calib.arm.so101 import JOINTS
from sim2real_calib.arrays import Floats
from sim2real_calib.errors import InputError

FORMAT = 1

_QUARTER_RAD = math.pi / 2
_SQUARE_ROLL_RAD = 0.0487  # At the model's zero, the gripper is rolled this far out of square.
_SHUT_RAD = -0.199  # The fingertips meet here, 1.4° beyond the limit of the makers' model.

POSES_RAD = np.array(
    [
        [0, 0, 0, 0, _SQUARE_ROLL_RAD, _SHUT_RAD],
        [-_QUARTER_RAD, 0, -_QUARTER_RAD, 0, _SQUARE_ROLL_RAD - _QUARTER_RAD, np.nan],
        [_QUARTER_RAD, -_QUARTER_RAD, 0, _QUARTER_RAD, _SQUARE_ROLL_RAD + _QUARTER_RAD, _SHUT_RAD],
    ]
)
"""By pose and joint, in the model's frame. NaN is the open gripper, which shows only its sign."""

_OPEN_POSE = 1
_MIN_OPENING_RAD = math.radians(30)
_MAX_DISAGREEMENT_RAD = math.radians(6)

# People set links against the table, so elbow and wrist each carry the errors of two links.
_POSE_SIGMA_RAD = np.radians(0.7 * np.sqrt([1, 1, 2, 2, 1, 1]))
# What no repetition averages out: a biased eye, sag within the backlash, and how the jaws meet.
_SHARED_SIGMA_RAD = np.radians([0.5, 0.5, 0.5, 0.5, 0.5, 1.0])


@dataclass(frozen=True)
class Alignment:
    """What the poses say of each joint. Model angle = sign × reported angle + offset.

    Attributes:
        signs: 1 or -1.
        offsets_rad: Within half a turn of zero.
        sigmas_rad: Each offset's standard deviation.
        readings_rad: The reported angles, by pose and joint.
        calibration: The LeRobot calibration under which they were read. They hold for no other.
    """

    signs: Floats
    offsets_rad: Floats
    sigmas_rad: Floats
    readings_rad: Floats
    calibration: ArmCalibration | None = None

    @classmethod
    def from_readings(
        cls, readings_rad: ArrayLike, calibration: ArmCalibration | None = None
    ) -> Self:
        """Solve for the arm that reported these angles in ``POSES_RAD``, or raise InputError."""
        readings = np.array(readings_rad, dtype=float)
        if readings.shape != POSES_RAD.shape or not np.isfinite(readings).all():
            raise InputError(f"expected {len(JOINTS)} angles for each of {len(POSES_RAD)} poses")
        if problems := contradictions(readings):
            raise InputError(f"no sign and offset explain the readings: {'; '.join(problems)}")
        signs, offsets_rad, residuals_rad = _solve(readings)
        counts = np.isfinite(residuals_rad).sum(axis=0)
        # Three readings can agree by luck, so their scatter only ever widens the interval.
        scatter_rad = np.maximum(np.nanstd(residuals_rad, axis=0, ddof=1), _POSE_SIGMA_RAD)
        sigmas_rad = np.hypot(scatter_rad / np.sqrt(counts), _SHARED_SIGMA_RAD)
        return cls(signs, offsets_rad, sigmas_rad, readings, calibration)

    @classmethod
    def load(cls, path: str | Path) -> Self:
        """Read a file that ``align`` wrote, and solve its readings anew."""
        try:
            document = json.loads(Path(path).read_bytes())
            if document["format"] != FORMAT:
                raise InputError(
                    f"it has format {document['format']}, but this version of sim2real_calib "
                    f"reads {FORMAT}. Upgrade it."
                )
            readings_rad = [[pose[joint] for joint in JOINTS] for pose in document["readings_rad"]]
            calibration = None
            if (entries := document["lerobot_calibration"]) is not None:
                calibration = ArmCalibration.from_json(json.dumps(entries), "lerobot_calibration")
            return cls.from_readings(readings_rad, calibration)
        except OSError as error:
            raise InputError(f"cannot read the alignment {path}: {error.strerror}") from error
        except KeyError as error:
            raise InputError(f"{path} is not an alignment: it lacks {error}") from error
        except (InputError, ValueError, TypeError) as error:
            raise InputError(f"cannot use the alignment {path}: {error}") from error

    def to_json(self) -> str:
        """Return the text of the file."""
        document = {
            "format": FORMAT,
            "readings_rad": [dict(zip(JOINTS, pose, strict=True)) for pose in self.readings_rad],
            "lerobot_calibration": self.calibration and json.loads(self.calibration.to_json()),
        }
        return json.dumps(document, indent=1) + "\n"


def contradictions(readings_rad: Floats) -> list[str]:
    """Name the joints that no sign and offset explain. Poses not yet read are rows of NaN."""
    residuals_rad = _solve(readings_rad).residuals_rad
    spreads_rad = np.fmax.reduce(residuals_rad) - np.fmin.reduce(residuals_rad)
    problems = []
    if apart := [
        f"{joint} by {math.degrees(spread_rad):.0f}°"
        for joint, spread_rad in zip(JOINTS, spreads_rad, strict=True)
        if spread_rad > _MAX_DISAGREEMENT_RAD
    ]:
        problems.append(f"the poses disagree on {', '.join(apart)}")
    if abs(_opening_rad(readings_rad)) < _MIN_OPENING_RAD:
        problems.append(
            f"the gripper must be shut in pose 1 and wide open in pose {_OPEN_POSE + 1}"
        )
    return problems


class _Solution(NamedTuple):
    signs: Floats
    offsets_rad: Floats
    residuals_rad: Floats


def _solve(readings_rad: Floats) -> _Solution:
    forwards, backwards = (_with_signs(np.full(len(JOINTS), s), readings_rad) for s in (1.0, -1.0))
    costs = [np.nansum(solution.residuals_rad**2, axis=0) for solution in (forwards, backwards)]
    signs = np.where(costs[0] <= costs[1], 1.0, -1.0)
    signs[-1] = -1.0 if _opening_rad(readings_rad) < 0 else 1.0
    return _with_signs(signs, readings_rad)


def _with_signs(signs: Floats, readings_rad: Floats) -> _Solution:
    # On the unit circle, because the roll's encoder may pass its seam between two poses.
    implied = np.exp(1j * (POSES_RAD - signs * readings_rad))
    offsets_rad = np.angle(np.nansum(implied, axis=0))
    return _Solution(signs, offsets_rad, np.angle(implied * np.exp(-1j * offsets_rad)))


def _opening_rad(readings_rad: Floats) -> float:
    return float(readings_rad[_OPEN_POSE, -1] - readings_rad[0, -1])
