"""Fits the drop-in model for itself, with the full model as its guide where the logs are silent."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from sim2real_calib.arm.so101 import JOINTS
from sim2real_calib.fit.bench import Bench
from sim2real_calib.fit.optimise import Estimate, Target, refine
from sim2real_calib.fit.windows import Window, duration_s
from sim2real_calib.logs.motion import Motion
from sim2real_calib.model.parameters import Space, Values
from sim2real_calib.model.priors import drop_in_priors, stall_torque_nm

_ROBUSTNESS = 8.0
"""Its large errors in fast motion are its own, not outliers, so its loss stays squared longer."""

_REHEARSAL_SHARE = 0.01
_REHEARSAL_PERIOD_S = 0.02
_REHEARSAL_STEPS_RAD = (0.0, 0.5, -0.5, 1.0, 0.9, 0.0)
_REHEARSAL_HOLD_S = 1.2


def fit_drop_in(
    bench: Bench,
    full: Values,
    sample: Sequence[Window],
    fitted: Sequence[Window],
) -> Values:
    """Return the drop-in's values, from a ``sample`` of the ``fitted`` windows and then all."""
    start = Estimate.guess(Space(drop_in_priors(full)))
    values = imitate(bench, full, start, ((sample, 5), (fitted, 3)), _ROBUSTNESS).values

    # The jaw is too light to set a scale for the gripper's torques, so its cap sets it.
    scale = min(1, stall_torque_nm(full)[-1] / values["torque_limit"][-1])
    for name, parameter in start.space.parameters.items():
        if parameter.unit.startswith(("N·m", "kg·m²")):
            values[name][-1] *= scale
    return values


def imitate(
    bench: Bench,
    full: Values,
    start: Estimate,
    rounds: Sequence[tuple[Sequence[Window], int]],
    robustness: float,
) -> Estimate:
    """Fit a simpler model than the full one. Each round has its windows and its iterations."""
    fitted = dict.fromkeys(window for windows, _ in rounds for window in windows)
    # The full model translates logs of another acceleration limit to the published one.
    odd = [window for window in fitted if window.log in bench.accelerations]
    own = bench.problem(odd).predictions(full)
    bench, rehearsal = replace(bench, accelerations={}), _rehearsal()
    bench.linearise([rehearsal], full)
    *published, rehearsed_rad = bench.problem([*odd, rehearsal]).predictions(full)
    shifts = {window: new - old for window, new, old in zip(odd, published, own, strict=True)}

    estimate = start
    for windows, iterations in rounds:
        targets = [
            Target(w.counted(bench.exclusions) + shifts.get(w, 0), w.period_s) for w in windows
        ]
        weight = _REHEARSAL_SHARE * duration_s(windows) / len(rehearsed_rad)
        problem = replace(
            bench.problem([*windows, rehearsal]),
            targets=[*targets, Target(rehearsed_rad, weight)],
            robustness=robustness,
        )
        estimate = refine(problem, estimate, iterations)
    return estimate


def _rehearsal() -> Window:
    """Return large steps and fast sweeps, about a pose that does not change.

    A limit on the torque's rate that suits small motions can make large ones overshoot and ring.
    A policy in training will ask for them, whether or not the logs did.
    """
    hold = round(_REHEARSAL_HOLD_S / _REHEARSAL_PERIOD_S)
    sweeps_rad = 1.4 * np.sin(np.linspace(0, 4 * np.pi, 3 * hold))
    commands_rad = np.concatenate(
        [np.repeat(_REHEARSAL_STEPS_RAD, hold), sweeps_rad, np.zeros(hold)]
    )
    time_s = _REHEARSAL_PERIOD_S * np.arange(len(commands_rad), dtype=float)
    columns_rad = np.outer(commands_rad, (-1.0) ** np.arange(len(JOINTS)))
    return Window(-1, Motion(time_s, columns_rad, time_s, np.zeros_like(columns_rad)), 0.0, False)
