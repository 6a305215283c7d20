"""What a fit compares. Each objective is a view of the readings, in which least squares applies."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import get_args

import mujoco
import numpy as np

from sim2real_calib.arrays import Floats
from sim2real_calib.errors import InputError
from sim2real_calib.estimation.optimiser import SIGMAS_PER_MAD
from sim2real_calib.logs.recording import Motion
from sim2real_calib.mjcf_fit import Loss
from sim2real_calib.mjcf_fit.fields import choose, names
from sim2real_calib.mjcf_fit.signals import Signal

type Features = Callable[[Floats, Mapping[str, Floats]], Mapping[str, Floats]]
"""Takes the times and the signals by name, and returns arrays of one length by name."""
type View = Callable[[Floats], Floats]
"""Takes and returns a table, by row and column."""


@dataclass(frozen=True)
class ObjectiveConfig:
    """Tuned on the three example rigs. Residuals are in units of their column's noise."""

    huber_knee: float = 2.5
    resolution: float = 0.5  # No residual is trusted to be smaller,
    distribution_resolution: float = 1e-4  # nor one of a distribution than this.
    min_gain: float = 0.001  # A step that removes less of the cost is the last,
    rough_min_gain: float = 0.005  # or than this, in a rough fit.
    significant_misfit: float = 0.5  # An error of this size that is not noise is the model's.
    difference_order: int = 4  # Smooth motion hardly shows in differences of this order.
    least_noise: float = 1e-6  # A column has at least this noise, in its own unit,
    least_noise_share: float = 2e-4  # and this share of its standard deviation.
    moving_levels: int = 10  # One that moves takes more than this many different values.
    spike_ratio: float = 5.0  # A residual is clipped to this many times its neighbours.
    noise_variance: float = 2.0  # Uncorrelated residuals up to this variance are noise.
    structure_sigmas: float = 4.0  # Structure must stand out from chance by this much.
    bins: int = 192  # MMD's histograms have this many bins,
    bin_reach: float = 5.0  # out to this many standard deviations of the readings.
    bandwidths: tuple[float, ...] = (0.06, 0.25, 1.0)  # Of its Gaussian kernels, in that unit.


OBJECTIVE = ObjectiveConfig()


@dataclass(frozen=True)
class Objective:
    """How predictions are judged.

    Attributes:
        loss: ``huber`` and ``squared`` compare each reading. ``mmd`` and ``wasserstein`` compare
            each run's distribution of readings, whatever their order or timing.
        weights: By the name of a column, a feature or a log file. Each multiplies the loss of what
            it names, after columns have been scaled by their noise. 0 leaves it out.
        tool_tip: A site, whose position is compared in place of the joints'.
        features: Your own function of the signals, whose results are compared in place of them.
    """

    loss: Loss = "huber"
    weights: Mapping[str, float] = field(default_factory=dict)
    tool_tip: str | None = None
    features: Features | None = None

    def __post_init__(self) -> None:
        choose(self.loss, get_args(Loss.__value__), "a loss")
        if self.tool_tip and self.features:
            raise InputError("give a tool tip or a feature function, not both")
        if bad := [name for name, weight in self.weights.items() if not 0 <= weight < math.inf]:
            raise InputError(f"the weight of {bad[0]} must be a number of 0 or more")

    @property
    def aligned(self) -> bool:
        """Whether the readings' times are trusted."""
        return self.loss in ("huber", "squared")

    @property
    def plain(self) -> bool:
        """Whether the readings are compared as they are."""
        return self.aligned and not (self.tool_tip or self.features)

    def view(
        self, model: mujoco.MjModel, outputs: Sequence[Signal], motion: Motion
    ) -> tuple[list[str], View]:
        """Return the names of the columns that this motion is compared in, and their view."""
        if self.tool_tip:
            site = choose(self.tool_tip, names(model, "site"), "the name of a site")
            return [f"{site}_{axis}" for axis in "xyz"], _tool_tip(model, site, outputs, motion)
        if self.features:
            return _features(self.features, [signal.name for signal in outputs], motion)
        return [signal.name for signal in outputs], lambda table: table


def distribution(loss: Loss, readings: Floats) -> View:
    """Return the view whose squared differences add up to the sliced MMD or Wasserstein distance.

    The slices are the columns, and as many mixtures of them, which see how the columns go together.
    """
    taken, size = np.isfinite(readings), readings.shape[1]
    whole = taken[:, taken.any(axis=0)].all(axis=1)
    if whole.sum() < 2:
        raise InputError(f"the {loss} loss needs rows in which every column has a value")
    mixtures = np.random.default_rng(0).standard_normal((size, size * (size > 1)))
    slices = np.hstack([np.eye(size), mixtures / np.linalg.norm(mixtures, axis=0)])
    centre, width = np.nan_to_num(readings[whole]).mean(axis=0), OBJECTIVE.bins

    def view(table: Floats) -> Floats:
        samples = np.where(taken[whole], table[whole] - centre, 0) @ slices
        if loss == "wasserstein":
            return np.asarray(np.sort(samples, axis=0))
        # Each sample is shared between two bins, so that the histogram moves smoothly with it.
        places = ((samples / OBJECTIVE.bin_reach + 1) / 2 * (width - 1)).clip(0, width - 1.001)
        bins = places.astype(int) + width * np.arange(slices.shape[1])
        shares, count = places % 1, width * slices.shape[1]
        masses = np.bincount(bins.ravel(), 1 - shares.ravel(), count)
        masses += np.bincount(bins.ravel() + 1, shares.ravel(), count)
        return np.asarray(_kernel_root() @ masses.reshape(-1, width).T / len(samples))

    return view


