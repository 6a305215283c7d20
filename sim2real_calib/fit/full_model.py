"""Fits the full model: a wide search, then rounds that each settle what the next depends on.

One of those things is the firmware's acceleration limit. It is a register in RAM, which each
program that drives the arm sets in its own way. So logs of one arm differ, and each is fitted
with its own.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from sim2real_calib.arrays import Floats
from sim2real_calib.errors import InputError
from sim2real_calib.estimation.optimiser import Estimate, Progress, gauss_newton
from sim2real_calib.estimation.parameters import Parameter, Space, Values
from sim2real_calib.estimation.search import cross_entropy_search
from sim2real_calib.fit.problem import ArmProblem
from sim2real_calib.logs.windows import Exclusion, Window, most_informative
from sim2real_calib.model.priors import (
    FACTORY_ACCELERATION_RAD_S2,
    LEROBOT_ACCELERATION_RAD_S2,
    NO_PROFILE_RAD_S2,
    with_true_commands,
)


@dataclass(frozen=True)
class FullModelConfig:
    """How the full model is searched for. Tuned by judgement, unless marked."""

    sample_s: float = 120.0  # The first rounds use this much of the most informative motion,
    search_s: float = 40.0  # and the wide search this much.
    first_iterations: int = 3  # Of Gauss-Newton, after the wide search or a scan.
    round_iterations: tuple[int, ...] = (2, 3)  # In each round on all the motion.
    # What the wide search varies, in the priors' standard deviations. A driver can add much delay,
    # and a user can lower the torque limit.
    searched: tuple[tuple[str, float], ...] = (
        ("stiffness", 1.0),
        ("damping", 1.0),
        ("friction", 1.0),
        ("armature", 1.0),
        ("top_speed", 1.0),
        ("delay", 1.5),
        ("torque_limit", 3.5),
    )
    weaker_ratio: float = 0.88  # Each torque limit in the scan is this share of the one before,
    weaker_count: int = 16
    weaker_cost_ratio: float = 0.95  # and one is taken if it brings the cost down to this share.
    profile_lag_s: float = 0.006  # The delay that stands in for a profile that is switched off.
    # Tuned on arm_b: commands have another zero or scale beyond these. Less could be friction.
    mismatch_nm: float = 0.3
    mismatch_scale: float = 0.03
    mismatch_sigmas: float = 3.0  # A scale's effect must also be this many times the noise.
    # A joint that gravity loads is allowed this many times more.
    loaded_mismatch_ratio: float = 3.0
    # Physical: as sold, as LeRobot sets it, and switched off.
    usual_limits_rad_s2: tuple[float, ...] = (
        FACTORY_ACCELERATION_RAD_S2,
        LEROBOT_ACCELERATION_RAD_S2,
        NO_PROFILE_RAD_S2,
    )
    other_limits_rad_s2: tuple[float, ...] = (2, 3.5, 5.5, 11, 15, 21, 29, 55, 80, 140, 400)
    same_limit_ratio: float = 1.55  # Limits within this factor count as the same,
    # and one must lower a log's cost by this factor to be told apart.
    limit_cost_ratio: float = 1.25


FULL_MODEL = FullModelConfig()


@dataclass(frozen=True)
class LimitCosts:
    """Each log's cost under several acceleration limits. The first is the expected one."""

    limits_rad_s2: Floats
    costs: Mapping[int, Floats]

    def published_rad_s2(self) -> float:
        """Return the expected limit, unless no log shows it and together they show another.

        One log is enough, because that limit is the one with which the arm will be run.
        """
        ratio, total = FULL_MODEL.limit_cost_ratio, np.sum([*self.costs.values()], axis=0)
        distances = np.abs(np.log(self.limits_rad_s2 / self.limits_rad_s2[0]))
        near = distances < np.log(FULL_MODEL.same_limit_ratio)
        shown = any(near[cost < ratio * cost.min()].all() for cost in self.costs.values())
        keep = shown or total[0] < ratio * total.min()
        return float(self.limits_rad_s2[0 if keep else total.argmin()])

    def exceptions(self, limit_rad_s2: float | None = None) -> dict[int, float]:
        """Return the logs that clearly had another limit than this, or the first, and theirs."""
        own = 0 if limit_rad_s2 is None else self.limits_rad_s2.tolist().index(limit_rad_s2)
        return {
            log: float(self.limits_rad_s2[cost.argmin()])
            for log, cost in self.costs.items()
            if FULL_MODEL.limit_cost_ratio * cost.min() < cost[own]
        }


