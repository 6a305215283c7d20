"""What the data determine: a Laplace approximation, with a term for the model's discrepancy.

The model is linearised at the estimate, on means over short blocks of time. With the point z and
its prior N(0, I), the residuals of each channel c are taken to be

    r = J (z - z_true) + Φa + e.

The noise e is correlated in time, so it counts as white noise with its long-run variance v. The
discrepancy Φa is a function of the state that the model lacks: a Gaussian process, with random
Fourier features Φ and weights a ~ N(0, τ²I). The estimator ignores it, so each draw of it would
shift the estimate by (I + Λ)⁻¹ Σ_c JᵀΦa / v. Therefore

    the information  Λ = Σ_c JᵀJ / v,
    the pull         P = Σ_c τ² (JᵀΦ / v)(JᵀΦ / v)ᵀ,
    the covariance   Σ = (I + Λ)⁻¹ + (I + Λ)⁻¹ P (I + Λ)⁻¹,  but never wider than the prior.

Repeating an experiment n times multiplies Λ by n and P by n². So the first term vanishes and the
second stays: repetition cannot make an interval arbitrarily tight.
"""

from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import compress
from typing import NamedTuple, Self

import numpy as np

from sim2real_calib.arrays import Bools, Floats, block_means, fourier_features
from sim2real_calib.estimation.optimiser import Estimate, Prediction, Probes, Problem, Target
from sim2real_calib.estimation.parameters import Space, Values

type Labels = list[tuple[str, str]]
"""Each is a parameter's name and its entry's, which is empty if it has only one."""

SIGMAS_95 = 1.96


@dataclass(frozen=True)
class PosteriorConfig:
    """Tuned by judgement."""

    max_probe: float = 1.0  # How far probes reach, in the prior's standard deviations.
    outlier_weight: float = 0.03  # How much a block's squared residual lowers its weight,
    roughness_weight: float = 10.0  # and how much its roughness does.
    lag_blocks: int = 20  # The noise is correlated over up to this many blocks.
    features: int = 48  # The number of the discrepancy's random Fourier features.
    own_length: float = 1.5  # Its length scale, in standard deviations, in a channel's own value,
    other_length: float = 4.0  # in the other channels' values,
    direction_length: float = 1.5  # and in the channel's direction, which runs from -1 to 1.
    reversal_share: float = 0.3  # The direction turns over within this share of the mean rate.
    least_spread_share: float = 0.2  # No channel counts as varying less than this of the widest.
    amplitudes: tuple[float, float, int] = (1e-3, 10, 25)  # The geometric grid of τ / √v.
    least_discrepancy_share: float = 0.3  # τ² is at least this share of the mean squared residual.
    least_noise_steps: float = 0.7  # What a perfect fit leaves, in steps of the readings.
    vague_prior: float = 2.0  # Under a prior this many times as wide, and without ties,
    identified_share: float = 0.7  # an identified entry has under this share of its prior's sigma.
    at_prior_share: float = 0.9  # An entry that keeps this share of that sigma is at its prior.
    at_bound_share: float = 0.03  # One with this share of its median's room left is at a bound.
    strong_correlation: float = 0.7  # Pairs above this are listed,
    most_pairs: int = 12  # up to this many.
    sloppy_variance: float = 2.0  # A sloppy direction has the variance of this many entries,
    sloppy_loading: float = 0.65  # and consists of those that move this much of the foremost.
    most_directions: int = 4


POSTERIOR = PosteriorConfig()


