"""The part of a calibration folder that a simulation needs."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self
from zipfile import BadZipFile

import numpy as np

from sim2real_calib.arm.robot import JointFrames, Robot
from sim2real_calib.arm.so101 import SO101
from sim2real_calib.arrays import Floats
from sim2real_calib.errors import InputError
from sim2real_calib.estimation.parameters import Values
from sim2real_calib.model.priors import FULL

FORMAT = 1
MJCF_NAME = "so101.xml"
MANIFEST_NAME = "calibration.json"
REPORT_NAME = "report.html"
MOTION_NAME = "motion.npz"
RESIDUAL_NAME = "residual.npz"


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
    def load(cls, folder: str | Path) -> Self:
        manifest, path = read_manifest(folder), Path(folder) / MANIFEST_NAME
        if "model" in manifest:
            raise InputError(
                f"{folder} was fitted with --parameters, so it has no servo model. Only `replay` "
                "takes such a folder."
            )
        try:
            robot = robot_of(manifest, Path(folder))
            joints = [manifest["joints"][joint] for joint in robot.joint_names]
            values = {}
            for parameter in FULL:
                owners = [manifest] if parameter.own_spread is None else joints
                entries = [owner["parameters"][parameter.name]["value"] for owner in owners]
                values[parameter.name] = np.array(entries, dtype=float)
            values["offset"] = np.array([joint["offset"] for joint in joints], dtype=float)
            signs = np.array([joint["sign"] for joint in joints], dtype=float)
            if not np.isfinite(np.concatenate([*values.values()])).all() or (abs(signs) != 1).any():
                raise ValueError("each value must be a number, and each sign 1 or -1")
            return cls(signs, values, robot)
        except KeyError as error:
            raise InputError(f"{path} is not a whole calibration: it lacks {error}") from error
        except (ValueError, TypeError) as error:
            raise InputError(f"{path} is not a calibration: {error}") from error


def robot_of(manifest: Mapping[str, Any], folder: Path) -> Robot:
    """Return the robot that a folder describes. One without a description is an SO-101's."""
    return Robot.from_document(manifest["robot"], folder) if manifest.get("robot") else SO101


def read_manifest(folder: str | Path) -> dict[str, Any]:
    """Return calibration.json, if it has a format that this version reads."""
    path = Path(folder) / MANIFEST_NAME
    try:
        manifest: dict[str, Any] = json.loads(path.read_bytes())
        newer = manifest["format"] > FORMAT
    except OSError as error:
        raise InputError(f"cannot read the calibration {path}: {error.strerror}") from error
    except (KeyError, ValueError, TypeError) as error:
        raise InputError(f"{path} is not a calibration: {error}") from error
    if newer:
        raise InputError(
            f"{path} has format {manifest['format']}, but this version of sim2real_calib reads up "
            f"to {FORMAT}. Upgrade it."
        )
    return manifest


# The joint posterior samples that a calibration folder keeps.

SAMPLES_NAME = "posterior.npz"


def load_samples(folder: str | Path) -> Values:
    """Return the full model's parameters by name, with a row for each sample."""
    return load_arrays(Path(folder) / SAMPLES_NAME)


def load_arrays(path: Path) -> Values:
    try:
        with np.load(path) as arrays:
            return dict(arrays)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}") from error
    except (BadZipFile, ValueError, EOFError) as error:
        raise InputError(f"{path} is damaged") from error
