"""The values that make one virtual arm differ from another, which a calibration must find."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Annotated, Any, Self, get_args, get_origin

import numpy as np
import yaml

from sim2real_calib.arm.lerobot_calibration import ArmCalibration, JointCalibration
from sim2real_calib.arm.robot import JointFrames
from sim2real_calib.arm.so101 import GRIPPER, JOINTS, SERVO_IDS, SO101
from sim2real_calib.arm.sts3215 import RAD_PER_TICK, TICKS_PER_TURN
from sim2real_calib.arrays import Floats
from sim2real_calib.errors import InputError


@dataclass(frozen=True)
class PopulationConfig:
    """What a seed draws from. A pair is a uniform range. Tuned by judgement, unless marked."""

    supply_v: tuple[float, float] = (5, 12)
    p_gains: tuple[int, ...] = (8, 16, 24, 32)
    p_gain_shares: tuple[float, ...] = (0.1, 0.6, 0.1, 0.2)
    accelerations: tuple[int, ...] = (254, 50)  # Physical: after LeRobot, and as sold.
    acceleration_shares: tuple[float, ...] = (0.75, 0.25)
    payload_kg: tuple[float, float] = (-0.08, 0.08)  # Below zero, there is none.
    delay_ms: tuple[int, int] = (2, 20)  # Each servo adds up to 2 ms.
    strength: tuple[float, float] = (0.93, 1.07)
    friction_nm: tuple[float, float] = (0.11, 0.2)
    load_friction: tuple[float, float] = (0.1, 0.25)
    viscous_nms_rad: tuple[float, float] = (0.03, 0.07)
    armature_kgm2: tuple[float, float] = (0.024, 0.032)
    backlash_deg: tuple[float, float] = (0.2, 0.7)
    gripper_middle_rad: float = 0.785  # Physical: of the makers' range,
    table_height_m: float = -0.0024  # and the underside of their base.
    homing_offsets_ticks: tuple[int, ...] = (1210, -940, 385, -1577, 66, 803)


POPULATION = PopulationConfig()

STOPS_DEG = dict(zip(JOINTS, np.degrees(SO101.column("stops_rad")).round(2).tolist(), strict=True))
"""The hard stops, in the model's frame. Two lie beyond the robot's, which are cautious."""
STOPS_DEG["wrist_roll"] = [-165.75, 171.25]  # Owners' travel, about the middle of the makers'.
STOPS_DEG["gripper"][1] = 114.4  # Where the makers' meshes touch.

QUIRKS = (
    "torque_on_at_power_up",
    "chases_stale_goal",
    "silence_ends_sync_read",
    "overload_latches",
    "strong_derivative",
    "other_factory_values",
    "signed_current",
    "firmware_3_9",
)
"""The other side of each behaviour on which public sources disagree or are silent."""

_MAX_STRETCH_RAD = math.radians(10)  # How far a rest pose may push a stop out.

type _Mounting = dict[str, Any]


@dataclass(frozen=True)
class HiddenJoint:
    """One servo and its mounting. Torques and inertias are those at the output shaft.

    Here and in ``HiddenArm``, a number is annotated with the least and the most that it may be.
    """

    # Model angle = sign × reported angle + offset. The gripper's is near 1, because the model's
    # zero is at the closed end of its range.
    offset_rad: Annotated[float, -3.2, 3.2]
    sign: int
    delay_s: Annotated[float, 0.0, 0.25]  # From a goal's arrival to its use, in whole milliseconds.
    strength: Annotated[float, 0.1, 2.0]  # The motor's conductance, relative to the nominal one.
    friction_nm: Annotated[float, 0.02, 5.0]  # Dry friction without load. It sticks.
    load_friction: Annotated[float, 0.0, 0.6]  # More of it, as a share of the gears' load.
    viscous_nms_rad: Annotated[float, 0.0, 5.0]  # Mechanical damping, without back-EMF.
    armature_kgm2: Annotated[float, 0.005, 0.2]  # The inertia of rotor and gears.
    backlash_rad: Annotated[float, 0.0, 0.1]  # The whole play between gears and output shaft.
    # The width of LeRobot's range, whose middle is the offset. A whole turn or more is stored as
    # 0..4095. With None, the range ends at the stop nearest to the rest pose.
    range_rad: Annotated[float | None, 0.5, 7.0]
    middle_ticks: Annotated[int, 0, TICKS_PER_TURN - 1]  # The reading in the middle of that range.
    rest_rad: Annotated[float, -3.0, 3.0]  # The model angle at which the arm is found.

    def __post_init__(self) -> None:
        _check_bounds(self)
        if self.sign not in (1, -1):
            raise InputError(f"sign must be 1 or -1, not {self.sign!r}")


@dataclass(frozen=True)
class HiddenArm:
    """One virtual arm.

    Example:
        ``HiddenArm.from_seed(3).changed(supply_v=5, joints={"elbow_flex": {"sign": -1}})``
    """

    supply_v: Annotated[float, 3.0, 15.0]  # Up to 8 V it has 7.4 V servos, and above that 12 V.
    p_gain: Annotated[int, 1, 254]  # The P_Coefficient register.
    d_gain: Annotated[int, 0, 254]  # The D_Coefficient register.
    acceleration: Annotated[int, 0, 254]  # Maximum_Acceleration: 50 when new, 254 after LeRobot.
    payload_kg: Annotated[float, 0.0, 2.0]  # A point mass at the tool tip.
    table_height_m: Annotated[float, -2.0, 0.0]  # The table's top, in the base's frame.
    joints: Mapping[str, HiddenJoint]  # By name, in the order of JOINTS.
    quirks: Sequence[str] = ()  # Any of QUIRKS.

    def __post_init__(self) -> None:
        _check_bounds(self)
        if not isinstance(self.quirks, list | tuple) or any(q not in QUIRKS for q in self.quirks):
            raise InputError(f"quirks must be a list of some of {', '.join(QUIRKS)}")
        object.__setattr__(self, "quirks", tuple(self.quirks))
        for name, joint in self.joints.items():
            half_travel_rad = np.ptp(np.radians(STOPS_DEG[name])) / 2
            beyond = abs(joint.rest_rad - joint.offset_rad) > half_travel_rad + _MAX_STRETCH_RAD
            if beyond and joint.range_rad is not None and joint.range_rad < math.tau:
                raise InputError(f"offset_rad puts the rest pose beyond the stops of {name}")

    @classmethod
    def from_seed(cls, seed: int, max_offset_rad: float | None = None) -> Self:
        """Draw an arm as owners have them, with LeRobot's signs.

        With ``max_offset_rad``, the offsets are spread evenly up to that size instead.
        """
        rng, usual = np.random.default_rng(seed), POPULATION
        supply_v = round(rng.uniform(*usual.supply_v), 1)
        p_gain = int(rng.choice(usual.p_gains, p=usual.p_gain_shares))
        acceleration = int(rng.choice(usual.accelerations, p=usual.acceleration_shares))
        payload_kg = max(0.0, round(rng.uniform(*usual.payload_kg), 3))
        delay_ms = int(rng.integers(*usual.delay_ms))
        mountings = _draw_mountings(rng.spawn(1)[0])
        joints = {}
        for name, mounting in mountings.items():
            share = rng.uniform(-1, 1)
            if max_offset_rad is not None:
                middle_rad = usual.gripper_middle_rad if name == JOINTS[GRIPPER] else 0
                mounting["offset_rad"] = middle_rad + share * max_offset_rad
            joints[name] = HiddenJoint(
                sign=1,
                delay_s=(delay_ms + int(rng.integers(3))) / 1000,
                strength=rng.uniform(*usual.strength),
                friction_nm=rng.uniform(*usual.friction_nm),
                load_friction=rng.uniform(*usual.load_friction),
                viscous_nms_rad=rng.uniform(*usual.viscous_nms_rad),
                armature_kgm2=rng.uniform(*usual.armature_kgm2),
                backlash_rad=math.radians(rng.uniform(*usual.backlash_deg)),
                **mounting,
            )
        return cls(supply_v, p_gain, 32, acceleration, payload_kg, usual.table_height_m, joints)

    @classmethod
    def load(cls, source: str | Path) -> Self:
        """Return the arm of a seed, given as digits, or of a YAML file.

        The file holds any of this class's fields; its ``seed``, 0 by default, gives the rest.
        """
        if str(source).isdecimal():
            return cls.from_seed(int(str(source)))
        try:
            values = yaml.safe_load(Path(source).read_bytes())
            if not isinstance(values, dict):
                raise InputError("it must hold 'name: value' lines")
            seed = values.pop("seed", 0)
            if type(seed) is not int or seed < 0:
                raise InputError(f"seed must be a whole number from 0, not {seed!r}")
            return cls.from_seed(seed).changed(**{str(key): values[key] for key in values})
        except (OSError, yaml.YAMLError, InputError) as error:
            raise InputError(f"cannot use the virtual arm {source}: {error}") from error

    def changed(self, /, **values: object) -> Self:
        """Return a copy with some fields replaced. ``joints`` may name single joints and fields."""
        edits = _known(values.pop("joints", {}), self.joints)
        joints = {name: _replaced(old, edits.get(name, {})) for name, old in self.joints.items()}
        return _replaced(self, values | {"joints": joints})

    @property
    def reversed_joints(self) -> list[str]:
        return [name for name, joint in self.joints.items() if joint.sign < 0]

    @property
    def rest_model_rad(self) -> Floats:
        """The pose in which the arm is found, in the model's frame."""
        return self.column("rest_rad")

    def to_yaml(self) -> str:
        return str(yaml.safe_dump(asdict(self), sort_keys=False))

    def column(self, field: str) -> Floats:
        """Return one field of ``HiddenJoint`` for all joints."""
        return np.array([getattr(self.joints[name], field) for name in JOINTS], dtype=float)

    def to_model_rad(self, arm_rad: Floats) -> Floats:
        return JointFrames(self.column("sign"), self.column("offset_rad")).arm_to_model(arm_rad)

    def calibration(self) -> ArmCalibration:
        """Return what lerobot-calibrate would have recorded."""
        servos = zip(JOINTS, SERVO_IDS, POPULATION.homing_offsets_ticks, strict=True)
        return ArmCalibration(
            tuple(JointCalibration(i, 0, homing, *self._range_ticks(j)) for j, i, homing in servos)
        )

    def stops_model_rad(self, name: str) -> tuple[float, float]:
        """Return a joint's hard stops, moved out to wherever it rests or has been swept."""
        joint, (low, high) = self.joints[name], self._range_ticks(name)
        reached_rad = [*np.radians(STOPS_DEG[name]), joint.rest_rad]
        if high - low < TICKS_PER_TURN - 1:
            half_rad = (high - low) / 2 * RAD_PER_TICK
            reached_rad += [joint.offset_rad - half_rad, joint.offset_rad + half_rad]
        return min(reached_rad), max(reached_rad)

    def _range_ticks(self, name: str) -> tuple[int, int]:
        joint, last = self.joints[name], TICKS_PER_TURN - 1
        half_rad = abs(joint.rest_rad - joint.offset_rad)  # A sweep begins or ends at rest.
        if joint.range_rad is None:
            stop_rad = min(np.radians(STOPS_DEG[name]), key=lambda rad: abs(rad - joint.rest_rad))
            half_rad = max(half_rad, abs(stop_rad - joint.offset_rad))
        else:
            half_rad = max(half_rad, joint.range_rad / 2)
        half = round(half_rad / RAD_PER_TICK)
        if 2 * half >= last:
            return 0, last
        middle = min(max(joint.middle_ticks, half), last - half)
        return middle - half, middle + half


