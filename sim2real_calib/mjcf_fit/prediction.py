"""Predicts a log with the model in a rig's calibration folder."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np

from sim2real_calib.arrays import Floats
from sim2real_calib.errors import InputError
from sim2real_calib.estimation.optimiser import Estimate
from sim2real_calib.files import PathLike
from sim2real_calib.logs.options import INFER, ReadOptions
from sim2real_calib.logs.recording import Motion, Recording
from sim2real_calib.mjcf_fit.model import Rig
from sim2real_calib.mjcf_fit.objective import MISSING
from sim2real_calib.mjcf_fit.problem import MjcfProblem
from sim2real_calib.mjcf_fit.signals import (
    Run,
    ShootingSegment,
    Signal,
    Starts,
    outputs_of,
    read_recording,
    runs_of,
    signals,
)
from sim2real_calib.mjcf_fit.simulator import LOST, Simulator, check_steps, quietly
from sim2real_calib.mjcf_fit.solver import descend, horizons, windows
from sim2real_calib.model.base import load_mjcf
from sim2real_calib.model.calibration import MANIFEST_NAME, read_manifest
from sim2real_calib.model.residual import Predicted, Residual

# Replays runs through a model whose parameters are settled, to score it and to show it.

_MOST_WINDOWS = 20
_CLEARLY_LOWER = 0.7
_FEWEST_FOR_START = 3


@dataclass(frozen=True)
class Trace:
    """A stretch beside a model's prediction, which counts from ``start_s`` on."""

    stretch: ShootingSegment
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


def trace(rig: Rig, outputs: Sequence[Signal], stretches: Sequence[ShootingSegment]) -> list[Trace]:
    simulator = Simulator(replace(rig, bindings=()), outputs)
    return [Trace(stretch, simulator.predict({}, stretch)[..., 0]) for stretch in stretches]


def trace_unseen(study: MjcfProblem, run: Run, windowed: bool, start_s: float = 0) -> list[Trace]:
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


def _first_moments_end_s(stretch: ShootingSegment) -> float:
    """Return the time of the first reading that does not say how a stretch starts."""
    time_s = stretch.motion.time_s
    shortest = next(horizons([stretch]), [stretch])[0]
    return float(time_s[max(min(len(shortest.motion.time_s), len(time_s) // 2), _FEWEST_FOR_START)])


def _in_motion(study: MjcfProblem, run: Run, motion: Motion) -> Trace:
    end_s = _first_moments_end_s(replace(study.starts.as_modelled(run), motion=motion))
    first = study.starts.in_motion(run, motion.between(motion.time_s[0], end_s))
    (settled,) = descend(study, [first], Estimate.guess(study.space([first]))).settled
    stretch = replace(settled, motion=motion)
    return Trace(stretch, study.simulator.predict({}, stretch)[..., 0], end_s)


@dataclass(frozen=True)
class StoredRig:
    """A fitted model, the noise of the columns that it was fitted to, and its residual."""

    rig: Rig
    noise: Mapping[str, float]
    residual: Residual | None

    @classmethod
    def load(cls, folder: PathLike) -> Self:
        folder = Path(folder)
        manifest = read_manifest(folder)
        try:
            rig = Rig(*load_mjcf(folder / Path(manifest["model"]).name))
            known = signals(rig.model)
            noise = {known[name].name: float(c["noise"]) for name, c in manifest["columns"].items()}
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            path = folder / MANIFEST_NAME
            raise InputError(f"{path} is not a whole fit with --parameters: {error}") from error
        return cls(rig, noise, Residual.load(folder))

    def read(self, log: PathLike, options: ReadOptions = INFER) -> Recording:
        return read_recording(Path(log), self.rig.model, options)

    def predict(self, recording: Recording) -> tuple[Floats, dict[str, Floats]]:
        """Return the log's times and each column, from its commands and its first readings."""
        model, known, fitted = self.rig.model, signals(self.rig.model), len(self.noise)
        noise = {**self.noise}
        noise |= {s.name: 0.0 for s in outputs_of(model, [recording]) if s.name not in noise}
        outputs = [known[name] for name in noise]
        starts, simulator = (
            Starts(model, outputs, np.array([*noise.values()])),
            Simulator(self.rig, outputs),
        )
        runs, tables = runs_of(model, recording, outputs), []
        check_steps(model, runs)
        for run in runs:
            with quietly():
                table = simulator.predict({}, starts.at_rest(run))[..., 0]
            if np.abs(table).max() >= LOST:
                raise InputError(f"the simulation of {run.name} blows up. Check its units.")
            if self.residual:
                motion = replace(run.motion, commands=np.nan_to_num(run.motion.commands))
                table[:, :fitted] = self.residual.corrected(motion, table[:, :fitted])
            tables.append(table)
        time_s = np.concatenate([run.logged_s for run in runs])
        return time_s, dict(zip(noise, np.concatenate(tables).T, strict=True))
