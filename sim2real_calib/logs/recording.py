"""A log in memory: the ``Recording`` that every reader returns, and its ``Motion`` as arrays."""

import hashlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import compress, pairwise
from typing import Literal, Self

import numpy as np
from numpy.typing import ArrayLike

from sim2real_calib.arm.robot import Robot
from sim2real_calib.arm.so101 import SO101
from sim2real_calib.arrays import Floats
from sim2real_calib.errors import InputError

type Registers = Mapping[str, Mapping[str, int]]
"""Raw servo registers by joint, under LeRobot's register names."""
type Role = Literal["transit", "fit", "repeat", "held_out"]


@dataclass(frozen=True)
class LogLimits:
    """Beyond these, a log's values are in other units. Tuned by judgement, unless marked."""

    max_duration_h: int = 24
    max_period_s: float = 0.25
    max_fps: int = 1000
    max_angle_rad: float = 6.3  # Derived: a whole turn, rounded up.


LOG_LIMITS = LogLimits()


@dataclass(frozen=True)
class Channel:
    """One signal with its own stamps, which rise strictly."""

    time_s: Floats
    values: Floats

    @classmethod
    def of_samples(cls, time_s: Floats, values: Floats) -> Self:
        """Sort samples, drop those that are not numbers, and keep the last of equal stamps."""
        if not (taken := np.isfinite(values) & np.isfinite(time_s)).any():
            raise InputError("one of its joints has no values")
        if taken.all() and (np.diff(time_s) > 0).all():
            return cls(time_s, values)
        stamps_s, last = np.unique(time_s[taken][::-1], return_index=True)
        return cls(stamps_s, values[taken][::-1][last])


@dataclass(frozen=True)
class Segment:
    """A named stretch of a plan, on the recording's clock.

    The fit uses ``fit`` and ``repeat`` segments, and only scores on ``held_out`` ones. All the
    ``repeat`` segments send the same commands. ``transit`` leaves or enters the rest pose, where
    the arm touches itself.
    """

    name: str
    start_s: float
    end_s: float
    role: Role

    @property
    def family(self) -> str:
        """The kind of motion. The bag format names a segment ``family`` or ``family: detail``."""
        return self.name.partition(":")[0]


@dataclass(frozen=True)
class Recording:
    """Named channels on one clock, in the arm's own frame, with what is known of the arm.

    Attributes:
        name: What the report calls this log.
        channels: ``<joint>_cmd``, each value held until the next, and ``<joint>_pos``, in radians.
            Zero is the middle of the joint's LeRobot range.
        segments: The plan, where the log has one.
        registers: The servos' settings, where they were logged.
        supply_v: The median supply voltage, where it was logged.
        notes: What a reader of the report should know about this log, such as why it ended early.
        episodes: Where each of a data set's episodes starts, by its number. Gaps lie between them.
        nominal_fps: The frame rate from which the stamps were made up, if they were not measured.
        units: A sentence for people: those in which the log was written, and how that is known.
        half_ranges_rad: How far joints travel from their zero, where the log's units show it.
        assumed_ranges: The joints among those whose range was only assumed to be a usual one.
        zero_at_half_turn: Whether zero is tick 2048 instead, for want of the joints' ranges.
        robot: What it is a log of.
    """

    name: str
    channels: Mapping[str, Channel]
    segments: tuple[Segment, ...] = ()
    registers: Registers = field(default_factory=dict)
    supply_v: float | None = None
    notes: tuple[str, ...] = ()
    episodes: Mapping[int, float] = field(default_factory=dict)
    nominal_fps: float | None = None
    units: str = "radians"
    half_ranges_rad: Mapping[str, float] = field(default_factory=dict)
    assumed_ranges: tuple[str, ...] = ()
    zero_at_half_turn: bool = False
    robot: Robot = SO101

    @classmethod
    def from_arrays(
        cls,
        time_s: ArrayLike,
        commands_rad: ArrayLike,
        positions_rad: ArrayLike,
        *,
        name: str = "arrays",
        robot: Robot = SO101,
    ) -> Self:
        """Make a log of rows that each hold a reading, and the command that was sent then.

        Both tables have a column for each of the robot's joints, in their order, but a gripper's
        may be left out. NaN is a sample that was not taken.
        """
        channels: dict[str, Channel] = {}
        try:
            stamps_s = np.array(time_s, dtype=float)
            if stamps_s.ndim != 1 or (np.diff(stamps_s) < 0).any():
                raise ValueError("time_s must be one rising series")
            for kind, rows in (("cmd", commands_rad), ("pos", positions_rad)):
                table = np.array(rows, dtype=float)
                names = [f"{joint}_{kind}" for joint in _joints_of(table, len(stamps_s), robot)]
                channels |= to_channels(stamps_s, names, table.T)
        except (TypeError, ValueError) as error:
            raise InputError(f"cannot make the log '{name}': {error}") from error
        return cls(name, channels, robot=robot)

    def with_notes(self, *notes: str) -> Self:
        return replace(self, notes=(*self.notes, *notes))


