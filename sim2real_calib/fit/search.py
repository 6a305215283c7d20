"""A wide search for a starting point, so that the result does not depend on a lucky guess."""

from collections.abc import Callable

import numpy as np

from sim2real_calib.arrays import Floats

_POPULATION = 64
_ELITE = 10
_GENERATIONS = 4


def search(cost: Callable[[Floats], Floats], axes: Floats, random: np.random.Generator) -> Floats:
    """Return the best point that the cross-entropy method finds in the span of ``axes``' rows."""
    mean, spread = np.zeros(len(axes)), np.ones(len(axes))
    best = mean
    for _ in range(_GENERATIONS):
        samples = mean + spread * random.standard_normal((_POPULATION, len(axes)))
        samples[:2] = best, mean
        elite = samples[np.argsort(cost(samples @ axes))[:_ELITE]]
        best, mean, spread = elite[0], elite.mean(axis=0), elite.std(axis=0)
    return np.asarray(best @ axes)
