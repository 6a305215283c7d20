"""The calibration folder: writing one whole or not at all, and opening a servo fit's again."""

import os
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import mujoco
import numpy as np

from sim2real_calib.errors import CalibError, InputError
from sim2real_calib.estimation.parameters import Values
from sim2real_calib.logs.recording import Recording
from sim2real_calib.logs.windows import Exclusion
from sim2real_calib.manifest import (
    MANIFEST_NAME,
    Manifest,
    ServoManifest,
    encode_manifest,
    load_servo_manifest,
)
from sim2real_calib.model.base import ASSETS_NAME, BaseModel, write_mjcf
from sim2real_calib.model.calibration import (
    MJCF_NAME,
    MOTION_NAME,
    REPORT_NAME,
    RESIDUAL_NAME,
    SAMPLES_NAME,
    Calibration,
)
from sim2real_calib.model.residual import Learned
from sim2real_calib.model.stored_motion import load_motion

ALIGNMENT_NAME = "alignment.json"
FILE_NAMES = (ASSETS_NAME, MOTION_NAME, RESIDUAL_NAME, SAMPLES_NAME, REPORT_NAME, MANIFEST_NAME)
"""What only a fit writes, other than its MJCF."""


@dataclass(frozen=True, eq=False)
class StoredFit:
    """A servo fit's whole folder, opened to continue, check, compare or export it.

    Attributes:
        folder: Its own path, which stays put when a history's ``current`` moves on.
        manifest: Its calibration.json.
        calibration: As published.
        base: Its MJCF, which already carries the payload.
        recordings: The motion that it rests on.
        accelerations: By recording, its limit in rad/s², where that is not the published one.
        exclusions: What the fit left out of them.
    """

    folder: Path
    manifest: ServoManifest
    calibration: Calibration
    base: BaseModel
    recordings: Sequence[Recording]
    accelerations: Mapping[int, float]
    exclusions: Sequence[Exclusion]

    @classmethod
    def load(cls, folder: Path) -> Self:
        folder = folder.resolve()
        manifest = load_servo_manifest(folder)
        calibration = Calibration.from_manifest(manifest, folder)
        robot, logs = calibration.robot, load_motion(folder, manifest)
        grippers = robot.names_of(robot.is_gripper)
        accelerations, exclusions = {}, []
        for index, (_, entry) in enumerate(logs):
            if entry.other_acceleration_rad_s2:
                accelerations[index] = entry.other_acceleration_rad_s2
            exclusions += [
                Exclusion(index, s.start_s, s.end_s, s.kind, s.joint, grasp=s.joint in grippers)
                for s in entry.left_out
            ]
        base = BaseModel.load(folder / manifest.model_name, robot)
        recordings = [recording for recording, _ in logs]
        return cls(folder, manifest, calibration, base, recordings, accelerations, exclusions)

    @property
    def values(self) -> Values:
        """The full model's on ``base``, so without the payload."""
        return self.calibration.values | {"payload": np.zeros(1)}


def check_free(out: Path, mjcf_name: str = MJCF_NAME) -> None:
    """Refuse, before any work is done, a folder that cannot take a calibration."""
    nearest = next(path for path in (out, *out.absolute().parents) if os.path.lexists(path))
    if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
        raise InputError(f"cannot write to {out}: {nearest} is not a folder that you can write to")
    _check_absent(out, (mjcf_name, *FILE_NAMES))


@contextmanager
def publishing(out: Path, mjcf_name: str) -> Iterator[Path]:
    """Yield an empty draft of the folder, and then move all that it was given into ``out``."""
    try:
        out.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".writing-", dir=out) as name:
            yield (draft := Path(name))
            # The manifest arrives last, so that a folder which has it is whole.
            entries = sorted(draft.iterdir(), key=lambda path: path.name == MANIFEST_NAME)
            check_free(out, mjcf_name)
            _check_absent(out, [entry.name for entry in entries])
            for entry in entries:
                entry.rename(out / entry.name)
    except OSError as error:
        raise CalibError(f"cannot write to {out}: {error.strerror or error}") from error


def write_files(
    draft: Path,
    manifest: Manifest,
    spec: mujoco.MjSpec,
    report: str,
    samples: Values,
    learned: Learned | None,
) -> None:
    """Write the files that both kinds of fit have."""
    write_mjcf(spec, draft / manifest.model_name)
    (draft / REPORT_NAME).write_text(report, encoding="utf-8", errors="replace")
    (draft / MANIFEST_NAME).write_text(encode_manifest(manifest), encoding="utf-8")
    np.savez(draft / SAMPLES_NAME, allow_pickle=False, **samples)
    if learned and learned.residual:
        learned.residual.save(draft)


def _check_absent(out: Path, names: Iterable[str]) -> None:
    if taken := [name for name in names if (out / name).exists()]:
        raise InputError(
            f"{out} already holds {taken[-1]}, which is never overwritten. Choose another folder."
        )
