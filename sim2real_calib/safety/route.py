"""The one way out of the rest pose, and the way back into it from anywhere."""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from sim2real_calib.arrays import Floats
from sim2real_calib.safety.clearance import Clearance
from sim2real_calib.safety.description import ArmDescription

GENTLE_RAD_S = 0.8

_RAISE_RAD = np.array([0, 0.15, -0.6, 0, 0, 0])
"""Opening the elbow first lifts the gripper off the base and the table."""
_HOME_RAD = np.array([0, -0.45, -0.15, 0.1, 0, 0])
_TURNING = [0, 4]  # Pan and roll.
_TURNING_ROOM_RAD = 0.7
_ON_ROUTE_RAD = 0.08


def glide(waypoints_rad: Sequence[Floats], peak_rad_s: float, step_s: float) -> Floats:
    """Return poses ``step_s`` apart on straight lines, which come to a halt at each waypoint."""
    legs = [waypoints_rad[0][np.newaxis]]
    for start_rad, end_rad in itertools.pairwise(waypoints_rad):
        duration_s = max(math.pi / 2 * np.abs(end_rad - start_rad).max() / peak_rad_s, 0.3)
        phase = np.linspace(0, math.pi, math.ceil(duration_s / step_s) + 1)[1:]
        legs.append(start_rad + np.outer((1 - np.cos(phase)) / 2, end_rad - start_rad))
    return np.concatenate(legs)


def way_out(arm: ArmDescription) -> list[Floats]:
    """Return the waypoints from rest to home, a pose well clear of everything.

    Pan and roll stay where the user left them if there is room to move, since their zeros say
    little about where the desk is clear and the cables are slack.
    """
    home_rad = arm.signs * _HOME_RAD
    room_rad = arm.calibration.half_range_rad[_TURNING] - _TURNING_ROOM_RAD
    home_rad[_TURNING] = arm.rest_rad[_TURNING].clip(-room_rad, room_rad)
    return [arm.rest_rad, arm.rest_rad + arm.signs * _RAISE_RAD, home_rad]


def way_back(arm: ArmDescription, clearance: Clearance, start_rad: Floats) -> list[Floats] | None:
    """Return the waypoints from ``start_rad`` to rest, or None if that way may not be clear."""
    route = way_out(arm)
    for leg, (inner_rad, outer_rad) in enumerate(itertools.pairwise(route)):
        if _distance_rad(start_rad, inner_rad, outer_rad) < _ON_ROUTE_RAD:
            return [start_rad, *route[leg::-1]]
    if clearance.obstacle(np.array([start_rad, route[-1]])):
        return None
    return [start_rad, *reversed(route)]


def _distance_rad(pose_rad: Floats, start_rad: Floats, end_rad: Floats) -> float:
    """Return how far a pose lies from the straight line between two others."""
    line_rad = end_rad - start_rad
    along = np.clip((pose_rad - start_rad) @ line_rad / (line_rad @ line_rad), 0, 1)
    return float(np.abs(start_rad + along * line_rad - pose_rad).max())
