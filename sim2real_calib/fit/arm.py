"""The fit of an SO-101, from windows of its logs to both models. docs/method.md has the steps."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, replace

import numpy as np

from sim2real_calib.arrays import Floats
from sim2real_calib.fit import profile
from sim2real_calib.fit.bench import Bench
from sim2real_calib.fit.contacts import find_contacts, merge
from sim2real_calib.fit.optimise import Estimate, Target, refine
from sim2real_calib.fit.posterior import Interval, information, intervals
from sim2real_calib.fit.search import search
from sim2real_calib.fit.signs import Signs, find_signs
from sim2real_calib.fit.windows import Exclusion, Window, most_informative
from sim2real_calib.model.base import BaseModel
from sim2real_calib.model.calibration import Calibration
from sim2real_calib.model.parameters import Parameter, Space, Values
from sim2real_calib.model.priors import drop_in_priors, stall_torque_nm

type Progress = Callable[[str], None]

_SEARCH_S = 40.0
_ROUGH_S = 120.0
_SEARCHED = ("delay", "stiffness", "damping", "friction", "armature", "torque_limit", "top_speed")
_DROP_IN_ROBUSTNESS = 8.0
"""Its large errors in fast motion are its own, not outliers, so its loss stays squared longer."""


@dataclass(frozen=True)
class ArmFit:
    """All that a fit found.

    Attributes:
        calibration: The signs, and the full model's values.
        intervals: By parameter of the full model.
        signs: The evidence for the signs.
        drop_in: The drop-in model's values.
        exclusions: Where the arm touched something.
        accelerations: By log, the firmware's limit in rad/s², where it is not the published one.
    """

    calibration: Calibration
    intervals: Mapping[str, Interval]
    signs: Signs
    drop_in: Values
    exclusions: Sequence[Exclusion]
    accelerations: Mapping[int, float]


def fit_arm(
    base: BaseModel,
    priors: Mapping[str, Parameter],
    windows: Sequence[Window],
    pool: Executor,
    seed: int,
    progress: Progress,
) -> ArmFit:
    """Fit the windows that are not held out. The others are only searched for contacts."""
    fitted = [window for window in windows if not window.held_out]
    sample = most_informative(fitted, _ROUGH_S)
    progress("Checking the joints' signs")
    signs = find_signs(base, sample)
    bench, space = Bench(base, pool, signs.values), Space(priors.values())

    progress("Searching widely")
    bench.linearise(sample, space.values(np.zeros(space.size)))
    point = _search(bench, space, most_informative(sample, _SEARCH_S), seed)
    _, bench.accelerations = _sort_profiles(bench, space, sample, space.values(point), False)
    estimate = refine(bench.problem(space, sample), Estimate.guess(point), 3)

    progress("Fitting the full model")
    values = space.values(estimate.point)
    bench.linearise(windows, values)
    limit_rad_s2, bench.accelerations = _sort_profiles(bench, space, fitted, values, True)
    space = Space(
        {**priors, "acceleration": replace(priors["acceleration"], median=limit_rad_s2)}.values()
    )
    estimate = replace(
        estimate, point=space.point(values | {"acceleration": np.array([limit_rad_s2])})
    )
    for iterations in (2, 3):
        bench.exclusions = _contacts(bench, space, windows, space.values(estimate.point))
        estimate = refine(bench.problem(space, fitted), estimate, iterations)

    progress("Estimating the uncertainty")
    values = space.values(estimate.point)
    bench.linearise(fitted, values)
    precision = information(bench.problem(space, fitted), estimate)

    progress("Fitting the drop-in model")
    return ArmFit(
        calibration=Calibration(signs.values, values),
        intervals=intervals(space, estimate.point, precision),
        signs=signs,
        drop_in=_fit_drop_in(bench, space, values, sample, fitted),
        exclusions=bench.exclusions,
        accelerations=bench.accelerations,
    )


def _search(bench: Bench, space: Space, windows: Sequence[Window], seed: int) -> Floats:
    """Search over what the six servos share, letting each log have any usual acceleration."""
    problem, centre = bench.problem(space, windows), space.values(np.zeros(space.size))
    limits_rad_s2 = np.unique(
        [*centre["acceleration"].round(3), *np.round(profile.USUAL_RAD_S2, 3)]
    )
    noise = problem.noise(centre) / 2

    def cost(points: Floats) -> Floats:
        values = space.values(np.tile(points, (len(limits_rad_s2), 1)))
        values["acceleration"] = np.repeat(limits_rad_s2, len(points))[:, None]
        costs = profile.by_log(windows, problem.costs(values, noise)).values()
        best = [cost.reshape(-1, len(points)).min(axis=0) for cost in costs]
        return np.asarray(np.sum(best, axis=0) + (points**2).sum(axis=1))

    axes = np.array([space.shared_axis(name) for name in _SEARCHED])
    return search(cost, axes, np.random.default_rng(seed))


def _sort_profiles(
    bench: Bench, space: Space, windows: Sequence[Window], values: Values, final: bool
) -> tuple[float, dict[int, float]]:
    """Return the acceleration limit to publish, and the logs that had another."""
    expected_rad_s2 = space.values(np.zeros(space.size))["acceleration"].item()
    limits_rad_s2 = profile.trial_limits(expected_rad_s2, values["acceleration"].item())
    noise = bench.problem(space, windows).noise(values)
    problem = replace(bench, accelerations={}).problem(space, windows)
    costs = profile.by_log(
        windows, problem.costs(values | {"acceleration": limits_rad_s2[:, None]}, noise)
    )
    chosen = profile.choose(costs, limits_rad_s2) if final else 0
    if chosen == 0:
        chosen = 1
    return float(limits_rad_s2[chosen]), profile.exceptions(costs, limits_rad_s2, chosen)


def _contacts(
    bench: Bench, space: Space, windows: Sequence[Window], values: Values
) -> list[Exclusion]:
    problem = bench.problem(space, windows)
    noise_rad = problem.noise(values)
    return merge(
        contact
        for window, predicted_rad in zip(windows, problem.predictions(values), strict=True)
        for contact in find_contacts(window, predicted_rad, noise_rad, values["stiffness"])
    )


def _fit_drop_in(
    bench: Bench,
    full_space: Space,
    full: Values,
    sample: Sequence[Window],
    fitted: Sequence[Window],
) -> Values:
    # The full model translates logs of another acceleration limit to the published one.
    odd = [window for window in fitted if window.log in bench.accelerations]
    own = bench.problem(full_space, odd).predictions(full)
    bench = replace(bench, accelerations={})
    published = bench.problem(full_space, odd).predictions(full)
    shifts = {window: new - old for window, new, old in zip(odd, published, own, strict=True)}

    space = Space(drop_in_priors(full))
    estimate = Estimate.guess(np.zeros(space.size))
    for windows, iterations in ((sample, 5), (fitted, 3)):
        targets = [
            Target(w.counted(bench.exclusions) + shifts.get(w, 0), w.period_s) for w in windows
        ]
        problem = bench.problem(space, windows)
        problem = replace(problem, targets=targets, robustness=_DROP_IN_ROBUSTNESS)
        estimate = refine(problem, estimate, iterations)

    # The jaw is too light to set a scale for the gripper's torques, so its cap sets it.
    values = space.values(estimate.point)
    scale = min(1, stall_torque_nm(full)[-1] / values["torque_limit"][-1])
    for name, parameter in space.parameters.items():
        if parameter.unit.startswith(("N·m", "kg·m²")):
            values[name][-1] *= scale
    return values
