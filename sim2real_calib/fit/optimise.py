"""The most probable parameters of any model that can predict many candidates at once.

Sticking friction and backlash make the cost rough at small scales, where finite differences see
only noise. So the Jacobian is measured across the width of the posterior itself, in pairs along its
axes, and the roughness that the pairs reveal lowers the weight of the samples that have it.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from sim2real_calib.arrays import Floats
from sim2real_calib.model.parameters import Space, Values

type Prediction = NDArray[np.floating[Any]]
"""By reading, channel and candidate."""
type Predictor = Callable[[Values], Callable[[int], Prediction]]
"""Takes candidates, and returns the function that predicts them for the target of an index."""

_CORRELATION_S = 0.25
"""Residuals count as one independent sample in this time, while they are weighed with the prior."""

_PROBE_SIGMAS = 12.0
_MAX_PROBE = 0.5
_ROUGHNESS_WEIGHT = 120.0
_STEPS = ((0, 0), (0.4, 0), (1, 0), (1.6, 0), (2.5, 0), (1, 20), (1.6, 100), (0.5, 1000))
"""Each is a stride and a Levenberg-Marquardt damping."""
_NUDGE = 0.3
_MAX_STEP = 2.0
_SETTLED = 0.004


@dataclass(frozen=True)
class Target:
    """Readings to match, by time and channel, with NaN for those that must not count."""

    readings: Floats
    period_s: float


@dataclass(frozen=True)
class Estimate:
    """A point in a space, and the curvature there of the negative log posterior."""

    space: Space
    point: Floats
    precision: Floats

    @classmethod
    def guess(cls, space: Space, point: Floats | None = None) -> Self:
        return cls(space, np.zeros(space.size) if point is None else point, np.eye(space.size))

    @property
    def values(self) -> Values:
        return self.space.values(self.point)

    def moved(self, space: Space, values: Values) -> Self:
        """Return an estimate at ``values``, under other priors for the same parameters."""
        old_axes, axes = (np.vstack([*each.axes.values()]) for each in (self.space, space))
        to_old = np.linalg.pinv(old_axes) @ axes
        information = to_old.T @ (self.precision - np.eye(self.space.size)) @ to_old
        return type(self)(space, space.point(values), information + np.eye(space.size))


@dataclass(frozen=True)
class Probes:
    """Pairs of points on either side of an estimate, along the axes of its precision."""

    points: Floats
    to_slopes: Floats

    @classmethod
    def around(cls, estimate: Estimate, max_reach: float = _MAX_PROBE) -> Self:
        curvatures, axes = np.linalg.eigh(estimate.precision)
        reaches = np.minimum(_PROBE_SIGMAS / np.sqrt(curvatures), max_reach)
        shifts = (axes * reaches).T
        return cls(estimate.point + np.vstack([shifts, -shifts]), axes / (2 * reaches))

    def compare(self, predicted: Prediction, readings: Floats) -> tuple[Prediction, Prediction]:
        """Take a row of predictions for each reading.

        Returns:
            Each pair's difference and, in the last column, the error of the mean. Then the
            variance of the pairs' midpoints, which a smooth model would not have.
        """
        size = len(self.to_slopes)
        columns = np.empty((len(predicted), size + 1), predicted.dtype)
        np.subtract(predicted[:, :size], predicted[:, size:], out=columns[:, :size])
        sums = predicted[:, :size] + predicted[:, size:]
        centre = sums @ np.full(size, 1 / size, sums.dtype)
        sums -= centre[:, None]
        columns[:, size] = centre / 2 - readings
        return columns, np.einsum("ij,ij->i", sums, sums) / (4 * size)

    def curvature(self, products: Floats, roughness: float, floor: float) -> Floats:
        """Return the curvature of half a weighted sum of squares, from its columns' products.

        Roughness passes for curvature in every direction. So the weighted sum of it is taken out,
        down to ``floor`` times what was measured.
        """
        levels, turns = np.linalg.eigh(products)
        levels = np.maximum(levels - min(4 * roughness, 2 * levels[0]), floor * levels)
        axes = self.to_slopes @ turns
        return np.asarray((axes * levels) @ axes.T)


@dataclass(frozen=True)
class Problem:
    """A model, and data to judge its parameters by.

    Attributes:
        predictor: The model.
        targets: The data, in independent stretches.
        pool: Runs the stretches. Sums keep their order, so the result is the same on any pool.
        resolution: The readings' step. No residual is trusted to be smaller.
        robustness: The loss turns from squared to linear at this many typical residuals.
    """

    predictor: Predictor
    targets: Sequence[Target]
    pool: Executor
    resolution: float
    robustness: float = 2.5

    def each[T](self, values: Values, job: Callable[[Target, Prediction], T]) -> list[T]:
        predict = self.predictor(values)
        indices = range(len(self.targets))
        return list(self.pool.map(lambda index: job(self.targets[index], predict(index)), indices))

    def predictions(self, values: Values) -> list[Floats]:
        """Return one candidate's prediction of each target."""
        return self.each(values, lambda _, predicted: predicted[..., 0].astype(float))

    def residuals(self, values: Values) -> list[Floats]:
        return self.each(values, lambda target, predicted: predicted[..., 0] - target.readings)

    def noise(self, values: Values) -> float:
        """Return the standard deviation of the residuals, leaving out their outliers."""
        sizes = np.abs(np.concatenate(self.residuals(values)))
        return float(np.hypot(1.4826 * np.nanmedian(sizes), self.resolution / 2))

    def costs(self, values: Values, noise: float) -> Floats:
        """Return twice the negative log likelihood, by target and candidate."""

        def cost(target: Target, predicted: Prediction) -> Floats:
            used = ~np.isnan(target.readings)
            errors = predicted[used] - target.readings[used, None].astype(predicted.dtype)
            squares = np.square(errors / noise)
            losses = squares / (1 + np.sqrt(1 + squares / self.robustness**2))
            return np.asarray(2 * _share(target) * losses.sum(axis=0, dtype=float))

        costs: Floats = np.nan_to_num(self.each(values, cost), nan=1e30, posinf=1e30)
        return costs

    def normal_equations(self, estimate: Estimate, noise: float) -> tuple[Floats, Floats]:
        """Return the curvature and the slope of the negative log posterior."""
        probes, knee = Probes.around(estimate), self.robustness * noise

        def moments(target: Target, predicted: Prediction) -> Prediction:
            used = ~np.isnan(target.readings)
            columns, roughness = probes.compare(predicted[used], target.readings[used])
            spoilt = np.hypot(1, columns[:, -1] / knee) * (
                1 + _ROUGHNESS_WEIGHT * roughness / knee**2
            )
            weights = _share(target) / (spoilt * noise**2)
            columns *= np.sqrt(weights)[:, None]
            products = columns.T @ columns
            products[-1, -1] = roughness @ weights
            return np.nan_to_num(products)

        total = np.sum(self.each(estimate.space.values(probes.points), moments), 0, dtype=float)
        curvature = probes.curvature(total[:-1, :-1], total[-1, -1], floor=0.2)
        slope = probes.to_slopes @ total[:-1, -1]
        return curvature + np.eye(len(slope)), slope + estimate.point


