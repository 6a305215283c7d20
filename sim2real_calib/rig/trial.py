"""Replays runs through a model whose parameters are settled, to score it and to show it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from sim2real_calib.arrays import Floats
from sim2real_calib.fit.optimise import Estimate
from sim2real_calib.fit.residual import Predicted
from sim2real_calib.logs.motion import Motion
from sim2real_calib.rig.descend import descend, horizons
from sim2real_calib.rig.model import Rig
from sim2real_calib.rig.noise import MISSING
from sim2real_calib.rig.shooting import windows
from sim2real_calib.rig.signals import Run, Signal
from sim2real_calib.rig.simulator import Simulator
from sim2real_calib.rig.stretch import Stretch
from sim2real_calib.rig.study import Study

_MOST_WINDOWS = 20
_CLEARLY_LOWER = 0.7
_FEWEST_FOR_START = 3


@dataclass(frozen=True)
class Trace:
    """A stretch beside a model's prediction, which counts from ``start_s`` on."""

    stretch: Stretch
    outputs: Floats
    start_s: float = 0.0

    @cached_property
    def rows(self) -> slice:
        return slice(int(np.searchsorted(self.stretch.motion.time_s, self.start_s)), None)

    @property
    def errors(self) -> Floats:
        return (self.outputs - self.stretch.motion.readings)[self.rows]

    def predicted(self, start_s: float, end_s: float) -> Predicted:
        """Return it for a residual, with only the readings between these times."""
        motion = self.stretch.motion
        counted = (start_s <= motion.time_s) & (motion.time_s < end_s)
        motion = replace(motion, commands=np.nan_to_num(motion.commands))
        return Predicted(motion, self.outputs, np.where(counted[:, None], motion.readings, np.nan))


def trace(rig: Rig, outputs: Sequence[Signal], stretches: Sequence[Stretch]) -> list[Trace]:
    simulator = Simulator(replace(rig, bindings=()), outputs)
    return [Trace(stretch, simulator.predict({}, stretch)[..., 0]) for stretch in stretches]


def trace_unseen(study: Study, run: Run, windowed: bool, start_s: float = 0) -> list[Trace]:
    """Predict a run that was not fitted. Readings that a start is fitted to are not scored."""
    if windowed:
        pieces = [window.motion for window in windows(study, run, start_s)]
        return [
            _in_motion(study, run, each) for each in pieces[:: len(pieces) // _MOST_WINDOWS + 1]
        ]
    resting, none = study.starts.at_rest(run), Estimate.guess(study.space([]))
    end_s = _first_moments_end_s(resting)
    if (misfit := study.misfit([resting.until(end_s)], none)) >= MISSING:
        moving = _in_motion(study, run, run.motion)
        if study.misfit([moving.stretch.until(end_s)], none) < _CLEARLY_LOWER * misfit:
            return [moving]
    return [Trace(resting, study.simulator.predict({}, resting)[..., 0])]


def _first_moments_end_s(stretch: Stretch) -> float:
    """Return the time of the first reading that does not say how a stretch starts."""
    time_s = stretch.motion.time_s
    shortest = next(horizons([stretch]), [stretch])[0]
    return float(time_s[max(min(len(shortest.motion.time_s), len(time_s) // 2), _FEWEST_FOR_START)])


def _in_motion(study: Study, run: Run, motion: Motion) -> Trace:
    end_s = _first_moments_end_s(replace(study.starts.as_modelled(run), motion=motion))
    first = study.starts.in_motion(run, motion.between(motion.time_s[0], end_s))
    (settled,) = descend(study, [first], Estimate.guess(study.space([first]))).settled
    stretch = replace(settled, motion=motion)
    return Trace(stretch, study.simulator.predict({}, stretch)[..., 0], end_s)
