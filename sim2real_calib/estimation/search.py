"""A wide search for a starting point, so that the result does not depend on a lucky guess."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from sim2real_calib.arrays import Floats


@dataclass(frozen=True)
class SearchConfig:
    """Tuned by judgement."""

    population: int = 64  # The cross-entropy method draws this many points,
    elite: int = 10  # fits a distribution to this many of the best,
    generations: int = 4  # and does so this often.
    worthwhile_ratio: float = 1.05  # An axis goes back to 0 unless that raises the cost this much.
    cma_base_population: int = 16  # CMA-ES draws this many points, and two for each dimension.
    cma_converged_share: float = 0.01  # It stops when they spread by this share of the first sigma.


SEARCH = SearchConfig()


def cross_entropy_search(
    cost: Callable[[Floats], Floats], axes: Floats, random: np.random.Generator
) -> Floats:
    """Return the best point that the cross-entropy method finds in the span of ``axes``' rows."""
    mean, spread = np.zeros(len(axes)), np.ones(len(axes))
    best = mean
    for _ in range(SEARCH.generations):
        samples = mean + spread * random.standard_normal((SEARCH.population, len(axes)))
        samples[:2] = best, mean
        elite = samples[np.argsort(cost(samples @ axes))[: SEARCH.elite]]
        best, mean, spread = elite[0], elite.mean(axis=0), elite.std(axis=0)
    # A parameter that has no effect can end up anywhere, with no slope to bring it back.
    for axis in range(len(axes)):
        pair = np.array([best, best * (np.arange(len(axes)) != axis)])
        found, central = cost(pair @ axes)
        best = pair[int(central < SEARCH.worthwhile_ratio * found)]
    return np.asarray(best @ axes)


def cma_search(
    cost: Callable[[Floats], Floats],
    starts: Floats,
    sigma: float,
    evaluations: int,
    random: np.random.Generator,
) -> Floats:
    """Return the best point that CMA-ES finds from the best of ``starts``, without any slopes."""
    from cmaes import CMA  # It takes a second to import, and most fits never come here.

    costs, size = cost(starts), starts.shape[1]
    best, least, population = (
        starts[costs.argmin()],
        costs.min(),
        SEARCH.cma_base_population + 2 * size,
    )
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
        if samples[:, :size].std(axis=0).max() < SEARCH.cma_converged_share * sigma:
            break
    return np.asarray(best)
