"""Gauss-Newton search for the most probable parameters of a model that predicts many at once.

A ``Space`` maps a point z, whose prior is N(0, I), to parameter values. With the residuals
rᵢ(z) = predictionᵢ - readingᵢ and their noise σ, the search minimises the cost

    C(z) = zᵀz + Σᵢ sᵢ ρ(rᵢ / σ),    where ρ(u) = 2k² (√(1 + u²/k²) - 1),

which is twice the negative log posterior. The soft-L1 loss ρ is u² for small residuals, and grows
linearly beyond k. Residuals are correlated, so each counts as the share sᵢ of a sample. Each
iteration estimates σ, measures the Jacobian J = ∂r/∂z, and forms

    the weights    wᵢ = sᵢ / (σ² √(1 + rᵢ² / (kσ)²)),
    the precision  H = I + JᵀWJ,
    the gradient   g = z + JᵀWr.

It then tries steps -(H + λI)⁻¹g of several lengths and dampings λ, and takes the cheapest.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, Protocol, Self

import numpy as np
from numpy.typing import NDArray

from sim2real_calib.arrays import Floats
from sim2real_calib.estimation.parameters import Space, Values

type Prediction = NDArray[np.floating[Any]]
"""By reading, channel and candidate."""
type Predictor = Callable[[Values], Callable[[int], Prediction]]
"""Takes candidates, and returns the function that predicts them for the target of an index."""
type Progress = Callable[[str], None]
"""Is told of each stage of a fit as it begins."""

SIGMAS_PER_MAD = 1.4826
_SIGMAS_90 = 1.645
_FAILED_COST = 1e30


@dataclass(frozen=True)
class OptimiserConfig:
    """Distances are in the prior's standard deviations. Tuned by judgement."""

    roughness_weight: float = 120.0  # How strongly roughness lowers a reading's weight.
    curvature_floor: float = 0.2  # The share of the curvature that is never put down to roughness.
    promise_error: float = 0.3  # A Jacobian holds while steps gain what it promises, within this,
    small_promise: float = 3.0  # or while it promises under this many negligible gains.
    # The ensemble Jacobian.
    ensemble_min_gain: float = 0.004  # A step that gains less of the cost is the last.
    probe_sigmas: float = 12.0  # Probes lie this many of the posterior's sigmas from the point,
    max_probe: float = 0.5  # but no further than this.
    strides: tuple[float, ...] = (0, 0.4, 1, 1.6, 2.5, 1, 1.6, 0.5)  # Multiples of the step,
    dampings: tuple[float, ...] = (0, 0, 0, 0, 0, 20, 100, 1000)  # and the λ of each.
    ensemble_max_step: float = 2.0
    nudge_sigmas: float = 0.3  # A step is judged by neighbours within this much of the posterior,
    nudge_shares: tuple[float, ...] = (-1, -0.3, 0.3, 1)  # at these shares of that distance.
    # The finite-difference Jacobian, tuned on the three example rigs.
    difference: float = 1e-5
    reuse_distance: float = 1.2  # It is reused this far from where it was measured.
    max_step: float = 3.0
    negligible_gain: float = 0.6  # A step that promises less cost than this is not tried.
    radii: tuple[tuple[float, ...], ...] = ((1, 0.4), (0.15, 0.05), (0.015, 0.003))  # By round.
    bound_margin: float = 0.1  # A step leaves this share of the way to a bound.


OPTIMISER = OptimiserConfig()


@dataclass(frozen=True)
class Target:
    """Readings to match, by time and channel, with NaN for those that must not count."""

    readings: Floats
    period_s: float


class Anchor(NamedTuple):
    """The point at which a Jacobian was measured, and the ``identity`` of its problem."""

    point: Floats
    identity: Hashable


@dataclass(frozen=True)
class Estimate:
    """A point in a space, with the precision H there.

    The Jacobian at the ``anchor`` still holds at the point. Measuring it there again is free for a
    predictor that remembers its latest candidates.
    """

    space: Space
    point: Floats
    precision: Floats
    anchor: Anchor | None = None

    @classmethod
    def guess(cls, space: Space, point: Floats | None = None) -> Self:
        return cls(space, np.zeros(space.size) if point is None else point, np.eye(space.size))

    @cached_property
    def values(self) -> Values:
        return self.space.values(self.point)

    def moved(self, space: Space, values: Values) -> Self:
        """Return an estimate at ``values``, under other priors for the same parameters."""
        to_old = np.linalg.pinv(self.space.matrix) @ space.matrix
        information = to_old.T @ (self.precision - np.eye(self.space.size)) @ to_old
        return type(self)(space, space.point(values), information + np.eye(space.size))