def first_sample(windows: Sequence[Window]) -> list[Window]:
    """Return as much of the motion that is not held out as the first rounds of a fit need."""
    return most_informative([w for w in windows if not w.held_out], FULL_MODEL.sample_s)


def fit_full(
    problem: ArmProblem,
    priors: Mapping[str, Parameter],
    windows: Sequence[Window],
    sample: Sequence[Window],
    seed: int,
    progress: Progress = lambda _: None,
) -> tuple[ArmProblem, Estimate]:
    """Fit the windows that are not held out, starting on a ``sample`` of them.

    Returns:
        The problem with the contacts and acceleration limits that were found, and the estimate.
    """
    fitted, space = [window for window in windows if not window.held_out], Space(priors.values())

    progress("Searching widely")
    problem = problem.linearised(sample, space.medians)
    start = _search(problem, space, most_informative(sample, FULL_MODEL.search_s), seed)
    estimate = Estimate.guess(space, start)
    problem = problem.with_acceleration_limits(_scan_limits(problem, sample, estimate).exceptions())
    estimate = gauss_newton(problem.least_squares(sample), estimate, FULL_MODEL.first_iterations)

    progress("Fitting the full model")
    problem = problem.linearised(windows, estimate.values)
    if priors["goal_scale"].free and not _commands_mismatch(problem, sample, estimate.values):
        values = {name: value for name, value in estimate.values.items() if name != "goal_bias"}
        estimate = estimate.moved(Space(with_true_commands(priors, rounded=True).values()), values)
    for iterations in FULL_MODEL.round_iterations:
        limits = _scan_limits(problem, fitted, estimate)
        published_rad_s2 = limits.published_rad_s2()
        problem = problem.with_acceleration_limits(limits.exceptions(published_rad_s2))
        estimate = _recentred(estimate, "acceleration", np.array([published_rad_s2]))
        estimate = _scan_torque_limits(problem, sample, estimate)
        problem = problem.excluding(problem.find_contacts(windows, estimate.values))
        _check_some_is_left(fitted, problem.exclusions)
        estimate = gauss_newton(problem.least_squares(fitted), estimate, iterations)
    return problem, estimate


def try_limits(
    problem: ArmProblem,
    windows: Sequence[Window],
    values: Values,
    limits_rad_s2: Floats,
    noise_rad: float,
) -> LimitCosts:
    """Replay every log under each of these limits, whichever it is thought to have had."""
    alike = problem.with_acceleration_limits({}).least_squares(windows)
    costs = alike.costs(values | {"acceleration": limits_rad_s2[:, None]}, noise_rad)
    return LimitCosts(limits_rad_s2, _by_log(windows, costs))


def _scan_limits(problem: ArmProblem, windows: Sequence[Window], estimate: Estimate) -> LimitCosts:
    """Replay the logs under the estimate's limit and, unless that is fixed, under others."""
    values, free = estimate.values, estimate.space.parameters["acceleration"].free
    others = [*FULL_MODEL.usual_limits_rad_s2, *FULL_MODEL.other_limits_rad_s2] if free else []
    noise_rad = problem.least_squares(windows).noise(values)
    limits_rad_s2 = np.append(values["acceleration"], others)
    return try_limits(problem, windows, values, limits_rad_s2, noise_rad)


