"""Converts between LeRobot's values and the model's angles, to deploy a policy from simulation."""

from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from sim2real_calib.arm.calibration import ArmCalibration
from sim2real_calib.arm.so101 import JOINTS, RAD_PER_TICK, TICKS_PER_TURN
from sim2real_calib.arrays import Floats
from sim2real_calib.errors import InputError
from sim2real_calib.model.calibration import Calibration
from sim2real_calib.model.logged_frame import LoggedFrame

SHUT_GRIPPER_RAD = -0.1745
"""The model's gripper angle at the shut end of LeRobot's range."""

_KEYS = tuple(f"{joint}.pos" for joint in JOINTS)


class JointMap:
    """One arm's map between LeRobot's units and radians in the model's frame.

    Arrays hold the six joints on their last axis, in the order of ``JOINTS``. As in LeRobot, the
    gripper is always in percent, percent and -100..100 are clipped and follow ``drive_mode``, and
    degrees do neither.

    Example:
        >>> joints = JointMap.load("my_arm", robot.calibration_fpath, use_degrees=True)
        >>> qpos = joints.to_model_rad(robot.get_observation())
        >>> robot.send_action(joints.to_action(policy(qpos)))
    """

    def __init__(
        self, signs: Floats, offsets_rad: Floats, arm: ArmCalibration, *, use_degrees: bool
    ) -> None:
        """``use_degrees`` is that of the LeRobot robot. Values alone cannot tell the two apart."""
        is_gripper = np.array(JOINTS) == "gripper"
        in_degrees = ~is_gripper & use_degrees
        self._middle = np.where(is_gripper, 50.0, 0.0)
        half_range = np.where(is_gripper, 50.0, 100.0)
        self._reach = np.where(in_degrees, np.inf, half_range)
        directions = np.array([-1 if joint.drive_mode else 1 for joint in arm.joints])
        rad_per_degree = np.radians(
            (TICKS_PER_TURN - 1) / TICKS_PER_TURN
        )  # LeRobot's turn is 4095.
        self._rad_per_unit = signs * np.where(
            in_degrees, rad_per_degree, directions * arm.half_range_rad / half_range
        )
        self._offsets_rad = offsets_rad

    @classmethod
    def load(
        cls,
        folder: str | PathLike[str],
        lerobot_calibration: str | PathLike[str],
        *,
        use_degrees: bool,
    ) -> Self:
        """Read a calibration folder, and the LeRobot file under which its logs were recorded.

        Raises:
            InputError: A file cannot be used, or the logs show that the LeRobot file is another.
        """
        fitted, logged = Calibration.load(Path(folder)), LoggedFrame.load(folder)
        arm = ArmCalibration.load(Path(lerobot_calibration))
        if differences := logged.differences(arm):
            raise InputError(
                f"{Path(lerobot_calibration)} is not the LeRobot calibration under which the logs "
                f"of {Path(folder)} were recorded: {'; '.join(differences)}. Give that arm's own "
                "file. If lerobot-calibrate has been run since, record and fit again."
            )
        offsets_rad = fitted.offsets_rad.copy()
        if logged.counts_from_half_turn:
            offsets_rad += fitted.signs * (arm.zero_ticks - TICKS_PER_TURN / 2) * RAD_PER_TICK
        if "gripper" not in logged.centred:
            # The fitted offset belongs to the log's own zero, which may lie anywhere in the range.
            offsets_rad[-1] = SHUT_GRIPPER_RAD + arm.half_range_rad[-1]
        return cls(fitted.signs, offsets_rad, arm, use_degrees=use_degrees)

    def to_model_rad(self, values: Mapping[str, ArrayLike] | ArrayLike) -> Floats:
        """Convert an observation or action: an array, or a dict with every ``<joint>.pos``."""
        if isinstance(values, Mapping):
            if missing := [key for key in _KEYS if key not in values]:
                raise InputError(f"the observation or action lacks {', '.join(missing)}")
            values = np.stack([values[key] for key in _KEYS], axis=-1)
        from_middle = np.clip(_by_joint(values) - self._middle, -self._reach, self._reach)
        return np.asarray(from_middle * self._rad_per_unit + self._offsets_rad)

    def to_lerobot(self, model_rad: ArrayLike) -> Floats:
        """Convert model angles, such as ``qpos`` or ``ctrl``, to an array in LeRobot's units."""
        from_middle = (_by_joint(model_rad) - self._offsets_rad) / self._rad_per_unit
        return np.asarray(np.clip(from_middle, -self._reach, self._reach) + self._middle)

    def to_action(self, model_rad: ArrayLike) -> dict[str, float]:
        """Convert one pose to the dict that ``send_action`` takes."""
        values = self.to_lerobot(model_rad)
        # LeRobot would clip a NaN to one end of the range, and drive there.
        if values.ndim != 1 or not np.isfinite(np.asarray(model_rad)).all():
            raise InputError(f"an action is {len(JOINTS)} finite angles, not {model_rad!r}")
        return dict(zip(_KEYS, values.tolist(), strict=True))


def _by_joint(values: ArrayLike) -> Floats:
    array = np.asarray(values, dtype=float)
    if array.shape[-1:] != (len(JOINTS),):
        raise InputError(f"expected {len(JOINTS)} joints on the last axis, not shape {array.shape}")
    return array
