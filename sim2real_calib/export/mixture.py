"""Fits the mixture that randomises the portable model, and describes it in randomisation.json.

The posterior alone says where the best model is, and its band would miss most real motion. Each
component adds what may change from day to day, and then just enough to cover the model's error.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from scipy.linalg import block_diag

from sim2real_calib.arm.sts3215 import RAD_PER_TICK
from sim2real_calib.arrays import Floats
from sim2real_calib.errors import InputError
from sim2real_calib.estimation.optimiser import Estimate, Problem
from sim2real_calib.estimation.parameters import Space, Values
from sim2real_calib.estimation.posterior import Posterior
from sim2real_calib.export.position_actuator import Source, fit_filtered, lifting_nm
from sim2real_calib.logs.windows import Window, duration_s, most_informative
from sim2real_calib.model.calibration import SAMPLES_NAME, load_samples
from sim2real_calib.model.priors import SERVO_PARAMETERS
from sim2real_calib.model.replay import COVERAGE
from sim2real_calib.randomisation import FORMAT, Mixture, Randomisation, band

_MISSED = (
    *("stiffness", "speed_gain", "torque_limit", "goal_lag"),
    *("damping", "friction", "armature", "goal_bias"),
)
"""The parameters whose spread stands in for what the model lacks."""
_UNKNOWN_AGAIN = ("offset", "payload")
_VARIED = (*_MISSED, "goal_scale", *_UNKNOWN_AGAIN)


@dataclass(frozen=True)
class MixtureConfig:
    """How the mixture is fitted. Tuned by judgement, unless marked. Spreads are in z."""

    # The steps that give the motion's slope in each of the missed parameters.
    probes: tuple[float, ...] = tuple(0.03 if name == "goal_bias" else 0.15 for name in _MISSED)
    widest_probes: float = 4.0  # No spread is wider than this many of those steps.
    iterations: int = 60
    tail_dof: float = 2.0  # The residuals' degrees of freedom, as a Student's t.
    scales: tuple[float, ...] = (0.3, 0.7, 1.0, 1.4, 2.0)  # Of the spread, whose coverage is tried
    members: int = 79  # with this many arms,
    sample_s: float = 200.0  # on this much motion.
    least_run_s: float = 15.0  # With so much motion, another acceleration limit gets a component.
    daily_strength: float = 0.03  # All joints share this spread, from the supply's voltage,
    daily_friction: float = 0.05  # and this one, from temperature.
    slow_day_lag_s: float = 0.055  # Physical: arm_a/earlier lagged this much more.
    slow_day_weight: float = 0.02
    slow_day_spread: float = 0.3
    range_draws: int = 20_000
    scored_arms: int = 39  # Derived: their band lies between the second and the last but one.


MIXTURE = MixtureConfig()


def load_spreads(folder: Path) -> Values:
    """Return the standard deviations that a calibration leaves in its offsets and its payload."""
    samples = load_samples(folder)
    if missing := [name for name in _UNKNOWN_AGAIN if name not in samples]:
        raise InputError(f"{folder / SAMPLES_NAME} has no samples of {', '.join(missing)}")
    return {name: samples[name].std(axis=0).round(6) for name in _UNKNOWN_AGAIN}


def fit_mixture(
    source: Source, estimate: Estimate, step_s: float, spreads: Values
) -> dict[str, Any]:
    """Fit the mixture about the portable model's ``estimate``, and return randomisation.json."""
    other_limits = source.problem.acceleration_limits_rad_s2
    usual = [window for window in source.fitted if window.log not in other_limits] or source.fitted
    runs = {"as calibrated": (estimate, usual)}
    for name, other in _other_runs(source):
        runs[name] = fit_filtered(other, step_s), other.fitted
    parts = [_component(source, spreads, *run) for run in runs.values()]
    seconds = np.array([duration_s(windows) for _, windows in runs.values()])
    slow = MIXTURE.slow_day_weight
    weights = np.append((1 - slow) * seconds / seconds.sum(), slow)
    parts.append(_slow_day(parts[0], estimate))
    means = np.concatenate([part.means for part in parts])
    covariances = np.concatenate([part.covariances for part in parts])
    mixture = replace(parts[0], weights=weights, means=means, covariances=covariances)
    return _document(source, estimate, mixture, [*runs, "a slow day"])


