"""A log in a model's terms: its columns as signals, its runs, and shooting segments of those."""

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

_JOINT_SENSORS = {
    mujoco.mjtSensor.mjSENS_JOINTPOS: ("qpos", "jnt_qposadr"),
    mujoco.mjtSensor.mjSENS_JOINTVEL: ("qvel", "jnt_dofadr"),
}
_TABLE_SUFFIXES = (".csv", ".tsv", ".txt")


@dataclass(frozen=True)
class SegmentConfig:
    """Tuned on the three example rigs."""

    fewest_readings: int = 10  # A run needs this many, to be fitted or scored.
    gap_periods: float = 5  # A pause of more than this many periods is a gap.
    contradiction_sigmas: float = 4.0  # A first reading this far from the model's pose replaces it.
    start_readings: int = 8  # A start in motion is read from this many readings,
    moving_sigmas: float = 3.0  # and a speed under this many sigmas is taken for rest.
    start_sigmas: float = 2.0  # Such a start may be off by this many of its sigmas,
    start_speed_share: float = 0.3  # and by this share of its speed.
    unseen_position: float = 0.05  # One that no column shows may be off by this, in m or rad,
    unseen_speed: float = 0.5  # and by this much in a second.


SEGMENTS = SegmentConfig()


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
class Experiment:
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


@dataclass(frozen=True, eq=False)
class ShootingSegment:
    """Readings to predict in one rollout.

    Attributes:
        model: The model, for the layout of its positions.
        run: What they are part of.
        motion: The readings.
        qpos: The positions at the first of them.
        qvel: The speeds.
        initial_state_sigma: If the start is fitted, the uncertainty of each position and speed.
    """

    model: mujoco.MjModel
    run: Experiment
    motion: Motion
    qpos: Floats
    qvel: Floats
    initial_state_sigma: Floats | None = None

    @property
    def free(self) -> bool:
        return self.initial_state_sigma is not None

    @property
    def state(self) -> dict[str, Floats]:
        return {"qpos": self.qpos, "qvel": self.qvel}

    def until(self, end_s: float) -> Self:
        if end_s > self.motion.time_s[-1]:
            return self
        end_s = max(end_s, self.motion.time_s[1] + 1e-9)
        return replace(self, motion=self.motion.between(self.motion.time_s[0], end_s))

    def settled(self, values: Values) -> Self:
        """Return it with one candidate's correction of its start written in."""
        if not self.free:
            return self
        qpos, qvel = self.start(values[self.parameter.name])
        return replace(self, qpos=qpos, qvel=qvel, initial_state_sigma=None)

    def start(self, errors: Floats) -> tuple[Floats, Floats]:
        """Return the positions and speeds, if they were off by this many of their sigmas."""
        assert self.initial_state_sigma is not None
        qpos, (shift, change) = self.qpos.copy(), np.split(errors * self.initial_state_sigma, 2)
        mujoco.mj_integratePos(self.model, qpos, shift, 1)
        return qpos, self.qvel + change

    @property
    def parameter(self) -> Parameter:
        """The error of the start, in sigmas. Its prior is near the standard normal."""
        name, size = f"start {id(self.run)} {self.motion.time_s[0]}", 2 * len(self.qvel)
        return Parameter(name, "1", np.zeros(size), -20.0, 20.0, np.zeros(size), np.full(size, 0.2))


type Segments = Sequence[ShootingSegment]


