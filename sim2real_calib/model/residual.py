"""A learned correction to a model's predictions, which fades to nothing outside its data.

It is learned from the error that a finished fit leaves, and kept only where it holds up on held-out
motion. docs/models.md has the method.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Self

import numpy as np
from threadpoolctl import threadpool_limits

from sim2real_calib.arrays import Bools, Floats, rms
from sim2real_calib.errors import InputError
from sim2real_calib.files import PathLike
from sim2real_calib.logs.recording import Motion, interpolate
from sim2real_calib.model.calibration import RESIDUAL_NAME, load_arrays

# These two are part of the file's format.
LAGS_S = np.array([0.02, 0.08, 0.32])  # The time constants of the filters that are its memory.
_FADED = 1.5  # At this multiple of the reach, nothing is left of the correction.

_ROWS = 4096  # Are corrected at a time, which bounds the memory.
_TINY = 1e-9


@dataclass(frozen=True)
class ResidualConfig:
    """How a residual is learned and judged. Tuned by judgement, unless marked."""

    samples: int = 8000
    centres: int = 128
    within_reach: float = 0.99  # The share of the samples at which the correction has not faded.
    folds: int = 5  # Cross-validation on this many runs of time chooses among the next three.
    widths: tuple[float, ...] = (0.5, 1.5, 4.0)  # In standard deviations of the features.
    other_channels: tuple[float, ...] = (0.0, 0.5)  # How much their features count.
    ridges: tuple[float, ...] = tuple(np.logspace(-6, 0, 7))
    min_gain: float = 0.02  # A channel is kept if its held-out RMS error falls by this share,
    blocks: int = 10  # and a paired t-test on this many blocks of time agrees.
    students_t: float = 2.262  # Derived: the 97.5% point for ten blocks.


RESIDUAL = ResidualConfig()


@dataclass(frozen=True)
class Residual:
    """What to add to each predicted channel: a sum of Gaussians over the model's recent past.

    It never sees a reading, and nothing of it goes back into the simulation.
    """

    projection: Floats  # From a row of _states to the features.
    centres: Floats  # The features of samples that it learned from, a row for each Gaussian.
    reach_scales: Floats  # By feature, one over the distance within which the data count as near.
    scales: Floats  # By channel and feature, one over the Gaussians' width. Zero ignores a feature.
    weights: Floats  # By channel and centre. A channel that is not corrected has zeros.

    @classmethod
    def load(cls, folder: PathLike) -> Self | None:
        """Return the calibration folder's residual, if it has one."""
        if not (path := Path(folder) / RESIDUAL_NAME).exists():
            return None
        arrays = load_arrays(path)
        if arrays.keys() != {field.name for field in fields(cls)}:
            raise InputError(f"{path} is not a learned residual")
        return cls(**arrays)

    def save(self, folder: Path) -> None:
        np.savez(folder / RESIDUAL_NAME, allow_pickle=False, **vars(self))

    def corrected(self, motion: Motion, predicted: Floats) -> Floats:
        """Correct what the model predicted for one unbroken motion, whose readings are not used."""
        rows = _states(motion, predicted)
        parts = np.split(rows, range(_ROWS, len(rows), _ROWS))
        return np.asarray(predicted + np.concatenate([self.correction(part) for part in parts]))

    def correction(self, rows: Floats) -> Floats:
        """Return it by row of ``_states`` and channel."""
        features = rows @ self.projection
        sums = np.zeros((len(rows), len(self.weights)))
        for channel in np.flatnonzero(self.weights.any(axis=1)):
            basis = _gaussians(features, self.centres, self.scales[channel])
            sums[:, channel] = basis @ self.weights[channel]
        return sums * _fade(features, self.centres, self.reach_scales)[:, None]


class Corrector:
    """Applies a residual step by step, in a simulation that starts from rest."""

    def __init__(self, residual: Residual, step_s: float, commands: Floats, start: Floats) -> None:
        self._residual, self._shares = residual, _shares(step_s, LAGS_S[:, None])
        self._predicted = start.copy()
        self._lagged = np.tile(np.concatenate([start, commands]), (len(LAGS_S), 1))

    def advance(self, commands: Floats, predicted: Floats) -> None:
        """Take in one step: the commands during it, and the prediction at its end."""
        level, slope = self._shares
        self._lagged += level * (np.concatenate([self._predicted, commands]) - self._lagged)
        self._lagged[:, : len(predicted)] += slope * (predicted - self._predicted)
        self._predicted = predicted.copy()

    def corrected(self) -> Floats:
        row = np.concatenate([self._predicted, self._lagged.ravel()])
        return np.asarray(self._predicted + self._residual.correction(row[None])[0])