def predict_members(problem: Problem, values: Values) -> Floats:
    """Return the surrogate's angles by candidate, reading and joint."""
    return np.moveaxis(np.concatenate(problem.each(values, lambda _, angles: angles)), -1, 0)


def judge_band(members_rad: Floats, readings_rad: Floats) -> Floats:
    """Return whether the members' band holds each reading, and its width. NaN does not count."""
    low_rad, high_rad = band(members_rad)
    width_rad = high_rad - low_rad + RAD_PER_TICK  # The encoder rounds.
    inside = np.abs(readings_rad - (low_rad + high_rad) / 2) <= width_rad / 2
    return np.where(np.isnan(readings_rad), np.nan, [inside, width_rad])


def score_band(source: Source, arms: Randomisation) -> dict[str, float]:
    """Judge the band of drawn arms on the held-out motion, in MuJoCo and without the gripper."""
    members_rad = arms.outcomes(
        lambda model: np.concatenate([r.predicted_rad["model"] for r in source.replays(model)]),
        MIXTURE.scored_arms,
    )
    readings_rad = np.concatenate([w.counted(source.problem.exclusions) for w in source.held_out])
    judged = judge_band(members_rad, readings_rad).compress(source.robot.is_arm, axis=-1)
    coverage, width_rad = np.nanmean(judged, axis=(1, 2))
    return {"coverage": float(coverage), "width_deg": float(np.degrees(width_rad))}


def _document(
    source: Source, estimate: Estimate, mixture: Mixture, components: Sequence[str]
) -> dict[str, Any]:
    draws = mixture.sample(np.random.default_rng(0), MIXTURE.range_draws)
    columns = [source.robot.joint_names if rows.shape[1] > 1 else [None] for rows in draws.values()]
    owners = [joint for each in columns for joint in each]
    ranges = np.hstack([band(rows) for rows in draws.values()]).T.round(6)
    return {
        "format": FORMAT,
        "variables": [
            {
                "parameter": name,
                "joint": owners[index],
                "unit": estimate.space.parameters[name].unit,
                "range": ranges[index].tolist(),
                "bounds": mixture.bounds[index].tolist(),
            }
            for index, name in enumerate(mixture.names)
        ],
        "lifting_nm": mixture.lifting_nm.tolist(),
        "tip_in_tool_m": source.problem.base.tip_in_tool_m.tolist(),
        "components": [
            {
                "name": name,
                "weight": mixture.weights[index],
                "mean": mixture.means[index].tolist(),
                "covariance": mixture.covariances[index].tolist(),
            }
            for index, name in enumerate(components)
        ],
    }


def _other_runs(source: Source) -> Iterator[tuple[str, Source]]:
    """Yield the arm as it ran in the logs that had another acceleration limit."""
    limits = source.problem.acceleration_limits_rad_s2
    published = source.full["acceleration"].item()
    others = [window for window in source.fitted if window.log in limits]
    higher = [window for window in others if limits[window.log] > published]
    lower = [window for window in others if limits[window.log] <= published]
    for name, own in ("a higher acceleration limit", higher), ("a lower acceleration limit", lower):
        if duration_s(own) >= MIXTURE.least_run_s:
            full = source.full | {"acceleration": np.median([[limits[w.log]] for w in own], axis=0)}
            problem = source.problem.with_acceleration_limits({})
            yield name, replace(source, problem=problem, full=full, fitted=own)