@dataclass(frozen=True)
class Motion:
    """Commands and readings on one clock, with a column for each joint."""

    command_time_s: Floats  # When each row of commands was sent. It holds until the next.
    commands: Floats
    time_s: Floats  # When each row of readings was taken.
    readings: Floats  # NaN where one is missing.

    @property
    def duration_s(self) -> float:
        return float(self.time_s[-1] - self.time_s[0])

    def between(self, start_s: float, end_s: float) -> Self:
        """Return the readings from ``start_s`` to before ``end_s``, with their commands."""
        read = slice(*np.searchsorted(self.time_s, (start_s, end_s)))
        first, last = np.searchsorted(self.command_time_s, (start_s, end_s), side="right")
        sent = slice(max(first - 1, 0), max(last, 1))
        return type(self)(
            self.command_time_s[sent], self.commands[sent], self.time_s[read], self.readings[read]
        )

    def mapped(self, convert: Callable[[Floats], Floats]) -> Self:
        """Return the motion in another frame, such as with ``JointFrames.arm_to_model``."""
        return replace(self, commands=convert(self.commands), readings=convert(self.readings))

    def steps_s(self, step_s: float) -> Floats:
        """Return the start of each simulation step that it takes to pass the last reading."""
        return float(self.time_s[0]) + step_s * np.arange(int(self.duration_s / step_s) + 1.0)

    def commands_at(self, time_s: Floats) -> Floats:
        # The nanosecond keeps rounding from moving a command that lies on a step to the next one.
        rows = np.searchsorted(self.command_time_s, time_s + 1e-9, side="right") - 1
        return self.commands[np.maximum(rows, 0)]

    def mean_commands(self, step_s: float) -> Floats:
        """Return the mean command over each step, so that long steps do not round the stamps."""
        steps_s = self.steps_s(step_s)
        return self.commands_over(np.append(steps_s, steps_s[-1] + step_s))

    def commands_over(self, edges_s: Floats) -> Floats:
        """Return the mean command between each two of these times."""
        knots_s = np.union1d(edges_s[[0, -1]], self.command_time_s)
        held = self.commands_at(knots_s[:-1]) * np.diff(knots_s)[:, None]
        areas = np.pad(np.cumsum(held, axis=0), ((1, 0), (0, 0)))
        return np.diff(interpolate(edges_s, knots_s, areas), axis=0) / np.diff(edges_s)[:, None]

    def readings_at(self, time_s: Floats) -> Floats:
        """Interpolate the readings. A joint that has none is taken to be at its command."""
        columns = self.commands_at(time_s)
        for index, values in enumerate(self.readings.T):
            if (taken := ~np.isnan(values)).any():
                columns[:, index] = np.interp(time_s, self.time_s[taken], values[taken])
        return columns


def to_channels(
    time_s: Floats, names: Iterable[str], columns: Iterable[Floats]
) -> dict[str, Channel]:
    """Return a channel for each column that has any values."""
    named = zip(names, columns, strict=True)
    return {name: Channel.of_samples(time_s, x) for name, x in named if np.isfinite(x).any()}


def arm_motion(recording: Recording) -> Motion:
    """Return a robot's motion, in its own frame. A gripper that was not logged stays at zero."""
    robot = recording.robot
    pairs = [joint_channels(recording, joint) for joint in robot.joint_names]
    logged = robot.is_arm | [recording.channels.keys() >= set(pair) for pair in pairs]
    needed = [name for pair in compress(pairs, logged) for name in pair]
    if missing := [name for name in needed if name not in recording.channels]:
        raise InputError(
            f"{recording.name} has no values for {', '.join(missing)}. "
            f"It holds {', '.join(recording.channels) or 'nothing but time'}."
        )
    for name in needed:
        if (peak := np.abs(recording.channels[name].values).max()) > LOG_LIMITS.max_angle_rad:
            raise InputError(
                f"{recording.name}: {name} reaches {peak:.4g} rad, which no joint can. "
                "Convert commands and positions to radians."
            )
    motion = gather_motion(recording, needed[::2], needed[1::2])
    if logged.all():
        return motion
    commands = np.zeros((len(motion.commands), len(logged)))
    readings = np.full((len(motion.readings), len(logged)), np.nan)
    commands[:, logged], readings[:, logged] = motion.commands, motion.readings
    return replace(motion, commands=commands, readings=readings)


