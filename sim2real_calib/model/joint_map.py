"""Converts between LeRobot's values and the model's angles, to deploy a policy from simulation."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from sim2real_calib.arm.lerobot_calibration import ArmCalibration
from sim2real_calib.arm.so101 import JOINTS, SO101
from sim2real_calib.arm.sts3215 import RAD_PER_TICK, TICKS_PER_TURN
from sim2real_calib.arrays import Floats
from sim2real_calib.errors import InputError
from sim2real_calib.files import PathLike
from sim2real_calib.logs.recording import Recording
from sim2real_calib.manifest import load_servo_manifest
from sim2real_calib.model.calibration import MOTION_NAME, Calibration
from sim2real_calib.model.stored_motion import load_motion

_KEYS = tuple(f"{joint}.pos" for joint in JOINTS)
_REGISTERS = {
    "homing_offset": "Homing_Offset",
    "range_min": "Min_Position_Limit",
    "range_max": "Max_Position_Limit",
}
# Tuned by judgement: a range that is inferred from the encoder's step may be this far off.
_SPAN_TOLERANCE_TICKS = 4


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
        is_gripper = SO101.is_gripper
        in_degrees = ~is_gripper & use_degrees
        self._middle = np.where(is_gripper, 50.0, 0.0)
        half_range = np.where(is_gripper, 50.0, 100.0)
        self._reach = np.where(in_degrees, np.inf, half_range)
        directions = np.array([-1 if joint.drive_mode else 1 for joint in arm.joints])
        # LeRobot takes a turn to be 4095 ticks.
        rad_per_degree = np.radians((TICKS_PER_TURN - 1) / TICKS_PER_TURN)
        self._rad_per_unit = signs * np.where(
            in_degrees, rad_per_degree, directions * arm.half_range_rad / half_range
        )
        self._offsets_rad = offsets_rad

    @classmethod
    def load(cls, folder: PathLike, lerobot_calibration: PathLike, *, use_degrees: bool) -> Self:
        """Read a calibration folder, and the LeRobot file under which its logs were recorded.

        Raises:
            InputError: A file cannot be used, or the logs show that the LeRobot file is another.
        """
        fitted, logged = Calibration.load(folder), LoggedFrame.load(folder)
        if fitted.robot != SO101:
            raise InputError(f"{Path(folder)} is of the robot {fitted.robot.name}, not an SO-101")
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
        for index, joint in enumerate(fitted.robot.joints):
            # The fitted offset belongs to the log's own zero, which may lie anywhere in the range.
            if joint.jaws_rad and joint.name not in logged.centred:
                offsets_rad[index] = joint.jaws_rad[0] + arm.half_range_rad[index]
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


@dataclass(frozen=True)
class LoggedFrame:
    """What a calibration's logs show of the LeRobot calibration that they were recorded under.

    Attributes:
        joints: The robot's, in their order.
        entries: By joint, those fields of LeRobot's file that were read from the servo.
        spans_ticks: By joint, the width of its range, if the servo or the log's units showed it.
        centred: The joints whose zero is known to be the middle of that range, in every log.
        counts_from_half_turn: Whether zero is tick 2048, and not the middle of each range.
    """

    joints: tuple[str, ...]
    entries: Mapping[str, Mapping[str, int]]
    spans_ticks: Mapping[str, int]
    centred: frozenset[str]
    counts_from_half_turn: bool

    @classmethod
    def load(cls, folder: PathLike) -> Self:
        """Read calibration.json, and motion.npz unless that was left out of a copy."""
        folder, manifest = Path(folder), load_servo_manifest(folder)
        try:
            entries = {
                joint: {field: registers[name] for field, name in _REGISTERS.items()}
                for log in manifest.logs
                for joint, registers in log.registers.items()
            }
        except KeyError as error:
            raise InputError(f"the record of the logs in {folder} is damaged: {error}") from error
        by_log: list[dict[str, int]] = [{}]
        if (folder / MOTION_NAME).exists():
            by_log = [_measured_spans_ticks(log) for log, _ in load_motion(folder, manifest)]
        spans = {joint: span for each in by_log for joint, span in each.items()}
        spans |= {joint: e["range_max"] - e["range_min"] for joint, e in entries.items()}
        centred = frozenset(spans).intersection(*by_log).union(entries)
        from_half_turn = all(log.zero_at_half_turn for log in manifest.logs)
        joints = manifest.robot_in(folder).joint_names
        return cls(joints, entries, spans, centred, bool(manifest.logs) and from_half_turn)

    @property
    def half_ranges_rad(self) -> Floats:
        """How far each joint travels from its zero, or NaN if that is not known."""
        spans_ticks = [self.spans_ticks[j] if j in self.centred else np.nan for j in self.joints]
        return np.multiply(spans_ticks, RAD_PER_TICK / 2)

    def differences(self, arm: ArmCalibration) -> list[str]:
        """Say where a LeRobot calibration is not the one of the logs, once for each joint."""
        found = []
        for joint, own in zip(self.joints, arm.joints, strict=True):
            span = own.range_max - own.range_min
            changes = [
                f"{field} {getattr(own, field)} instead of {logged}"
                for field, logged in self.entries.get(joint, {}).items()
                if getattr(own, field) != logged
            ]
            if changes:
                found.append(f"{joint} has {', '.join(changes)}")
            elif abs(span - self.spans_ticks.get(joint, span)) > _SPAN_TOLERANCE_TICKS:
                found.append(f"{joint} spans {span} ticks instead of {self.spans_ticks[joint]}")
        return found


def _measured_spans_ticks(log: Recording) -> dict[str, int]:
    """Return the widths of the ranges that a log's units showed."""
    return {
        joint: round(2 * half_rad / RAD_PER_TICK)
        for joint, half_rad in log.half_ranges_rad.items()
        if joint not in log.assumed_ranges
    }


def _by_joint(values: ArrayLike) -> Floats:
    array = np.asarray(values, dtype=float)
    if array.shape[-1:] != (len(JOINTS),):
        raise InputError(f"expected {len(JOINTS)} joints on the last axis, not shape {array.shape}")
    return array
