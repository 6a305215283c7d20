"""Finds a rig's parameters. Each remedy is tried only while more than noise is left."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from sim2real_calib.arrays import rms
from sim2real_calib.fit.optimise import Estimate, Progress
from sim2real_calib.rig.descend import (
    Solution,
    carried,
    descend,
    polish,
)
from sim2real_calib.rig.noise import MISSING
from sim2real_calib.rig.search import search
from sim2real_calib.rig.shooting import by_windows, in_windows, with_free_starts
from sim2real_calib.rig.stretch import Stretch
from sim2real_calib.rig.study import Study
from sim2real_calib.rig.suspects import Suspicion, suspect


def solve(study: Study, seed: int, progress: Progress) -> tuple[Solution, Suspicion | None]:
    """Return the best fit and, if it leaves more than noise, what the model may lack."""
    aligned, starts = study.objective.aligned, study.starts
    resting = [(starts.at_rest if aligned else starts.as_modelled)(run) for run in study.runs]
    best = descend(study, resting, Estimate.guess(study.space(resting)))
    modelled = all(np.array_equal(s.qpos, starts.as_modelled(s.run).qpos) for s in resting)
    # A start that is free can hide a wrong contact, so there a modelled one is doubted last.
    if not (modelled and study.rig.jagged):
        best = with_free_starts(study, best, progress)
    # Rollouts that diverge leave an error with any model, so that is ruled out first.
    if not study.rig.jagged:
        best = by_windows(study, best, progress)
    # With impacts, a misfit is far more often a wrong minimum than a missing mechanism.
    suspicion, local = None if study.rig.jagged else find_suspect(study, best, progress), best
    if not (suspicion and suspicion.explains):
        best = _remedied(study, best, modelled, seed, progress)
        if modelled and best is not local and not study.rig.jagged:
            best = _without_needless_starts(study, best, resting, seed, progress)
        if best is not local or study.rig.jagged:
            suspicion = find_suspect(study, best, progress)
    return polish(study, best) if _rescale(study, best) else best, suspicion


def continued(study: Study, heads: Solution) -> Solution:
    """Return a solution for the runs' beginnings as it stands on the study's whole runs."""
    if heads.windowed:
        return heads
    stretches = [
        replace(stretch, run=run, motion=run.motion)
        for stretch, run in zip(heads.stretches, study.runs, strict=True)
    ]
    return Solution(stretches, Estimate.guess(study.space(stretches), heads.estimate.point))


def finish(
    study: Study, start: Solution, explained: bool, seed: int, progress: Progress
) -> Solution:
    """Go on to the whole runs, from a fit of their beginnings that may have ``explained`` those."""
    if start.windowed:
        start = in_windows(study, start.estimate) or start
    if not explained:
        _rescale(study, start)
    best = polish(study, start)
    if not explained:
        return best
    # The ends may be where the rollouts begin to diverge, or hold another impact.
    if not study.rig.jagged:
        best = by_windows(study, best, progress)
    return _remedied(study, best, False, seed, progress)


def _rescale(study: Study, best: Solution) -> bool:
    """If the model is wrong, keep the cleanest sensor from deciding how its error is shared out."""
    if wrong := study.objective.plain and study.misfit(best.stretches, best.estimate) > MISSING:
        errors = np.concatenate(study.errors(best.stretches, best.estimate.values))
        study.scales = np.fmax(rms(errors), study.noise)
    return wrong


def _remedied(
    study: Study, best: Solution, modelled: bool, seed: int, progress: Progress
) -> Solution:
    if best.windowed:
        return best
    if not study.rig.jagged:
        found = search(study, best, seed, progress)
        return best if found is best else by_windows(study, found, progress)
    best = search(study, best, seed, progress)
    if modelled and (freed := with_free_starts(study, best, progress)) is not best:
        best = search(study, freed, seed, progress)
    return by_windows(study, best, progress)


def _without_needless_starts(
    study: Study, best: Solution, resting: Sequence[Stretch], seed: int, progress: Progress
) -> Solution:
    """Starts that were set free in a wrong minimum may only blur the right one."""
    if best.windowed or best.stretches is resting or study.misfit(best.stretches, best.estimate):
        return best
    again = descend(study, resting, carried(study, resting, best.estimate))
    again = search(study, again, seed, progress)
    return best if study.misfit(resting, again.estimate) else again


def find_suspect(study: Study, best: Solution, progress: Progress) -> Suspicion | None:
    if not study.objective.aligned or study.misfit(best.stretches, best.estimate) < MISSING:
        return None
    progress("Looking for a mechanism that the model lacks")
    return suspect(study, best)
