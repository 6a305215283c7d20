"""Fits the full model: a wide search, then rounds that each settle what the next depends on."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from sim2real_calib.arrays import Floats
from sim2real_calib.errors import InputError
from sim2real_calib.fit import profile
from sim2real_calib.fit.bench import Bench
from sim2real_calib.fit.gravity import PITCHING
from sim2real_calib.fit.optimise import Estimate, Progress, refine
from sim2real_calib.fit.search import search
from sim2real_calib.fit.windows import Exclusion, Window, most_informative
from sim2real_calib.model.parameters import Parameter, Space, Values
from sim2real_calib.model.priors import NO_PROFILE_RAD_S2, faithful

SAMPLE_S = 120.0
_SEARCH_S = 40.0
_WEAKER = 0.88 ** np.arange(16)
_PROFILE_LAG_S = 0.006
_CLEARLY_LOWER = 0.95
_SEARCHED = {
    **dict.fromkeys(("stiffness", "damping", "friction", "armature", "top_speed"), 1.0),
    "delay": 1.5,
    "torque_limit": 3.5,
}
"""In the priors' spreads. A driver can add much delay, and a user can lower the torque limit."""
_MISMATCH_NM, _MISMATCH_SCALE = 0.3, 0.03
"""Any less could be friction or a misjudged load."""


def first_sample(windows: Sequence[Window]) -> list[Window]:
    """Return as much of the motion as the first rounds of a fit need."""
    return most_informative(windows, SAMPLE_S)


def fit_full(
    bench: Bench,
    priors: Mapping[str, Parameter],
    windows: Sequence[Window],
    seed: int,
    progress: Progress = lambda _: None,
) -> Estimate:
    """Fit the windows that are not held out, and leave the contacts and profiles in ``bench``."""
    fitted = [window for window in windows if not window.held_out]
    sample, space = first_sample(fitted), Space(priors.values())
    progress("Searching widely")
    bench.linearise(sample, space.medians)
    estimate = Estimate.guess(
        space, _search(bench, space, most_informative(sample, _SEARCH_S), seed)
    )
    bench.accelerations = profile.sort_logs(bench, sample, estimate).exceptions()
    estimate = refine(bench.problem(sample), estimate, 3)

    progress("Fitting the full model")
    bench.linearise(windows, estimate.values)
    if priors["goal_scale"].free and not _commands_mismatch(bench, sample, estimate.values):
        values = {name: value for name, value in estimate.values.items() if name != "goal_bias"}
        estimate = estimate.moved(Space(faithful(priors, rounded=True).values()), values)
    for iterations in (2, 3):
        profiles = profile.sort_logs(bench, fitted, estimate)
        limit_rad_s2 = profiles.published_rad_s2()
        bench.accelerations = profiles.exceptions(limit_rad_s2)
        estimate = _recentred(estimate, "acceleration", np.array([limit_rad_s2]))
        estimate = _try_weaker(bench, sample, estimate)
        bench.exclusions = bench.contacts(windows, estimate.values)
        _check_some_is_left(fitted, bench.exclusions)
        estimate = refine(bench.problem(fitted), estimate, iterations)
    return estimate


def _check_some_is_left(fitted: Sequence[Window], exclusions: Sequence[Exclusion]) -> None:
    if all(np.isnan(window.counted(exclusions)).all() for window in fitted):
        joints = ", ".join(sorted({each.joint for each in exclusions if each.joint}))
        raise InputError(
            f"nothing can be fitted: all the motion looks like contact, at {joints}. Was the arm "
            "blocked, or does a servo's reading stand still?"
        )


def _recentred(estimate: Estimate, name: str, value: Floats) -> Estimate:
    """Move a parameter, and its prior with it, to a value that a scan found."""
    priors = estimate.space.parameters
    if np.array_equal(value, estimate.values[name]):
        return estimate
    space = Space({**priors, name: replace(priors[name], median=value, follows=None)}.values())
    return estimate.moved(space, estimate.values | {name: value})


def _try_weaker(bench: Bench, windows: Sequence[Window], estimate: Estimate) -> Estimate:
    """Scan lower torque limits. No gradient leads to one, and saturation would pass for contact."""
    priors, values = estimate.space.parameters, estimate.values
    if not (priors["torque_limit"].free and priors["acceleration"].free):
        return estimate
    # Saturation can also pass for an acceleration limit, so try each without that too.
    unprofiled = np.repeat([False, True], len(_WEAKER))[:, None]
    caps_nm = np.tile(_WEAKER, 2)[:, None] * values["torque_limit"].max()
    trials = {
        "torque_limit": np.minimum(values["torque_limit"], caps_nm),
        "acceleration": np.where(unprofiled, NO_PROFILE_RAD_S2, values["acceleration"]),
        "delay": values["delay"] + unprofiled * _PROFILE_LAG_S,
    }
    problem = replace(bench, exclusions=()).problem(windows)
    costs = problem.costs(values | trials, problem.noise(values)).sum(axis=0)
    if costs.min() > _CLEARLY_LOWER * costs[:: len(_WEAKER)].min():
        return estimate
    for name, rows in trials.items():
        estimate = _recentred(estimate, name, rows[costs.argmin()])
    return refine(problem, estimate, 3)


def _search(bench: Bench, space: Space, windows: Sequence[Window], seed: int) -> Floats:
    """Search over what the six servos share, letting each log have any usual acceleration."""
    problem, limits_rad_s2 = bench.problem(windows), profile.usual_limits_rad_s2(space)
    noise = problem.noise(space.medians) / 2

    def cost(points: Floats) -> Floats:
        values = space.values(np.tile(points, (len(limits_rad_s2), 1)))
        values["acceleration"] = np.repeat(limits_rad_s2, len(points))[:, None]
        costs = profile.by_log(windows, problem.costs(values, noise)).values()
        best = [cost.reshape(-1, len(points)).min(axis=0) for cost in costs]
        return np.asarray(np.sum(best, axis=0) + (points**2).sum(axis=1))

    free = [name for name in _SEARCHED if space.parameters[name].free]
    axes = np.array([_SEARCHED[name] * space.shared_axis(name) for name in free])
    return search(cost, axes, np.random.default_rng(seed))


def _commands_mismatch(bench: Bench, windows: Sequence[Window], values: Values) -> bool:
    """Tell whether the logged commands clearly have another scale or zero than the readings."""
    commands_rad = np.concatenate([window.motion.commands for window in windows])
    read = ~np.isnan(np.concatenate([window.motion.readings for window in windows])).all(axis=0)
    stretch, spread_rad = np.abs(values["goal_scale"] - 1), commands_rad.std(axis=0)
    visible = stretch * spread_rad > 3 * bench.problem(windows).noise(values)
    # Friction can hold a joint that hardly moves anywhere near its goal, and gravity even further.
    bias_nm = values["stiffness"] * np.abs(values["goal_bias"])
    bias_nm[PITCHING] /= 3
    shifted = (bias_nm > _MISMATCH_NM) & (spread_rad > np.abs(values["goal_bias"]))
    return bool(np.any(read & (shifted | visible & (stretch > _MISMATCH_SCALE))))
