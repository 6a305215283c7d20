"""Fits the states that rollouts start from: each run's own, or those of many short windows."""

from dataclasses import replace

import mujoco
import numpy as np

from sim2real_calib.arrays import rms
from sim2real_calib.fit.optimise import Estimate, Progress
from sim2real_calib.rig.descend import (
    Solution,
    carried,
    descend,
    pilot,
    polish,
)
from sim2real_calib.rig.noise import MISSING
from sim2real_calib.rig.search import better
from sim2real_calib.rig.signals import Run, Signal
from sim2real_calib.rig.simulator import Simulator
from sim2real_calib.rig.stretch import Stretch
from sim2real_calib.rig.study import Study

_FIRST_ROWS = 5
_DIVERGED_SHARE, _WINDOW_S, _MOST_STARTS = 0.2, 0.5, 160
_NUDGE = 1e-7
_CHAOTIC_GROWTH = 100.0


def most_starts(model: mujoco.MjModel) -> int:
    """Return how many stretches can have their starts fitted together."""
    return int(_MOST_STARTS // (2 * max(model.nv, 1)))


def windows(study: Study, run: Run, start_s: float = 0) -> list[Stretch]:
    edges_s = np.arange(start_s, run.motion.time_s[-1], _WINDOW_S)
    pieces = (run.motion.between(edge_s, edge_s + _WINDOW_S) for edge_s in edges_s)
    return [study.starts.in_motion(run, piece) for piece in pieces if len(piece.time_s) > 3]


def with_free_starts(study: Study, best: Solution, progress: Progress) -> Solution:
    if not study.objective.aligned:
        return best
    noisy = any(_start_matters(study, stretch, best.estimate) for stretch in best.stretches)
    if not noisy and not study.misfit(best.stretches, best.estimate):
        return best
    progress("Fitting the state in which each run starts")
    most = most_starts(study.rig.model)
    stretches = [
        study.starts.in_motion(run, run.motion) if index < most else study.starts.at_rest(run)
        for index, run in enumerate(study.runs)
    ]
    parts = pilot(study, stretches)
    freed = descend(study, parts, carried(study, stretches, best.estimate))
    if parts != stretches:  # Long runs cannot afford to be rolled out for each number of a start.
        stretches = [stretch.settled(freed.estimate.values) for stretch in stretches]
        start = carried(study, stretches, best.estimate)
        freed = polish(study, Solution(stretches, start))
    return better(study, best, freed, share=1.01) if noisy else better(study, best, freed)


def _start_matters(study: Study, stretch: Stretch, estimate: Estimate) -> bool:
    """Tell whether the noise of a start that was read would outlast the first few readings."""
    modelled = vars(study.starts.as_modelled(stretch.run))
    shifted, count = replace(stretch, qpos=stretch.qpos.copy(), qvel=stretch.qvel.copy()), 0
    for signal, noise in zip(study.outputs, study.noise, strict=True):
        state = vars(shifted).get(signal.array)
        if state is not None and state[signal.index] != modelled[signal.array][signal.index]:
            state[signal.index] += noise
            count += 1
    if not count:
        return False
    before, after = (study.errors([each], estimate.values)[0] for each in (stretch, shifted))
    first = np.nanmean((before[:_FIRST_ROWS] / study.noise) ** 2)
    return bool(np.nansum(((after - before) / study.noise) ** 2) > _FIRST_ROWS * count or first > 2)


def _error_share(study: Study, solution: Solution) -> float:
    """Return the errors that are not noise, as a share of how much the outputs vary."""
    errors = np.concatenate(study.errors(solution.stretches, solution.estimate.values))
    readings = np.concatenate([run.motion.readings for run in study.runs])
    excess = np.nansum((rms(errors) / study.noise) ** 2 - 1)
    return float(np.sqrt(max(excess, 0) / (np.nansum(np.nanvar(readings, 0) / study.noise**2) + 1)))


def is_chaotic(study: Study, solution: Solution) -> bool:
    """Tell whether a rollout magnifies a small error of its start a hundredfold.

    Its cost then lies in valleys so narrow and bent that a search loses its way, and that the
    curvature says nothing about the uncertainty, even where the readings are matched.
    """
    if study.rig.jagged:  # An impact that slips by a step would pass for it.
        return False
    model, values = study.rig.model, solution.estimate.values
    simulator = study.simulator
    if not study.starts.complete:
        simulator = Simulator(study.rig, [Signal("", "qpos", index) for index in range(model.nq)])
    positions = [index for index, signal in enumerate(simulator.outputs) if signal.array == "qpos"]
    for stretch in solution.stretches:
        nudged = replace(stretch, qpos=stretch.qpos.copy())
        # Each joint by another amount, which no symmetry of the rig cancels.
        mujoco.mj_integratePos(model, nudged.qpos, np.cos(np.arange(model.nv)), _NUDGE)
        change = simulator.predict(values, nudged) - simulator.predict(values, stretch)
        if (rms(change[:, positions, 0]) > _CHAOTIC_GROWTH * _NUDGE).any():
            return True
    return False


def in_windows(study: Study, start: Estimate) -> Solution | None:
    """Multiple shooting: fit short windows, each with its own start, if any has enough readings."""
    pieces = [window for run in study.runs for window in windows(study, run)]
    pieces = pieces[:: len(pieces) * 2 * study.rig.model.nv // _MOST_STARTS + 1]
    if not pieces:
        return None
    return replace(descend(study, pieces, carried(study, pieces, start)), windowed=True)


def by_windows(study: Study, whole: Solution, progress: Progress) -> Solution:
    """Go over to windows if the rig is unstable or chaotic, or let them lead to a better fit."""
    if whole.windowed or not (study.objective.aligned and study.starts.complete):
        return whole
    if _error_share(study, whole) < _DIVERGED_SHARE and not is_chaotic(study, whole):
        return whole
    progress("Fitting short windows, because whole runs diverge")
    if (fitted := in_windows(study, Estimate.guess(study.space([])))) is None:
        return whole
    start = Solution(whole.stretches, carried(study, whole.stretches, fitted.estimate))
    # Bounces magnify errors too, but windows that start amid them fit worse than a whole run.
    if study.misfit(fitted.stretches, fitted.estimate) < MISSING and is_chaotic(study, start):
        return fitted
    whole = better(study, whole, descend(study, start.stretches, start.estimate))
    diverged = _error_share(study, whole) > max(_DIVERGED_SHARE, 10 * _error_share(study, fitted))
    return fitted if diverged else whole
