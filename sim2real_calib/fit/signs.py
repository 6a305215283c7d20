"""Decides which joints are reversed."""

from collections.abc import Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from itertools import product

import numpy as np

from sim2real_calib.arm.so101 import JOINTS, RAD_PER_TICK
from sim2real_calib.arrays import Floats
from sim2real_calib.errors import InputError
from sim2real_calib.fit.bench import Bench
from sim2real_calib.fit.full import fit_full
from sim2real_calib.fit.gravity import PITCHING, log_evidence
from sim2real_calib.fit.knowledge import Knowledge
from sim2real_calib.fit.windows import Window, duration_s

_PRIOR_LOG_ODDS = 2.0
"""Against each reversed joint: LeRobot's signs are the model's on an arm built as shown."""
_DECISIVE_LOG_ODDS = 4.6
_POSED_LOG_ODDS = 20.0
_INDEPENDENT_S = 3.0
_MAX_SAMPLES = 40


@dataclass(frozen=True)
class Signs:
    """Each joint's sign, and the log odds of it against its opposite. Zero means no evidence."""

    values: Floats
    log_odds: Floats

    @property
    def identified(self) -> list[bool]:
        return [bool(odds > _DECISIVE_LOG_ODDS) for odds in self.log_odds]


def find_signs(
    known: Knowledge, windows: Sequence[Window], sample: Sequence[Window], pool: Executor
) -> Signs:
    """Return the alignment's signs, or LeRobot's but for those that the motion shows reversed."""
    expected = known.alignment.signs if known.alignment else np.ones(len(JOINTS))
    flips = np.zeros((2 ** len(PITCHING), len(JOINTS)), bool)
    flips[:, PITCHING] = list(product((False, True), repeat=len(PITCHING)))
    hypotheses, prior = np.where(flips, -expected, expected), -_PRIOR_LOG_ODDS * flips.sum(axis=1)
    evidence = log_evidence(known.base, windows, hypotheses)
    best, second = np.argsort(-(evidence + prior))[:2]
    if best:
        # The regression only raises the doubt. A table that pushes up looks to it like reversed
        # gravity, so whole fits decide, among them that of its favourite's mirror image.
        tried = sorted({0, best, second, len(flips) - 1 - best})
        evidence -= evidence.max()
        evidence[tried] = _fitted_evidence(known, hypotheses[tried], windows, sample, pool)

    signs, log_odds = expected.copy(), np.zeros(len(JOINTS))
    for joint in PITCHING:
        kept, flipped = (
            np.logaddexp.reduce((evidence + prior)[side])
            for side in (~flips[:, joint], flips[:, joint])
        )
        if flipped - kept > _DECISIVE_LOG_ODDS:
            signs[joint], log_odds[joint] = -expected[joint], flipped - kept
        else:
            log_odds[joint] = np.round(kept - flipped - _PRIOR_LOG_ODDS, 6)
    if not known.alignment:
        return Signs(signs, log_odds)
    if disputed := np.array(JOINTS)[signs != expected].tolist():
        raise InputError(
            f"the motion and the alignment disagree on the sign of {disputed[0]}. "
            "Are they of the same arm? Run `sim2real-calib align` again."
        )
    return Signs(signs, np.full(len(JOINTS), _POSED_LOG_ODDS))


def _fitted_evidence(
    known: Knowledge,
    hypotheses: Floats,
    windows: Sequence[Window],
    sample: Sequence[Window],
    pool: Executor,
) -> Floats:
    """Fit the sample under each hypothesis, and judge all windows under Cauchy noise."""
    sizes_rad = []
    for signs in hypotheses:
        bench = Bench(known.base, pool, signs)
        values = fit_full(bench, known.priors, sample, seed=0).values
        bench.exclusions = ()  # Every hypothesis answers for the same readings.
        bench.linearise(windows, values)
        residuals_rad = np.concatenate(bench.problem(windows).residuals(values))[:, PITCHING]
        sizes_rad.append(np.abs(residuals_rad[~np.isnan(residuals_rad)]))
    scale_rad = RAD_PER_TICK + np.median(sizes_rad, axis=1).min()
    losses = len(PITCHING) * np.log1p((np.array(sizes_rad) / scale_rad) ** 2).mean(axis=1)
    return np.asarray(
        min(duration_s(windows) / _INDEPENDENT_S, _MAX_SAMPLES) * (losses.min() - losses)
    )
