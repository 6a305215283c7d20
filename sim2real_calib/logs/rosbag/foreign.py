"""Turns a bag from ``ros2 bag record``, of any SO-101 driver, into a Recording."""

import re
import struct
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import permutations
from typing import NamedTuple

import numpy as np

from sim2real_calib.arm.so101 import JOINTS
from sim2real_calib.arrays import Floats, Ints
from sim2real_calib.errors import InputError
from sim2real_calib.logs import conventions
from sim2real_calib.logs.conventions import ARM_JOINTS, GRIPPER, split_arms
from sim2real_calib.logs.options import ReadOptions
from sim2real_calib.logs.recording import Channel, Recording, to_channels
from sim2real_calib.logs.rosbag import topics
from sim2real_calib.logs.rosbag.topics import RawTopic

_COMMAND = re.compile(r"command|cmd|goal|target|desired|action|setpoint")
_NOT_POSITIONS = re.compile(r"velocity|effort|torque")
_LEADER = re.compile(r"leader|teleop")
_ARRAY_JOINTS = {len(joints): joints for joints in (JOINTS, ARM_JOINTS, (GRIPPER,))}
_LISTED = 8  # A refusal names this many topics.
_CDR_HEADER_BYTES = 4  # CDR aligns its fields from the end of this.


@dataclass(frozen=True)
class ForeignBagConfig:
    """How far another program's stamps and columns are trusted. Tuned by judgement."""

    earliest_ns: int = -2_000_000  # A message stamped by the recorder's clock arrives
    latest_ns: int = 50_000_000  # between these times after its stamp.
    max_jitter_ns: int = 100_000_000  # Stamps are not used if that lag varies by more
    jitter_span: tuple[float, float] = (0.1, 0.9)  # between these quantiles,
    distinct_share: float = 0.4  # or if a smaller share of them differ.
    quickest_one_in: int = 20  # The quickest messages show two clocks' difference best.
    max_wait_s: float = 60.0  # A trajectory whose stamp is further off starts on arrival.
    after_last_s: float = 1.0  # The arm may go limp this long after its last command.
    reorder_ratio: float = 0.7  # Another order of an array's columns must cut the error to this.


FOREIGN_BAG = ForeignBagConfig()


class Point(NamedTuple):
    """A trajectory's waypoint."""

    after_ns: int
    positions: tuple[float, ...]
    speeds: tuple[float, ...]


class JointMessage(NamedTuple):
    """An array has no stamp and no names. A trajectory has points in place of positions."""

    stamp_ns: int
    names: tuple[str, ...]
    positions: tuple[float, ...]
    points: tuple[Point, ...] = ()


def read_foreign(
    name: str, found: Mapping[str, RawTopic], options: ReadOptions, notes: Sequence[str]
) -> Recording:
    """Choose the topics of states and commands, and put them on one clock, in our frame."""
    state, arm, commands = _choose_streams(found, options)
    times_ns, clock_notes = _common_times_ns([state, *commands])
    origin_ns = int(times_ns[0].min())
    read_s, *sent_s = ((each - origin_ns) / 1e9 for each in times_ns)
    readings = _channels(state, read_s, arm)
    sources = " and ".join(stream.name for stream in commands)
    notes = [*notes, f"Positions are from {state.name}, commands from {sources}.", *clock_notes]
    goals: dict[str, Channel] = {}
    for stream, time_s in zip(commands, sent_s, strict=True):
        joints = {j: key for j, key in stream.joints(arm).items() if j in readings}
        if stream.raw.type == topics.TRAJECTORY:
            # Its stamps are on the controller's clock, as those of the states are.
            wait_s = (stream.stamps_ns - state.stamps_ns[0]) / 1e9 + read_s[0] - time_s
            due = (stream.stamps_ns > 0) & (np.abs(wait_s) < FOREIGN_BAG.max_wait_s)
            for joint, key in joints.items():
                goals[joint] = _follow(stream, key, time_s, time_s + due * wait_s, readings[joint])
            notes.append("Goals between a trajectory's points are rebuilt, and not as sent.")
        elif stream.names:
            goals |= _channels(stream, time_s, joints)
        else:
            matched = _match_columns(_channels(stream, time_s, joints), readings)
            if list(matched) != list(joints):
                notes.append(f"By their motion, {stream.name} commands {', '.join(matched)}.")
            goals |= matched
    if GRIPPER in readings and GRIPPER not in goals:
        notes.append("It has no commands for the gripper, which is not fitted.")
    recording = Recording(name, _while_driven(readings, goals), notes=tuple(notes))
    return conventions.to_mid_range(conventions.to_radians(recording, options))