def _scan_torque_limits(
    problem: ArmProblem, windows: Sequence[Window], estimate: Estimate
) -> Estimate:
    """Try lower torque limits. No gradient leads to one, and saturation would pass for contact."""
    priors, values, count = estimate.space.parameters, estimate.values, FULL_MODEL.weaker_count
    if not (priors["torque_limit"].free and priors["acceleration"].free):
        return estimate
    # Saturation can also pass for an acceleration limit, so try each without that too.
    no_profile = np.repeat([False, True], count)[:, None]
    shares = np.tile(FULL_MODEL.weaker_ratio ** np.arange(count), 2)[:, None]
    trials = {
        "torque_limit": np.minimum(values["torque_limit"], shares * values["torque_limit"].max()),
        "acceleration": np.where(no_profile, NO_PROFILE_RAD_S2, values["acceleration"]),
        "delay": values["delay"] + no_profile * FULL_MODEL.profile_lag_s,
    }
    whole = problem.excluding(()).least_squares(windows)
    costs = whole.costs(values | trials, whole.noise(values)).sum(axis=0)
    if costs.min() > FULL_MODEL.weaker_cost_ratio * costs[::count].min():
        return estimate
    for name, rows in trials.items():
        estimate = _recentred(estimate, name, rows[costs.argmin()])
    return gauss_newton(whole, estimate, FULL_MODEL.first_iterations)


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


def _search(problem: ArmProblem, space: Space, windows: Sequence[Window], seed: int) -> Floats:
    """Search over what the servos share, letting each log have any usual acceleration limit."""
    usual = FULL_MODEL.usual_limits_rad_s2 if space.parameters["acceleration"].free else ()
    limits_rad_s2 = np.unique(np.round([*space.medians["acceleration"], *usual], 3))
    least_squares = problem.least_squares(windows)
    noise_rad = least_squares.noise(space.medians) / 2

    def cost(points: Floats) -> Floats:
        values = space.values(np.tile(points, (len(limits_rad_s2), 1)))
        values["acceleration"] = np.repeat(limits_rad_s2, len(points))[:, None]
        costs = _by_log(windows, least_squares.costs(values, noise_rad)).values()
        at_best_limit = [cost.reshape(-1, len(points)).min(axis=0) for cost in costs]
        return np.asarray(np.sum(at_best_limit, axis=0) + (points**2).sum(axis=1))

    axes = [
        width * space.shared_axis(name)
        for name, width in FULL_MODEL.searched
        if space.parameters[name].free
    ]
    return cross_entropy_search(cost, np.array(axes), np.random.default_rng(seed))


def _commands_mismatch(problem: ArmProblem, windows: Sequence[Window], values: Values) -> bool:
    """Tell whether the logged commands clearly have another scale or zero than the readings."""
    read = ~np.isnan(np.concatenate([window.motion.readings for window in windows])).all(axis=0)
    spread_rad = np.concatenate([window.motion.commands for window in windows]).std(axis=0)
    stretch = np.abs(values["goal_scale"] - 1)
    noise_rad = problem.least_squares(windows).noise(values)
    visible = stretch * spread_rad > FULL_MODEL.mismatch_sigmas * noise_rad
    scaled = visible & (stretch > FULL_MODEL.mismatch_scale)
    # Friction can hold a joint that hardly moves anywhere near its goal, and gravity even further.
    bias_nm = values["stiffness"] * np.abs(values["goal_bias"])
    bias_nm[problem.base.robot.gravity_loaded] /= FULL_MODEL.loaded_mismatch_ratio
    shifted = (bias_nm > FULL_MODEL.mismatch_nm) & (spread_rad > np.abs(values["goal_bias"]))
    return bool(np.any(read & (shifted | scaled)))


def _by_log(windows: Sequence[Window], costs: Floats) -> dict[int, Floats]:
    """Sum the windows' rows of costs for each log."""
    logs = np.array([window.log for window in windows])
    return {int(log): costs[logs == log].sum(axis=0) for log in np.unique(logs)}