def joint_channels(recording: Recording, joint: str) -> tuple[str, str]:
    """Name a joint's commands and readings in this log. A table's header is read in lower case."""
    held = {name.lower(): name for name in recording.channels}
    sent, read = (
        name if name in recording.channels else held.get(name.lower(), name)
        for name in (f"{joint}_cmd", f"{joint}_pos")
    )
    return sent, read


def gather_motion(recording: Recording, sent: Sequence[str], read: Sequence[str]) -> Motion:
    """Put the channels of these names side by side, as commands and as readings."""
    inputs, outputs = ([recording.channels[name] for name in names] for names in (sent, read))
    time_s = _stamps_s(outputs)
    command_time_s = _stamps_s(inputs) if inputs else time_s[:1]
    if len(time_s) == 1:  # A replay needs no more than the first position.
        time_s = np.union1d(time_s, command_time_s[command_time_s > time_s[0]])
    _check_clock(recording, time_s)
    commands = np.zeros((len(command_time_s), len(inputs)))
    for index, channel in enumerate(inputs):
        rows = np.searchsorted(channel.time_s, command_time_s, side="right") - 1
        commands[:, index] = channel.values[np.maximum(rows, 0)]
    readings = np.full((len(time_s), len(outputs)), np.nan)
    for index, channel in enumerate(outputs):
        readings[np.searchsorted(time_s, channel.time_s), index] = channel.values
    return Motion(command_time_s, commands, time_s, readings)


def split_episodes(recording: Recording, motion: Motion) -> list[Motion]:
    """Return each episode of a data set, or else the whole motion."""
    if not recording.episodes:
        return [motion]
    parts = (motion.between(*span) for span in pairwise([*recording.episodes.values(), np.inf]))
    return [part for part in parts if len(part.time_s)]


def digest(recording: Recording) -> str:
    """Hash the stamps and values as read, which a change of format or a move leaves alone."""
    hashed = hashlib.sha256()
    for _, channel in sorted(recording.channels.items()):
        hashed.update(channel.time_s.tobytes() + channel.values.tobytes())
    return hashed.hexdigest()


def interpolate(time_s: Floats, known_s: Floats, columns: Floats) -> Floats:
    return np.column_stack([np.interp(time_s, known_s, column) for column in columns.T])


def moving_average(columns: Floats, width: int) -> Floats:
    padded = np.pad(columns, ((width // 2 + 1, (width - 1) // 2), (0, 0)), mode="edge")
    sums = np.cumsum(padded, axis=0)
    return (sums[width:] - sums[:-width]) / width


def _joints_of(table: Floats, count: int, robot: Robot) -> Sequence[str]:
    for joints in (robot.joint_names, robot.names_of(robot.is_arm)):
        if table.shape == (count, len(joints)):
            return joints
    raise ValueError(
        f"a table has the shape {table.shape}, but needs {count} rows, one for each time, and a "
        f"column for each of {', '.join(robot.joint_names)}"
    )


def _stamps_s(channels: Sequence[Channel]) -> Floats:
    if all(channel.time_s is channels[0].time_s for channel in channels):
        return channels[0].time_s
    return np.unique(np.concatenate([channel.time_s for channel in channels]))


def _check_clock(recording: Recording, time_s: Floats) -> None:
    name, limits = recording.name, LOG_LIMITS
    if len(time_s) < 2:
        raise InputError(f"{name} has only one time stamp")
    if (period_s := np.median(np.diff(time_s))) > limits.max_period_s:
        raise InputError(
            f"{name} has a reading every {period_s:.4g} s. Time must be in seconds, "
            f"with at least {1 / limits.max_period_s:.0f} readings a second."
        )
    if time_s[-1] - time_s[0] > 3600 * limits.max_duration_h and not recording.episodes:
        raise InputError(f"{name} spans more than {limits.max_duration_h} hours. Split it.")
