"""The most probable parameters of any model that can predict many candidates at once."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Protocol, Self

import numpy as np
from numpy.typing import NDArray

from sim2real_calib.arrays import Floats
from sim2real_calib.estimation.parameters import Space, Values

# Where the optimiser measures slopes and which steps it tries. That depends on the predictor.

type Prediction = NDArray[np.floating[Any]]
"""By reading, channel and candidate."""


@dataclass(frozen=True)
class Probes:
    """Points that measure slopes.

    They are ``paired`` on either side of a centre. Or else they lie on one side of an anchor, and
    are followed by the anchor and the centre.
    """

    points: Floats
    to_slopes: Floats
    paired: bool = True

    def compare(self, predicted: Prediction, readings: Floats) -> tuple[Prediction, Prediction]:
        """Take a row of predictions for each reading.

        Returns:
            Each pair's difference and, in the last column, the error of the centre. Then the
            variance of the pairs' midpoints, which a smooth model would not have.
        """
        size = len(self.to_slopes)
        columns = np.empty((len(predicted), size + 1), predicted.dtype)
        if not self.paired:
            np.subtract(predicted[:, :size], predicted[:, size, None], out=columns[:, :size])
            columns[:, size] = predicted[:, -1] - readings
            return columns, np.zeros(len(predicted))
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
        levels = np.maximum(levels - min(4 * roughness, 2 * levels[0]), floor * levels).clip(min=0)
        axes = self.to_slopes @ turns
        return np.asarray((axes * levels) @ axes.T)


class Jacobian(Protocol):
    """One way to spend predictions."""

    settled: float
    """A step that removes less than this share of the cost is the last."""
    reuse: float
    """Slopes that still predict the cost are kept this far from where they were measured."""

    def spread(self, sizes: Floats) -> float:
        """Return the standard deviation of residuals of these sizes, without their outliers."""

    def probes(
        self, point: Floats, precision: Floats, max_reach: float = ..., anchor: Floats | None = None
    ) -> Probes: ...

    def steps(
        self, point: Floats, precision: Floats, slope: Floats, /
    ) -> Iterator[tuple[Floats, Floats]]:
        """Yield rounds of steps, each led by no step, and nudges to average their costs over."""


class EnsembleJacobian:
    """For a rough cost and cheap candidates, as the servo loop has.

    Sticking friction and backlash make the cost rough at small scales, where finite differences see
    only noise. So slopes are measured across the width of the posterior itself, in pairs along its
    axes, and the roughness that the pairs reveal lowers the weight of the samples that have it.
    """

    settled, reuse = 0.004, 0.0
    _PROBE_SIGMAS = 12.0
    _STEPS = ((0, 0), (0.4, 0), (1, 0), (1.6, 0), (2.5, 0), (1, 20), (1.6, 100), (0.5, 1000))
    """Each is a stride and a Levenberg-Marquardt damping."""
    _NUDGE = 0.3
    _MAX_STEP = 2.0

    def spread(self, sizes: Floats) -> float:
        return float(1.4826 * np.nanmedian(sizes))

    def probes(
        self, point: Floats, precision: Floats, max_reach: float = 0.5, anchor: Floats | None = None
    ) -> Probes:
        curvatures, axes = np.linalg.eigh(precision)
        reaches = np.minimum(self._PROBE_SIGMAS / np.sqrt(curvatures), max_reach)
        shifts = (axes * reaches).T
        return Probes(
            (point if anchor is None else anchor) + np.vstack([shifts, -shifts]),
            axes / (2 * reaches),
        )

    def steps(self, _: Floats, precision: Floats, slope: Floats) -> Iterator[tuple[Floats, Floats]]:
        steps = np.array(
            [
                stride * np.linalg.solve(precision + damping * np.eye(len(slope)), -slope)
                for stride, damping in self._STEPS
            ]
        )
        steps /= np.maximum(np.abs(steps).max(axis=1, keepdims=True) / self._MAX_STEP, 1)
        # Each step is judged by several neighbours, or luck in the roughness would choose it.
        nudge = self._NUDGE * np.linalg.cholesky(np.linalg.inv(precision)).sum(axis=1)
        yield steps, np.outer((-1, -0.3, 0.3, 1), nudge)


class FiniteDifferenceJacobian:
    """For a cost that is smooth in pieces, where each candidate takes a rollout of its own.

    A model is more nearly linear in its values than in the search's coordinates. So slopes and
    steps are taken in each value's share of its range, which needs independent priors.
    """

    reuse = 1.2
    _REACH = 1e-5
    _MAX_STEP = 3.0
    _NEGLIGIBLE = 0.6
    """A squared distance from the optimum, in standard deviations, that is worth no rollout."""
    _SHARES = ((1, 0.4), (0.15, 0.05), (0.015, 0.003))
    _DAMPINGS = np.append(0, np.geomspace(0.1, 1e14, 200))
    _LEFT = 0.1
    """A step leaves at least this much of the way to a bound."""

    def __init__(self, space: Space, grains: Mapping[str, float], settled: float) -> None:
        """A parameter whose cost has a ripple is probed across its period, or ``grain``."""
        self.settled, each = settled, space.parameters.values()
        self._centres = np.concatenate([p.to_coordinate(p.median) for p in each])
        self._spreads = np.vstack([*space.axes.values()]).diagonal()
        shares = [grains.get(p.name, 0) / (p.high - p.low) for p in each]
        self._grains = np.repeat(shares, [len(axes) for axes in space.axes.values()])

    def spread(self, sizes: Floats) -> float:
        # A median would ignore all that goes wrong in less than half of a run, such as a bounce.
        return float(np.nanquantile(sizes, 0.9) / 1.645)

    def probes(
        self, point: Floats, precision: Floats, max_reach: float = 1, anchor: Floats | None = None
    ) -> Probes:
        anchor = point if anchor is None else anchor
        shares, rates = self._shares(anchor)
        grainy = (self._grains > 0) & (self._grains < 0.5)
        changes = np.where(grainy, self._grains, min(self._REACH, max_reach) * rates)
        changes = np.where(shares + changes < 1, changes, -changes)
        shifted = anchor + np.diag(self._point(shares + changes) - self._point(shares))
        to_slopes = np.eye(len(precision)) * self._shares(point)[1] / changes
        return Probes(np.vstack([shifted, anchor, point]), to_slopes, paired=False)

    def steps(
        self, point: Floats, precision: Floats, slope: Floats
    ) -> Iterator[tuple[Floats, Floats]]:
        """Shrink a trust region, along the Levenberg-Marquardt path."""
        curvatures, axes = np.linalg.eigh(precision)
        path = -(slope @ axes / (curvatures + self._DAMPINGS[:, None])) @ axes.T
        if -slope @ path[0] < self._NEGLIGIBLE:
            return
        (shares, rates), none = self._shares(point), np.zeros((1, len(slope)))
        ends = shares + rates * path
        inside = (ends > self._LEFT * shares) & (1 - ends > self._LEFT * (1 - shares))
        lengths = np.abs(path).max(axis=1)
        longest = min(lengths[inside.all(axis=1).argmax()], self._MAX_STEP)
        for parts in self._SHARES:
            rows = (lengths <= longest * np.array(parts)[:, None]).argmax(axis=1)
            moved = ends[rows].clip(self._LEFT * shares, 1 - self._LEFT * (1 - shares))
            yield np.vstack([none, self._point(moved) - self._point(shares)]), none

    def _shares(self, point: Floats) -> tuple[Floats, Floats]:
        """Return each value's share of its range, and how that changes with the point."""
        shares = (1 + np.tanh((self._centres + self._spreads * point).clip(-20, 20) / 2)) / 2
        return shares, self._spreads * shares * (1 - shares)

    def _point(self, shares: Floats) -> Floats:
        return np.asarray((np.log(shares / (1 - shares)) - self._centres) / self._spreads)