def _draw_mountings(rng: np.random.Generator) -> dict[str, _Mounting]:
    """Return each joint's ``offset_rad``, ``range_rad``, ``middle_ticks`` and ``rest_rad``.

    Each number here is tuned on 25 owners' public calibration files, or on the first frames of
    public data sets. Each is used once, and docs/virtual-arm.md has them as a table.
    """
    pan_short_deg = 0 if rng.random() < 1 / 3 else min(rng.exponential(30), 100)
    wrist_short_deg = rng.uniform(10, 30) if rng.random() < 0.05 else rng.normal(0, 4.5)
    lift_travel_deg = rng.uniform(218, 224) if rng.random() < 0.2 else rng.normal(207.5, 3.3)
    # The folded arm lies on these two stops, which give a little.
    lift_deg = STOPS_DEG["shoulder_lift"][0] - rng.uniform(0, 1)
    elbow_deg = STOPS_DEG["elbow_flex"][1] + rng.uniform(0, 1.5)
    shut_deg = STOPS_DEG["gripper"][0]
    mountings = (
        _swept(rng, "shoulder_pan", pan_short_deg, rest_deg=rng.uniform(-20, 20)),
        _mounting(lift_deg + lift_travel_deg / 2, None, lift_deg),
        _mounting(elbow_deg - rng.uniform(193, 198) / 2, None, elbow_deg),
        # Beyond 66°, some rolls would put the gripper into the shoulder.
        _swept(rng, "wrist_flex", wrist_short_deg, rest_deg=min(rng.uniform(55, 70), 66)),
        _roll(rng),
        _mounting(shut_deg + rng.normal(131, 3) / 2, None, shut_deg + rng.uniform(2, 8)),
    )
    # Ticks count from the pose that was held for homing. Most owners keep the gripper shut for it.
    homing_errors_ticks = [*rng.normal(0, [100, 60, 70, 70, 15]), rng.choice([100, 700, 730])]
    return {
        name: mounting | {"middle_ticks": TICKS_PER_TURN // 2 - 1 + round(error_ticks)}
        for name, mounting, error_ticks in zip(JOINTS, mountings, homing_errors_ticks, strict=True)
    }


def _roll(rng: np.random.Generator) -> _Mounting:
    """Its sweep is tuned on the owners' files, and its homing and rest by judgement."""
    low_deg, high_deg = STOPS_DEG["wrist_roll"]
    near_stop_deg = rng.choice([low_deg + rng.uniform(0, 25), high_deg - rng.uniform(0, 25)])
    rest_deg = float(near_stop_deg) if rng.random() < 1 / 6 else rng.uniform(-100, 100)
    if rng.random() < 0.25:
        return _swept(rng, "wrist_roll", rng.uniform(-4, 4), rest_deg)
    # A rest pose at the encoder's seam is refused, so no drawn arm has one.
    homed_deg = np.clip(rng.normal(0, 45), rest_deg - 170, rest_deg + 170)
    return _mounting(homed_deg, math.tau, rest_deg)


def _swept(rng: np.random.Generator, name: str, short_deg: float, rest_deg: float) -> _Mounting:
    """Return the mounting after a sweep that falls short of the two stops by this much in all."""
    low_deg, high_deg = STOPS_DEG[name]
    middle_deg = (low_deg + high_deg + rng.uniform(-1, 1) * short_deg) / 2
    return _mounting(middle_deg, math.radians(high_deg - low_deg - short_deg), rest_deg)


def _mounting(offset_deg: float, range_rad: float | None, rest_deg: float) -> _Mounting:
    offset_rad, rest_rad = math.radians(offset_deg), math.radians(rest_deg)
    return {"offset_rad": offset_rad, "range_rad": range_rad, "rest_rad": rest_rad}


def _check_bounds(record: HiddenArm | HiddenJoint) -> None:
    for field in fields(record):
        if get_origin(field.type) is Annotated:
            (kind, low, high), value = get_args(field.type), getattr(record, field.name)
            if not isinstance(value, kind | int) or not (value is None or low <= value <= high):
                what = "a whole number" if kind is int else "a number"
                raise InputError(f"{field.name} must be {what} from {low} to {high}, not {value!r}")


def _known(values: object, names: Mapping[str, object]) -> Mapping[str, object]:
    if not isinstance(values, Mapping):
        raise InputError(f"expected values for some of {', '.join(names)}, not {values!r}")
    for name in values:
        if name not in names:
            raise InputError(f"'{name}' is not one of {', '.join(names)}")
    return values


def _replaced[Record: (HiddenArm | HiddenJoint)](record: Record, values: object) -> Record:
    return replace(record, **_known(values, vars(record)))  # type: ignore[arg-type]