def _component(
    source: Source, spreads: Values, estimate: Estimate, windows: Sequence[Window]
) -> Mixture:
    problem = source.problem.least_squares(most_informative(windows, MIXTURE.sample_s), "drop_in")
    readings_rad = np.concatenate([target.readings for target in problem.targets])
    known = _posterior(source, spreads, estimate, problem)
    strength = ("stiffness", "speed_gain", "torque_limit")
    for names, spread in (strength, MIXTURE.daily_strength), ("friction", MIXTURE.daily_friction):
        shift = spread * np.isin(known.names, names)
        known = replace(known, covariances=known.covariances + np.outer(shift, shift))

    def predict(values: Values) -> Floats:
        return predict_members(problem, estimate.values | values)

    def members(mixture: Mixture) -> Floats:
        return predict(mixture.sample(np.random.default_rng(0), MIXTURE.members))

    # The gearing keeps the joints apart, so one pair of probes serves them all.
    shifts = np.vstack(MIXTURE.probes) * [np.isin(known.names, name) for name in _MISSED]
    above, below = np.split(predict(known.values(known.means + np.vstack([shifts, -shifts]))), 2)
    errors_rad = predict({})[0] - readings_rad
    columns = (above - below).T / 2, errors_rad.T, members(known).var(axis=0).T
    missed = np.array([_missed_covariance(*each) for each in zip(*columns, strict=True)])

    def widened(scales: Floats) -> Mixture:
        by_joint = block_diag(*(scales[:, None, None] ** 2 * missed))
        order = np.arange(len(by_joint)).reshape(len(missed), -1).T.ravel()
        added = np.pad(by_joint[np.ix_(order, order)], (0, len(known.names) - len(order)))
        return replace(known, covariances=known.covariances + added)

    # That took the model to be linear, so its size is set by replaying real draws.
    trials = (members(widened(np.full(len(missed), scale))) for scale in MIXTURE.scales)
    hits = np.array([judge_band(trial, readings_rad)[0] for trial in trials])
    shares = np.nansum(hits, axis=1) / np.isfinite(readings_rad).sum(axis=0).clip(min=1)
    rising = np.maximum.accumulate(shares).T
    scales = [np.interp(COVERAGE, each, MIXTURE.scales) if each.any() else 1 for each in rising]
    return widened(np.array(scales))


def _posterior(source: Source, spreads: Values, estimate: Estimate, problem: Problem) -> Mixture:
    """Return the refit's own posterior, in which the offsets and the payload are unknown again."""
    priors = dict(estimate.space.parameters)
    for prior in SERVO_PARAMETERS:
        if prior.name in spreads:
            spread = prior.to_spread(0, spreads[prior.name])
            priors[prior.name] = replace(prior, spread=0.0, own_spread=spread)
    space = Space(priors.values())
    posterior = Posterior.about(estimate.moved(space, estimate.values), problem)
    parameters = [space.parameters[name] for name in _VARIED]
    entries = [each for each in parameters for _ in estimate.values[each.name]]
    axes = np.vstack([space.axes[name] for name in _VARIED])
    return Mixture(
        names=[each.name for each in entries],
        bounds=np.array([(each.low, each.high) for each in entries]),
        weights=np.ones(1),
        means=np.concatenate([p.to_coordinate(estimate.values[p.name]) for p in parameters])[None],
        covariances=(axes @ posterior.covariance @ axes.T)[None],
        lifting_nm=lifting_nm(source),
    )


def _missed_covariance(slopes: Floats, errors: Floats, variances: Floats) -> Floats:
    """Return the covariance of one joint's parameters under which its errors are likeliest.

    This is expectation maximisation, with each reading as a draw of its own. The ``slopes`` are per
    probe, and the ``variances`` are those that the ensemble already has.
    """
    used = ~np.isnan(errors)
    slopes, errors, variances = slopes[used], errors[used], variances[used] + 1e-10
    covariance, tail = np.eye(len(MIXTURE.probes)) / 4, MIXTURE.tail_dof
    for _ in range(MIXTURE.iterations if used.any() else 0):
        total = variances + np.sum(slopes @ covariance * slopes, axis=1)
        weighted = (tail + 1) * errors**2 / (tail * total + errors**2)
        gradient = (slopes.T * (weighted - 1) / total) @ slopes / len(errors)
        levels, axes = np.linalg.eigh(covariance + covariance @ gradient @ covariance)
        covariance = (axes * levels.clip(0, MIXTURE.widest_probes**2)) @ axes.T
    return np.asarray(covariance * np.outer(MIXTURE.probes, MIXTURE.probes))


def _slow_day(usual: Mixture, estimate: Estimate) -> Mixture:
    lags, means = np.isin(usual.names, "goal_lag"), usual.means.copy()
    lag_s = estimate.values["goal_lag"] + MIXTURE.slow_day_lag_s
    means[:, lags] = estimate.space.parameters["goal_lag"].to_coordinate(lag_s)
    others = usual.covariances * np.outer(~lags, ~lags)
    covariances = others + MIXTURE.slow_day_spread**2 * np.outer(lags, lags)
    return replace(usual, means=means, covariances=covariances)
