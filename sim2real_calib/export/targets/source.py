"""A calibration folder, opened so that another model can be fitted to its motion."""

from collections.abc import Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import mujoco
import numpy as np

from sim2real_calib.arm.so101 import JOINTS
from sim2real_calib.arrays import Bools, Floats
from sim2real_calib.errors import InputError
from sim2real_calib.fit.bench import Bench
from sim2real_calib.fit.frame import joint_limits_rad, safe_limits_rad, stops_measured
from sim2real_calib.fit.replays import Replay
from sim2real_calib.fit.score import errors_deg, scored
from sim2real_calib.fit.screen import screen
from sim2real_calib.fit.stored import StoredFit
from sim2real_calib.fit.windows import Window, cut
from sim2real_calib.model.calibration import MANIFEST_NAME, Calibration, read_manifest
from sim2real_calib.model.logged_frame import LoggedFrame
from sim2real_calib.model.parameters import Values
from sim2real_calib.model.replay import replay_mjcf


@dataclass(frozen=True)
class Source:
    """What an export starts from. Angles are in the model's frame, unless stated.

    Attributes:
        folder: The calibration's.
        calibration: As published.
        bench: Its base is the drop-in, which already carries the payload.
        full: The full model's values on that base, so without the payload.
        fitted: The windows to fit.
        held_out: Those to score on: of logs with the published acceleration limit, if any.
        limits_rad: Where each joint's stops most likely are.
        safe_reported_rad: Each joint's limits for a planner, as the arm reports its angles.
        stops_measured: Whether LeRobot's sweep gave each joint's stops.
    """

    folder: Path
    calibration: Calibration
    bench: Bench
    full: Values
    fitted: Sequence[Window]
    held_out: Sequence[Window]
    limits_rad: Floats
    safe_reported_rad: Floats
    stops_measured: Bools

    @classmethod
    def load(cls, folder: Path, pool: Executor) -> Self:
        fit = StoredFit.load(folder)
        calibration, stored = fit.calibration, fit.recordings
        bench = Bench(fit.base, pool, np.ones(len(JOINTS)), fit.exclusions, fit.accelerations)
        recordings, motions = screen(stored, len(stored))
        half_ranges_rad = LoggedFrame.load(folder).half_ranges_rad
        limits_rad = joint_limits_rad(fit.base, calibration, motions, half_ranges_rad)
        intervals_rad = _offset_intervals_rad(fit.folder)
        safe_rad = safe_limits_rad(calibration, intervals_rad, motions, half_ranges_rad)
        windows = [
            replace(each, motion=each.motion.mapped(calibration.signs, calibration.offsets_rad))
            for each in cut(recordings, motions, len(stored))
        ]
        full = fit.values | {
            "offset": np.zeros(len(JOINTS)),
            "goal_bias": calibration.goal_bias_rad,
        }
        bench.linearise(windows, full)
        read = [w for w in windows if np.isfinite(w.counted(bench.exclusions)[:, :-1]).any()]
        if not (held_out := scored(read, bench.accelerations)):
            raise InputError(f"{folder} holds too little motion in free space to score an export")
        fitted = [window for window in read if not window.held_out]
        stops = limits_rad, safe_rad, stops_measured(half_ranges_rad)
        return cls(fit.folder, calibration, bench, full, fitted, held_out, *stops)

    def replays(self, model: mujoco.MjModel) -> list[Replay]:
        """Replay the held-out motion in MuJoCo. This switches the model's contacts off."""
        model.opt.disableflags |= mujoco.mjtDisableBit.mjDSBL_CONTACT

        def replay(window: Window) -> Replay:
            predicted_rad = {"model": replay_mjcf(model, window.motion)}
            return Replay(window, window.counted(self.bench.exclusions), predicted_rad)

        return list(self.bench.pool.map(replay, self.held_out))

    def errors_deg(self, model: mujoco.MjModel) -> dict[str, float]:
        return errors_deg(self.replays(model), "model")


def _offset_intervals_rad(folder: Path) -> Floats:
    joints = read_manifest(folder)["joints"]
    try:
        entries = [joints[joint]["parameters"]["offset"] for joint in JOINTS]
        return np.array([(each["low"], each["high"]) for each in entries], float)
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(f"{folder / MANIFEST_NAME} lacks the offsets' intervals") from error
