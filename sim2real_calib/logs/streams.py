"""Picks the topics of states and commands in a bag that another program recorded."""

import re
import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from sim2real_calib.arm.so101 import JOINTS
from sim2real_calib.arrays import Ints
from sim2real_calib.errors import InputError
from sim2real_calib.logs import joint_messages as kinds
from sim2real_calib.logs.bag_files import RawTopic
from sim2real_calib.logs.joint_messages import JointMessage, decode
from sim2real_calib.logs.names import ARM_JOINTS, choose_arm, is_of_arm, split_arms, whole_arms
from sim2real_calib.logs.options import ReadOptions

_COMMAND = re.compile(r"command|cmd|goal|target|desired|action|setpoint")
_NOT_POSITIONS = re.compile(r"velocity|effort|torque")
_LEADER = re.compile(r"leader|teleop")
_UNNAMED = {6: JOINTS, 5: ARM_JOINTS, 1: JOINTS[-1:]}
_LISTED = 8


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
    def log_ns(self) -> Ints:
        return np.array(self.raw.log_ns)

    @cached_property
    def stamps_ns(self) -> Ints:
        return np.array([message.stamp_ns for message in self.messages])

    def joints(self, arm: Mapping[str, str]) -> dict[str, str]:
        """Return its names for the joints of this arm. Unnamed columns are named by number."""
        if not self.names:
            joints = _UNNAMED.get(len(self.messages[-1].positions), ())
            return {joint: str(column) for column, joint in enumerate(joints)}
        arms, (prefix,) = split_arms(self.names), split_arms(arm.values())
        return arms.get(prefix) or arms.get("", {})


def choose_streams(
    topics: Mapping[str, RawTopic], options: ReadOptions
) -> tuple[Stream, dict[str, str], list[Stream]]:
    """Return the states, the arm's joint names in them, and commands for disjoint joints."""
    streams = {n: Stream(n, raw) for n, raw in topics.items() if raw.type in kinds.JOINT_TYPES}
    if not streams:
        listed = [f"{name} ({topic.count})" for name, topic in sorted(topics.items())]
        more = f" and {len(listed) - _LISTED} more" if listed[_LISTED:] else ""
        held = (
            f"only messages on {', '.join(listed[:_LISTED])}{more}" if listed else "nor any other"
        )
        raise InputError(f"it has no joint states, {held}")
    state = _named(streams, options.state_topic) if options.state_topic else None
    state = state or _find_state(streams, options)
    arm = choose_arm(state.names, options.arm)
    commands = [_named(streams, name) for name in options.command_topics]
    commands = commands or _find_commands(streams, state, arm, options)
    driven = [joint for stream in commands for joint in stream.joints(arm)]
    if len(set(driven)) < len(driven):
        listed = [stream.name for stream in commands]
        raise InputError(f"choose its commands with --command-topic: {', '.join(listed)}")
    if missing := [joint for joint in ARM_JOINTS if joint not in driven]:
        others = [s.name for s in streams.values() if s is not state and s not in commands]
        raise InputError(
            f"it has no commands for {', '.join(missing) if driven else 'the arm'}, and positions "
            "alone do not show how a servo answers. "
            + (
                f"If one of {', '.join(others)} holds them, name it with --command-topic."
                if others
                else "Record the controller's command topic too."
            )
        )
    return state, arm, commands


def _named(streams: Mapping[str, Stream], name: str) -> Stream:
    for stream in streams.values():
        if stream.name.lstrip("/") == name.lstrip("/"):
            return stream
    raise InputError(f"it has no joint messages on {name}, only on {', '.join(streams)}")


def _find_state(streams: Mapping[str, Stream], options: ReadOptions) -> Stream:
    states = [
        stream
        for stream in streams.values()
        if stream.raw.type == kinds.JOINT_STATE and not _COMMAND.search(stream.name)
    ]
    if not states:
        raise InputError(f"none of {', '.join(streams)} looks like states. Give --state-topic.")
    states = [stream for stream in states if whole_arms(stream.names)] or states[:1]
    states = _of_arm([s for s in states if not _LEADER.search(s.name)] or states, options.arm)
    if len(states) > 1:
        names = ", ".join(stream.name for stream in states)
        raise InputError(f"choose its positions with --state-topic: {names}")
    return states[0]


def _find_commands(
    streams: Mapping[str, Stream], state: Stream, arm: Mapping[str, str], options: ReadOptions
) -> list[Stream]:
    found = [
        stream
        for stream in streams.values()
        if stream is not state
        and (
            stream.raw.type in (kinds.TRAJECTORY, kinds.CONTROLLER_STATE)
            or _COMMAND.search(stream.name)
        )
        and not _NOT_POSITIONS.search(stream.name)
        and stream.joints(arm)
    ]
    # A controller's own account of its goals beats one rebuilt from its input.
    reporting = {_namespace(s) for s in found if s.raw.type == kinds.CONTROLLER_STATE}
    found = [s for s in found if s.raw.type != kinds.TRAJECTORY or _namespace(s) not in reporting]
    beside = [stream for stream in found if stream.name.startswith(f"{_namespace(state)}/")]
    return _of_arm(beside or found, options.arm)


def _of_arm(streams: Sequence[Stream], arm: str | None) -> list[Stream]:
    return [stream for stream in streams if arm and is_of_arm(stream.name, arm)] or list(streams)


def _namespace(stream: Stream) -> str:
    return stream.name.rpartition("/")[0]
