"""Tells which acceleration limit the firmware had in each log.

It is a register in RAM, which each program that drives the arm sets in its own way. Logs of one
arm therefore differ, and one model of them all would fit none.
"""

from collections.abc import Sequence

import numpy as np

from sim2real_calib.arrays import Floats
from sim2real_calib.fit.windows import Window
from sim2real_calib.model.priors import (
    FACTORY_ACCELERATION_RAD_S2,
    LEROBOT_ACCELERATION_RAD_S2,
    NO_PROFILE_RAD_S2,
)

USUAL_RAD_S2 = (FACTORY_ACCELERATION_RAD_S2, LEROBOT_ACCELERATION_RAD_S2, NO_PROFILE_RAD_S2)
_OTHER_RAD_S2 = (2, 3.5, 5.5, 11, 15, 21, 29, 55, 80, 140, 400)
_CLEARLY = 1.25
"""One limit must lower a log's cost by this factor to be told from another."""


def trial_limits(*likely_rad_s2: float) -> Floats:
    return np.array([*likely_rad_s2, *USUAL_RAD_S2, *_OTHER_RAD_S2])


def by_log(windows: Sequence[Window], costs: Floats) -> dict[int, Floats]:
    """Sum the windows' rows of costs for each log."""
    logs = np.array([window.log for window in windows])
    return {int(log): costs[logs == log].sum(axis=0) for log in np.unique(logs)}


def choose(costs: dict[int, Floats], limits_rad_s2: Floats) -> int:
    """Return the index of the limit to publish. The first is the one that the arm should have.

    That one wins if a single log clearly shows it, because it is how the arm will be run.
    """
    total = np.sum(list(costs.values()), axis=0)
    best = int(total.argmin())
    near = np.abs(np.log(limits_rad_s2 / limits_rad_s2[0])) < 0.45
    shown = any(_CLEARLY * cost[near].min() < cost[~near].min() for cost in costs.values())
    return 0 if shown or total[0] < _CLEARLY * total[best] else best


def exceptions(costs: dict[int, Floats], limits_rad_s2: Floats, chosen: int) -> dict[int, float]:
    """Return the logs that clearly had another limit than the chosen one, and theirs."""
    return {
        log: float(limits_rad_s2[cost.argmin()])
        for log, cost in costs.items()
        if _CLEARLY * cost.min() < cost[chosen]
    }
