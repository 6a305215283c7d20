"""Matches a log's columns to a model's actuators, joints and sensors."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import Self

import mujoco
import numpy as np

from sim2real_calib.arrays import Floats, Ints
from sim2real_calib.errors import InputError
from sim2real_calib.estimation.parameters import Parameter, Values
from sim2real_calib.logs.csv_log import read_csv
from sim2real_calib.logs.options import ReadOptions
from sim2real_calib.logs.read import read_log, reading
from sim2real_calib.logs.recording import Motion, Recording, gather_motion, split_episodes
from sim2real_calib.mjcf_fit.fields import choose, names

FEWEST_READINGS = 10
"""That a run needs, to be fitted or scored."""
_JOINT_SENSORS = {
    mujoco.mjtSensor.mjSENS_JOINTPOS: ("qpos", "jnt_qposadr"),
    mujoco.mjtSensor.mjSENS_JOINTVEL: ("qvel", "jnt_dofadr"),
}
_TEXT = (".csv", ".tsv", ".txt")


@dataclass(frozen=True)
class Signal:
    """A column that a model can take or give.

    Attributes:
        name: In lower case, as logs are read.
        array: The array of ``MjData`` that holds it.
        index: Its place there.
        sensor: The sensor that gives it, if any.
    """

    name: str
    array: str
    index: int
    sensor: int | None = None


@dataclass(frozen=True)
class Run:
    """One unbroken experiment, with a column for each of the model's controls and each output.

    Commands that were not logged are NaN. Time starts at 0, and ``logged_s`` has the log's own.
    """

    name: str
    motion: Motion
    logged_s: Floats

    def part(self, first: int, end: int) -> Self:
        """Return these rows of readings as a run. It keeps every command, for a delay to reach."""
        rows, motion = slice(first, end), self.motion
        motion = replace(motion, time_s=motion.time_s[rows], readings=motion.readings[rows])
        return replace(self, motion=_from_zero(motion), logged_s=self.logged_s[rows])


def signals(model: mujoco.MjModel) -> dict[str, Signal]:
    """Return the columns by name. A vector's end in ``_0``, ``_1``… or ``_x``, ``_y``, ``_z``."""
    found = {}
    for stem, array, places, sensor in _vectors(model):
        if stem in ("", "_cmd", "_pos", "_vel"):  # Its element has no name.
            continue
        for entry, place in enumerate(places):
            ends = [f"_{entry}", *([f"_{'xyz'[entry]}"] if entry < 3 != len(places) - 1 else [])]
            for name in (stem.lower() + end for end in (ends if len(places) > 1 else [""])):
                found[name] = Signal(name, array, place, sensor)
    return found


def _vectors(model: mujoco.MjModel) -> Iterator[tuple[str, str, range, int | None]]:
    for index, name in enumerate(names(model, "actuator")):
        first = model.actuator_ctrladr[index]
        yield f"{name}_cmd", "ctrl", range(first, first + model.actuator_ctrlnum[index]), None
    positions, speeds = [*model.jnt_qposadr, model.nq], [*model.jnt_dofadr, model.nv]
    for index, name in enumerate(names(model, "joint")):
        yield f"{name}_pos", "qpos", range(*positions[index : index + 2]), None
        yield f"{name}_vel", "qvel", range(*speeds[index : index + 2]), None
    for index, name in enumerate(names(model, "sensor")):
        array, first = "sensordata", model.sensor_adr[index]
        plain = not (model.sensor_cutoff[index] or model.sensor_interval[index, 0])
        if plain and (state := _JOINT_SENSORS.get(mujoco.mjtSensor(model.sensor_type[index]))):
            array, first = state[0], getattr(model, state[1])[model.sensor_objid[index]]
        yield name, array, range(first, first + model.sensor_dim[index]), index


def read_recording(path: Path, model: mujoco.MjModel, options: ReadOptions) -> Recording:
    """Read a table as it stands, in the model's units, and an SO-101's other formats in radians."""
    if path.suffix.lower() in _TEXT:
        with reading(path):
            return read_csv(path, also=[*signals(model)])
    return read_log(path, options)


def outputs_of(model: mujoco.MjModel, recordings: Sequence[Recording]) -> list[Signal]:
    """Return what these logs measure, between them."""
    known, outputs = signals(model), dict[str, Signal]()
    for recording in recordings:
        try:
            used = [
                known[choose(n, [*known], "a column of this model")] for n in recording.channels
            ]
        except InputError as error:
            raise InputError(f"{recording.name}: {error}") from error
        outputs |= {signal.name: signal for signal in used if signal.array != "ctrl"}
    return [*outputs.values()]


