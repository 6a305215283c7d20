"""The numbers in a calibration folder: the model's values, their samples, and the fitted motion.

Reading them needs no MuJoCo, so that a robot's own computer can do it.
"""

import json
from collections.abc import Sequence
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
from sim2real_calib.files import PathLike
from sim2real_calib.logs.recording import Channel, Recording, Segment
from sim2real_calib.logs.windows import Window
from sim2real_calib.manifest import MANIFEST_NAME, ServoLog, ServoManifest, load_servo_manifest
from sim2real_calib.model.priors import FULL

MJCF_NAME = SO101.mjcf_path.name
REPORT_NAME = "report.html"
SAMPLES_NAME = "posterior.npz"
MOTION_NAME = "motion.npz"
RESIDUAL_NAME = "residual.npz"
SAMPLE_COUNT = 256  # The joint draws from the posterior that a folder keeps.

# The fields of a Recording that motion.npz keeps as they are.
_KEPT_FIELDS = ("name", "registers", "supply_v", "nominal_fps", "half_ranges_rad")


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
            for parameter in FULL:
                owners = [manifest.parameters] if parameter.own_spread is None else own
                values[parameter.name] = np.array([each[parameter.name].value for each in owners])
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
    return load_arrays(Path(folder) / SAMPLES_NAME)


def store_motion(path: Path, recordings: Sequence[Recording], windows: Sequence[Window]) -> None:
    """Write the parts of the recordings that the windows cover.

    A later fit adds them to its new logs. That updates the posterior exactly, where multiplying two
    normal approximations would not, and would count the model's error as independent in each.
    """
    arrays: dict[str, Any] = {}
    logs: list[dict[str, Any]] = []
    for index, recording in enumerate(recordings):
        if own := [window for window in windows if window.log == index]:
            for name, channel in recording.channels.items():
                rows = _rows_within(channel.time_s, own)
                arrays[f"{len(logs)}/{name}"] = [channel.time_s[rows], channel.values[rows]]
            fields = {key: getattr(recording, key) for key in (*_KEPT_FIELDS, "notes")}
            logs.append(fields | {"spans_s": [(each.start_s, each.end_s) for each in own]})
    np.savez_compressed(path, logs=json.dumps(logs), **arrays)


def load_motion(folder: Path, manifest: ServoManifest) -> list[tuple[Recording, ServoLog]]:
    """Return each log that ``store_motion`` wrote, with its entry in the folder's manifest."""
    arrays, entries, logs = load_arrays(folder / MOTION_NAME), iter(manifest.logs), []
    try:
        for index, log in enumerate(json.loads(str(arrays["logs"]))):
            # Both lists are in one order, but a log of which nothing was used has no motion.
            entry = next(each for each in entries if each.name == log["name"])
            recording = Recording(
                channels={
                    key.removeprefix(f"{index}/"): Channel(*columns)
                    for key, columns in arrays.items()
                    if key.startswith(f"{index}/")
                },
                segments=tuple(Segment("earlier", a, b, "fit") for a, b in log["spans_s"]),
                notes=tuple(log["notes"]),
                robot=manifest.robot_in(folder),
                assumed_ranges=entry.assumed_ranges,
                zero_at_half_turn=entry.zero_at_half_turn,
                **{key: log[key] for key in _KEPT_FIELDS},
            )
            logs.append((recording, entry))
    except StopIteration:
        path = folder / MANIFEST_NAME
        raise InputError(f"{path} does not describe the logs in {MOTION_NAME}") from None
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(f"{folder / MOTION_NAME} is not a calibration's motion") from error
    return logs


def load_arrays(path: Path) -> Values:
    try:
        with np.load(path) as arrays:
            return dict(arrays)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}") from error
    except (BadZipFile, ValueError, EOFError) as error:
        raise InputError(f"{path} is damaged") from error


def _rows_within(time_s: Floats, windows: Sequence[Window]) -> list[int]:
    """Return the samples within the windows, and the one that holds at each one's start."""
    edges = np.searchsorted(time_s, [(w.motion.time_s[0], w.end_s) for w in windows], side="right")
    return sorted({row for first, last in edges.tolist() for row in range(max(first - 1, 0), last)})