def decode(kind: str, data: bytes) -> JointMessage:
    """Read as far as the positions. What follows differs between ROS releases."""
    cursor = _Cursor(data)
    if kind == topics.ARRAY:
        for _ in range(cursor.count()):  # The layout's dimensions.
            cursor.text(), cursor.count(), cursor.count()
        padding = cursor.count()
        return JointMessage(0, (), cursor.floats()[padding:])
    stamp_ns, _frame = cursor.time_ns(), cursor.text()
    names = tuple([cursor.text() for _ in range(cursor.count())])
    if kind != topics.TRAJECTORY:  # A controller's state starts with the goal that it sent.
        return JointMessage(stamp_ns, names, cursor.floats())
    points = []
    for _ in range(cursor.count()):
        positions, speeds, _accelerations, _efforts = (cursor.floats() for _ in range(4))
        points.append(Point(cursor.time_ns(), positions, speeds))
    return JointMessage(stamp_ns, names, (), tuple(points))


class _Cursor:
    """Reads a CDR message's fields in turn. ``rosbags`` is slower, and cannot stop part way."""

    def __init__(self, data: bytes) -> None:
        self._data, self._at = data, _CDR_HEADER_BYTES
        self._order = "<" if data[1:2] == b"\x01" else ">"

    def count(self) -> int:
        start = self._at + -self._at % 4
        self._at = start + 4
        return int(struct.unpack_from(self._order + "I", self._data, start)[0])

    def time_ns(self) -> int:
        return self.count() * topics.NS_PER_S + self.count()

    def text(self) -> str:
        length = self.count()
        self._at += length
        return self._data[self._at - length : self._at - 1].decode()

    def floats(self) -> tuple[float, ...]:
        if not (length := self.count()):
            return ()
        start = self._at + (_CDR_HEADER_BYTES - self._at) % 8
        self._at = start + 8 * length
        return struct.unpack_from(f"{self._order}{length}d", self._data, start)


@dataclass(frozen=True, eq=False)
class Stream:
    """A topic of joint messages, decoded when first needed."""

    name: str
    raw: RawTopic

    @cached_property
    def messages(self) -> list[JointMessage]:
        try:
            return [decode(self.raw.type, data) for data in self.raw.messages]
        except (struct.error, ValueError) as error:
            raise InputError(f"{self.name} has a message that is no {self.raw.type}") from error

    @cached_property
    def names(self) -> list[str]:
        layouts = dict.fromkeys(message.names for message in self.messages)
        return list(dict.fromkeys(name for names in layouts for name in names))

    @cached_property
    def stamps_ns(self) -> Ints:
        return np.array([message.stamp_ns for message in self.messages])

    def joints(self, arm: Mapping[str, str]) -> dict[str, str]:
        """Return its names for the joints of this arm. Unnamed columns are named by number."""
        if not self.names:
            joints = _ARRAY_JOINTS.get(len(self.messages[-1].positions), ())
            return {joint: str(column) for column, joint in enumerate(joints)}
        arms, (prefix,) = split_arms(self.names), split_arms(arm.values())
        return arms.get(prefix) or arms.get("", {})


def _choose_streams(
    found: Mapping[str, RawTopic], options: ReadOptions
) -> tuple[Stream, dict[str, str], list[Stream]]:
    """Return the states, the arm's joint names in them, and commands for disjoint joints."""
    streams = {n: Stream(n, raw) for n, raw in found.items() if raw.type in topics.JOINT_TYPES}
    if not streams:
        listed = [f"{name} ({topic.count})" for name, topic in sorted(found.items())]
        more = f" and {len(listed) - _LISTED} more" if listed[_LISTED:] else ""
        held = f"only messages on {', '.join(listed[:_LISTED])}{more}"
        raise InputError(f"it has no joint states, {held if listed else 'nor any other'}")
    state = _find_state(streams, options)
    arm = conventions.choose_arm(state.names, options.arm)
    commands = [_named(streams, name) for name in options.command_topics]
    commands = commands or _find_commands(streams, state, arm, options)
    driven = [joint for stream in commands for joint in stream.joints(arm)]
    if len(set(driven)) < len(driven):
        listed = [stream.name for stream in commands]
        raise InputError(f"choose its commands with --command-topic: {', '.join(listed)}")
    if missing := [joint for joint in ARM_JOINTS if joint not in driven]:
        others = [s.name for s in streams.values() if s is not state and s not in commands]
        advice = f"If one of {', '.join(others)} holds them, name it with --command-topic."
        raise InputError(
            f"it has no commands for {', '.join(missing) if driven else 'the arm'}, and positions "
            "alone do not show how a servo answers. "
            + (advice if others else "Record the controller's command topic too.")
        )
    return state, arm, commands