@dataclass(frozen=True)
class Predicted:
    """Unbroken motion beside a model's prediction, with any number of commands and channels."""

    motion: Motion  # Gives the commands and the times.
    predicted: Floats  # By time and channel, with the fitted parameters.
    readings: Floats  # Likewise, with NaN where one does not count.


@dataclass(frozen=True)
class Learned:
    """A residual, and its trial on the held-out stretches, by channel."""

    residual: Residual | None  # Corrects the channels that were kept. None if there are none.
    kept: Bools  # Whether the correction lowered the held-out error by more than luck would.
    rms_before: Floats  # The error of the model alone. NaN for a channel that was not read.
    rms_after: Floats  # With the correction, whether or not it was then kept.


def learn(fitted: Sequence[Predicted], held_out: Sequence[Predicted]) -> Learned:
    """Learn from ``fitted``, in their order in time. ``held_out`` only decides what is kept."""
    # BLAS's threads would change the order of its sums, and gain nothing at this size.
    with threadpool_limits(1):
        residual = _train(fitted)
        before = np.concatenate([each.readings - each.predicted for each in held_out])
        after = np.concatenate(
            [each.readings - residual.corrected(each.motion, each.predicted) for each in held_out]
        )
    kept = np.array([_clearly_lower(*pair) for pair in zip(before.T, after.T, strict=True)])
    residual = replace(residual, weights=residual.weights * kept[:, None])
    return Learned(residual if kept.any() else None, kept, rms(before), rms(after))


def _train(stretches: Sequence[Predicted]) -> Residual:
    rng = np.random.default_rng(0)
    errors = np.concatenate([each.readings - each.predicted for each in stretches])
    rows = np.concatenate([_states(each.motion, each.predicted) for each in stretches])
    counted = np.flatnonzero(np.isfinite(errors).any(axis=1))
    counted = np.sort(rng.permutation(counted)[: RESIDUAL.samples])
    errors, rows = errors[counted], rows[counted]

    projection, owners, floors = _features(rows, rms(errors))
    features = rows @ projection
    centres = rng.permutation(features)[: RESIDUAL.centres]
    # Predictions that were never compared with a reading are left out, as their floors are NaN.
    units = np.nan_to_num(1 / np.maximum(features.std(axis=0), floors))
    nearest = _squared_distances(features, centres, units).min(axis=1)
    reach_scales = units / max(np.sqrt(np.quantile(nearest, RESIDUAL.within_reach)), _TINY)
    faded = _fade(features, centres, reach_scales)[:, None]

    scales, weights = np.zeros(owners.shape), np.zeros((len(owners), len(centres)))
    for channel, own in enumerate(owners):
        read, best_gain = np.isfinite(errors[:, channel]), 0.0
        for trial in _trial_scales(own, units) if read.any() else ():
            basis = faded[read] * _gaussians(features[read], centres, trial)
            gain, found = _regress(
                basis, _gaussians(centres, centres, trial), errors[read, channel]
            )
            if gain > best_gain:
                best_gain, scales[channel], weights[channel] = gain, trial, found
    return Residual(projection, centres, reach_scales, scales, weights)


def _features(rows: Floats, rms_errors: Floats) -> tuple[Floats, Bools, Floats]:
    """Return the projection, each channel's own features, and each feature's least spread.

    A channel gives its level and its change between each two lags. A command gives its change,
    and the part of it that the most similar channel does not explain: a servo's tracking error.
    """
    channels, picks = len(rms_errors), np.eye(rows.shape[1])
    now, lagged = picks[:channels], picks[channels:].reshape(len(LAGS_S), -1, len(picks))
    levels, commands = np.concatenate([[now], lagged[:, :channels]]), lagged[:, channels:]
    covariance = np.cov(rows.T, bias=True)
    floors = np.maximum(rms_errors, _TINY)
    spreads = np.fmax(np.sqrt(covariance.diagonal()[:channels]), floors)
    shared = now @ covariance @ commands[0].T / spreads[:, None] * np.isfinite(floors)[:, None]
    paired = np.arange(channels)[:, None] == np.abs(shared).argmax(axis=0)
    unexplained = commands[0] - (paired * shared / spreads[:, None]).T @ now
    projection = np.vstack([now, *-np.diff(levels, axis=0), unexplained, commands[0] - commands[1]])
    owners = np.hstack([np.tile(np.eye(channels, dtype=bool), len(levels)), paired, paired])
    floors = np.append(np.tile(floors, len(levels)), np.full(2 * paired.shape[1], _TINY))
    return projection.T, owners, floors


def _trial_scales(own: Bools, units: Floats) -> Iterator[Floats]:
    for others in RESIDUAL.other_channels[: 1 if own.all() else None]:
        shares = np.where(own, 1, others)
        for width in RESIDUAL.widths:
            yield units * shares / (width * np.linalg.norm(shares))


