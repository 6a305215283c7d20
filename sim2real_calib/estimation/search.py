"""A wide search for a starting point, so that the result does not depend on a lucky guess."""

from collections.abc import Callable

import numpy as np

from sim2real_calib.arrays import Floats

_POPULATION = 64
_ELITE = 10
_GENERATIONS = 4
_WORTHWHILE = 1.05
_SHRUNK = 0.01


def cross_entropy_search(
    cost: Callable[[Floats], Floats], axes: Floats, random: np.random.Generator
) -> Floats:
    """Return the best point that the cross-entropy method finds in the span of ``axes``' rows."""
    mean, spread = np.zeros(len(axes)), np.ones(len(axes))
    best = mean
    for _ in range(_GENERATIONS):
        samples = mean + spread * random.standard_normal((_POPULATION, len(axes)))
        samples[:2] = best, mean
        elite = samples[np.argsort(cost(samples @ axes))[:_ELITE]]
        best, mean, spread = elite[0], elite.mean(axis=0), elite.std(axis=0)
    # A limit that the motion never reaches can end up anywhere, with no gradient to bring it back.
    for axis in range(len(axes)):
        pair = np.array([best, best * (np.arange(len(axes)) != axis)])
        found, central = cost(pair @ axes)
        best = pair[int(central < _WORTHWHILE * found)]
    return np.asarray(best @ axes)


def cma_search(
    cost: Callable[[Floats], Floats],
    scouts: Floats,
    sigma: float,
    evaluations: int,
    random: np.random.Generator,
) -> Floats:
    """Return the best point that CMA-ES finds from the best of ``scouts``, for a jagged cost."""
    from cmaes import CMA  # It takes a second to import, and most fits never come here.

    costs, size = cost(scouts), scouts.shape[1]
    best, least, population = scouts[costs.argmin()], costs.min(), 2 * (8 + size)
    strategy = CMA(
        mean=np.append(best, 0),  # It needs two dimensions or more.
        sigma=sigma,
        seed=int(random.integers(2**31)),
        population_size=population,
    )
    for _ in range(max(evaluations // population, 2)):
        samples = np.array([strategy.ask() for _ in range(population)])
        costs = cost(samples[:, :size])
        strategy.tell(list(zip(samples, costs.tolist(), strict=True)))
        if costs.min() < least:
            best, least = samples[costs.argmin(), :size], costs.min()
        if samples[:, :size].std(axis=0).max() < _SHRUNK * sigma:
            break
    return np.asarray(best)