def noise_levels(tables: Sequence[Floats], kinds: Sequence[str] | None = None) -> Floats:
    """Return each column's noise, from differences of an order that smooth motion hardly has.

    An encoder that stands still shows none, so it takes after the other columns of its kind.
    """
    columns = [column[np.isfinite(column)] for column in np.concatenate(tables).T]
    levels = np.array([_noise_level(taken) for taken in columns])
    moving = np.array([len(np.unique(taken)) > OBJECTIVE.moving_levels for taken in columns])
    for index in np.flatnonzero(~moving).tolist():
        alike = moving & [kind == kinds[index] for kind in kinds] if kinds else moving
        if alike.any():
            levels[index] = max(levels[index], np.median(levels[alike]))
    return levels


def structure(residuals: Sequence[Floats]) -> Floats:
    """Take residuals in units of the noise. Return the size of what in each column is not noise."""
    return np.array([_structure(c[np.isfinite(c)]) for c in np.concatenate(residuals).T])


def _structure(residuals: Floats) -> float:
    if (count := len(residuals)) <= OBJECTIVE.difference_order:
        return 0.0
    # A spike is alone, while a misfit has neighbours.
    neighbours = np.minimum(np.abs(np.roll(residuals, 1)), np.abs(np.roll(residuals, -1)))
    limit = OBJECTIVE.spike_ratio * np.maximum(neighbours, 1)
    clipped = np.clip(residuals, -limit, limit)
    autocovariance, variance = clipped[1:] @ clipped[:-1] / count, clipped @ clipped / count
    excess = max(autocovariance, variance - OBJECTIVE.noise_variance)
    of_noise = np.clip(variance, 1, OBJECTIVE.noise_variance)
    by_chance = OBJECTIVE.structure_sigmas * of_noise / math.sqrt(count)
    return math.sqrt(excess) if excess > by_chance else 0.0


def _noise_level(readings: Floats) -> float:
    if len(readings) <= (order := OBJECTIVE.difference_order):
        return math.inf
    jitter = SIGMAS_PER_MAD * np.median(np.abs(np.diff(readings, order)))
    white = jitter / math.sqrt(math.comb(2 * order, order))
    steps = np.diff(np.unique(readings))
    tick = steps.min() if len(steps) >= OBJECTIVE.moving_levels else 0
    least = max(OBJECTIVE.least_noise_share * readings.std(), OBJECTIVE.least_noise)
    return float(max(white, tick / 2, least))


@cache
def _kernel_root() -> Floats:
    """Return the matrix that turns a histogram into features whose distance is the MMD."""
    grid = np.linspace(-OBJECTIVE.bin_reach, OBJECTIVE.bin_reach, OBJECTIVE.bins)
    distances = np.subtract.outer(grid, grid)
    kernel = sum(np.exp(-0.5 * (distances / width) ** 2) for width in OBJECTIVE.bandwidths)
    levels, axes = np.linalg.eigh(kernel)
    return np.asarray(math.sqrt(len(grid)) * (axes * np.sqrt(levels.clip(min=0))) @ axes.T)


def _filled(motion: Motion) -> Floats:
    """Return the readings with their gaps bridged. A column that this run lacks stays NaN."""
    table = motion.readings.copy()
    for column in table.T:
        if (taken := np.isfinite(column)).any():
            column[:] = np.interp(motion.time_s, motion.time_s[taken], column[taken])
    return table


class _AnyCase(dict[str, Floats]):
    """Logs are read in lower case, while a user's function spells names as the model does."""

    def __missing__(self, name: str) -> Floats:
        return self[choose(name.lower(), [*self], "a column of the logs")]


def _features(features: Features, signals: Sequence[str], motion: Motion) -> tuple[list[str], View]:
    filled = _filled(motion)

    def named(table: Floats) -> Mapping[str, Floats]:
        table = np.where(np.isnan(table), filled, table)
        return features(motion.time_s, _AnyCase(zip(signals, table.T, strict=True)))

    measured = named(filled)
    if len({np.size(values) for values in measured.values()}) != 1:
        raise InputError("the feature function must return one or more arrays of the same length")
    return [*measured], lambda table: np.column_stack([*map(np.ravel, named(table).values())])


def _tool_tip(model: mujoco.MjModel, site: str, outputs: Sequence[Signal], motion: Motion) -> View:
    """Move the measured tip by each joint's error times its lever: exact to first order."""
    columns = [column for column, signal in enumerate(outputs) if signal.array == "qpos"]
    read = np.isfinite(motion.readings[:, columns]).any(axis=1)
    if model.nq != model.nv or not read.any():
        raise InputError("a tool tip needs joint positions in each log, and only hinges and slides")
    joints, data = [outputs[column].index for column in columns], mujoco.MjData(model)
    positions = _filled(motion)[:, columns]
    positions = np.where(np.isnan(positions), model.qpos0[joints], positions)
    tips_m, levers = np.empty((len(positions), 3)), np.empty((len(positions), 3, model.nv))
    for row, position in enumerate(positions):
        data.qpos[joints] = position
        mujoco.mj_kinematics(model, data)
        mujoco.mj_comPos(model, data)
        mujoco.mj_jacSite(model, data, levers[row], None, model.site(site).id)
        tips_m[row] = data.site(site).xpos
    tips_m[~read] = np.nan
    levers = levers[..., joints] * np.isfinite(motion.readings[:, None, columns])

    def view(table: Floats) -> Floats:
        errors = np.nan_to_num(table[:, columns] - positions)
        return np.asarray(tips_m + np.einsum("rij,rj->ri", levers, errors))

    return view