def _regress(basis: Floats, kernel: Floats, errors: Floats) -> tuple[float, Floats]:
    """Return the cross-validated fall in squared error of the best ridge, and its weights.

    Each fold is one run of time, since neighbouring samples would give each other away.
    """
    folds = zip(
        np.array_split(basis, RESIDUAL.folds), np.array_split(errors, RESIDUAL.folds), strict=True
    )
    # In these coordinates a plain ridge is the Gaussian process's own penalty.
    sizes, axes = np.linalg.eigh(kernel)
    whiten = axes[:, sizes > 1e-7] / np.sqrt(sizes[sizes > 1e-7])
    sums = [(whiten.T @ (x.T @ x) @ whiten, y @ x @ whiten) for x, y in folds]
    gram, moment = (np.sum(each, axis=0) for each in zip(*sums, strict=True))
    ridges, gains = len(errors) * np.array(RESIDUAL.ridges), np.zeros(len(RESIDUAL.ridges))
    for own_gram, own_moment in sums:
        weights = _ridge(gram - own_gram, moment - own_moment, ridges)
        gains += 2 * own_moment @ weights - (weights * (own_gram @ weights)).sum(axis=0)
    return gains.max(), whiten @ _ridge(gram, moment, ridges)[:, gains.argmax()]


def _ridge(gram: Floats, moment: Floats, ridges: Floats) -> Floats:
    sizes, axes = np.linalg.eigh(gram)
    return np.asarray(axes @ ((moment @ axes)[:, None] / (sizes[:, None] + ridges)))


def _clearly_lower(before: Floats, after: Floats) -> bool:
    """Apply a paired t-test to blocks of time, and ask for a gain that is worth having."""
    before, after = before[read := np.isfinite(before)], after[read]
    if len(before) < RESIDUAL.blocks:
        return False
    blocks = np.array_split(before**2 - after**2, RESIDUAL.blocks)
    gains = np.array([block.mean() for block in blocks])
    luck = RESIDUAL.students_t * gains.std(ddof=1) / np.sqrt(RESIDUAL.blocks)
    return bool(gains.mean() > luck and rms(after) < (1 - RESIDUAL.min_gain) * rms(before))


def _states(motion: Motion, predicted: Floats) -> Floats:
    """Return a row for each time: the predictions, then they and the commands through each lag.

    The filters are exact for held commands and straight lines between predictions, so the rate
    and its jitter hardly matter.
    """
    from scipy.linalg import solve_banded  # It loads slowly, and most fits learn no residual.

    time_s = motion.time_s
    knots_s = np.union1d(time_s, motion.command_time_s.clip(time_s[0], time_s[-1]))
    levels = np.hstack([interpolate(knots_s, time_s, predicted), motion.commands_at(knots_s)])
    changes = np.diff(levels, axis=0) * (np.arange(levels.shape[1]) < predicted.shape[1])
    columns = [predicted]
    for lag_s in LAGS_S:
        level, slope = _shares(np.diff(knots_s)[:, None], lag_s)
        # Each value follows from the one before, which makes a system with two diagonals.
        diagonals = np.ones(len(knots_s)), np.append(level - 1, 0)
        inputs = np.vstack([levels[0], level * levels[:-1] + slope * changes])
        columns.append(solve_banded((1, 0), diagonals, inputs)[np.searchsorted(knots_s, time_s)])
    return np.hstack(columns)


def _gaussians(features: Floats, centres: Floats, scales: Floats) -> Floats:
    return np.exp(-_squared_distances(features, centres, scales) / 2)


def _fade(features: Floats, centres: Floats, reach_scales: Floats) -> Floats:
    """Return 1 within reach of a centre, and fall smoothly to exactly 0 further away."""
    distances = np.sqrt(_squared_distances(features, centres, reach_scales).min(axis=1))
    return np.asarray(1 + np.cos(np.pi * ((distances - 1) / (_FADED - 1)).clip(0, 1))) / 2


def _squared_distances(features: Floats, centres: Floats, scales: Floats) -> Floats:
    # A constant feature has a huge scale, which would drown the others unless it is centred.
    rows, columns = (features - centres[0]) * scales, (centres - centres[0]) * scales
    squares = (rows**2).sum(axis=1)[:, None] + (columns**2).sum(axis=1) - 2 * rows @ columns.T
    return np.asarray(squares.clip(min=0))


def _shares(step_s: float | Floats, lag_s: Floats) -> tuple[Floats, Floats]:
    """Return how much of its input's level, and of its change, a filter takes up in a step."""
    level = -np.expm1(-step_s / lag_s)
    return level, 1 - level * lag_s / step_s