@dataclass(frozen=True)
class InitialStates:
    """Reads a segment's initial state from its first readings, whose ``noise`` is known."""

    model: mujoco.MjModel
    outputs: Sequence[Signal]
    noise: Floats

    def as_modelled(self, run: Experiment) -> ShootingSegment:
        """Start from the model's first keyframe, or else from its default pose."""
        model = self.model
        qpos = model.key_qpos[0] if model.nkey else model.qpos0
        qvel = model.key_qvel[0] if model.nkey else np.zeros(model.nv)
        return ShootingSegment(model, run, run.motion, qpos.copy(), qvel.copy())

    def at_rest(self, run: Experiment) -> ShootingSegment:
        """Start as modelled, but for what the first reading clearly contradicts."""
        segment = self.as_modelled(run)
        state, columns = segment.state, run.motion.readings.T
        for signal, column, noise in zip(self.outputs, columns, self.noise, strict=True):
            first = column[np.isfinite(column)][:1]
            if signal.array not in state or not first.size:
                continue
            modelled = state[signal.array][signal.index]
            if abs(first.item() - modelled) > SEGMENTS.contradiction_sigmas * noise:
                state[signal.array][signal.index] = first.item()
        return segment

    def in_motion(self, run: Experiment, motion: Motion) -> ShootingSegment:
        """Start on a parabola through the first readings, and leave the fit to correct it."""
        segment, nv = self.as_modelled(run), self.model.nv
        state_sigma = np.repeat([SEGMENTS.unseen_position, SEGMENTS.unseen_speed], nv)
        for signal, column, noise in zip(self.outputs, motion.readings.T, self.noise, strict=True):
            rows = np.flatnonzero(np.isfinite(column))[: SEGMENTS.start_readings]
            if signal.array != "qpos" or len(rows) < 3:
                continue
            parabola = np.linalg.pinv(np.vander(motion.time_s[rows] - motion.time_s[0], 3))
            weights = parabola[:0:-1]  # Those of its constant and its linear term.
            (position, speed), sigmas = weights @ column[rows], noise * np.hypot.reduce(weights, 1)
            segment.qpos[signal.index] = position
            if (dof := self._dof(signal)) is not None:
                segment.qvel[dof] = speed * (abs(speed) > SEGMENTS.moving_sigmas * sigmas[1])
                state_sigma[[dof, nv + dof]] = SEGMENTS.start_sigmas * sigmas
                state_sigma[nv + dof] += SEGMENTS.start_speed_share * abs(speed)
        return replace(segment, motion=motion, initial_state_sigma=state_sigma)

    def _dof(self, signal: Signal) -> int | None:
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


def signals(model: mujoco.MjModel) -> dict[str, Signal]:
    """Return the columns by name. A vector's entries end in ``_0`` or ``_x``, and so on."""
    found = {}
    for stem, array, places, sensor in _vectors(model):
        if stem in ("", "_cmd", "_pos", "_vel"):  # Its element has no name.
            continue
        for entry, place in enumerate(places):
            has_axis = entry < 3 and len(places) != 4  # A quaternion's entries are no x, y and z.
            ends = [f"_{entry}", f"_{'xyz'[entry]}"] if has_axis else [f"_{entry}"]
            for name in (stem.lower() + end for end in (ends if len(places) > 1 else [""])):
                found[name] = Signal(name, array, place, sensor)
    return found


def read_recording(path: Path, model: mujoco.MjModel, options: ReadOptions) -> Recording:
    """Read a table as it stands, in the model's units, and an SO-101's other formats in radians."""
    if path.suffix.lower() in _TABLE_SUFFIXES:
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


def runs_of(
    model: mujoco.MjModel, recording: Recording, outputs: Sequence[Signal]
) -> list[Experiment]:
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
    # In transit, an SO-101 rests on itself, which its model does not simulate.
    if free := [segment for segment in recording.segments if segment.role != "transit"]:
        motion = motion.between(free[0].start_s, free[-1].end_s)
    parts = [part for part in split_episodes(recording, motion) if len(part.time_s) > 1]
    return [Experiment(recording.name, _from_zero(part), part.time_s) for part in parts]


def shows_every_position(model: mujoco.MjModel, outputs: Sequence[Signal]) -> bool:
    """Tell whether a segment can start anywhere in readings of these outputs."""
    return len({signal.index for signal in outputs if signal.array == "qpos"}) == int(model.nq)


def gap_rows(run: Experiment) -> Ints:
    """Return the first row after each pause in which nothing was logged, but a command changed."""
    motion, periods_s = run.motion, np.diff(run.motion.time_s)
    longest_s = SEGMENTS.gap_periods * np.median(periods_s)
    rows = 1 + np.flatnonzero(periods_s > longest_s)
    middles_s = (motion.time_s[rows - 1] + motion.time_s[rows]) / 2
    # Commands have stamps of their own, and may have been logged while the readings were not.
    sent_s, commands = motion.command_time_s, np.nan_to_num(motion.commands)
    after = np.searchsorted(sent_s, middles_s).clip(max=len(sent_s) - 1)
    before = (after - 1).clip(min=0)
    silent = (sent_s[after] > middles_s) & (sent_s[after] - sent_s[before] > longest_s)
    return np.asarray(rows[silent & (commands[after] != commands[before]).any(axis=1)])


def split_at_gaps(runs: Sequence[Experiment], most_runs: int) -> list[Experiment]:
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
        spans = [
            (first, end)
            for first, end in pairwise(edges)
            if end - first >= SEGMENTS.fewest_readings
        ]
        pieces += [run.part(first, end) for first, end in spans] or [run]
    return pieces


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
