"""The numbers in a calibration folder: the model's values, and their posterior samples.

Reading them needs no MuJoCo, so that a robot's own computer can do it.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Self
from zipfile import BadZipFile

import numpy as np

from sim2real_calib.arm.robot import JointFrames, Robot
from sim2real_calib.arm.so101 import SO101
from sim2real_calib.arrays import Floats
from sim2real_calib.errors import InputError
from sim2real_calib.estimation.parameters import Values
from sim2real_calib.files import PathLike
from sim2real_calib.manifest import MANIFEST_NAME, ServoManifest, load_servo_manifest
from sim2real_calib.model.priors import SERVO_PARAMETERS

MJCF_NAME = SO101.mjcf_path.name
REPORT_NAME = "report.html"
SAMPLES_NAME = "posterior.npz"
MOTION_NAME = "motion.npz"
RESIDUAL_NAME = "residual.npz"
SAMPLE_COUNT = 256  # The joint draws from the posterior that a folder keeps.

LATER_PARAMETERS: dict[str, float] = {}
"""Each servo parameter that older folders lack, with the value at which it does nothing."""


@dataclass(frozen=True)
class Calibration:
    """An arm's signs and its full model's values. Model angle = sign × reported angle + offset."""

    signs: Floats
    values: Values
    robot: Robot = SO101

    @property
    def frames(self) -> JointFrames:
        return JointFrames(self.signs, self.offsets_rad)

    @property
    def offsets_rad(self) -> Floats:
        return self.values["offset"]

    @property
    def goal_bias_rad(self) -> Floats:
        """In the model's frame, a servo's goal is ``goal_scale`` × the command, plus this."""
        shift_rad = self.offsets_rad * (1 - self.values["goal_scale"])
        return self.signs * self.values["goal_bias"] + shift_rad

    @classmethod
    def load(cls, folder: PathLike) -> Self:
        return cls.from_manifest(load_servo_manifest(folder), folder)

    @classmethod
    def from_manifest(cls, manifest: ServoManifest, folder: PathLike) -> Self:
        robot, path = manifest.robot_in(folder), Path(folder) / MANIFEST_NAME
        try:
            joints = [manifest.joints[joint] for joint in robot.joint_names]
            own = [joint.parameters for joint in joints]
            values = {}
            for parameter in SERVO_PARAMETERS:
                owners = [manifest.parameters] if parameter.own_spread is None else own
                if (name := parameter.name) in LATER_PARAMETERS and name not in owners[0]:
                    values[name] = np.full(len(owners), LATER_PARAMETERS[name], float)
                else:
                    values[name] = np.array([each[name].value for each in owners])
        except KeyError as error:
            raise InputError(f"{path} is not a whole calibration: it lacks {error}") from error
        values["offset"] = np.array([joint.offset for joint in joints])
        signs = np.array([joint.sign for joint in joints], dtype=float)
        if not np.isfinite(np.concatenate([*values.values()])).all() or (abs(signs) != 1).any():
            raise InputError(
                f"{path} is not a calibration: each value must be a number, and each sign 1 or -1"
            )
        return cls(signs, values, robot)


def load_samples(folder: PathLike) -> Values:
    """Return joint draws from the posterior: each parameter by name, with a row for each draw."""
    samples = load_arrays(Path(folder) / SAMPLES_NAME)
    if lacking := LATER_PARAMETERS.keys() - samples.keys():
        values = Calibration.load(folder).values
        draws = max(map(len, samples.values()), default=0)
        samples |= {name: np.tile(values[name], (draws, 1)) for name in lacking}
    return samples


def load_arrays(path: Path) -> Values:
    try:
        with np.load(path) as arrays:
            return dict(arrays)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}") from error
    except (BadZipFile, ValueError, EOFError) as error:
        raise InputError(f"{path} is damaged") from error
