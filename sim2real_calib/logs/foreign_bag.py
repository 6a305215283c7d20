"""Turns a bag from ``ros2 bag record``, of any SO-101 driver, into a Recording."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import permutations

import numpy as np

from sim2real_calib.arrays import Floats
from sim2real_calib.errors import InputError
from sim2real_calib.logs.bag_files import RawTopic
from sim2real_calib.logs.clocks import common_times_ns
from sim2real_calib.logs.joint_messages import TRAJECTORY
from sim2real_calib.logs.old_zero import to_mid_range
from sim2real_calib.logs.options import ReadOptions
from sim2real_calib.logs.recording import Channel, Recording
from sim2real_calib.logs.streams import Stream, choose_streams
from sim2real_calib.logs.trajectory import follow
from sim2real_calib.logs.units import to_radians

_AFTER_LAST_S = 1.0
"""After its last command the arm is still driven for a while, but it may then go limp."""
_LONGEST_WAIT_S = 60.0
_CLEARLY_CLOSER = 0.7


def read_foreign(
    name: str, topics: Mapping[str, RawTopic], options: ReadOptions, notes: Sequence[str]
) -> Recording:
    state, arm, commands = choose_streams(topics, options)
    times_ns, clock_notes = common_times_ns([state, *commands])
    origin_ns = int(times_ns[0].min())
    read_s, *sent_s = ((each - origin_ns) / 1e9 for each in times_ns)
    readings = _channels(state, read_s, arm)
    sources = " and ".join(stream.name for stream in commands)
    notes = [*notes, f"Positions are from {state.name}, commands from {sources}.", *clock_notes]
    goals: dict[str, Channel] = {}
    for stream, time_s in zip(commands, sent_s, strict=True):
        joints = {j: key for j, key in stream.joints(arm).items() if j in readings}
        if stream.raw.type == TRAJECTORY:
            # Its stamps are on the controller's clock, as those of the states are.
            wait_s = (stream.stamps_ns - state.stamps_ns[0]) / 1e9 + read_s[0] - time_s
            due = (stream.stamps_ns > 0) & (np.abs(wait_s) < _LONGEST_WAIT_S)
            goals |= _rebuilt(stream, time_s, time_s + due * wait_s, joints, readings)
            notes.append("Goals between a trajectory's points are rebuilt, and not as sent.")
        elif stream.names:
            goals |= _channels(stream, time_s, joints)
        else:
            matched = _match_columns(_channels(stream, time_s, joints), readings)
            if list(matched) != list(joints):
                notes.append(f"By their motion, {stream.name} commands {', '.join(matched)}.")
            goals |= matched
    if "gripper" in readings and "gripper" not in goals:
        notes.append("It has no commands for the gripper, which is not fitted.")
    recording = Recording(name, _while_driven(readings, goals), notes=tuple(notes))
    return to_mid_range(to_radians(recording, options))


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
    if empty := [j for j, column in zip(joints, table, strict=True) if np.isnan(column).all()]:
        raise InputError(f"{stream.name} has no positions for {', '.join(empty)}")
    return {j: Channel.of_samples(time_s, column) for j, column in zip(joints, table, strict=True)}


def _rebuilt(
    stream: Stream,
    got_s: Floats,
    start_s: Floats,
    joints: Mapping[str, str],
    readings: Mapping[str, Channel],
) -> dict[str, Channel]:
    try:
        return {
            joint: follow(key, stream.messages, got_s, start_s, readings[joint])
            for joint, key in joints.items()
        }
    except IndexError as error:
        raise InputError(f"{stream.name} has a point without a position for each joint") from error


def _match_columns(
    columns: Mapping[str, Channel], readings: Mapping[str, Channel]
) -> dict[str, Channel]:
    """Keep an array in the order of the servos, unless its columns clearly follow other joints."""
    joints, sent = list(columns), list(columns.values())
    distances = np.array(
        [
            [
                np.abs(np.interp(goal.time_s, read.time_s, read.values) - goal.values).mean()
                for read in (readings[joint] for joint in joints)
            ]
            for goal in sent
        ]
    )
    orders = np.array(list(permutations(range(len(joints)))))
    costs = distances[np.arange(len(joints)), orders].sum(axis=1)
    best = costs.argmin() if costs.min() < _CLEARLY_CLOSER * costs[0] else 0
    return {joints[index]: goal for index, goal in zip(orders[best], sent, strict=True)}


def _while_driven(
    readings: Mapping[str, Channel], goals: Mapping[str, Channel]
) -> dict[str, Channel]:
    start_s = min(goal.time_s[0] for goal in goals.values())
    end_s = max(goal.time_s[-1] for goal in goals.values()) + _AFTER_LAST_S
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
