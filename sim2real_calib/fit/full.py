"""Fits the full model: a wide search, then rounds that each settle what the next depends on."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from sim2real_calib.arrays import Floats
from sim2real_calib.fit import profile
from sim2real_calib.fit.bench import Bench
from sim2real_calib.fit.contacts import find_contacts, merge
from sim2real_calib.fit.optimise import Estimate, refine
from sim2real_calib.fit.search import search
from sim2real_calib.fit.windows import Exclusion, Window, most_informative
from sim2real_calib.model.parameters import Parameter, Space, Values
from sim2real_calib.model.priors import faithful

type Progress = Callable[[str], None]

SAMPLE_S = 120.0
"""This much motion is enough for the first rounds."""

_SEARCH_S = 40.0
_SEARCHED = ("delay", "stiffness", "damping", "friction", "armature", "torque_limit", "top_speed")
_MISMATCH_NM, _MISMATCH_SCALE = 0.3, 0.03
"""Any less could be friction or a misjudged load."""


def fit_full(
    bench: Bench,
    priors: Mapping[str, Parameter],
    windows: Sequence[Window],
    seed: int,
    progress: Progress = lambda _: None,
) -> Estimate:
    """Fit the windows that are not held out, and leave the contacts and profiles in ``bench``."""
    fitted = [window for window in windows if not window.held_out]
    sample, space = most_informative(fitted, SAMPLE_S), Space(priors.values())
    progress("Searching widely")
    bench.linearise(sample, space.medians)
    estimate = Estimate.guess(
        space, _search(bench, space, most_informative(sample, _SEARCH_S), seed)
    )
    bench.accelerations = profile.sort_logs(bench, sample, estimate).exceptions()
    estimate = refine(bench.problem(sample), estimate, 3)

    progress("Fitting the full model")
    values, priors = estimate.values, dict(priors)
    bench.linearise(windows, values)
    profiles = profile.sort_logs(bench, fitted, estimate)
    limit_rad_s2 = profiles.published_rad_s2()
    bench.accelerations = profiles.exceptions(limit_rad_s2)
    values["acceleration"] = np.array([limit_rad_s2])
    priors["acceleration"] = replace(priors["acceleration"], median=limit_rad_s2)
    if priors["goal_scale"].free and not _commands_mismatch(bench, sample, values):
        priors = faithful(priors, rounded=True)
        del values["goal_bias"]
    estimate = estimate.moved(Space(priors.values()), values)
    for iterations in (2, 3):
        bench.exclusions = _contacts(bench, windows, estimate.values)
        estimate = refine(bench.problem(fitted), estimate, iterations)
    return estimate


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

    axes = np.array([space.shared_axis(name) for name in _SEARCHED if space.parameters[name].free])
    return search(cost, axes, np.random.default_rng(seed))


def _commands_mismatch(bench: Bench, windows: Sequence[Window], values: Values) -> bool:
    """Tell whether the logged commands clearly have another scale or zero than the readings."""
    commands_rad = np.concatenate([window.motion.commands for window in windows])
    read = ~np.isnan(np.concatenate([window.motion.readings for window in windows])).all(axis=0)
    stretch, noise_rad = values["goal_scale"] - 1, bench.problem(windows).noise(values)
    shifts_rad = np.sqrt(np.mean((stretch * commands_rad + values["goal_bias"]) ** 2, axis=0))
    shifted = values["stiffness"] * shifts_rad > _MISMATCH_NM
    visible = np.abs(stretch) * commands_rad.std(axis=0) > 4 * noise_rad
    return bool(np.any(read & (shifted | visible & (np.abs(stretch) > _MISMATCH_SCALE))))


def _contacts(bench: Bench, windows: Sequence[Window], values: Values) -> list[Exclusion]:
    problem = bench.problem(windows)
    noise_rad = problem.noise(values)
    return merge(
        contact
        for window, predicted_rad in zip(windows, problem.predictions(values), strict=True)
        for contact in find_contacts(window, predicted_rad, noise_rad, values["stiffness"])
    )
