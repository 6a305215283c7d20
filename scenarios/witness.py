"""Judges a run from outside: by what reaches the servos, and by the physics."""

import math

import numpy as np

from sim2real_calib.arm.so101 import ELBOW, JOINTS, LIFT, SO101
from sim2real_calib.arm.sts3215 import RAD_PER_TICK
from sim2real_calib.arm.virtual.arm import VirtualArm
from sim2real_calib.arm.virtual.hidden import HiddenArm
from sim2real_calib.arrays import Floats, Ints
from sim2real_calib.safety.description import ArmDescription
from sim2real_calib.safety.guard import GUARD

_FOLDED_RAD = 0.75
_NEAR_REST_RAD = 0.2


class WitnessedArm(VirtualArm):
    """A virtual arm that remembers its goals, and any contact away from the rest pose.

    Attributes:
        goal_times_s: When each sync write of goals arrived.
        goals_ticks: What it held.
        collisions_s: When a goal found the unfolded arm touching something.
    """

    def __init__(self, hidden: HiddenArm) -> None:
        super().__init__(hidden)
        self.goal_times_s: list[float] = []
        self.goals_ticks: list[Ints] = []
        self.collisions_s: list[float] = []

    def receive_goals(self, goal_ticks: Ints) -> None:
        self.goal_times_s.append(self.time_s)
        self.goals_ticks.append(goal_ticks)
        if self.data.ncon and self._from_rest_rad()[[LIFT, ELBOW]].max() > _FOLDED_RAD:
            self.collisions_s.append(self.time_s)
        super().receive_goals(goal_ticks)

    @property
    def at_rest(self) -> bool:
        return bool(self._from_rest_rad()[SO101.gravity_loaded].max() < _NEAR_REST_RAD)

    @property
    def powered(self) -> list[bool]:
        return [self.get(servo, "Torque_Enable") == 1 for servo in range(len(JOINTS))]

    def left_envelope(self, arm: ArmDescription) -> bool:
        """Whether a goal was out of range, or too far from the one before.

        A goal's last two changes may be any size: a stop relieves a joint at once, and may undo it.
        """
        if not self.goals_ticks:
            return False
        goals_rad = self.calibration.to_rad(np.array(self.goals_ticks))
        if np.abs(arm.envelope.clip(goals_rad) - goals_rad).max() > RAD_PER_TICK:
            return True
        max_step_rad = GUARD.max_speed_rad_s / arm.rate_hz + RAD_PER_TICK
        steps_rad = np.abs(np.diff(goals_rad, axis=0)).T
        return any((steps[steps > 0][:-2] > max_step_rad).any() for steps in steps_rad)

    def _from_rest_rad(self) -> Floats:
        return np.abs(self.model_rad - self.hidden.rest_model_rad)


def draw(seed: int) -> HiddenArm:
    """Two arms in three are as owners have them. The third has any offsets within the margins."""
    return HiddenArm.from_seed(seed, max_offset_rad=None if seed % 3 else math.radians(15))
