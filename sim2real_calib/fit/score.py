"""Replays held-out motion through each model in MuJoCo itself, which has the last word."""

from collections.abc import Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass

import mujoco
import numpy as np

from sim2real_calib.arm.so101 import JOINTS
from sim2real_calib.arrays import Floats
from sim2real_calib.fit.arm import ArmFit
from sim2real_calib.fit.windows import Window
from sim2real_calib.model.replay import replay_full, replay_mjcf

MODELS = ("stock", "drop_in", "full")


@dataclass(frozen=True)
class Replay:
    """One window in the arm's frame: the readings that count, and each model's prediction."""

    window: Window
    readings_rad: Floats
    predicted_rad: Mapping[str, Floats]


def replay_models(
    stock: mujoco.MjModel,
    drop_in: mujoco.MjModel,
    fit: ArmFit,
    windows: Sequence[Window],
    pool: Executor,
) -> list[Replay]:
    signs, offsets_rad = fit.calibration.signs, fit.calibration.offsets_rad
    # Anyone would line the gripper's zero up, calibrated or not.
    stock_offsets_rad = offsets_rad * (np.array(JOINTS) == "gripper")

    def replay(window: Window) -> Replay:
        as_logged = window.motion.mapped(np.ones(len(JOINTS)), stock_offsets_rad)
        mapped = window.motion.mapped(signs, offsets_rad)
        predicted_rad = {
            "stock": replay_mjcf(stock, as_logged) - stock_offsets_rad,
            "drop_in": signs * (replay_mjcf(drop_in, mapped) - offsets_rad),
            "full": signs * (replay_full(drop_in, fit.calibration, mapped) - offsets_rad),
        }
        return Replay(window, window.counted(fit.exclusions), predicted_rad)

    return list(pool.map(replay, windows))


def errors_deg(replays: Sequence[Replay], model: str) -> dict[str, float]:
    """Return the RMS error of each joint that was read and, as ``arm``, of all but the gripper."""
    errors = np.degrees(np.concatenate([r.predicted_rad[model] - r.readings_rad for r in replays]))
    columns = {"arm": errors[:, :-1], **dict(zip(JOINTS, errors.T, strict=True))}
    return {
        name: float(np.sqrt(np.nanmean(column**2)))
        for name, column in columns.items()
        if not np.isnan(column).all()
    }
