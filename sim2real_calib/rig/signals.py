"""Matches a log's columns to a model's actuators, joints and sensors."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import mujoco
import numpy as np

from sim2real_calib.arrays import Floats
from sim2real_calib.errors import InputError
from sim2real_calib.logs.csv_log import read_csv
from sim2real_calib.logs.motion import Motion, gather_motion, split_episodes
from sim2real_calib.logs.options import ReadOptions
from sim2real_calib.logs.read import read_log, reading
from sim2real_calib.logs.recording import Recording
from sim2real_calib.rig.fields import choose, names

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