@dataclass(frozen=True)
class Probes:
    """The points whose predictions measure a Jacobian.

    Attributes:
        points: Pairs on either side of a centre, if ``paired``. Otherwise one point for each
            dimension, then the anchor that they are compared with, and then the centre.
        to_slopes: Turns the differences of their predictions into J = differences · to_slopesᵀ.
    """

    points: Floats
    to_slopes: Floats
    paired: bool = True

    def compare(self, predicted: Prediction, readings: Floats) -> tuple[Prediction, Prediction]:
        """Take a row of predictions for each reading.

        Returns:
            The differences and, in the last column, the residual at the centre. Then the roughness:
            the variance of the pairs' midpoints, which is zero for a linear model.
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
        """Return JᵀWJ, from the weighted products of the differences and the weighted roughness.

        Roughness adds four times its variance to the square of every difference, and would pass for
        curvature. It is subtracted, down to ``floor`` times what was measured. The flattest
        direction has all of it too, so no more than twice that direction's level is taken.
        """
        levels, vectors = np.linalg.eigh(products)
        levels = np.maximum(levels - min(4 * roughness, 2 * levels[0]), floor * levels).clip(min=0)
        axes = self.to_slopes @ vectors
        return np.asarray((axes * levels) @ axes.T)


class Trials(NamedTuple):
    """Steps to try, of which the first is zero. Each one's cost is a mean over the ``nudges``."""

    steps: Floats
    nudges: Floats


class Jacobian(Protocol):
    """How a kind of model has its slopes measured, and which steps are tried along them."""

    min_gain: float
    """A step that removes less than this share of the cost is the last."""
    reuse_distance: float

    def noise(self, sizes: Floats) -> float:
        """Return the standard deviation of residuals of these sizes, without their outliers."""

    def probes(
        self, point: Floats, precision: Floats, max_reach: float = ..., anchor: Floats | None = None
    ) -> Probes: ...

    def trials(self, point: Floats, precision: Floats, gradient: Floats, /) -> list[Trials]:
        """Return rounds of ever shorter steps, or none if no step is worth trying."""


class EnsembleJacobian:
    """For a rough cost and cheap candidates.

    Where the cost is rough at small scales, finite differences see only noise. So slopes are
    measured across the width of the posterior itself, in pairs along its axes, and the roughness
    that the pairs reveal lowers the weight of the readings that have it.
    """

    min_gain, reuse_distance = OPTIMISER.ensemble_min_gain, 0.0

    def noise(self, sizes: Floats) -> float:
        return float(SIGMAS_PER_MAD * np.nanmedian(sizes))

    def probes(
        self,
        point: Floats,
        precision: Floats,
        max_reach: float = OPTIMISER.max_probe,
        anchor: Floats | None = None,
    ) -> Probes:
        curvatures, axes = np.linalg.eigh(precision)
        reaches = np.minimum(OPTIMISER.probe_sigmas / np.sqrt(curvatures), max_reach)
        centre, shifts = point if anchor is None else anchor, (axes * reaches).T
        return Probes(centre + np.vstack([shifts, -shifts]), axes / (2 * reaches))

    def trials(self, _: Floats, precision: Floats, gradient: Floats) -> list[Trials]:
        damped = [precision + damping * np.eye(len(gradient)) for damping in OPTIMISER.dampings]
        steps = np.array([np.linalg.solve(each, -gradient) for each in damped])
        steps *= np.array(OPTIMISER.strides)[:, None]
        steps /= np.maximum(np.abs(steps).max(1, keepdims=True) / OPTIMISER.ensemble_max_step, 1)
        # Each step is judged by several neighbours, or luck in the roughness would choose it.
        nudge = OPTIMISER.nudge_sigmas * np.linalg.cholesky(np.linalg.inv(precision)).sum(axis=1)
        return [Trials(steps, np.outer(OPTIMISER.nudge_shares, nudge))]


