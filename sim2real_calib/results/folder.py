"""Writes a calibration folder of any model, whole or not at all."""

import json
import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import mujoco
import numpy as np

from sim2real_calib.arrays import Floats
from sim2real_calib.errors import CalibError, InputError
from sim2real_calib.estimation.parameters import Values
from sim2real_calib.logs.recording import Channel, Recording, Segment
from sim2real_calib.logs.windows import Exclusion, Window
from sim2real_calib.model.base import ASSETS_NAME, BaseModel, write_mjcf
from sim2real_calib.model.calibration import (
    MANIFEST_NAME,
    MJCF_NAME,
    MOTION_NAME,
    REPORT_NAME,
    RESIDUAL_NAME,
    SAMPLES_NAME,
    Calibration,
    load_arrays,
    read_manifest,
)
from sim2real_calib.results.report import Document

# The motion that a calibration rests on, kept in its folder, and the fit opened again with it.
#
# A later fit adds it to new logs. That updates the posterior exactly, where multiplying two normal
# approximations would not, and would count the model's discrepancy as independent in each.

ALIGNMENT_NAME = "alignment.json"


@dataclass(frozen=True, eq=False)
class StoredFit:
    """A calibration folder, opened to check, compare or export it.

    Attributes:
        folder: Its own path, which stays put when a history's ``current`` moves on.
        calibration: As published.
        base: Its so101.xml, which already carries the payload.
        recordings: The motion that it rests on.
        accelerations: By recording, its limit in rad/s², where that is not the published one.
        exclusions: What the fit left out of them.
    """

    folder: Path
    calibration: Calibration
    base: BaseModel
    recordings: Sequence[Recording]
    accelerations: Mapping[int, float]
    exclusions: Sequence[Exclusion]

    @classmethod
    def load(cls, folder: Path) -> Self:
        folder = folder.resolve()
        calibration, recordings = Calibration.load(folder), load_motion(folder)
        robot = calibration.robot
        recordings = [replace(each, robot=robot) for each in recordings]
        grippers = robot.names_of(robot.is_gripper)
        try:
            entries = iter(read_manifest(folder)["logs"])
            logs = [next(e for e in entries if e["name"] == each.name) for each in recordings]
            limits = enumerate(log["other_acceleration_rad_s2"] for log in logs)
            accelerations = {index: limit for index, limit in limits if limit}
            exclusions = [
                Exclusion(
                    index,
                    each["start_s"],
                    each["end_s"],
                    each["kind"],
                    each["joint"],
                    grasp=each["joint"] in grippers,
                )
                for index, log in enumerate(logs)
                for each in log["left_out"]
            ]
        except (KeyError, TypeError, StopIteration) as error:
            raise InputError(
                f"{folder / MANIFEST_NAME} does not describe the logs in {MOTION_NAME}"
            ) from error
        base = BaseModel.load(folder / robot.mjcf_path.name, robot)
        return cls(folder, calibration, base, recordings, accelerations, exclusions)

    @property
    def values(self) -> Values:
        """The full model's on ``base``, so without the payload."""
        return self.calibration.values | {"payload": np.zeros(1)}


def store_motion(path: Path, recordings: Sequence[Recording], windows: Sequence[Window]) -> None:
    """Write the parts of the recordings that the windows cover."""
    arrays: dict[str, Any] = {}
    logs: list[dict[str, Any]] = []
    for log, recording in enumerate(recordings):
        if own := [window for window in windows if window.log == log]:
            for name, channel in recording.channels.items():
                kept = _covering(channel.time_s, own)
                arrays[f"{len(logs)}/{name}"] = np.array(
                    [channel.time_s[kept], channel.values[kept]]
                )
            spans = [(window.start_s, window.end_s) for window in own]
            described = {
                key: getattr(recording, key)
                for key in ("name", "registers", "supply_v", "nominal_fps", "half_ranges_rad")
            }
            logs.append(described | {"notes": recording.notes, "spans_s": spans})
    np.savez_compressed(path, logs=json.dumps(logs), **arrays)


def load_motion(folder: Path) -> list[Recording]:
    arrays = load_arrays(folder / MOTION_NAME)
    try:
        return [
            Recording(
                name=log["name"],
                channels={
                    key.removeprefix(f"{index}/"): Channel(*columns)
                    for key, columns in arrays.items()
                    if key.startswith(f"{index}/")
                },
                segments=tuple(
                    Segment("earlier", start, end, "fit") for start, end in log["spans_s"]
                ),
                registers=log["registers"],
                supply_v=log["supply_v"],
                nominal_fps=log["nominal_fps"],
                half_ranges_rad=log["half_ranges_rad"],
                notes=tuple(log["notes"]),
            )
            for index, log in enumerate(json.loads(str(arrays["logs"])))
        ]
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(f"{folder / MOTION_NAME} is not a calibration's motion") from error


def _covering(time_s: Floats, windows: Sequence[Window]) -> list[int]:
    """Return the samples within the windows, and the one that holds at each one's start."""
    edges = np.searchsorted(time_s, [(w.motion.time_s[0], w.end_s) for w in windows], side="right")
    return sorted({row for first, last in edges.tolist() for row in range(max(first - 1, 0), last)})


_NAMES = (ASSETS_NAME, MOTION_NAME, RESIDUAL_NAME, SAMPLES_NAME, REPORT_NAME, MANIFEST_NAME)


def check_free(out: Path, mjcf_name: str = MJCF_NAME) -> None:
    """Refuse, before any work is done, a folder that cannot take a calibration."""
    nearest = next(path for path in (out, *out.absolute().parents) if os.path.lexists(path))
    if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
        raise InputError(f"cannot write to {out}: {nearest} is not a folder that you can write to")
    if taken := [name for name in (mjcf_name, *_NAMES) if (out / name).exists()]:
        raise InputError(
            f"{out} already holds {taken[-1]}, which is never overwritten. Choose another folder."
        )


@contextmanager
def publishing(
    out: Path, mjcf_name: str, spec: mujoco.MjSpec, manifest: Document, report: str, samples: Values
) -> Iterator[Path]:
    """Yield a draft of the folder, to add further files to. Then move it all into ``out``."""
    try:
        out.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".writing-", dir=out) as name:
            draft = Path(name)
            write_mjcf(spec, draft / mjcf_name)
            (draft / REPORT_NAME).write_text(report, encoding="utf-8", errors="replace")
            text = json.dumps(manifest, indent=1, allow_nan=False)
            (draft / MANIFEST_NAME).write_text(text, encoding="utf-8")
            np.savez(draft / SAMPLES_NAME, allow_pickle=False, **samples)
            yield draft
            check_free(out, mjcf_name)
            # The manifest arrives last, so that a folder which has it is whole.
            for entry in sorted(draft.iterdir(), key=lambda path: path.name == MANIFEST_NAME):
                entry.rename(out / entry.name)
    except OSError as error:
        raise CalibError(f"cannot write to {out}: {error.strerror}") from error
