"""The topics of a run and their encoding, which is the same on the network and in a bag.

Nothing here needs ROS. docs/bags.md describes the format; released bags must open for ever, so
keys may be added, but any other change needs a new ``FORMAT``.
"""

import json
import math
import re
import struct
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from rosbags.typesys import Stores, get_typestore

from sim2real_calib.arm.so101 import JOINTS
from sim2real_calib.arrays import Floats

FORMAT = 1
NS_PER_S = 1_000_000_000

JOINT_STATE = "sensor_msgs/msg/JointState"
ARRAY = "std_msgs/msg/Float64MultiArray"
TRAJECTORY = "trajectory_msgs/msg/JointTrajectory"
CONTROLLER_STATE = "control_msgs/msg/JointTrajectoryControllerState"
JOINT_TYPES = (JOINT_STATE, ARRAY, TRAJECTORY, CONTROLLER_STATE)
DIAGNOSTIC_ARRAY = "diagnostic_msgs/msg/DiagnosticArray"
STRING = "std_msgs/msg/String"

_STAMP = struct.Struct("=iI")
_STORE: Any = get_typestore(Stores.ROS2_JAZZY)  # It builds its message classes at run time.


class Topic(NamedTuple):
    """A relative topic name with its ROS type."""

    name: str
    type: str

    @property
    def latched(self) -> bool:
        """Whether a late subscriber still gets the last message. Documents do; streams do not."""
        return self.type == STRING

    @property
    def definition(self) -> str:
        """The type's ``.msg`` text with all that it depends on, as MCAP stores it."""
        return str(_STORE.generate_msgdef(self.type, ros_version=2)[0])


COMMANDS = Topic("joint_commands", JOINT_STATE)
STATES = Topic("joint_states", JOINT_STATE)
SENT_COMMANDS = Topic("sent_commands", JOINT_STATE)
DIAGNOSTICS = Topic("diagnostics", DIAGNOSTIC_ARRAY)
DESCRIPTION = Topic("arm_description", STRING)
RUN_STATUS = Topic("run_status", STRING)
PLAN = Topic("plan", STRING)
RECORDING = Topic("recording", STRING)
CALIBRATION_READY = Topic("calibration_ready", STRING)
MJCF = Topic("calibrated_mjcf", STRING)
SUMMARY = Topic("calibration_summary", STRING)

RECORDED = (DESCRIPTION, PLAN, RUN_STATUS, STATES, SENT_COMMANDS, DIAGNOSTICS)


@dataclass
class RawTopic:
    """A topic's count of messages and, if a fit can use its type, their log times and CDR data."""

    type: str
    count: int = 0
    log_ns: list[int] = field(default_factory=list)
    messages: list[bytes] = field(default_factory=list)


@dataclass(frozen=True)
class JointSample:
    """A reading or a command in the arm's frame. Commands leave speed and duty empty."""

    stamp_ns: int
    position_rad: Floats
    speed_rad_s: Floats = field(default_factory=lambda: np.empty(0))
    duty: Floats = field(default_factory=lambda: np.empty(0))
    joints: tuple[str, ...] = JOINTS

    def encode(self) -> bytes:
        arrays = (self.position_rad, self.speed_rad_s, self.duty)
        if self.joints != JOINTS or not (fixed := _FIXED_PARTS.get(tuple(map(len, arrays)))):
            return self.serialize()
        data = fixed[0] + _STAMP.pack(*divmod(self.stamp_ns, NS_PER_S))
        for part, array in zip(fixed[1:-1], arrays, strict=False):
            data += part + np.asarray(array, float).tobytes()
        return data + fixed[-1]

    def serialize(self) -> bytes:
        """Encode any sample. For the two usual shapes, ``encode`` is several times faster."""
        message = _STORE.types[JOINT_STATE](
            _header(self.stamp_ns),
            list(self.joints),
            self.position_rad,
            self.speed_rad_s,
            self.duty,
        )
        return bytes(_STORE.serialize_cdr(message, JOINT_STATE))

    @classmethod
    def decode(cls, data: bytes) -> "JointSample":
        message = _STORE.deserialize_cdr(data, JOINT_STATE)
        stamp_ns = message.header.stamp.sec * NS_PER_S + message.header.stamp.nanosec
        return cls(
            stamp_ns, message.position, message.velocity, message.effort, tuple(message.name)
        )


@dataclass(frozen=True)
class Diagnostic:
    """One row of a DiagnosticArray. It is at level ERROR if it names a problem."""

    name: str
    values: Mapping[str, float]
    problem: str = ""


def encode_diagnostics(stamp_ns: int, rows: list[Diagnostic]) -> bytes:
    status = _STORE.types["diagnostic_msgs/msg/DiagnosticStatus"]
    pair = _STORE.types["diagnostic_msgs/msg/KeyValue"]
    statuses = [
        status(
            level=status.ERROR if row.problem else status.OK,
            name=row.name,
            message=row.problem or "OK",
            hardware_id="so101",
            values=[pair(key, f"{value:g}") for key, value in row.values.items()],
        )
        for row in rows
    ]
    message = _STORE.types[DIAGNOSTIC_ARRAY](_header(stamp_ns), statuses)
    return bytes(_STORE.serialize_cdr(message, DIAGNOSTIC_ARRAY))


def decode_diagnostics(data: bytes) -> dict[str, dict[str, str]]:
    """Return each row's values by the row's name."""
    rows = _STORE.deserialize_cdr(data, DIAGNOSTIC_ARRAY).status
    return {row.name: {pair.key: pair.value for pair in row.values} for row in rows}


def encode_text(text: str) -> bytes:
    return bytes(_STORE.serialize_cdr(_STORE.types[STRING](text), STRING))


def encode_document(document: Mapping[str, object]) -> bytes:
    """Encode a JSON object as a String message."""
    return encode_text(json.dumps(document))


def decode_document(data: bytes) -> dict[str, Any]:
    return dict(json.loads(_STORE.deserialize_cdr(data, STRING).data))


def _header(stamp_ns: int) -> object:
    stamp = _STORE.types["builtin_interfaces/msg/Time"](*divmod(stamp_ns, NS_PER_S))
    return _STORE.types["std_msgs/msg/Header"](stamp, "")


def _fixed_parts(sizes: tuple[int, ...]) -> list[bytes]:
    """Return what surrounds the stamp and the numbers of a JointState with such arrays."""
    marks = [np.full(size, index + math.pi) for index, size in enumerate(sizes)]
    data = JointSample(0, marks[0], marks[1], marks[2]).serialize()
    numbers = b"|".join(re.escape(mark.tobytes()) for mark in marks if mark.size)
    return [data[:4], *re.split(numbers, data[4 + _STAMP.size :])]


_USUAL_SIZES: list[tuple[int, ...]] = [(len(JOINTS), 0, 0), (len(JOINTS),) * 3]
_FIXED_PARTS = {sizes: _fixed_parts(sizes) for sizes in _USUAL_SIZES}
