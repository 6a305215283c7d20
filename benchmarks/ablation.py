"""What each mechanism of the full model is worth: ``python -m benchmarks.ablation``.

Each row is the mean error over three seeds, in degrees, of fits that lack one mechanism. arm_a is
fitted on its ``fit`` logs, and arm_a/check is not used. arm_b is scored on its fastest run.
"""

from collections.abc import Container, Mapping
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import replace
from itertools import product
from pathlib import Path

import numpy as np
from threadpoolctl import threadpool_limits

from benchmarks.data import arm_rms, real_logs
from sim2real_calib.arm.so101 import JOINTS
from sim2real_calib.fit.full_model import first_sample, fit_full
from sim2real_calib.fit.problem import ArmProblem
from sim2real_calib.logs.read import read_log
from sim2real_calib.logs.recording import arm_motion
from sim2real_calib.logs.windows import Window, cut
from sim2real_calib.model.base import BaseModel
from sim2real_calib.model.priors import NO_PROFILE_RAD_S2, full_priors

_SEEDS = (0, 1, 2)
_WITHOUT: Mapping[str, Mapping[str, float]] = {
    "nothing": {},
    "acceleration profile": {"acceleration": NO_PROFILE_RAD_S2},
    "D term": {"derivative_time": 0},
    "dead zone and start-up force": {"dead_zone": 0, "startup": 0},
    "top speed and duty limit": {"top_speed": 90, "torque_limit": 60},
    "friction that grows with load": {"drive_friction": 0, "load_friction": 0},
    "breakaway": {"breakaway": 0},
    "backlash": {"backlash": 0},
    "damping and friction in the play": {"play_damping": 0, "bearing_friction": 1e-5},
    "command scale and bias": {"goal_scale": 1, "goal_bias": 0},
    "offsets and payload": {"offset": 0, "payload": 0},
}


def main() -> None:
    fit, earlier, touching = (real_logs(f"arm_a/{name}") for name in ("fit", "earlier", "touching"))
    circle, *slower = real_logs("arm_b")
    # Logs that only validate switch off the holding out of every seventh window.
    others = [window for window in _windows(fit, earlier + touching) if window.held_out]
    arm_a_logs = {"arm_a, held out": range(5), "arm_a/earlier": [5], "arm_a/touching": range(6, 11)}
    with threadpool_limits(1), ThreadPoolExecutor() as pool:
        columns = {
            **_errors_deg(_windows(fit, []) + others, arm_a_logs, pool),
            **_errors_deg(_windows(slower, [circle]), {"arm_b/circle": [len(slower)]}, pool),
        }
    print(f"| Without | {' | '.join(columns)} |\n|{'---|' * (len(columns) + 1)}")
    for name in _WITHOUT:
        print(f"| {name} |", *(f"{np.mean(column[name]):.3f} |" for column in columns.values()))


def _windows(fitted: list[Path], scored: list[Path]) -> list[Window]:
    recordings = [read_log(path) for path in fitted + scored]
    return cut(recordings, [arm_motion(recording) for recording in recordings], len(fitted))


def _errors_deg(
    windows: list[Window], columns: Mapping[str, Container[int]], pool: Executor
) -> dict[str, dict[str, list[float]]]:
    """Return the errors by column, mechanism and seed. A column scores the logs that it lists."""
    base, signs = BaseModel.load(), np.ones(len(JOINTS))
    # One fit of everything settles the contacts and each log's profile for all rows.
    unsettled, everything = (
        ArmProblem(base, pool, signs),
        [replace(w, held_out=False) for w in windows],
    )
    survey, _ = fit_full(unsettled, full_priors({}, None), everything, first_sample(everything), 0)
    errors = {column: {name: list[float]() for name in _WITHOUT} for column in columns}
    for (name, fixed), seed in product(_WITHOUT.items(), _SEEDS):
        priors = full_priors({}, None)
        priors |= {key: priors[key].fixed(value) for key, value in fixed.items()}
        fitted = [window for window in windows if not window.held_out]
        values = fit_full(unsettled, priors, fitted, first_sample(fitted), seed)[1].values
        bench = survey.with_acceleration_limits({}) if "acceleration" in fixed else survey
        for column, logs in columns.items():
            scored = [window for window in windows if window.held_out and window.log in logs]
            bench = bench.linearised(scored, values)
            residuals_rad = np.concatenate(bench.least_squares(scored).residuals(values))
            errors[column][name].append(arm_rms(np.degrees(residuals_rad)))
    return errors


if __name__ == "__main__":
    main()