@dataclass(frozen=True)
class Interval:
    """One parameter's 95% bounds and flags, by entry.

    Attributes:
        low: The lower bound.
        high: The upper bound.
        identified: The entry's own data determined it.
        at_prior: The data hardly narrowed it, even through the other entries.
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
        information: Λ, the precision that the data would add to the prior's, were the model right.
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
        point, identity = estimate.point, np.eye(estimate.space.size)
        anchor = problem.anchor(estimate)
        probes = problem.jacobian.probes(point, estimate.precision, POSTERIOR.max_probe, anchor)
        candidates = estimate.space.values(np.vstack([probes.points, point]))
        blocks = problem.each(candidates, partial(_block_means, block_s))
        predicted, readings = map(np.concatenate, zip(*blocks, strict=True))

        # These sums are in terms of the probes' differences, which `to_slopes` turns into J.
        products, pull, roughness = np.zeros_like(identity), np.zeros_like(identity), 0.0
        for channel in np.flatnonzero((~np.isnan(readings)).sum(axis=0) >= 2).tolist():
            terms = _channel_terms(probes, predicted, readings, channel, problem.resolution)
            products += terms.products
            pull += terms.pull
            roughness += terms.roughness

        information = probes.curvature(products, roughness, floor=0)
        from_noise = np.linalg.inv(information + identity)
        # The pull was measured with the roughness in it, so here the curvature keeps that too.
        measured_precision = probes.curvature(products, 0, floor=1) + identity
        response = np.linalg.solve(measured_precision, probes.to_slopes)
        covariance = within_prior(from_noise + response @ pull @ response.T)
        misfit = problem.noise(estimate.values) / (POSTERIOR.least_noise_steps * problem.resolution)
        return cls(estimate.space, point, covariance, information, max(misfit, 1))

    def observe(self, name: str, values: Floats, sigmas: Floats) -> Self:
        """Add an independent measurement of one parameter and its sigmas, by a Kalman update."""
        parameter, axes = self.space.parameters[name], self.space.axes[name]
        sigmas = parameter.to_spread(values, sigmas)
        expected = parameter.to_coordinate(self.space.values(self.mean)[name])
        innovation_covariance = axes @ self.covariance @ axes.T + np.diag(sigmas**2)
        gain = self.covariance @ axes.T @ np.linalg.inv(innovation_covariance)
        return replace(
            self,
            mean=self.mean + gain @ (parameter.to_coordinate(values) - expected),
            covariance=self.covariance - gain @ axes @ self.covariance,
            information=self.information + (axes.T / sigmas**2) @ axes,
        )

    def intervals(self) -> dict[str, Interval]:
        """Return x ± 1.96 √(σ² + misfit · tolerance²) for each coordinate x, mapped to values."""
        # What an entry's own data tell shows under a vague prior that ties no entries together.
        free = self.space.matrix[self.space.matrix.any(axis=1)]
        untied = free / np.linalg.norm(free, axis=1, keepdims=True)
        data_alone = np.linalg.inv(self.information + untied.T @ untied / POSTERIOR.vague_prior**2)
        values, medians, intervals = self.space.values(self.mean), self.space.medians, {}
        for name, parameter in self.space.parameters.items():
            axes, value, median = self.space.axes[name], values[name], medians[name]
            prior_sigma, data_sigma, sigma = (
                np.sqrt(np.diag(axes @ covariance @ axes.T))
                for covariance in (np.eye(self.space.size), data_alone, self.covariance)
            )
            tolerance = parameter.tolerance * self.misfit**0.5 * (prior_sigma > 0)
            centre, reach = parameter.to_coordinate(value), SIGMAS_95 * np.hypot(sigma, tolerance)
            room = np.minimum(
                (value - parameter.low) / (median - parameter.low),
                (parameter.high - value) / (parameter.high - median),
            )
            intervals[name] = Interval(
                low=parameter.to_value(centre - reach),
                high=parameter.to_value(centre + reach),
                identified=data_sigma < POSTERIOR.identified_share * prior_sigma,
                at_prior=sigma >= POSTERIOR.at_prior_share * prior_sigma,
                at_bound=room < POSTERIOR.at_bound_share,
            )
        return intervals

    def sample(self, centre: Values, count: int, random: np.random.Generator) -> Values:
        """Draw samples about these values, in mirrored pairs."""
        shifts = random.multivariate_normal(
            np.zeros(self.space.size), self.covariance, count // 2, method="cholesky"
        )
        pairs = np.stack([shifts, -shifts], axis=1).reshape(-1, self.space.size)
        return self.space.values(self.space.point(centre) + pairs)


def within_prior(covariance: Floats, least_variance: float | None = None) -> Floats:
    """Return the covariance, narrowed in each direction in which it is wider than the prior."""
    variances, axes = np.linalg.eigh(covariance)
    return np.asarray((axes * variances.clip(least_variance, 1)) @ axes.T)


def correlations(
    posterior: Posterior, entries: Sequence[str] = (), coupled: Container[str] = ()
) -> list[tuple[str, str, float]]:
    """Return the most strongly correlated pairs, of which ``entries`` name a parameter's entries.

    Two entries of one parameter count as a pair only if that parameter is ``coupled``.
    """
    labels, matrix = _correlation(posterior, entries)
    strong = np.abs(np.triu(matrix, 1)) > POSTERIOR.strong_correlation
    pairs = [
        (_title(*labels[a]), _title(*labels[b]), round(float(matrix[a, b]), 2))
        for a, b in zip(*np.nonzero(strong), strict=True)
        if labels[a][0] != labels[b][0] or labels[a][0] in coupled
    ]
    return sorted(pairs, key=lambda pair: -abs(pair[2]))[: POSTERIOR.most_pairs]


def sloppy_groups(
    posterior: Posterior, entries: Sequence[str] = ()
) -> Iterator[tuple[Labels, Labels]]:
    """Yield the entries that can rise together unnoticed, with those that must fall meanwhile."""
    labels, matrix = _correlation(posterior, entries)
    variances, directions = np.linalg.eigh(matrix)
    sloppiest = directions.T[variances > POSTERIOR.sloppy_variance][::-1]
    for direction in sloppiest[: POSTERIOR.most_directions]:
        loadings = direction / direction[np.abs(direction).argmax()]
        rising, falling = loadings > POSTERIOR.sloppy_loading, loadings < -POSTERIOR.sloppy_loading
        yield [*compress(labels, rising)], [*compress(labels, falling)]


class _Terms(NamedTuple):
    """One channel's part of Λ, of P, and of the weighted roughness."""

    products: Floats
    pull: Floats
    roughness: float


