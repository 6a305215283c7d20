"""What the data determine: a Laplace approximation, with a discrepancy term in the likelihood.

A model's residuals are not noise. Part of them is correlated in time, and averages out slowly. Part
is a function of the state that the model lacks, and never averages out. A Gaussian process stands
for that part, so repeating a motion cannot make an interval arbitrarily tight.
"""

from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import numpy as np

from sim2real_calib.arrays import Bools, Floats
from sim2real_calib.estimation.optimiser import Estimate, Prediction, Problem, Target
from sim2real_calib.estimation.parameters import Space, Values

_LAG_BLOCKS = 20
_MAX_PROBE = 1.0
_OUTLIER_WEIGHT, _ROUGHNESS_WEIGHT = 0.03, 10.0
_FEATURES = 48
_OWN_LENGTH, _OTHER_LENGTH, _DIRECTION_LENGTH = 1.5, 4.0, 1.5
"""The process's length scales, in standard deviations of each input."""
_AMPLITUDES = np.geomspace(1e-3, 10, 25)
_LEAST_SHARE = 0.3

_LEAST_NOISE = 0.7

SIGMAS_95 = 1.96
_VAGUE = 2.0
_IDENTIFIED_SHARE = 0.7
_UNMOVED_SHARE = 0.9
_NEAR_BOUND_SHARE = 0.03


@dataclass(frozen=True)
class Interval:
    """One parameter's 95% bounds and flags, by joint.

    Attributes:
        low: The lower bound.
        high: The upper bound.
        identified: The joint's own data determined it.
        at_prior: The data hardly narrowed it, even through the other joints.
        at_bound: The estimate presses against one of the parameter's bounds.
    """

    low: Floats
    high: Floats
    identified: Bools
    at_prior: Bools
    at_bound: Bools


