"""Replays runs through a model whose parameters are settled: to score, show or use it."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np

from sim2real_calib.arrays import Floats
from sim2real_calib.errors import InputError
from sim2real_calib.files import PathLike
from sim2real_calib.logs.options import INFER, ReadOptions
from sim2real_calib.logs.recording import Motion, Recording
from sim2real_calib.manifest import MjcfManifest, load_manifest
from sim2real_calib.mjcf_fit.fields import choose
from sim2real_calib.mjcf_fit.model import Rig
from sim2real_calib.mjcf_fit.objective import OBJECTIVE
from sim2real_calib.mjcf_fit.problem import MjcfProblem
from sim2real_calib.mjcf_fit.signals import (
    Experiment,
    InitialStates,
    ShootingSegment,
    outputs_of,
    read_recording,
    runs_of,
    signals,
)
from sim2real_calib.mjcf_fit.simulator import LOST, Simulator, check_steps, quietly
from sim2real_calib.mjcf_fit.solver import descend, horizons, windows
from sim2real_calib.model.base import load_mjcf
from sim2real_calib.model.residual import Predicted, Residual


@dataclass(frozen=True)
class ReplayConfig:
    """Tuned on the three example rigs."""

    most_windows: int = 20  # Of one run, to score on.
    moving_start_ratio: float = 0.7  # A start in motion must lower the first misfit to this share.
    start_readings: int = 3  # At least this many place a start, and are not scored.


REPLAY = ReplayConfig()


@dataclass(frozen=True)
class Trace:
    """A segment beside a model's prediction, which counts from ``start_s`` on."""

    segment: ShootingSegment
    outputs: Floats
    start_s: float = 0.0

    @cached_property
    def rows(self) -> slice:
        return slice(int(np.searchsorted(self.segment.motion.time_s, self.start_s)), None)

    @property
    def errors(self) -> Floats:
        return (self.outputs - self.segment.motion.readings)[self.rows]

    def predicted(self, start_s: float, end_s: float) -> Predicted:
        """Return it for a residual, with only the readings between these times."""
        motion = self.segment.motion
        counted = (start_s <= motion.time_s) & (motion.time_s < end_s)
        motion = replace(motion, commands=np.nan_to_num(motion.commands))
        return Predicted(motion, self.outputs, np.where(counted[:, None], motion.readings, np.nan))


def trace(simulator: Simulator, segment: ShootingSegment, start_s: float = 0) -> Trace:
    return Trace(segment, simulator.predict({}, segment)[..., 0], start_s)


def trace_unseen(
    problem: MjcfProblem, run: Experiment, windowed: bool, start_s: float = 0
) -> list[Trace]:
    """Predict a run that was not fitted. Readings that a start is fitted to are not scored."""
    if windowed:
        every = windows(problem, run, start_s)
        some = every[:: len(every) // REPLAY.most_windows + 1]
        return [_in_motion(problem, run, window.motion) for window in some]
    resting, no_unknowns = problem.starts.at_rest(run), problem.guess([])
    end_s = _first_scored_s(resting)
    misfit = problem.misfit([resting.until(end_s)], no_unknowns)
    if misfit >= OBJECTIVE.significant_misfit:
        moving = _in_motion(problem, run, run.motion)
        moving_misfit = problem.misfit([moving.segment.until(end_s)], no_unknowns)
        if moving_misfit < REPLAY.moving_start_ratio * misfit:
            return [moving]
    return [trace(problem.simulator, resting)]


@dataclass(frozen=True)
class StoredRig:
    """A fitted model, the noise of the columns that it was fitted to, and its residual."""

    rig: Rig
    noise: Mapping[str, float]
    residual: Residual | None

    @classmethod
    def load(cls, folder: PathLike) -> Self:
        folder = Path(folder)
        if not isinstance(manifest := load_manifest(folder), MjcfManifest):
            raise InputError(f"{folder} was not fitted with --parameters")
        rig = Rig(*load_mjcf(folder / Path(manifest.model).name))
        known, what = [*signals(rig.model)], f"a column of the model in {folder}"
        noise = {choose(name, known, what): each.noise for name, each in manifest.columns.items()}
        return cls(rig, noise, Residual.load(folder))

    def read(self, log: PathLike, options: ReadOptions = INFER) -> Recording:
        return read_recording(Path(log), self.rig.model, options)

    def predict(self, recording: Recording) -> tuple[Floats, dict[str, Floats]]:
        """Return the log's times and each column, from its commands and its first readings."""
        model, known, fitted = self.rig.model, signals(self.rig.model), len(self.noise)
        noise = {**self.noise}
        noise |= {s.name: 0.0 for s in outputs_of(model, [recording]) if s.name not in noise}
        outputs = [known[name] for name in noise]
        starts = InitialStates(model, outputs, np.array([*noise.values()]))
        simulator = Simulator(self.rig, outputs)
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


def _first_scored_s(segment: ShootingSegment) -> float:
    """Return the time of the first reading that does not say how a segment starts."""
    time_s, shortest = segment.motion.time_s, next(horizons([segment]), [segment])[0]
    count = min(len(shortest.motion.time_s), len(time_s) // 2)
    return float(time_s[max(count, REPLAY.start_readings)])


def _in_motion(problem: MjcfProblem, run: Experiment, motion: Motion) -> Trace:
    """Fit a start to the first readings, and predict the others from it."""
    end_s = _first_scored_s(replace(problem.starts.as_modelled(run), motion=motion))
    first = problem.starts.in_motion(run, motion.between(motion.time_s[0], end_s))
    (settled,) = descend(problem, [first]).settled
    return trace(problem.simulator, replace(settled, motion=motion), end_s)
