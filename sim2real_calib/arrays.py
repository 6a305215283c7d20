"""Short names for the array types in this package's annotations, and shared arithmetic."""

from functools import cache

import numpy as np
from numpy.typing import NDArray

type Floats = NDArray[np.float64]
type Ints = NDArray[np.int64]
type Bools = NDArray[np.bool_]


def rms(errors: Floats) -> Floats:
    """Return each column's root mean square, leaving out NaN. A column without values gives NaN."""
    counts = np.isfinite(errors).sum(axis=0)
    return np.asarray(np.sqrt(np.nansum(errors**2, axis=0) / np.where(counts, counts, np.nan)))


def runs(flags: Bools) -> list[slice]:
    """Return each unbroken run of true flags."""
    edges = np.flatnonzero(np.diff(flags, prepend=False, append=False))
    return [slice(*pair) for pair in edges.reshape(-1, 2)]


def block_means[T: np.floating](rows: NDArray[T], width: int) -> NDArray[T]:
    """Return the mean of each ``width`` rows in turn. Any that are left at the end are dropped."""
    count = len(rows) // width
    return np.asarray(rows[: count * width].reshape(count, width, *rows.shape[1:]).mean(axis=1))


def fourier_features(inputs: Floats, waves: int) -> Floats:
    """Return each row's cosines and sines of random waves, which are the same at every call.

    Over √waves, they approximate a Gaussian process with a variance and length scales of 1.
    """
    phases = inputs @ _wave_numbers(inputs.shape[1], waves)
    return np.hstack([np.cos(phases), np.sin(phases)])


@cache
def _wave_numbers(inputs: int, waves: int) -> Floats:
    return np.random.default_rng(0).standard_normal((inputs, waves))