@dataclass(frozen=True)
class Posterior:
    """A normal distribution in a space.

    Attributes:
        space: The parameters and their prior.
        mean: The estimate.
        covariance: Its uncertainty.
        information: The precision that the data would add to the prior's, were the model right.
        misfit: The residuals' size, in units of the least that any fit leaves.
    """

    space: Space
    mean: Floats
    covariance: Floats
    information: Floats
    misfit: float

    @classmethod
    def about(cls, estimate: Estimate, problem: Problem, block_s: float = 0.1) -> Self:
        """Linearise the model's means over ``block_s``, with a discrepancy for each channel."""
        probes = problem.tactics.probes(
            estimate.point, estimate.precision, _MAX_PROBE, estimate.anchor
        )
        values = estimate.space.values(np.vstack([probes.points, estimate.point]))
        blocks = problem.each(values, partial(_block_means, block_s))
        predicted, readings = map(np.concatenate, zip(*blocks, strict=True))
        states, size = predicted[..., -1].astype(float), estimate.space.size
        products, pulls, rough = np.zeros((size, size)), np.zeros((size, size)), 0.0
        for channel, used in enumerate(~np.isnan(readings.T)):
            if used.sum() < 2:
                continue
            columns, roughness = probes.compare(
                predicted[used, channel, :-1], readings[used, channel]
            )
            errors = (states - readings)[used, channel]
            typical = np.median(errors**2) + problem.resolution**2 / 12
            # As in the fit, outliers and chaotic stretches count for less.
            roots = (
                1 + (_OUTLIER_WEIGHT * errors**2 + _ROUGHNESS_WEIGHT * roughness) / typical
            ) ** -0.5
            errors, features = errors * roots, _features(states, channel)[used] * roots[:, None]
            variance = _long_run_variance(errors) + problem.resolution**2 / 12
            slopes = columns[:, :-1] * roots[:, None]
            products += slopes.T @ slopes / variance
            rough += roughness @ roots**2 / variance
            overlaps = slopes.T @ features / variance
            pulls += _discrepancy_variance(errors, features, variance) * overlaps @ overlaps.T
        information = probes.curvature(products, rough, floor=0)
        noisy = np.linalg.inv(information + np.eye(size))
        # Each draw of the discrepancy would have pulled the estimate somewhere else.
        response = np.linalg.solve(
            probes.curvature(products, 0, floor=1) + np.eye(size), probes.to_slopes
        )
        variances, axes = np.linalg.eigh(noisy + response @ pulls @ response.T)
        covariance = (axes * variances.clip(max=1)) @ axes.T  # Never less sure than the prior.
        misfit = problem.noise(estimate.values) / (_LEAST_NOISE * problem.resolution)
        return cls(estimate.space, estimate.point, covariance, information, max(misfit, 1))

    def observe(self, name: str, values: Floats, sigmas: Floats) -> Self:
        """Add an independent measurement of one parameter, with these standard deviations."""
        parameter, axes = self.space.parameters[name], self.space.axes[name]
        sigmas = parameter.to_spread(values, sigmas)
        now = parameter.to_coordinate(self.space.values(self.mean)[name])
        spread = axes @ self.covariance @ axes.T + np.diag(sigmas**2)
        gain = self.covariance @ axes.T @ np.linalg.inv(spread)
        return replace(
            self,
            mean=self.mean + gain @ (parameter.to_coordinate(values) - now),
            covariance=self.covariance - gain @ axes @ self.covariance,
            information=self.information + (axes.T / sigmas**2) @ axes,
        )

    def intervals(self) -> dict[str, Interval]:
        # What the data alone tell shows under a vague prior that does not tie the joints together.
        free = np.vstack([axes[axes.any(axis=1)] for axes in self.space.axes.values()])
        untied = free / np.linalg.norm(free, axis=1, keepdims=True)
        alone = np.linalg.inv(self.information + untied.T @ untied / _VAGUE**2)
        values, intervals = self.space.values(self.mean), {}
        for name, parameter in self.space.parameters.items():
            axes, value, median = self.space.axes[name], values[name], self.space.medians[name]
            prior, own, sigma = (
                np.sqrt(np.diag(axes @ covariance @ axes.T))
                for covariance in (np.eye(self.space.size), alone, self.covariance)
            )
            centre = parameter.to_coordinate(value)
            reach = SIGMAS_95 * np.hypot(
                sigma, parameter.tolerance * self.misfit**0.5 * (prior > 0)
            )
            room = np.minimum(
                (value - parameter.low) / (median - parameter.low),
                (parameter.high - value) / (parameter.high - median),
            )
            intervals[name] = Interval(
                low=parameter.to_value(centre - reach),
                high=parameter.to_value(centre + reach),
                identified=own < _IDENTIFIED_SHARE * prior,
                at_prior=sigma >= _UNMOVED_SHARE * prior,
                at_bound=room < _NEAR_BOUND_SHARE,
            )
        return intervals

    def sample(self, centre: Values, count: int, random: np.random.Generator) -> Values:
        """Draw joint samples about these values, in mirrored pairs."""
        shifts = random.multivariate_normal(
            np.zeros(self.space.size), self.covariance, count // 2, method="cholesky"
        )
        pairs = np.stack([shifts, -shifts], axis=1).reshape(-1, self.space.size)
        return self.space.values(self.space.point(centre) + pairs)


def _block_means(
    block_s: float, target: Target, predicted: Prediction
) -> tuple[Prediction, Prediction]:
    """Leave out the chatter in the gears' play, which no model can time."""
    width = max(1, round(block_s / target.period_s))
    count = len(predicted) // width

    def means(values: Prediction) -> Prediction:
        return values[: count * width].reshape(count, width, *values.shape[1:]).mean(axis=1)

    return means(predicted), means(target.readings)


