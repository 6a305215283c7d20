"""What the bridge needs of whatever moves an arm: joint angles, and health where there is any.

Angles are in the arm's frame, and arrays hold one value for each joint.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from sim2real_calib.arrays import Floats, Ints
from sim2real_calib.errors import CalibError

SLOWEST_RAD_S = 1.5
"""Every joint must be able to move this fast. Derived: half of a loaded servo's speed on 5 V."""


class DriverError(CalibError):
    """A transfer failed. ``silent_joints`` names the servos that then failed a direct read."""

    def __init__(self, message: str, silent_joints: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.silent_joints = tuple(silent_joints)


class ServoAlarm(NamedTuple):
    """A fault that a servo reports of itself."""

    code: int  # In the driver's own numbering.
    name: str
    strained: bool  # Whether the servo may be pressing on something.


class Health(NamedTuple):
    """What the servos report of their condition. Single values can be far off."""

    voltage_v: Floats
    temperature_c: Floats | Ints
    alarms: Mapping[int, ServoAlarm]  # By the index of the joint, for those that have one.


class Reading(NamedTuple):
    """One sample of every joint. A check is left out if the driver cannot give what it needs."""

    position_rad: Floats
    speed_rad_s: Floats | None = None
    duty: Floats | None = None  # From -1 to 1, and positive towards larger angles.
    health: Health | None = None


@dataclass(frozen=True)
class ServoProperties:
    """How an arm's joints behave while they are driven.

    Attributes:
        half_range_rad: Each joint travels from minus this angle to plus this angle.
        roll_was_swept: Whether the roll's range ends at its stops, rather than being a whole turn.
        duty_per_rad: The drive with which each servo answers an error.
        overload_duty: The drive at which each servo gives up, or can give no more.
        acceleration_rad_s2: The limit of each servo's motion profile.
        held_goal_rad: The goal that each servo already holds, or NaN.
        torque_limits: For each servo, a sentence on the settings that limit its torque.
        identity: Text that tells this arm from others, on whichever port it is.
        settings: The driver's own description of the arm, which the bag stores as it is.
    """

    half_range_rad: Floats
    roll_was_swept: bool
    duty_per_rad: Floats
    overload_duty: Floats
    acceleration_rad_s2: Floats
    held_goal_rad: Floats
    torque_limits: tuple[str, ...]
    identity: str
    settings: Mapping[str, Any]


class Inspection(NamedTuple):
    """An arm as its driver found it."""

    servos: ServoProperties
    position_rad: Floats
    supply_v: float  # Measured, or else the nominal one.
    problems: tuple[str, ...] = ()  # Why it must not move, each with its cure.
    notes: tuple[str, ...] = ()  # Findings that do not forbid a run.


class Driver(Protocol):
    """Reads and moves an arm. Every call may raise ``DriverError``."""

    def inspect(self, to_park: bool) -> Inspection:
        """Describe and check the arm, and write nothing. One that is only to park may be warm."""

    def read(self) -> Reading:
        """Read all joints once, without retrying."""

    def take_hold(self, goal_rad: Floats) -> Floats:
        """Send the first goals and turn the torque on. Return the goals as they were sent."""

    def write_goals(self, goal_rad: Floats) -> Floats:
        """Send the next goals. Return them as they were sent, which may be rounded."""

    def release(self) -> None:
        """Turn the torque off."""
