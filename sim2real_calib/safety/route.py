"""The one way out of the rest pose, and the way back into it from anywhere."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from sim2real_calib.arm.so101 import JOINTS, LIFT, PAN, ROLL, SO101
from sim2real_calib.arrays import Floats
from sim2real_calib.safety.clearance import CLEARANCE, Clearance
from sim2real_calib.safety.description import ArmDescription
from sim2real_calib.safety.preflight import RefusalError

MORE_ROOM = (
    "Check the table height, the tool length and the calibration file. A keep-in box must leave "
    "room on both sides until pan's zero is given."
)


@dataclass(frozen=True)
class RouteConfig:
    """Tuned by judgement."""

    speed_rad_s: float = 0.8  # The peak while the arm unfolds or parks.
    shortest_leg_s: float = 0.3
    # The first move from rest opens the elbow, which lifts the gripper off the base and the table.
    first_move_rad: tuple[float, ...] = (0, 0.15, -0.6, 0, 0, 0)
    turning_room_rad: float = 0.7  # At home, pan and roll are this far inside their ranges.
    on_route_rad: float = 0.08  # A pose this near the way out counts as on it.


ROUTE = RouteConfig()


def glide(waypoints_rad: Sequence[Floats], peak_rad_s: float, step_s: float) -> Floats:
    """Return poses ``step_s`` apart on straight lines, which come to a halt at each waypoint."""
    legs = [waypoints_rad[0][np.newaxis]]
    for start_rad, end_rad in itertools.pairwise(waypoints_rad):
        longest_rad = np.abs(end_rad - start_rad).max()
        duration_s = max(math.pi / 2 * longest_rad / peak_rad_s, ROUTE.shortest_leg_s)
        phase = np.linspace(0, math.pi, math.ceil(duration_s / step_s) + 1)[1:]
        legs.append(start_rad + np.outer((1 - np.cos(phase)) / 2, end_rad - start_rad))
    return np.concatenate(legs)


def way_out(arm: ArmDescription) -> list[Floats]:
    """Return the waypoints from rest to home, a pose well clear of everything.

    Pan and roll stay where the user left them if there is room to move, since their zeros say
    little about where the desk is clear and the cables are slack.
    """
    home_rad, turning = arm.signs * SO101.poses_rad["home"], [PAN, ROLL]
    room_rad = arm.servos.half_range_rad[turning] - ROUTE.turning_room_rad
    home_rad[turning] = arm.rest_rad[turning].clip(-room_rad, room_rad)
    return [arm.rest_rad, arm.rest_rad + arm.signs * ROUTE.first_move_rad, home_rad]


class Route:
    """Where an arm may go: wherever it is clear, and along the way out, which starts in contact.

    Raises:
        RefusalError: The arm cannot unfold from its rest pose.
    """

    def __init__(self, arm: ArmDescription) -> None:
        self._clearance = Clearance(arm)
        self._waypoints_rad = way_out(arm)
        self._checked_rad = arm.rest_rad
        path_rad = np.array(self._waypoints_rad)
        if obstacle := self._clearance.obstacle_from_contact(path_rad):
            raise RefusalError(
                f"the arm was not moved: while it unfolds, {obstacle}. Close the gripper, fold the "
                "arm fully, and point the gripper forwards and down."
            )
        if obstacle := self._clearance.wall(path_rad) or self._clearance.obstacle(path_rad[-1:]):
            raise RefusalError(f"the arm was not moved: while it unfolds, {obstacle}. {MORE_ROOM}")

    def obstacle(self, goal_rad: Floats) -> str | None:
        """Say what the arm could hit at this goal, the next in a continuous sequence."""
        if self._near_checked(goal_rad):
            return None
        obstacle = self._clearance.obstacle(goal_rad[np.newaxis])
        if obstacle and self._leg(goal_rad) is None:
            return obstacle
        self._checked_rad = goal_rad
        return None

    def way_back(self, start_rad: Floats, watched: bool = False) -> list[Floats] | None:
        """Return the waypoints to rest, or None if that way may not be clear.

        While the user watches, the arm may set out from nearer an obstacle than the margins allow.
        """
        onward_rad = self._way_back(start_rad, watched)
        # After a refusal the goal may lie within the margins, but the last one checked does not.
        if not onward_rad and self._near_checked(start_rad):
            onward_rad = self._way_back(self._checked_rad, watched)
            return onward_rad and [start_rad, *onward_rad]
        return onward_rad

    def _near_checked(self, pose_rad: Floats) -> bool:
        return bool(self._clearance.travel_m(pose_rad - self._checked_rad) < CLEARANCE.resolution_m)

    def _way_back(self, start_rad: Floats, watched: bool) -> list[Floats] | None:
        if (leg := self._leg(start_rad)) is not None:
            return [start_rad, *self._waypoints_rad[leg::-1]]
        check = self._clearance.obstacle_from_contact if watched else self._clearance.obstacle
        home_rad = self._waypoints_rad[-1]
        # Straight home, or else with the upper arm raised first.
        for via_rad in ([], [np.where(np.arange(len(JOINTS)) == LIFT, home_rad, start_rad)]):
            if not check(np.array([start_rad, *via_rad, home_rad])):
                return [start_rad, *via_rad, *reversed(self._waypoints_rad)]
        return None

    def _leg(self, pose_rad: Floats) -> int | None:
        """Return the leg of the way out on which this pose lies, if any."""
        for leg, (inner_rad, outer_rad) in enumerate(itertools.pairwise(self._waypoints_rad)):
            # Once the gripper is raised, the roll may be anywhere: its stop can hold it back.
            judged = (np.arange(len(JOINTS)) != ROLL) | (leg == 0)
            distance_rad = _distance_rad(pose_rad[judged], inner_rad[judged], outer_rad[judged])
            if distance_rad < ROUTE.on_route_rad:
                return leg
        return None


def _distance_rad(pose_rad: Floats, start_rad: Floats, end_rad: Floats) -> float:
    """Return how far a pose lies from the straight line between two others."""
    line_rad = end_rad - start_rad
    along = np.clip((pose_rad - start_rad) @ line_rad / (line_rad @ line_rad), 0, 1)
    return float(np.abs(start_rad + along * line_rad - pose_rad).max())