def _named(streams: Mapping[str, Stream], name: str) -> Stream:
    for stream in streams.values():
        if stream.name.lstrip("/") == name.lstrip("/"):
            return stream
    raise InputError(f"it has no joint messages on {name}, only on {', '.join(streams)}")


def _find_state(streams: Mapping[str, Stream], options: ReadOptions) -> Stream:
    if options.state_topic:
        return _named(streams, options.state_topic)
    states = [
        stream
        for stream in streams.values()
        if stream.raw.type == topics.JOINT_STATE and not _COMMAND.search(stream.name)
    ]
    if not states:
        raise InputError(f"none of {', '.join(streams)} looks like states. Give --state-topic.")
    states = [stream for stream in states if conventions.whole_arms(stream.names)] or states[:1]
    states = _of_arm([s for s in states if not _LEADER.search(s.name)] or states, options.arm)
    if len(states) > 1:
        names = ", ".join(stream.name for stream in states)
        raise InputError(f"choose its positions with --state-topic: {names}")
    return states[0]


def _find_commands(
    streams: Mapping[str, Stream], state: Stream, arm: Mapping[str, str], options: ReadOptions
) -> list[Stream]:
    controller_types = (topics.TRAJECTORY, topics.CONTROLLER_STATE)
    found = [
        stream
        for stream in streams.values()
        if stream is not state
        and (stream.raw.type in controller_types or _COMMAND.search(stream.name))
        and not _NOT_POSITIONS.search(stream.name)
        and stream.joints(arm)
    ]
    # A controller's own account of its goals beats one rebuilt from its input.
    reporting = {_namespace(s) for s in found if s.raw.type == topics.CONTROLLER_STATE}
    found = [s for s in found if s.raw.type != topics.TRAJECTORY or _namespace(s) not in reporting]
    beside = [stream for stream in found if stream.name.startswith(f"{_namespace(state)}/")]
    return _of_arm(beside or found, options.arm)


def _of_arm(streams: Sequence[Stream], arm: str | None) -> list[Stream]:
    return [s for s in streams if arm and conventions.is_of_arm(s.name, arm)] or list(streams)


def _namespace(stream: Stream) -> str:
    return stream.name.rpartition("/")[0]