ENSEMBLE = EnsembleJacobian()


type Predictor = Callable[[Values], Callable[[int], Prediction]]
"""Takes candidates, and returns the function that predicts them for the target of an index."""
type Progress = Callable[[str], None]
"""Is told of each stage of a fit as it begins."""

_ROUGHNESS_WEIGHT = 120.0
_FORETOLD_SHARE = 0.3
"""Slopes still hold while a step gains what they promised, to within this share."""


@dataclass(frozen=True)
class Target:
    """Readings to match, by time and channel, with NaN for those that must not count."""

    readings: Floats
    period_s: float


@dataclass(frozen=True)
class Estimate:
    """A point in a space, and the curvature there of the negative log posterior.

    ``anchor`` is a point nearby whose slopes still hold, and whose predictions may be remembered.
    """

    space: Space
    point: Floats
    precision: Floats
    anchor: Floats | None = None

    @classmethod
    def guess(cls, space: Space, point: Floats | None = None) -> Self:
        return cls(space, np.zeros(space.size) if point is None else point, np.eye(space.size))

    @cached_property
    def values(self) -> Values:
        return self.space.values(self.point)

    def moved(self, space: Space, values: Values) -> Self:
        """Return an estimate at ``values``, under other priors for the same parameters."""
        old_axes, axes = (np.vstack([*each.axes.values()]) for each in (self.space, space))
        to_old = np.linalg.pinv(old_axes) @ axes
        information = to_old.T @ (self.precision - np.eye(self.space.size)) @ to_old
        return type(self)(space, space.point(values), information + np.eye(space.size))