def _channel_terms(
    probes: Probes, predicted: Prediction, readings: Floats, channel: int, resolution: float
) -> _Terms:
    """Take the block means of each probe's prediction and, last, of the estimate's."""
    used, states = ~np.isnan(readings[:, channel]), predicted[..., -1].astype(float)
    columns, roughness = probes.compare(predicted[used, channel, :-1], readings[used, channel])
    residuals, rounding_variance = (states - readings)[used, channel], resolution**2 / 12

    # As in the fit, outliers and rough blocks count for less.
    penalty = POSTERIOR.outlier_weight * residuals**2 + POSTERIOR.roughness_weight * roughness
    root_weights = (1 + penalty / (np.median(residuals**2) + rounding_variance)) ** -0.5
    residuals = residuals * root_weights
    differences = columns[:, :-1] * root_weights[:, None]
    features = _features(states, channel)[used] * root_weights[:, None]

    variance = _long_run_variance(residuals) + rounding_variance
    overlaps = differences.T @ features / variance
    return _Terms(
        products=differences.T @ differences / variance,
        pull=_discrepancy_variance(residuals, features, variance) * overlaps @ overlaps.T,
        roughness=roughness @ root_weights**2 / variance,
    )


def _block_means(
    block_s: float, target: Target, predicted: Prediction
) -> tuple[Prediction, Prediction]:
    """Average out fast chatter, whose timing no model can predict."""
    width = max(1, round(block_s / target.period_s))
    return block_means(predicted, width), block_means(target.readings, width)


def _features(states: Floats, channel: int) -> Floats:
    """Return Φ: random Fourier features of all channels' values and of this one's direction."""
    own = np.arange(states.shape[1]) == channel
    lengths = np.where(own, POSTERIOR.own_length, POSTERIOR.other_length)
    # A channel that stands still must not have its last digits blown up into an input.
    spreads = states.std(axis=0)
    spreads = spreads.clip(min=POSTERIOR.least_spread_share * spreads.max() + 1e-12)
    rate = np.gradient(states[:, channel])
    direction = np.tanh(rate / (POSTERIOR.reversal_share * np.abs(rate).mean() + 1e-12))
    inputs = np.column_stack([states / (spreads * lengths), direction / POSTERIOR.direction_length])
    waves = POSTERIOR.features // 2
    return np.asarray(fourier_features(inputs, waves) / np.sqrt(waves))


def _discrepancy_variance(residuals: Floats, features: Floats, noise_variance: float) -> float:
    """Return the τ² of the greatest marginal likelihood, with r ~ N(0, τ²ΦΦᵀ + vI)."""
    levels, vectors = np.linalg.eigh(features.T @ features)
    ratios = np.geomspace(*POSTERIOR.amplitudes)[:, None] ** 2
    inflations = 1 + ratios * levels.clip(min=0)
    explained = ratios * (residuals @ features @ vectors) ** 2 / (noise_variance * inflations)
    ratio = ratios[np.argmax(np.sum(explained - np.log(inflations), axis=1))].item()
    # The fit has absorbed the part that matters most, so some is assumed even if none is seen.
    least = POSTERIOR.least_discrepancy_share * np.mean(residuals**2)
    return float(max(ratio * noise_variance, least))


def _long_run_variance(residuals: Floats) -> float:
    """Return v: the variance of white noise whose means would vary as much (Newey and West)."""
    sums = np.convolve(residuals, np.ones(POSTERIOR.lag_blocks))
    return float(max(sums @ sums / POSTERIOR.lag_blocks, residuals @ residuals) / len(residuals))


def _correlation(posterior: Posterior, entries: Sequence[str]) -> tuple[Labels, Floats]:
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


def _title(name: str, entry: str) -> str:
    return f"{entry}.{name}" if entry else name
