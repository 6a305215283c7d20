"""Decodes the positions in the ROS messages with which drivers report and command joints."""

import struct
from typing import NamedTuple

JOINT_STATE = "sensor_msgs/msg/JointState"
ARRAY = "std_msgs/msg/Float64MultiArray"
TRAJECTORY = "trajectory_msgs/msg/JointTrajectory"
CONTROLLER_STATE = "control_msgs/msg/JointTrajectoryControllerState"
JOINT_TYPES = (JOINT_STATE, ARRAY, TRAJECTORY, CONTROLLER_STATE)

_ORIGIN = 4
"""CDR aligns its fields from the end of this header."""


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


def decode(kind: str, data: bytes) -> JointMessage:
    """Read as far as the positions. What follows differs between ROS releases."""
    cursor = _Cursor(data)
    if kind == ARRAY:
        for _ in range(cursor.count()):  # The layout's dimensions.
            cursor.text(), cursor.count(), cursor.count()
        padding = cursor.count()
        return JointMessage(0, (), cursor.floats()[padding:])
    stamp_ns, _frame = cursor.time_ns(), cursor.text()
    names = tuple([cursor.text() for _ in range(cursor.count())])
    if kind != TRAJECTORY:  # A controller's state starts with its reference, the goal that it sent.
        return JointMessage(stamp_ns, names, cursor.floats())
    points = []
    for _ in range(cursor.count()):
        positions, speeds, _accelerations, _efforts = (cursor.floats() for _ in range(4))
        points.append(Point(cursor.time_ns(), positions, speeds))
    return JointMessage(stamp_ns, names, (), tuple(points))


class _Cursor:
    def __init__(self, data: bytes) -> None:
        self._data, self._at = data, _ORIGIN
        self._order = "<" if data[1:2] == b"\x01" else ">"

    def count(self) -> int:
        start = self._at + -self._at % 4
        self._at = start + 4
        return int(struct.unpack_from(self._order + "I", self._data, start)[0])

    def time_ns(self) -> int:
        return self.count() * 1_000_000_000 + self.count()

    def text(self) -> str:
        length = self.count()
        self._at += length
        return self._data[self._at - length : self._at - 1].decode()

    def floats(self) -> tuple[float, ...]:
        if not (length := self.count()):
            return ()
        start = self._at + (_ORIGIN - self._at) % 8
        self._at = start + 8 * length
        return struct.unpack_from(f"{self._order}{length}d", self._data, start)