@dataclass(frozen=True)
class Problem:
    """A model, and data to judge its parameters by.

    Attributes:
        predictor: The model.
        targets: The data, in independent stretches.
        pool: Runs the stretches. Sums keep their order, so the result is the same on any pool.
        resolution: The readings' step. No residual is trusted to be smaller.
        robustness: The loss turns from squared to linear at this many typical residuals.
        correlation_s: Residuals count as one sample in this time, when weighed with the prior.
        tactics: How the optimiser spends predictions.
    """

    predictor: Predictor
    targets: Sequence[Target]
    pool: Executor
    resolution: float
    robustness: float = 2.5
    correlation_s: float = 0.25
    tactics: Jacobian = ENSEMBLE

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
        return float(np.hypot(self.tactics.spread(sizes), self.resolution / 2))

    def costs(self, values: Values, noise: float) -> Floats:
        """Return twice the negative log likelihood, by target and candidate."""

        def cost(target: Target, predicted: Prediction) -> Floats:
            used = ~np.isnan(target.readings)
            errors = predicted[used] - target.readings[used, None].astype(predicted.dtype)
            squares = np.square(errors / noise)
            losses = squares / (1 + np.sqrt(1 + squares / self.robustness**2))
            return np.asarray(2 * self._share(target) * losses.sum(axis=0, dtype=float))

        costs: Floats = np.nan_to_num(self.each(values, cost), nan=1e30, posinf=1e30)
        return costs

    def normal_equations(self, estimate: Estimate, noise: float) -> tuple[Floats, Floats]:
        """Return the curvature and the slope of the negative log posterior."""
        probes = self.tactics.probes(estimate.point, estimate.precision, anchor=estimate.anchor)
        knee = self.robustness * noise

        def moments(target: Target, predicted: Prediction) -> Prediction:
            used = ~np.isnan(target.readings)
            columns, roughness = probes.compare(predicted[used], target.readings[used])
            spoilt = np.hypot(1, columns[:, -1] / knee) * (
                1 + _ROUGHNESS_WEIGHT * roughness / knee**2
            )
            weights = self._share(target) / (spoilt * noise**2)
            columns *= np.sqrt(weights)[:, None]
            products = columns.T @ columns
            products[-1, -1] = roughness @ weights
            return np.nan_to_num(products)

        total = np.sum(self.each(estimate.space.values(probes.points), moments), 0, dtype=float)
        curvature = probes.curvature(total[:-1, :-1], total[-1, -1], floor=0.2)
        slope = probes.to_slopes @ total[:-1, -1]
        return curvature + np.eye(len(slope)), slope + estimate.point

    def _share(self, target: Target) -> float:
        return target.period_s / self.correlation_s


def gauss_newton(
    problem: Problem,
    start: Estimate,
    iterations: int,
    enough: Callable[[Estimate], bool] = lambda _: False,
) -> Estimate:
    """Take Gauss-Newton steps until they no longer pay, each the best of several lengths."""
    estimate, space, tactics = start, start.space, problem.tactics
    for _ in range(iterations):
        noise = problem.noise(estimate.values)
        precision, slope = problem.normal_equations(estimate, noise)
        if not (rounds := [*tactics.steps(estimate.point, precision, slope)]):
            return replace(estimate, precision=precision)
        for steps, nudges in rounds:
            points = estimate.point + steps
            neighbours = np.vstack([points + nudge for nudge in nudges])
            costs = problem.costs(space.values(neighbours), noise).sum(axis=0)
            costs = costs.reshape(-1, len(points)).mean(axis=0) + (points**2).sum(axis=1)
            # Shorter steps can gain no more than the slope promises for these.
            if costs.argmin() or -2 * slope @ steps[-1] < tactics.settled * costs[0]:
                break
        point, gain, least = (
            points[costs.argmin()],
            costs[0] - costs.min(),
            tactics.settled * costs[0],
        )
        promise = -slope @ rounds[0][0][1]
        last = gain < least and (estimate.anchor is None or promise < 3 * least)
        foretold = promise < 3 * least or abs(gain / promise - 1) < _FORETOLD_SHARE
        anchor = estimate.point if estimate.anchor is None else estimate.anchor
        near = np.abs(point - anchor).max() < tactics.reuse and gain < costs[0] / 2
        estimate = Estimate(space, point, precision, anchor if near and foretold else None)
        if last or enough(estimate):
            break
    return estimate
