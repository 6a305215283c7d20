"""How well the data determine each parameter: a Laplace approximation with correlated residuals."""

from dataclasses import dataclass

import numpy as np

from sim2real_calib.arrays import Bools, Floats
from sim2real_calib.fit.optimise import Estimate, Prediction, Probes, Problem, Target
from sim2real_calib.model.parameters import Space

_BLOCK_S = 0.1
_MAX_LAG_S = 3.0
_MAX_PROBE = 1.0
_SIGMAS_95 = 1.96
_VAGUE = 2.0
_IDENTIFIED_SHARE = 0.7


@dataclass(frozen=True)
class Interval:
    """One parameter's 95% bounds, and whether each joint's own data determined it."""

    low: Floats
    high: Floats
    identified: Bools


def information(problem: Problem, estimate: Estimate) -> Floats:
    """Return the precision that the data add to the prior's, about the estimate."""
    probes = Probes.around(estimate, _MAX_PROBE)

    def blocks(target: Target, predicted: Prediction) -> tuple[Prediction, Prediction]:
        # Means over blocks leave out the chatter in the gears' play, which no model can time.
        width = max(1, round(_BLOCK_S / target.period_s))
        count = len(predicted) // width

        def means(values: Prediction) -> Prediction:
            return values[: count * width].reshape(count, width, *values.shape[1:]).mean(axis=1)

        return means(predicted), means(target.readings)

    pairs = problem.each(estimate.space.values(probes.points), blocks)
    predicted, readings = map(np.concatenate, zip(*pairs, strict=True))
    block_s = np.mean([max(_BLOCK_S, target.period_s) for target in problem.targets])
    moments = np.zeros((estimate.space.size + 1,) * 2)
    for channel, used in enumerate(~np.isnan(readings.T)):
        if used.any():
            columns, roughness = probes.compare(predicted[used, channel], readings[used, channel])
            variance = _long_run_variance(columns[:, -1], round(_MAX_LAG_S / block_s))
            weights = np.full(len(columns), 1 / (variance + problem.resolution**2))
            moments += probes.moments(columns, roughness, weights)
    return probes.unpack(moments, floor=0)[0]


def intervals(space: Space, point: Floats, precision: Floats) -> dict[str, Interval]:
    """Return each parameter's interval, given the precision that the data add."""
    covariance = np.linalg.inv(precision + np.eye(space.size))
    # What the data alone tell shows under a vague prior that does not tie the joints together.
    scaled = [axes[axes.any(axis=1)] for axes in space.axes.values()]
    unit_axes = np.vstack([axes / np.linalg.norm(axes, axis=1, keepdims=True) for axes in scaled])
    alone = np.linalg.inv(precision + unit_axes.T @ unit_axes / _VAGUE**2)
    values, result = space.values(point), {}
    for name, parameter in space.parameters.items():
        axes, centre = space.axes[name], parameter.to_coordinate(values[name])
        reach = _SIGMAS_95 * np.sqrt(np.diag(axes @ covariance @ axes.T))
        identified = np.diag(axes @ alone @ axes.T) < _IDENTIFIED_SHARE**2 * np.diag(axes @ axes.T)
        low, high = parameter.to_value(centre - reach), parameter.to_value(centre + reach)
        result[name] = Interval(low, high, identified)
    return result


def _long_run_variance(errors: Prediction, lags: int) -> float:
    """Return the variance of white noise whose means would vary as much (Newey and West)."""
    sums = np.convolve(errors, np.ones(lags))
    return float(max(sums @ sums / lags, errors @ errors) / len(errors))
