"""The logs that the benchmarks run on, and how a calibration folder is scored on them."""

import importlib.util
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from types import ModuleType

import numpy as np

from sim2real_calib.arrays import Floats
from sim2real_calib.logs.read import read_log
from sim2real_calib.logs.recording import arm_motion
from sim2real_calib.model.replay import predict

SHARED = Path(__file__).resolve().parents[2] / "shared"

type Row = tuple[str, dict[str, str]]
"""A title, and a cell for each model that has one."""


def real_logs(folder: str) -> list[Path]:
    logs = sorted((SHARED / "recordings" / folder).glob("*.csv"))
    if not logs:
        raise SystemExit(f"The benchmarks need the real recordings in {SHARED}.")
    return logs


@cache
def _score() -> ModuleType:
    spec = importlib.util.spec_from_file_location("score", SHARED / "score.py")
    assert spec
    assert spec.loader
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def mjcf_errors_deg(folder: Path, logs: Sequence[Path]) -> Floats:
    """Return the errors of so101.xml by sample and joint, as score.py finds them."""
    return np.concatenate(_score().errors_deg(folder, logs))


def full_errors_deg(folder: Path, logs: Sequence[Path]) -> Floats:
    """Return those of the full model, on the same samples."""
    errors = []
    for recording in map(read_log, logs):
        time_s, positions_rad = predict(folder, recording)
        errors_rad = np.column_stack([*positions_rad.values()]) - arm_motion(recording).readings
        errors.append(np.degrees(errors_rad)[time_s - time_s[0] > _score().SKIPPED_S])
    return np.concatenate(errors)


def arm_rms(errors: Floats) -> float:
    return float(np.sqrt(np.nanmean(errors[:, :-1] ** 2)))


def gripper_rms(errors: Floats) -> float:
    return float(np.sqrt(np.mean(errors[:, -1] ** 2)))
