"""What each mechanism of the full model is worth: ``python -m benchmarks.ablation``.

Each row fits arm_a/fit without one mechanism. It is scored on the seventh of those logs that the
fit holds out, on arm_a/earlier, and on arm_a/touching without its contacts. arm_a/check is not used.
"""

from collections.abc import Mapping
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import replace

import numpy as np
from threadpoolctl import threadpool_limits

from benchmarks.data import arm_rms, real_logs
from sim2real_calib.arm.so101 import JOINTS
from sim2real_calib.fit.bench import Bench
from sim2real_calib.fit.full import fit_full
from sim2real_calib.fit.windows import Window, cut
from sim2real_calib.logs.motion import arm_motion
from sim2real_calib.logs.read import read_log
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
    "offsets and payload": {"offset": 0, "payload": 0},
}


def main() -> None:
    groups = [real_logs(f"arm_a/{folder}") for folder in ("fit", "earlier", "touching")]
    recordings = [read_log(path) for group in groups for path in group]
    windows = cut(recordings, [arm_motion(recording) for recording in recordings], len(groups[0]))
    with threadpool_limits(1), ThreadPoolExecutor() as pool:
        print("| Without | Held-out error, ° | Range over seeds |\n|---|---|---|")
        for name, errors in _errors_deg(windows, pool).items():
            print(f"| {name} | {np.mean(errors):.3f} | {min(errors):.3f}–{max(errors):.3f} |")


def _errors_deg(windows: list[Window], pool: Executor) -> dict[str, list[float]]:
    held_out = [window for window in windows if window.held_out]
    fitted = [window for window in windows if not window.held_out]
    base, signs = BaseModel.load(), np.ones(len(JOINTS))
    # One fit of everything settles the contacts and each log's profile for all rows.
    survey = Bench(base, pool, signs)
    fit_full(survey, full_priors({}, None), [replace(w, held_out=False) for w in windows], 0)
    errors: dict[str, list[float]] = {name: [] for name in _WITHOUT}
    for name, fixed in _WITHOUT.items():
        priors = full_priors({}, None)
        priors |= {key: priors[key].fixed(value) for key, value in fixed.items()}
        bench = replace(survey, accelerations={}) if "acceleration" in fixed else survey
        for seed in _SEEDS:
            values = fit_full(Bench(base, pool, signs), priors, fitted, seed).values
            bench.linearise(held_out, values)
            residuals_rad = np.concatenate(bench.problem(held_out).residuals(values))
            errors[name].append(arm_rms(np.degrees(residuals_rad)))
    return errors


if __name__ == "__main__":
    main()
