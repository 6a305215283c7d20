"""Where an uncalibrated arm may go: clear of itself, the table and the keep-in box.

``Clearance`` checks poses and paths in MuJoCo. At rest the arm touches itself, so ``Route`` adds
the one way out of that pose, and the way back into it from anywhere.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import mujoco
import numpy as np

from sim2real_calib.arm.robot import JointFrames
from sim2real_calib.arm.so101 import ELBOW, JOINTS, LIFT, PAN, ROLL, SO101
from sim2real_calib.arrays import Floats, Ints
from sim2real_calib.safety.description import ArmDescription, Workspace
from sim2real_calib.safety.preflight import RefusalError
from sim2real_calib.safety.statics import OFFSET_CASES_RAD, Statics

_ARM, _TABLE, _BOX = range(3)  # The kinds of obstacle, in the order of Margins.
_WALL_NORMALS = np.array([(1, 0, 0), (-1, 0, 0), (0, 1, 0), (0, -1, 0), (0, 0, -1)])
MORE_ROOM = (
    "Check the table height, the tool length and the calibration file. A keep-in box must leave "
    "room on both sides until pan's zero is given."
)


class Margins(NamedTuple):
    """The least distance to each kind of obstacle."""

    arm_m: float
    table_m: float
    box_m: float


@dataclass(frozen=True)
class ClearanceConfig:
    """Tuned by judgement, unless marked."""

    resolution_m: float = 0.02  # No part moves further than this between two checked poses.
    # A plan keeps further off than the guard asks, so that the guard lets it pass.
    guard_margins: Margins = Margins(0.0, 0.01, 0.01)  # noqa: RUF009
    plan_margins: Margins = Margins(0.003, 0.02, 0.025)  # noqa: RUF009
    slack_m: float = 0.004  # How much deeper than at its start a path from contact may press.
    tool_radius_m: float = 0.01
    pan_error_rad: float = np.radians(30)  # Of pan's zero, even after a full sweep.
    roll_step_rad: float = 3 * np.pi / 4  # The roll's zero is arbitrary, so it varies by this.
    # Derived from the model: how far each joint's radian can move any part of the arm.
    levers_m: tuple[float, ...] = (0.45, 0.42, 0.31, 0.17, 0.05, 0.08)
    unboxed_pan_lever_m: float = 0.1  # Without a keep-in box, only the base is in pan's way.


@dataclass(frozen=True)
class RouteConfig:
    """Tuned by judgement."""

    speed_rad_s: float = 0.8  # The peak while the arm unfolds or parks.
    shortest_leg_s: float = 0.3
    # The first move from rest opens the elbow, which lifts the gripper off the base and the table.
    first_move_rad: tuple[float, ...] = (0, 0.15, -0.6, 0, 0, 0)
    turning_room_rad: float = 0.7  # At home, pan and roll are this far inside their ranges.
    on_route_rad: float = 0.08  # A pose this near the way out counts as on it.


CLEARANCE = ClearanceConfig()
ROUTE = RouteConfig()


class Clearance:
    """The arm in its workspace. Paths are rows of goals in the arm's frame."""

    def __init__(self, arm: ArmDescription) -> None:
        workspace, margins = arm.workspace, CLEARANCE.plan_margins
        self._statics, self._frames = Statics(arm), assumed_frames(arm)
        self._model = build_scene(workspace, margins.arm_m, max(margins))
        self._data = mujoco.MjData(self._model)
        planes = self._model.geom_type == mujoco.mjtGeom.mjGEOM_PLANE
        self._geom_kinds = np.where(planes, _BOX, _ARM)
        self._geom_kinds[0] = _TABLE
        pan_matters = workspace.keep_in_m and workspace.pan_zero_rad is None
        self._pans = _possible_pans(arm) if pan_matters else [(1, 0.0)]
        self._levers_m = np.array(CLEARANCE.levers_m)
        self._levers_m[:ROLL] += workspace.tool_length_m
        if not workspace.keep_in_m:
            self._levers_m[PAN] = CLEARANCE.unboxed_pan_lever_m

    def travel_m(self, change_rad: Floats) -> Floats:
        """Return the furthest that a change of pose can take any part towards an obstacle."""
        return np.asarray(np.abs(change_rad) @ self._levers_m)

    def obstacle(self, path_rad: Floats, margins: Margins = CLEARANCE.guard_margins) -> str | None:
        """Say what the arm could hit on this path, sagging as it will, whatever its offsets."""
        goals_rad = self._evenly(path_rad)
        poses_rad = self._frames.arm_to_model(goals_rad + self._statics.sag_rad(goals_rad))
        poses_rad[..., SO101.gravity_loaded] += OFFSET_CASES_RAD[:, np.newaxis]
        # Each extreme case of the offsets is tried with another zero of the roll.
        poses_rad[1:, :, ROLL] += CLEARANCE.roll_step_rad * np.arange(len(poses_rad) - 1)[:, None]
        for sign, zero_rad in self._pans:
            turned_rad = poses_rad.reshape(-1, len(JOINTS)).copy()
            turned_rad[:, PAN] = sign * turned_rad[:, PAN] + zero_rad
            if obstacle := self._first_obstacle(turned_rad, np.array(margins)):
                return obstacle
        return None

    def obstacle_from_contact(self, path_rad: Floats) -> str | None:
        """Say what the arm would press into further than it does at the path's start.

        At rest it touches itself, its stops and perhaps the table, so no margin is to be had.
        """
        poses_rad = self._frames.arm_to_model(self._evenly(path_rad))
        # A reading beyond the stop that the joint rests on is an offset, not a deeper fold.
        for joint in LIFT, ELBOW:
            angles_rad, stops_rad = poses_rad[:, joint], self._model.jnt_range[joint]
            offset_rad = angles_rad[0].clip(*stops_rad) - angles_rad[0]
            poses_rad[:, joint] = (angles_rad + offset_rad).clip(*stops_rad)
        at_start_m = np.zeros(len(Margins._fields))
        self._collide(poses_rad[0])
        np.minimum.at(at_start_m, self._contact_kinds(), self._data.contact.dist)
        return self._first_obstacle(poses_rad, at_start_m - CLEARANCE.slack_m)

    def wall(self, path_rad: Floats) -> str | None:
        """Like ``obstacle``, but for the keep-in box alone."""
        return self.obstacle(path_rad, Margins(-np.inf, -np.inf, CLEARANCE.guard_margins.box_m))

    def _evenly(self, path_rad: Floats) -> Floats:
        """Return poses at even distances along the path, however fast or slowly it is sampled."""
        if len(path_rad) == 1:
            return path_rad
        along_m = np.concatenate([[0], np.cumsum(self.travel_m(np.diff(path_rad, axis=0)))])
        samples_m = np.linspace(0, along_m[-1], int(along_m[-1] / CLEARANCE.resolution_m) + 2)
        return np.column_stack([np.interp(samples_m, along_m, angle) for angle in path_rad.T])

    def _first_obstacle(self, poses_rad: Floats, least_m: Floats) -> str | None:
        for pose_rad in poses_rad:
            if not self._collide(pose_rad):
                continue
            kinds = self._contact_kinds()
            for contact in np.flatnonzero(self._data.contact.dist < least_m[kinds]):
                bodies = self._model.geom_bodyid[self._data.contact.geom[contact]]
                first, second = (self._model.body(body).name for body in bodies)
                what = (f"hit the {first}", "hit the table", "leave the keep-in box")
                sentence = f"the {second} could {what[kinds[contact]]}"
                return sentence.replace("moving_jaw_so101_v1", "jaw")
        return None

    def _collide(self, pose_rad: Floats) -> int:
        self._data.qpos = pose_rad
        mujoco.mj_kinematics(self._model, self._data)
        mujoco.mj_collision(self._model, self._data)
        return int(self._data.ncon)

    def _contact_kinds(self) -> Ints:
        # MuJoCo orders a pair by shape, which puts a plane first.
        return np.asarray(self._geom_kinds[self._data.contact.geom1])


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