def _common_times_ns(streams: Sequence[Stream]) -> tuple[list[Ints], list[str]]:
    """Put the streams on one clock, with notes on those whose stamps are zero or of another."""
    config = FOREIGN_BAG
    lags_ns = {s: np.array(s.raw.log_ns) - s.stamps_ns for s in streams if _stamped(s)}
    medians_ns = [np.median(each) for each in lags_ns.values()]
    if all(stream in lags_ns for stream in streams) and np.ptp(medians_ns) < config.latest_ns:
        return [stream.stamps_ns for stream in streams], []
    times_ns, arrived, shifted = [], [], []
    for stream in streams:
        lag_ns = lags_ns.get(stream)
        if lag_ns is None or np.ptp(np.quantile(lag_ns, config.jitter_span)) > config.max_jitter_ns:
            times_ns.append(np.array(stream.raw.log_ns))
            arrived.append(stream.name)
        elif config.earliest_ns < np.median(lag_ns) < config.latest_ns:
            times_ns.append(stream.stamps_ns)
        else:
            quick_lag_ns = np.sort(lag_ns)[len(lag_ns) // config.quickest_one_in]
            times_ns.append(stream.stamps_ns + quick_lag_ns)
            shifted.append(stream.name)
    causes = {"Timed by arrival at the recorder": arrived, "Stamped by another clock": shifted}
    return times_ns, [
        f"{cause}, so the delay is less certain: {', '.join(names)}."
        for cause, names in causes.items()
        if names
    ]


def _stamped(stream: Stream) -> bool:
    """A trajectory's stamp says when to start it, and not when it was sent."""
    stamps_ns = stream.stamps_ns
    ticking = len(np.unique(stamps_ns)) > FOREIGN_BAG.distinct_share * len(stamps_ns)
    return ticking and bool(stamps_ns.all()) and stream.raw.type != topics.TRAJECTORY


def _channels(stream: Stream, time_s: Floats, joints: Mapping[str, str]) -> dict[str, Channel]:
    """Each message may have its own joints, in its own order."""
    layouts = defaultdict(list)
    for row, message in enumerate(stream.messages):
        layouts[message.names, len(message.positions)].append(row)
    table = np.full((len(joints), len(time_s)), np.nan)
    for (names, width), rows in layouts.items():
        keys = names or tuple(map(str, range(width)))
        if len(keys) == width:
            positions = np.array([stream.messages[row].positions for row in rows])
            for column, key in zip(table, joints.values(), strict=True):
                if key in keys:
                    column[rows] = positions[:, keys.index(key)]
    channels = to_channels(time_s, joints, table)
    if empty := [joint for joint in joints if joint not in channels]:
        raise InputError(f"{stream.name} has no positions for {', '.join(empty)}")
    return channels


def _follow(stream: Stream, name: str, got_s: Floats, start_s: Floats, state: Channel) -> Channel:
    """Rebuild one joint's goals as ros2_control's trajectory controller makes them.

    Each trajectory arrives at ``got_s`` and replaces the last, from where the joint is. Its points
    count from ``start_s``. The stamps of the readings stand for the controller's cycle.
    """
    pieces, ends_s = [np.empty((2, 0))], np.append(got_s[1:], np.inf)
    for message, got, start, end in zip(stream.messages, got_s, start_s, ends_s, strict=True):
        if name not in message.names or not message.points:
            continue
        index = message.names.index(name)
        if any(len(p.positions) <= index or 0 < len(p.speeds) <= index for p in message.points):
            raise InputError(f"{stream.name} has a point without a position for each joint")
        knots = [
            (start + p.after_ns / 1e9, p.positions[index], p.speeds[index] if p.speeds else np.nan)
            for p in message.points
        ]
        if not (ahead := [knot for knot in knots if knot[0] > got]):
            pieces.append(np.array([[got], [knots[-1][1]]]))
            continue
        first, last = np.searchsorted(state.time_s, (got, min(end, ahead[-1][0])))
        time_s = state.time_s[first:last]
        if ahead[-1][0] < end:
            time_s = np.append(time_s, ahead[-1][0])
        now = (got, state.values[max(first - 1, 0)], _speed(state, first - 1))
        # A first point that is due at once says where the motion starts.
        origin = knots[-len(ahead) - 1] if len(ahead) < len(knots) else now
        pieces.append(np.array([time_s, _spline(np.array([origin, *ahead]), time_s)]))
    return Channel.of_samples(*np.concatenate(pieces, axis=1))


def _speed(state: Channel, row: int) -> float:
    rows = slice(max(row - 2, 0), max(row + 1, 2))
    return float((state.values[rows][-1] - state.values[rows][0]) / np.ptp(state.time_s[rows]))


def _spline(knots: Floats, time_s: Floats) -> Floats:
    """Join rows of time, position and speed with cubics or, if they lack speeds, with lines."""
    knot_s, positions, speeds = knots.T
    if np.isnan(speeds).any() or (np.diff(knot_s) <= 0).any():
        return np.asarray(np.interp(time_s, knot_s, positions))
    left = np.searchsorted(knot_s, time_s).clip(1, len(knot_s) - 1) - 1
    length_s, rise = np.diff(knot_s)[left], np.diff(positions)[left]
    share = (time_s - knot_s[left]) / length_s
    early, late = speeds[left] * length_s - rise, speeds[left + 1] * length_s - rise
    bend = share * (1 - share) * ((1 - share) * early - share * late)
    return np.asarray(positions[left] + share * rise + bend)


def _match_columns(
    columns: Mapping[str, Channel], readings: Mapping[str, Channel]
) -> dict[str, Channel]:
    """Keep an array in the order of the servos, unless its columns clearly follow other joints."""
    joints, sent = list(columns), list(columns.values())
    distances = np.array([[_distance(goal, readings[joint]) for joint in joints] for goal in sent])
    orders = np.array(list(permutations(range(len(joints)))))
    costs = distances[np.arange(len(joints)), orders].sum(axis=1)
    best = costs.argmin() if costs.min() < FOREIGN_BAG.reorder_ratio * costs[0] else 0
    return {joints[index]: goal for index, goal in zip(orders[best], sent, strict=True)}


def _distance(goal: Channel, read: Channel) -> float:
    return float(np.abs(np.interp(goal.time_s, read.time_s, read.values) - goal.values).mean())


def _while_driven(
    readings: Mapping[str, Channel], goals: Mapping[str, Channel]
) -> dict[str, Channel]:
    start_s = min(goal.time_s[0] for goal in goals.values())
    end_s = max(goal.time_s[-1] for goal in goals.values()) + FOREIGN_BAG.after_last_s
    channels = {}
    for joint, goal in goals.items():
        read = readings[joint]
        first, last = np.searchsorted(read.time_s, (start_s, end_s), side="right")
        rows = slice(max(first - 1, 0), last)
        if len(read.time_s[rows]) < 2:
            raise InputError("its commands and its positions are not from the same time")
        channels[f"{joint}_pos"] = Channel(read.time_s[rows], read.values[rows])
        if goal.time_s[0] > start_s:  # Until its first command, a joint holds where it is.
            goal = Channel(np.r_[start_s, goal.time_s], np.r_[read.values[rows][0], goal.values])
        channels[f"{joint}_cmd"] = goal
    return channels
