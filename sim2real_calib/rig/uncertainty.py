"""What the data determine of a rig's parameters, and what they do not."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from sim2real_calib.arrays import Floats, rms
from sim2real_calib.fit.optimise import Estimate, Problem
from sim2real_calib.fit.posterior import SIGMAS_95, Interval, Posterior
from sim2real_calib.rig.descend import Solution
from sim2real_calib.rig.model import Binding
from sim2real_calib.rig.study import Study
from sim2real_calib.rig.suspects import Suspicion

_BLOCKS, _LONGEST_BLOCK_S = 100, 0.1
_POOR_OF_VALUE, _POOR_OF_RANGE = 0.5, 0.02
"""An interval that is wider than both these shares determines its parameter poorly."""
_NEAR_OF_RANGE, _NEAR_OF_BOUND = 0.02, 0.2
_DRIVEN = 5.0
"""Only the data bring a value this many times nearer to a bound than it started."""
_NOTHING = 1e-4


@dataclass(frozen=True)
class Fitted:
    """One parameter, as calibration.json has it.

    Attributes:
        value: The estimate.
        low: The lower end of its 95% interval.
        high: The upper end.
        unit: That of its first field, or 1 for a scale.
        identified: The data determined it well.
        at_prior: They hardly narrowed it at all.
        at_bound: It presses against ``min`` or ``max``.
        inert: It changes nothing that was compared, so the model keeps its own value.
        fields: The paths that it sets.
    """

    value: float
    low: float
    high: float
    unit: str
    identified: bool
    at_prior: bool
    at_bound: bool
    inert: bool
    fields: tuple[str, ...]


def posterior_of(study: Study, solution: Solution, doubted: bool) -> Posterior:
    """Return the parameters' posterior, whatever the runs' starts were.

    Where the fit is ``doubted``, as wrong or chaotic, or the residuals are not readings, no error
    is trusted to average out: the parameters may have absorbed as much of it as is left.
    """
    problem, estimate = study.problem(solution.stretches), solution.estimate
    motion = max((stretch.motion for stretch in solution.stretches), key=lambda m: m.duration_s)
    block_rows = len(motion.time_s) * min(1 / _BLOCKS, _LONGEST_BLOCK_S / motion.duration_s)
    by_reading = study.objective.aligned and not study.objective.features
    whole = Posterior.about(estimate, problem, block_rows if by_reading else 1)
    covariance, size = whole.covariance, len(study.rig.bindings)
    if doubted or not by_reading:
        variances, axes = np.linalg.eigh(covariance + _absorbed(problem, estimate))
        covariance = (axes * variances.clip(1e-14, 1)) @ axes.T
    own = covariance[:size, :size]
    information = np.linalg.inv(own) - np.eye(size)
    return Posterior(study.rig.space, estimate.point[:size], own, information, misfit=1)


def no_posterior(study: Study, solution: Solution) -> Posterior:
    """Return the prior's own width about the estimate, for a cost whose curvature means nothing."""
    size = len(study.rig.bindings)
    point, information = solution.estimate.point[:size], np.zeros((size, size))
    return Posterior(study.rig.space, point, np.eye(size), information, misfit=1)


def describe(
    study: Study, solution: Solution, posterior: Posterior, suspicion: Suspicion | None
) -> Iterator[tuple[str, Fitted]]:
    intervals, values = posterior.intervals(), solution.estimate.values
    for index, binding in enumerate(study.rig.bindings):
        name = binding.parameter.name
        value, interval = values[name].item(), intervals[name]
        inert = bool(interval.at_prior.item() and _is_inert(study, solution, binding))
        # Near a bound the search's coordinate is stretched, and an interval in it falls short.
        sigma = np.sqrt(posterior.covariance[index, index]) * binding.parameter.spread
        reach = SIGMAS_95 * sigma / binding.parameter.to_spread(value, 1)
        if suspicion:
            reach += abs(suspicion.values[name].item() - value)
        yield name, _fitted(binding, value, interval, float(reach), inert)


def _fitted(
    binding: Binding, value: float, interval: Interval, reach: float, inert: bool
) -> Fitted:
    least, most = binding.parameter.low, binding.parameter.high
    low = max(min(interval.low.item(), value - reach), least)
    high = min(max(interval.high.item(), value + reach), most)
    room, at_first = (
        min(x - least, most - x) for x in (value, np.asarray(binding.parameter.median).item())
    )
    at_prior = bool(interval.at_prior.item()) and room > at_first / _DRIVEN
    bound = least if value - least < most - value else most
    near = min(3 * reach, _NEAR_OF_RANGE * (most - least), _NEAR_OF_BOUND * abs(bound) or np.inf)
    if at_bound := bool(room < near and not at_prior):
        low, high = min(low, bound), max(high, bound)
    if inert:
        value = binding.stock
        low, high = min(least, value), max(most, value)
    poor = high - low > max(_POOR_OF_VALUE * abs(value), _POOR_OF_RANGE * (most - least))
    return Fitted(
        value,
        low,
        high,
        binding.parameter.unit,
        identified=bool(interval.identified.item() and not poor),
        at_prior=at_prior,
        at_bound=at_bound,
        inert=inert,
        fields=tuple(field.path for field in binding.fields),
    )


def _absorbed(problem: Problem, estimate: Estimate) -> Floats:
    """Return the covariance that the estimate would have if all residuals were one sample."""
    errors = np.concatenate(problem.residuals(estimate.values))
    size = float(rms(errors.ravel())) + problem.resolution / 2
    precision, _ = problem.normal_equations(estimate, size)
    identity = np.eye(len(precision))
    return np.linalg.inv((precision - identity) / np.isfinite(errors).sum() + identity)


def _is_inert(study: Study, solution: Solution, binding: Binding) -> bool:
    """Try it across its bounds, since a limit that is not reached has no slope either."""
    parameter, values = binding.parameter, solution.estimate.values
    trials = {name: np.tile(value, (3, 1)) for name, value in values.items()}
    trials[parameter.name][1:, 0] = np.linspace(parameter.low, parameter.high, 100)[[1, -2]]
    spreads = study.problem(solution.stretches).each(trials, lambda _, p: np.ptp(p, axis=-1).max())
    return bool(max(spreads) < _NOTHING)
