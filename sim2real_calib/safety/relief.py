"""Ends a joint's pushing without dropping what it carries."""

from collections.abc import Iterable

import numpy as np

from sim2real_calib.arrays import Floats
from sim2real_calib.safety.loads import Loads

_SINKING_RAD = 0.03
_CARRYING_SHARE = 0.5  # Of the overload duty. Nearer to it, the firmware soon lets go of the joint.


class Relief:
    """Moves the goals of blocked joints. The others keep theirs: the error carries their weight.

    Attributes:
        joints: Those that have been relieved.
    """

    def __init__(self, loads: Loads) -> None:
        self.joints: set[int] = set()
        self._loads = loads
        self._lifted_at_rad: dict[int, tuple[float, float]] = {}  # The position and the goal.

    def relieve(self, joints: Iterable[int], goal_rad: Floats, position_rad: Floats) -> Floats:
        """Return goals that leave these joints only the error which the arm's own weight needs."""
        sag_rad, goal_rad = self._loads.sag_rad(position_rad)[0], goal_rad.copy()
        for index in joints:
            self.joints.add(index)
            if (position_rad[index] - goal_rad[index]) * sag_rad[index] > 0:
                self._lifted_at_rad[index] = position_rad[index], goal_rad[index]
            goal_rad[index] = position_rad[index] - sag_rad[index]
        return goal_rad

    def catch(self, goal_rad: Floats, position_rad: Floats) -> Floats:
        """Return goals that lift again where a relieved joint sinks, since it bore a load."""
        goal_rad = goal_rad.copy()
        most_rad = _CARRYING_SHARE * self._loads.overload_duty / self._loads.duty_per_rad
        for index, (stood_rad, before_rad) in list(self._lifted_at_rad.items()):
            if (stood_rad - position_rad[index]) * np.sign(before_rad - stood_rad) > _SINKING_RAD:
                del self._lifted_at_rad[index]
                error_rad = np.clip(before_rad - position_rad, -most_rad, most_rad)[index]
                goal_rad[index] = position_rad[index] + error_rad
        return goal_rad