def runs_of(model: mujoco.MjModel, recording: Recording, outputs: Sequence[Signal]) -> list[Run]:
    known = signals(model)
    sent = [name for name in recording.channels if known[name].array == "ctrl"]
    columns = [index for index, signal in enumerate(outputs) if signal.name in recording.channels]
    if not (sent or columns):
        raise InputError(
            f"{recording.name} has no column of this model, such as {', '.join([*known][:3])}"
        )
    # Without readings, the commands' times are those to predict.
    logged = gather_motion(recording, sent, [outputs[index].name for index in columns] or sent)
    commands = np.full((len(logged.commands), model.nu), np.nan)
    commands[:, [known[name].index for name in sent]] = logged.commands
    readings = np.full((len(logged.readings), len(outputs)), np.nan)
    readings[:, columns] = logged.readings[:, : len(columns)]
    for quaternion in _quaternions(model, outputs):
        # Trackers flip a quaternion's sign at will, and a simulation never does.
        rows = np.flatnonzero(np.isfinite(readings[:, quaternion]).all(axis=1))
        turns = readings[np.ix_(rows, quaternion)]
        signs = np.cumprod(np.where((turns[1:] * turns[:-1]).sum(axis=1) < 0, -1, 1))
        readings[np.ix_(rows[1:], quaternion)] *= signs[:, None]
    motion = replace(logged, commands=commands, readings=readings)
    # In transit, an SO-101 lies on itself.
    if free := [segment for segment in recording.segments if segment.role != "transit"]:
        motion = motion.between(free[0].start_s, free[-1].end_s)
    parts = [part for part in split_episodes(recording, motion) if len(part.time_s) > 1]
    return [Run(recording.name, _from_zero(part), part.time_s) for part in parts]


def _quaternions(model: mujoco.MjModel, outputs: Sequence[Signal]) -> Iterator[list[int]]:
    """Yield the four columns of each orientation that is logged whole."""
    columns = {(signal.array, signal.index): column for column, signal in enumerate(outputs)}
    free, ball = (model.jnt_type == kind for kind in range(mujoco.mjtJoint.mjJNT_SLIDE.value))
    sensed = model.sensor_datatype == mujoco.mjtDataType.mjDATATYPE_QUATERNION.value
    firsts = {
        "qpos": (model.jnt_qposadr + 3 * free)[free | ball],
        "sensordata": model.sensor_adr[sensed],
    }
    for array, places in firsts.items():
        for place in places:
            if all((array, place + entry) in columns for entry in range(4)):
                yield [columns[array, place + entry] for entry in range(4)]


def _from_zero(motion: Motion) -> Motion:
    time_s, sent_s = motion.time_s - motion.time_s[0], motion.command_time_s - motion.time_s[0]
    return replace(motion, time_s=time_s, command_time_s=sent_s)


# A piece of a run, and the state from which a simulation of it starts.

_FIRST_READINGS = 8
_SIGMAS = 4.0
_UNSEEN = 0.05
"""How far off a position may be that no column shows, in metres or radians. Ten times, a speed."""


@dataclass(frozen=True, eq=False)
class ShootingSegment:
    """Readings to predict in one rollout.

    Attributes:
        model: The model, for the layout of its positions.
        run: What they are part of.
        motion: The readings.
        qpos: The positions at the first of them.
        qvel: The speeds.
        doubt: If the start is fitted too, how far each position and then each speed may be off.
    """

    model: mujoco.MjModel
    run: Run
    motion: Motion
    qpos: Floats
    qvel: Floats
    doubt: Floats | None = None

    def until(self, end_s: float) -> Self:
        if end_s > self.motion.time_s[-1]:
            return self
        end_s = max(end_s, self.motion.time_s[1] + 1e-9)
        return replace(self, motion=self.motion.between(self.motion.time_s[0], end_s))

    def settled(self, values: Values) -> Self:
        """Return it with one candidate's correction of its start written in."""
        if self.doubt is None:
            return self
        qpos, qvel = self.start(values[self.parameter.name])
        return replace(self, qpos=qpos, qvel=qvel, doubt=None)

    def start(self, errors: Floats) -> tuple[Floats, Floats]:
        """Return the positions and speeds, if they were off by these shares of their doubt."""
        assert self.doubt is not None
        qpos, (shift, change) = self.qpos.copy(), np.split(errors * self.doubt, 2)
        mujoco.mj_integratePos(self.model, qpos, shift, 1)
        return qpos, self.qvel + change

    @property
    def parameter(self) -> Parameter:
        """The error of the start, in units of ``doubt``."""
        name, size = f"start {id(self.run)} {self.motion.time_s[0]}", 2 * len(self.qvel)
        return Parameter(name, "1", np.zeros(size), -20.0, 20.0, np.zeros(size), np.full(size, 0.2))