def build_scene(workspace: Workspace, self_margin_m: float, margin_m: float) -> mujoco.MjModel:
    """Return the arm with the user's tool, table and keep-in box. The table is the first geom.

    The model reports contacts within these distances of the arm itself, and of the rest.
    """
    spec = mujoco.MjSpec.from_file(str(SO101.mjcf_path))
    if length_m := workspace.tool_length_m:
        tip = spec.site(SO101.tool_tip_site)
        tip.parent.add_geom(
            type=mujoco.mjtGeom.mjGEOM_BOX,
            size=[CLEARANCE.tool_radius_m, CLEARANCE.tool_radius_m, length_m / 2],
            pos=tip.pos - [0, 0, length_m / 2],
        )
    for geom in spec.geoms:
        geom.margin = self_margin_m / 2  # MuJoCo adds up those of a pair.
    walls = zip(_WALL_NORMALS, workspace.keep_in_m, strict=False)
    for normal, distance_m in [(np.array([0, 0, 1]), workspace.table_height_m), *walls]:
        plane = spec.worldbody.add_geom(
            type=mujoco.mjtGeom.mjGEOM_PLANE,
            size=[0, 0, 1],
            pos=np.abs(normal) * distance_m,
            margin=margin_m,
        )
        mujoco.mju_quatZ2Vec(plane.quat, normal.astype(float))
    spec.add_exclude(bodyname1="world", bodyname2="shoulder")  # It only turns in place.
    return spec.compile()


def assumed_frames(arm: ArmDescription) -> JointFrames:
    """Return the map to the model's angles, as far as it is known before a calibration."""
    offsets_rad = np.zeros(len(JOINTS))
    offsets_rad[PAN] = -arm.signs[PAN] * (arm.workspace.pan_zero_rad or 0)
    for index, joint in enumerate(SO101.joints):
        if joint.jaws_rad:
            offsets_rad[index] = joint.jaws_rad[0] + arm.servos.half_range_rad[index]
    return JointFrames(arm.signs, offsets_rad)


def _possible_pans(arm: ArmDescription) -> list[tuple[int, float]]:
    """Return signs and zeros. The zero is the middle of a sweep, which may be short on one side."""
    short_rad = np.abs(SO101.column("stops_rad")[PAN]).max() - arm.servos.half_range_rad[PAN]
    error_rad = max(CLEARANCE.pan_error_rad, short_rad)
    count = 1 + 2 * math.ceil(error_rad / CLEARANCE.pan_error_rad)
    return list(itertools.product((1, -1), np.linspace(-error_rad, error_rad, count).tolist()))


def _distance_rad(pose_rad: Floats, start_rad: Floats, end_rad: Floats) -> float:
    """Return how far a pose lies from the straight line between two others."""
    line_rad = end_rad - start_rad
    along = np.clip((pose_rad - start_rad) @ line_rad / (line_rad @ line_rad), 0, 1)
    return float(np.abs(start_rad + along * line_rad - pose_rad).max())