def _features(states: Floats, channel: int) -> Floats:
    """Return random Fourier features of all channels' values and of this one's direction."""
    rate = np.gradient(states[:, channel])
    lengths = np.where(np.arange(states.shape[1]) == channel, _OWN_LENGTH, _OTHER_LENGTH)
    # A channel that stands still must not have its last digits blown up into an input.
    spreads = states.std(axis=0).clip(min=0.2 * states.std(axis=0).max() + 1e-12)
    direction = np.tanh(rate / (0.3 * np.abs(rate).mean() + 1e-12)) / _DIRECTION_LENGTH
    inputs = np.column_stack([states / (spreads * lengths), direction])
    phases = inputs @ np.random.default_rng(0).standard_normal((inputs.shape[1], _FEATURES // 2))
    return np.asarray(np.hstack([np.cos(phases), np.sin(phases)]) / np.sqrt(_FEATURES / 2))


def _discrepancy_variance(errors: Floats, features: Floats, noise_variance: float) -> float:
    """Return the process's variance that best explains the errors."""
    levels, turns = np.linalg.eigh(features.T @ features)
    ratios = _AMPLITUDES[:, None] ** 2
    gains = 1 + ratios * levels.clip(min=0)
    explained = ratios * (errors @ features @ turns) ** 2 / (noise_variance * gains)
    ratio = ratios[np.argmax(np.sum(explained - np.log(gains), axis=1))].item()
    # The fit has absorbed the part that matters most, so some is assumed even if none is seen.
    return float(max(ratio * noise_variance, _LEAST_SHARE * np.mean(errors**2)))


def _long_run_variance(errors: Floats) -> float:
    """Return the variance of white noise whose means would vary as much (Newey and West)."""
    sums = np.convolve(errors, np.ones(_LAG_BLOCKS))
    return float(max(sums @ sums / _LAG_BLOCKS, errors @ errors) / len(errors))


# Says which parameters the data cannot tell apart.

_STRONG = 0.7
_MOST_PAIRS = 12
_MOST_DIRECTIONS = 4
_LEAST_SHARED = 2.0
"""A direction must carry the variance of this many parameters to be worth a sentence."""


def correlations(
    posterior: Posterior, entries: Sequence[str] = (), coupled: Container[str] = ()
) -> list[tuple[str, str, float]]:
    """Return the most strongly correlated pairs, of which ``entries`` name a parameter's entries.

    Two entries of one parameter count as a pair only if that parameter is ``coupled``.
    """
    labels, matrix = _correlation(posterior, entries)
    pairs = [
        (_title(*labels[a]), _title(*labels[b]), round(float(matrix[a, b]), 2))
        for a, b in zip(*np.nonzero(np.abs(np.triu(matrix, 1)) > _STRONG), strict=True)
        if labels[a][0] != labels[b][0] or labels[a][0] in coupled
    ]
    return sorted(pairs, key=lambda pair: -abs(pair[2]))[:_MOST_PAIRS]


def sloppy_directions(posterior: Posterior, entries: Sequence[str] = ()) -> Iterator[str]:
    """Yield a sentence for each group of parameters that can move together unnoticed."""
    labels, matrix = _correlation(posterior, entries)
    shares, directions = np.linalg.eigh(matrix)
    for index in np.flatnonzero(shares > _LEAST_SHARED)[::-1][:_MOST_DIRECTIONS]:
        direction = directions[:, index] / directions[np.abs(directions[:, index]).argmax(), index]
        rising, falling = (
            _names([label for label, x in zip(labels, direction, strict=True) if side * x > 0.65])
            for side in (1, -1)
        )
        against = f", if these fall: {falling}" if falling else ""
        yield f"The motion hardly changes when these rise together: {rising}{against}."


def _correlation(
    posterior: Posterior, entries: Sequence[str]
) -> tuple[list[tuple[str, str]], Floats]:
    rows = {
        (name, entries[index] if len(axes) > 1 else ""): axis
        for name, axes in posterior.space.axes.items()
        for index, axis in enumerate(axes)
        if axis.any()
    }
    axes = np.array([*rows.values()])
    covariance = axes @ posterior.covariance @ axes.T
    sigmas = np.sqrt(np.diag(covariance))
    return list(rows), covariance / np.outer(sigmas, sigmas)


def _title(name: str, joint: str) -> str:
    return f"{joint}.{name}" if joint else name


def _names(labels: Sequence[tuple[str, str]]) -> str:
    phrases = []
    for name in dict.fromkeys(name for name, _ in labels):
        joints = [joint for other, joint in labels if other == name and joint]
        where = "most joints" if len(joints) > 3 else ", ".join(joints)
        phrases.append(name.replace("_", " ") + (f" ({where})" if joints else ""))
    return ", ".join(phrases)