@dataclass(frozen=True)
class Starts:
    """Reads the start of a stretch from its first readings, whose ``noise`` is known."""

    model: mujoco.MjModel
    outputs: Sequence[Signal]
    noise: Floats

    def as_modelled(self, run: Run) -> ShootingSegment:
        """Start from the model's first keyframe, or else from its default pose."""
        model = self.model
        if model.nkey:
            return ShootingSegment(
                model, run, run.motion, model.key_qpos[0].copy(), model.key_qvel[0].copy()
            )
        return ShootingSegment(model, run, run.motion, model.qpos0.copy(), np.zeros(model.nv))

    def at_rest(self, run: Run) -> ShootingSegment:
        """Start as modelled, but for what the first reading clearly contradicts."""
        stretch = self.as_modelled(run)
        state = {"qpos": stretch.qpos, "qvel": stretch.qvel}
        for signal, column, noise in zip(
            self.outputs, run.motion.readings.T, self.noise, strict=True
        ):
            first = column[np.isfinite(column)][:1]
            if signal.array not in state or not first.size:
                continue
            if abs(first.item() - state[signal.array][signal.index]) > _SIGMAS * noise:
                state[signal.array][signal.index] = first.item()
        return stretch

    def in_motion(self, run: Run, motion: Motion) -> ShootingSegment:
        """Start on a parabola through the first readings, and leave the fit to correct it."""
        stretch, nv = self.as_modelled(run), self.model.nv
        doubt = np.repeat([_UNSEEN, 10 * _UNSEEN], nv)
        for signal, column, noise in zip(self.outputs, motion.readings.T, self.noise, strict=True):
            rows = np.flatnonzero(np.isfinite(column))[:_FIRST_READINGS]
            if signal.array != "qpos" or len(rows) < 3:
                continue
            weights = np.linalg.pinv(np.vander(motion.time_s[rows] - motion.time_s[0], 3))[:0:-1]
            (position, speed), sigmas = weights @ column[rows], noise * np.hypot.reduce(weights, 1)
            stretch.qpos[signal.index] = position
            if (dof := self.dof(signal)) is not None:
                stretch.qvel[dof] = speed * (abs(speed) > 3 * sigmas[1])
                doubt[[dof, nv + dof]] = 2 * sigmas + (0, 0.3 * abs(speed))
        return replace(stretch, motion=motion, doubt=doubt)

    def dof(self, signal: Signal) -> int | None:
        """Return the degree of freedom whose position this is. A quaternion's entry has none."""
        if signal.array != "qpos":
            return None
        joint = np.searchsorted(self.model.jnt_qposadr, signal.index, side="right") - 1
        entry = signal.index - self.model.jnt_qposadr[joint]
        if entry > 2 or self.model.jnt_type[joint] == mujoco.mjtJoint.mjJNT_BALL:
            return None
        return int(self.model.jnt_dofadr[joint] + entry)

    @property
    def complete(self) -> bool:
        return shows_every_position(self.model, self.outputs)


def shows_every_position(model: mujoco.MjModel, outputs: Sequence[Signal]) -> bool:
    """Tell whether a stretch can start anywhere in readings of these outputs."""
    return len({signal.index for signal in outputs if signal.array == "qpos"}) == int(model.nq)


# Finds where a logger stalled, so that a rollout is not driven by commands that nobody knows.

_GAP_PERIODS = 5


def gap_rows(run: Run) -> Ints:
    """Return the first row after each pause in which nothing was logged, but a command changed."""
    motion, periods_s = run.motion, np.diff(run.motion.time_s)
    longest_s = _GAP_PERIODS * np.median(periods_s)
    rows = 1 + np.flatnonzero(periods_s > longest_s)
    middles_s = (motion.time_s[rows - 1] + motion.time_s[rows]) / 2
    # Commands have stamps of their own, and may have been logged while the readings were not.
    sent_s, commands = motion.command_time_s, np.nan_to_num(motion.commands)
    after = np.searchsorted(sent_s, middles_s).clip(max=len(sent_s) - 1)
    before = (after - 1).clip(min=0)
    silent = (sent_s[after] > middles_s) & (sent_s[after] - sent_s[before] > longest_s)
    return np.asarray(rows[silent & (commands[after] != commands[before]).any(axis=1)])


def split_at_gaps(runs: Sequence[Run], most_runs: int) -> list[Run]:
    """Cut the runs at their longest gaps, and leave out the pieces that are too short to fit."""
    gaps = [
        (run.motion.time_s[row] - run.motion.time_s[row - 1], index, row)
        for index, run in enumerate(runs)
        for row in gap_rows(run).tolist()
    ]
    cuts = sorted(gaps, reverse=True)[: max(most_runs - len(runs), 0)]
    pieces = []
    for index, run in enumerate(runs):
        edges = [0, *sorted(row for _, owner, row in cuts if owner == index), len(run.logged_s)]
        spans = [(first, end) for first, end in pairwise(edges) if end - first >= FEWEST_READINGS]
        pieces += [run.part(first, end) for first, end in spans] or [run]
    return pieces
