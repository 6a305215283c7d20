"""What a robot is to this package: a chain of STS3215 servos, and a MuJoCo model of it."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np

from sim2real_calib.arrays import Bools, Floats
from sim2real_calib.errors import InputError

MAX_JOINTS = 16
"""The compiled servo model gives each joint one lane of a vector (model/lanes.py)."""


@dataclass(frozen=True)
class Joint:
    """One servo and the hinge that it turns.

    Attributes:
        name: Its name in the logs and in the model.
        gravity_loaded: Whether gravity's torque changes with its angle, so that motion shows its
            sign and its offset.
        stops_rad: The model's angles at its two mechanical stops. By default, the model's range.
        full_sweep_rad: The widest range that a LeRobot calibration of it finds.
        sweep_optional: Whether LeRobot may store a whole turn in place of sweeping it.
        zero_error_rad: How far the middle of a full sweep may be from the model's zero. It matters
            only where gravity does not show the offset.
        jaws_rad: For a gripper, the model's angles when it is closed and wide open.
    """

    name: str
    gravity_loaded: bool = False
    stops_rad: tuple[float, float] | None = None
    full_sweep_rad: float = math.tau
    sweep_optional: bool = False
    zero_error_rad: float = math.pi
    jaws_rad: tuple[float, float] | None = None

    def __post_init__(self) -> None:
        for name in "stops_rad", "jaws_rad":  # A list would make the robot unhashable.
            if (pair_rad := getattr(self, name)) is not None:
                object.__setattr__(self, name, tuple(pair_rad))


@dataclass(frozen=True)
class Robot:
    """The description of a robot. ``arm.so101.SO101`` is the one that every command assumes.

    Example:
        >>> hinge = Joint("hinge", gravity_loaded=True)
        >>> pendulum = Robot("pendulum", (hinge,), Path("pendulum.xml"), tool_tip_site="weight")

    Attributes:
        name: What reports call it.
        joints: From the base outwards, in the order of the model's joints and actuators.
        mjcf_path: Its uncalibrated model. A calibration folder's model has the same file name.
        tool_tip_site: The model's site at which a payload sits and errors are measured.
        poses_rad: Named poses for plans to visit, in the model's frame.
        alignment_poses_rad: Poses that a person can set by eye, which show signs and offsets. None
            is a gripper that is wide open, at any angle.

    Raises:
        InputError: The description is impossible.
    """

    name: str
    joints: tuple[Joint, ...]
    mjcf_path: Path
    tool_tip_site: str
    poses_rad: Mapping[str, tuple[float, ...]] = field(default_factory=dict, hash=False)
    alignment_poses_rad: tuple[tuple[float | None, ...], ...] = ()

    def __post_init__(self) -> None:
        # A user may well give lists, and a string for the path.
        object.__setattr__(self, "joints", tuple(self.joints))
        object.__setattr__(self, "mjcf_path", Path(self.mjcf_path))
        object.__setattr__(self, "alignment_poses_rad", tuple(map(tuple, self.alignment_poses_rad)))
        names, poses_rad = self.joint_names, [*self.poses_rad.values(), *self.alignment_poses_rad]
        if not 1 <= len(names) <= MAX_JOINTS:
            raise InputError(f"{self.name} must have 1 to {MAX_JOINTS} joints, not {len(names)}")
        if self.is_gripper.sum() > 1 or self.is_gripper.all():
            raise InputError(f"{self.name} may have one gripper, and needs another joint beside it")
        if any(len(pose_rad) != len(names) for pose_rad in poses_rad):
            raise InputError(f"each pose of {self.name} must have one angle for each joint")
        for joint in self.joints:
            if names.count(joint.name) > 1:
                raise InputError(f"{self.name} has more than one joint named {joint.name}")
            if joint.stops_rad and not joint.stops_rad[0] < joint.stops_rad[1]:
                raise InputError(f"the stops of {joint.name} must be given lower one first")

    @cached_property
    def joint_names(self) -> tuple[str, ...]:
        return tuple(joint.name for joint in self.joints)

    @cached_property
    def is_gripper(self) -> Bools:
        return np.array([joint.jaws_rad is not None for joint in self.joints])

    @cached_property
    def is_arm(self) -> Bools:
        """Which joints move the tool tip: all but a gripper."""
        return ~self.is_gripper

    @cached_property
    def gravity_loaded(self) -> list[int]:
        """The indices of the joints on which gravity's torque changes."""
        return [index for index, joint in enumerate(self.joints) if joint.gravity_loaded]

    @cached_property
    def tool_joint(self) -> int:
        """The index of the last joint that moves the tool tip."""
        return int(np.flatnonzero(self.is_arm)[-1])

    @cached_property
    def gripper(self) -> int | None:
        """The gripper's index, if there is one."""
        return int(self.is_gripper.argmax()) if self.is_gripper.any() else None

    def column(self, attribute: str) -> Floats:
        """Return an attribute of every joint, with a row for each."""
        return np.array([getattr(joint, attribute) for joint in self.joints])

    def names_of(self, chosen: Bools) -> list[str]:
        return [name for name, wanted in zip(self.joint_names, chosen, strict=True) if wanted]


@dataclass(frozen=True)
class JointFrames:
    """The map between the angles that an arm reports and its model's.

    Model angle = sign × reported angle + offset. Arrays have the joints on their last axis.
    """

    signs: Floats
    offsets_rad: Floats

    def arm_to_model(self, arm_rad: Floats) -> Floats:
        return self.signs * arm_rad + self.offsets_rad

    def model_to_arm(self, model_rad: Floats) -> Floats:
        return self.signs * (model_rad - self.offsets_rad)