def refine(problem: Problem, start: Estimate, iterations: int) -> Estimate:
    """Take Gauss-Newton steps until they no longer pay, each the best of several lengths."""
    estimate, space = start, start.space
    for _ in range(iterations):
        noise = problem.noise(estimate.values)
        precision, slope = problem.normal_equations(estimate, noise)
        steps = np.array(
            [
                stride * np.linalg.solve(precision + damping * np.eye(space.size), -slope)
                for stride, damping in _STEPS
            ]
        )
        steps /= np.maximum(np.abs(steps).max(axis=1, keepdims=True) / _MAX_STEP, 1)
        # Each step is judged by several neighbours, or luck in the roughness would choose it.
        points = estimate.point + steps
        nudges = _NUDGE * np.linalg.cholesky(np.linalg.inv(precision)).sum(axis=1)
        neighbours = np.vstack([points + share * nudges for share in (-1, -0.3, 0.3, 1)])
        costs = problem.costs(space.values(neighbours), noise).sum(axis=0)
        costs = costs.reshape(-1, len(points)).mean(axis=0) + (points**2).sum(axis=1)
        estimate = Estimate(space, points[costs.argmin()], precision)
        if costs.min() > (1 - _SETTLED) * costs[0]:
            break
    return estimate


def _share(target: Target) -> float:
    return target.period_s / _CORRELATION_S
