"""What a fit estimates, and the coordinates in which it searches.

A point z has the prior N(0, I). Each entry of a parameter has the unbounded coordinate
x = centre + axes · z, and the value low + (high - low) · logistic(x).
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from sim2real_calib.arrays import Bools, Floats

type Values = dict[str, Floats]
"""By parameter name. The last axis has the parameter's entries."""


@dataclass(frozen=True)
class Parameter:
    """An unknown with its bounds and its prior.

    The prior is normal in ``log((value - low) / (high - value))``. For a positive value well under
    its upper bound that is log-normal, and a spread of 0.1 is about 10%.

    Attributes:
        name: Its key in ``Values``.
        unit: An SI unit.
        median: One value, or one for each entry.
        low: The lower bound.
        high: The upper bound.
        spread: The standard deviation of what all entries share.
        own_spread: That of each entry's difference from the others. None if there is only one.
        follows: An earlier parameter to which this one is proportional, but for its own spreads.
        tolerance: How far even a perfect fit lands from the physical value, as a spread, because
            the parameter also stands in for what the model simplifies. It widens the interval.
    """

    name: str
    unit: str
    median: ArrayLike
    low: float
    high: float
    spread: ArrayLike
    own_spread: ArrayLike | None = None
    follows: str | None = None
    tolerance: float = 0.0

    @property
    def covariance(self) -> Floats:
        own = np.atleast_1d(0.0 if self.own_spread is None else self.own_spread)
        shared = np.atleast_1d(self.spread)
        return np.asarray(np.diag(np.square(own)) + np.outer(shared, shared))

    @property
    def free(self) -> bool:
        return bool(self.covariance.any())

    def fixed(self, value: ArrayLike) -> Self:
        own = None if self.own_spread is None else np.zeros(np.shape(self.own_spread))
        return replace(self, median=value, spread=0.0, own_spread=own, follows=None)

    def assumed(self, value: float, sigma: float, entries: Bools) -> Self:
        """Return this prior with some entries centred on ``value``, give or take ``sigma``."""
        spread = self.to_spread(value, sigma)
        median = np.where(entries, value, self.median)
        if self.own_spread is None:
            return replace(self, median=median, spread=spread)
        shared = np.where(entries, 0.0, self.spread)
        own = np.where(entries, spread, self.own_spread)
        return replace(self, median=median, spread=shared, own_spread=own, follows=None)

    def to_spread(self, value: ArrayLike, sigma: ArrayLike) -> Floats:
        """Convert a small standard deviation about ``value`` to the coordinate."""
        room = np.subtract(value, self.low) * np.subtract(self.high, value)
        return np.asarray(np.multiply(sigma, self.high - self.low) / room)

    def to_value(self, coordinate: Floats) -> Floats:
        return np.asarray(self.low + (self.high - self.low) * _logistic(coordinate))

    def to_coordinate(self, value: ArrayLike) -> Floats:
        share = np.clip((np.asarray(value) - self.low) / (self.high - self.low), 1e-9, 1 - 1e-9)
        return np.broadcast_to(_logit(share), len(self.covariance))


class Space:
    """Maps points, whose prior is the standard normal distribution, to parameter values."""

    def __init__(self, parameters: Iterable[Parameter]) -> None:
        self.parameters = {parameter.name: parameter for parameter in parameters}
        roots = {name: _root(parameter.covariance) for name, parameter in self.parameters.items()}
        self.size = sum(root.shape[1] for root in roots.values())
        self._centres = {name: p.to_coordinate(p.median) for name, p in self.parameters.items()}
        self._own_axes: dict[str, Floats] = {}
        start = 0
        for name, root in roots.items():
            end = start + root.shape[1]
            self._own_axes[name], start = np.pad(root, ((0, 0), (start, self.size - end))), end
        self.axes = {
            name: self._own_axes[name] + self._own_axes.get(parameter.follows or "", 0)
            for name, parameter in self.parameters.items()
        }
        """How each parameter's coordinates change with the point."""
        self.matrix = np.vstack([np.zeros((0, self.size)), *self.axes.values()])
        """All those axes, with a row for each entry."""
        self._centre = np.concatenate([np.zeros(0), *self._centres.values()])

    def values(self, points: Floats) -> Values:
        """Return the values at one point, or at each row of ``points``."""
        return {
            name: parameter.to_value(self._centres[name] + points @ self.axes[name].T)
            for name, parameter in self.parameters.items()
        }

    @property
    def medians(self) -> Values:
        return self.values(np.zeros(self.size))

    def shared_axis(self, name: str) -> Floats:
        """Return the unit step that moves this parameter alike in all its entries."""
        axis = np.linalg.pinv(self._own_axes[name]).sum(axis=1)
        return np.asarray(axis / np.linalg.norm(axis))

    def point(self, values: Mapping[str, Floats]) -> Floats:
        """Return the point nearest to ``values``. Parameters not named are at their medians."""
        point = np.zeros(self.size)
        for name, parameter in self.parameters.items():
            if name in values:
                shift = parameter.to_coordinate(values[name]) - self._centres[name]
                point += np.linalg.pinv(self._own_axes[name]) @ (shift - self.axes[name] @ point)
        return point

    def standardised(self, coordinates: Floats) -> Floats:
        """Return the point with these coordinates. The priors must be independent and free."""
        return np.asarray((coordinates - self._centre) / self.matrix.diagonal())

    def shares(self, point: Floats) -> tuple[Floats, Floats]:
        """Return each value's share of its range, and its slope, likewise for such priors."""
        spreads = self.matrix.diagonal()
        shares = _logistic((self._centre + spreads * point).clip(-20, 20))  # Never quite 0 or 1.
        return shares, spreads * shares * (1 - shares)

    def step(self, shares: Floats, new_shares: Floats) -> Floats:
        """Return how far the point moves when the values' shares change."""
        return self.standardised(_logit(new_shares)) - self.standardised(_logit(shares))


def _logistic(coordinate: Floats) -> Floats:
    return np.asarray((1 + np.tanh(coordinate / 2)) / 2)


def _logit(share: Floats) -> Floats:
    return np.asarray(np.log(share / (1 - share)))


def _root(covariance: Floats) -> Floats:
    """Return a matrix R with R·Rᵀ = covariance, and a column for each free entry."""
    free = np.diag(covariance) > 0
    root = np.zeros((len(free), int(free.sum())))
    root[free] = np.linalg.cholesky(covariance[np.ix_(free, free)])
    return root