class FiniteDifferenceJacobian:
    """For a cost that is smooth in pieces, where each candidate is expensive.

    A model is more nearly linear in its values than in the search's coordinates. So slopes and
    steps are taken in each value's share of its range, which needs independent priors. Where the
    cost ripples along a parameter, ``step_sizes`` gives the period, and the difference spans it.
    """

    reuse_distance = OPTIMISER.reuse_distance
    _DAMPINGS = np.append(0, np.geomspace(0.1, 1e14, 200))

    def __init__(self, space: Space, step_sizes: Mapping[str, float], min_gain: float) -> None:
        self.space, self.min_gain = space, min_gain
        shares = [step_sizes.get(p.name, 0) / (p.high - p.low) for p in space.parameters.values()]
        self._step_shares = np.repeat(shares, [len(axes) for axes in space.axes.values()])

    def noise(self, sizes: Floats) -> float:
        # A median would ignore all that goes wrong in less than half of the readings.
        return float(np.nanquantile(sizes, 0.9) / _SIGMAS_90)

    def probes(
        self, point: Floats, precision: Floats, max_reach: float = 1, anchor: Floats | None = None
    ) -> Probes:
        anchor = point if anchor is None else anchor
        shares, rates = self.space.shares(anchor)
        rippled = (self._step_shares > 0) & (self._step_shares < 0.5)
        changes = np.where(rippled, self._step_shares, min(OPTIMISER.difference, max_reach) * rates)
        changes = np.where(shares + changes < 1, changes, -changes)
        shifted = anchor + np.diag(self.space.step(shares, shares + changes))
        to_slopes = np.eye(len(precision)) * self.space.shares(point)[1] / changes
        return Probes(np.vstack([shifted, anchor, point]), to_slopes, paired=False)

    def trials(self, point: Floats, precision: Floats, gradient: Floats) -> list[Trials]:
        """Shrink a trust region along the Levenberg-Marquardt path, which has a step for each λ."""
        curvatures, axes = np.linalg.eigh(precision)
        path = -(gradient @ axes / (curvatures + self._DAMPINGS[:, None])) @ axes.T
        if -gradient @ path[0] < OPTIMISER.negligible_gain:
            return []
        shares, rates = self.space.shares(point)
        ends, lengths = shares + rates * path, np.abs(path).max(axis=1)
        room_below, room_above = OPTIMISER.bound_margin * np.array([shares, 1 - shares])
        inside = ((ends > room_below) & (1 - ends > room_above)).all(axis=1)
        longest = min(lengths[inside.argmax()], OPTIMISER.max_step)
        zero, rounds = np.zeros((1, len(gradient))), []
        for radii in OPTIMISER.radii:
            rows = (lengths <= longest * np.array(radii)[:, None]).argmax(axis=1)
            steps = self.space.step(shares, ends[rows].clip(room_below, 1 - room_above))
            rounds.append(Trials(np.vstack([zero, steps]), nudges=zero))
        return rounds


ENSEMBLE = EnsembleJacobian()


@dataclass(frozen=True)
class Problem:
    """A model, and data to judge its parameters by.

    Attributes:
        predictor: The model.
        targets: The data, in independent parts.
        pool: Runs the parts. Sums keep their order, so the result is the same on any pool.
        resolution: The readings' step. No residual is trusted to be smaller.
        robustness: k, the number of sigmas at which the loss turns from squared to linear.
        correlation_s: The residuals of this much time count as one sample.
        jacobian: How slopes are measured, and which steps are tried.
        identity: Equal for problems that make the same predictions, and so can share an anchor.
    """

    predictor: Predictor
    targets: Sequence[Target]
    pool: Executor
    resolution: float
    robustness: float = 2.5
    correlation_s: float = 0.25
    jacobian: Jacobian = ENSEMBLE
    identity: Hashable = field(default_factory=object)

    def each[T](self, values: Values, job: Callable[[Target, Prediction], T]) -> list[T]:
        """Predict these candidates, and return what ``job`` makes of each target's prediction."""
        predict = self.predictor(values)
        indices = range(len(self.targets))
        return list(self.pool.map(lambda index: job(self.targets[index], predict(index)), indices))

    def predictions(self, values: Values) -> list[Floats]:
        """Return one candidate's prediction of each target."""
        return self.each(values, lambda _, predicted: predicted[..., 0].astype(float))

    def residuals(self, values: Values) -> list[Floats]:
        return self.each(values, lambda target, predicted: predicted[..., 0] - target.readings)

    def noise(self, values: Values) -> float:
        """Return σ: the standard deviation of the residuals, leaving out their outliers."""
        sizes = np.abs(np.concatenate(self.residuals(values)))
        return float(np.hypot(self.jacobian.noise(sizes), self.resolution / 2))

    def costs(self, values: Values, noise: float) -> Floats:
        """Return the data's part of the cost, Σ s ρ(r / σ), by target and candidate."""

        def cost(target: Target, predicted: Prediction) -> Floats:
            used = ~np.isnan(target.readings)
            residuals = predicted[used] - target.readings[used, None].astype(predicted.dtype)
            squares = np.square(residuals / noise)
            # This form of ρ/2 does not cancel for small residuals, or for an infinite k.
            halves = squares / (1 + np.sqrt(1 + squares / self.robustness**2))
            return np.asarray(2 * self._share(target) * halves.sum(axis=0, dtype=float))

        costs: Floats = np.array(self.each(values, cost))
        return np.nan_to_num(costs, nan=_FAILED_COST, posinf=_FAILED_COST)

    def cost(self, estimate: Estimate, noise: float = 1, *, with_prior: bool = False) -> float:
        prior = estimate.point @ estimate.point if with_prior else 0
        return float(self.costs(estimate.values, noise).sum() + prior)

    def anchor(self, estimate: Estimate) -> Floats | None:
        """Return the estimate's anchor, unless that was measured on another problem."""
        anchor = estimate.anchor
        return anchor.point if anchor and anchor.identity == self.identity else None

    def normal_equations(self, estimate: Estimate, noise: float) -> tuple[Floats, Floats]:
        """Return the precision H and the gradient g."""
        anchor, knee = self.anchor(estimate), self.robustness * noise
        probes = self.jacobian.probes(estimate.point, estimate.precision, anchor=anchor)

        def weighted_products(target: Target, predicted: Prediction) -> Prediction:
            used = ~np.isnan(target.readings)
            columns, roughness = probes.compare(predicted[used], target.readings[used])
            for_outliers = np.hypot(1, columns[:, -1] / knee)
            for_roughness = 1 + OPTIMISER.roughness_weight * roughness / knee**2
            weights = self._share(target) / (for_outliers * for_roughness * noise**2)
            columns *= np.sqrt(weights)[:, None]
            products = columns.T @ columns
            products[-1, -1] = roughness @ weights  # In place of rᵀWr, which is not needed.
            return np.nan_to_num(products)

        candidates = estimate.space.values(probes.points)
        total = np.sum(self.each(candidates, weighted_products), axis=0, dtype=float)
        curvature = probes.curvature(total[:-1, :-1], total[-1, -1], OPTIMISER.curvature_floor)
        gradient = probes.to_slopes @ total[:-1, -1]
        return curvature + np.eye(len(gradient)), gradient + estimate.point

    def _share(self, target: Target) -> float:
        return target.period_s / self.correlation_s


def gauss_newton(
    problem: Problem,
    start: Estimate,
    iterations: int,
    enough: Callable[[Estimate], bool] = lambda _: False,
) -> Estimate:
    """Take steps until they no longer pay, the estimate is good ``enough``, or none are left."""
    estimate = start
    for _ in range(iterations):
        estimate, converged = _iterate(problem, estimate)
        if converged or enough(estimate):
            break
    return estimate


def _iterate(problem: Problem, estimate: Estimate) -> tuple[Estimate, bool]:
    """Take one step, and tell whether the search has converged."""
    jacobian, noise = problem.jacobian, problem.noise(estimate.values)
    precision, gradient = problem.normal_equations(estimate, noise)
    rounds = jacobian.trials(estimate.point, precision, gradient)
    if not rounds:
        return replace(estimate, precision=precision), True
    point, cost, gain = _line_search(problem, estimate, rounds, gradient, noise)

    negligible = jacobian.min_gain * cost
    promised = -gradient @ rounds[0].steps[1]
    little_promised = promised < OPTIMISER.small_promise * negligible
    # A step along a reused Jacobian may gain little only because that Jacobian is stale.
    reused = problem.anchor(estimate)
    converged = gain < negligible and (reused is None or little_promised)

    anchor = Anchor(estimate.point if reused is None else reused, problem.identity)
    accurate = little_promised or abs(gain / promised - 1) < OPTIMISER.promise_error
    near = np.abs(point - anchor.point).max() < jacobian.reuse_distance and gain < cost / 2
    kept = anchor if accurate and near else None
    return Estimate(estimate.space, point, precision, kept), converged


def _line_search(
    problem: Problem, estimate: Estimate, rounds: Sequence[Trials], gradient: Floats, noise: float
) -> tuple[Floats, float, float]:
    """Return the best point of the first round that helps, the cost before, and the gain."""
    for steps, nudges in rounds:
        points = estimate.point + steps
        neighbours = np.vstack([points + nudge for nudge in nudges])
        costs = problem.costs(estimate.space.values(neighbours), noise).sum(axis=0)
        costs = costs.reshape(-1, len(points)).mean(axis=0) + (points**2).sum(axis=1)
        most_from_shorter_steps = -2 * gradient @ steps[-1]
        if costs.argmin() > 0 or most_from_shorter_steps < problem.jacobian.min_gain * costs[0]:
            break
    return points[costs.argmin()], costs[0], costs[0] - costs.min()
