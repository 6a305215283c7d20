"""Compiled stand-ins for MuJoCo, which replay one motion for many parameter candidates at once.

The links' inertia and loads come from ``loads_along``, at knots a few steps apart. The loop only
steps the servos, with one candidate in each lane.
"""

from collections.abc import Mapping
from typing import Literal

import numpy as np
from numba import njit
from numpy.typing import NDArray

from sim2real_calib.arrays import Floats, Ints
from sim2real_calib.compiling import compiled, is_cached
from sim2real_calib.logs.recording import Motion
from sim2real_calib.model import lanes, servo_law
from sim2real_calib.model.base import BaseModel, Mounting, loads_along
from sim2real_calib.model.lanes import WIDTH, Table, record, table_dtype
from sim2real_calib.model.servo_law import SHAFT_INERTIA_KGM2, Servo, State, limit

type Singles = NDArray[np.float32]
type Actuator = Literal["full", "drop_in"]
"""The servo law, or an actuator that plain MJCF can express."""
type Joints = tuple[int, ...]
"""Their indices. A tuple's length is part of its type, so numba can unroll loops over them."""

# numba freezes plain numbers into compiled code, so these are not in a dataclass.
STEP_S = 0.004  # Derived: under the 5 ms to which the servo law is stable.
_KNOT_STEPS = 5  # Tuned by judgement: the loads are linear over this many steps.
_DROP_IN_LEAD_STEPS = 0.5  # Derived: MuJoCo takes a command at a step's start, not as its mean.

TORQUE_TERMS = (
    "stiffness",
    "motor_damping",
    "torque_limit",
    "torque_rate",
    "damping",
    "drag",
    "friction",
    "armature",
)
"""The drop-in's. Without a load, scaling all of these alike leaves a joint's motion as it is."""
_DROP_IN = (*TORQUE_TERMS, "goal_scale", "goal_bias", "speed_gain")
_POSITION_TERMS = {"speed_gain": np.zeros(1), "goal_lag": np.full(1, 1e-9)}
"""The exports' position actuators add these to the drop-in's. At these values they do nothing."""
_INPUTS = ("delay_steps", "goal_rad")
_LINK = ("angle_rad", "speed_rad_s", "torque_nm", "load_nm", "load_step_nm")
_FULL_STATE = (*State._fields, "drive_nm", "impulse_nms")
_DROP_IN_STATE = ("filtered_goal_rad", "next_speed_rad_s", "speed_step_rad_s")
_FILTERS = ("motor_gain", "goal_memory")
_JOINT = table_dtype(
    [*_INPUTS, *_LINK, *Servo._fields, *_FULL_STATE, *_DROP_IN, *_DROP_IN_STATE, *_FILTERS]
)
_VALUE = table_dtype(["value"])


class Candidates:
    """Parameter values, one row for each candidate, packed into blocks of lanes.

    Attributes:
        actuator: The model that they are values of.
        count: How many there are. Copies of the last one fill up the last block.
        table: By block and joint, the parameters and an empty state.
        delay_ranges: By block and joint, the ages in steps of the commands that the delays reach.
        mountings: By block, each joint's offset and then the payload.
    """

    def __init__(self, values: Mapping[str, Floats], actuator: Actuator) -> None:
        self.actuator = actuator
        self.count, joints = np.broadcast_shapes(*(np.atleast_2d(v).shape for v in values.values()))
        blocks = -(-self.count // WIDTH)
        rows = np.minimum(np.arange(blocks * WIDTH), self.count - 1).reshape(blocks, WIDTH)
        packed = {
            name: np.broadcast_to(value, (self.count, joints))[rows].transpose(0, 2, 1)
            for name, value in {**_POSITION_TERMS, **values}.items()
        }
        if actuator == "full":
            singles = {name: value.astype(np.float32) for name, value in packed.items()}
            columns = servo_law.configure(singles, STEP_S)._asdict()
            delay_steps = servo_law.delay_steps(np, packed["delay"], STEP_S)
        else:
            columns = {name: packed[name] for name in _DROP_IN}
            columns["motor_gain"] = -np.expm1(-STEP_S / packed["motor_lag"])
            columns["goal_memory"] = np.exp(-STEP_S / packed["goal_lag"])
            delay_steps = packed["delay"] / STEP_S + _DROP_IN_LEAD_STEPS
        self.table = np.zeros((blocks, joints), _JOINT)
        for name, column in (columns | {"delay_steps": delay_steps}).items():
            self.table[name] = column
        self.delay_ranges = np.dstack([delay_steps.min(2), delay_steps.max(2) + 2]).astype(np.int64)
        mountings = np.hstack([packed["offset"], packed["payload"][:, :1]])
        self.mountings = np.ascontiguousarray(mountings, np.float32)


class Surrogate:
    """One motion, with the loads along it. Angles are in the arm's frame."""

    def __init__(self, base: BaseModel, mounting: Mounting, motion: Motion) -> None:
        self._joints = tuple(range(len(base.robot.joints)))
        self._mounting = np.append(mounting.offsets_rad, mounting.payload_kg).astype(np.float32)
        self._commands_rad = motion.mean_commands(STEP_S).astype(np.float32)
        knot_s = _KNOT_STEPS * STEP_S
        knots_s = motion.time_s[0] + knot_s * np.arange(len(self._commands_rad) // _KNOT_STEPS + 2)
        path_rad = motion.readings_at(knots_s)
        loads = loads_along(base, mounting, path_rad, knot_s)
        self._start_rad = path_rad[0]
        self._loads = np.dstack([loads.slopes, loads.torque_nm]).astype(np.float32)
        inertia_kgm2 = (loads.inertia_kgm2[1:] + loads.inertia_kgm2[:-1]) / 2
        mobility = np.linalg.inv(inertia_kgm2 + SHAFT_INERTIA_KGM2 * np.eye(len(self._joints)))
        self._matrices = {
            "full": mobility.astype(np.float32),
            "drop_in": inertia_kgm2.astype(np.float32),
        }
        shares, steps = np.modf((motion.time_s - motion.time_s[0]) / STEP_S)
        self._reading_steps, self._reading_shares = steps.astype(np.int64), shares

    def predict(self, candidates: Candidates) -> Singles:
        """Return the angles by reading, joint and candidate."""
        table = candidates.table.copy()
        table["angle_rad"] = self._start_rad[:, None]
        mounting_changes = candidates.mountings - self._mounting[:, None]
        shape = len(self._reading_steps), len(self._joints), len(table) * WIDTH
        angles_rad = np.empty(shape, np.float32)
        _replay(
            candidates.actuator == "full",
            self._joints,
            table,
            mounting_changes.view(_VALUE)[..., 0],
            candidates.delay_ranges,
            self._commands_rad,
            self._loads,
            self._matrices[candidates.actuator],
            self._reading_steps,
            self._reading_shares,
            angles_rad.reshape(-1).view(_VALUE),
        )
        return angles_rad[..., : candidates.count]


def needs_compiling() -> bool:
    """Tell whether numba has yet to compile and store this module's loop."""
    return not is_cached(_replay)


@compiled(nogil=True, error_model="numpy")
def _replay(
    full: bool,
    joints: Joints,
    blocks: Table,
    mounting_changes: Table,
    delay_ranges: Ints,
    commands_rad: Singles,
    loads: Singles,
    matrices: Singles,
    reading_steps: Ints,
    reading_shares: Floats,
    angles_rad: Table,
) -> None:
    count = len(joints)
    for block in range(len(blocks)):
        table, changes = blocks[block], mounting_changes[block]
        _aim_loads(count, table, changes, loads, 0, 1)
        _start(full, count, table, commands_rad)
        reading = 0
        for now in range(len(commands_rad)):
            knot = now // _KNOT_STEPS
            if now == knot * _KNOT_STEPS:
                _aim_loads(count, table, changes, loads, knot + 1, _KNOT_STEPS)
            for j in range(count):
                # Each lane interpolates between the two commands on either side of its delay.
                joint = record(table, j)
                command_rad = 0 * joint.delay_steps
                for age in range(delay_ranges[block, j, 0], delay_ranges[block, j, 1]):
                    weight = lanes.maximum(1 - abs(joint.delay_steps - age), 0)
                    command_rad += weight * commands_rad[max(now - age, 0), j]
                joint.goal_rad = servo_law.goal(joint, command_rad)
            if full:
                _step_full(count, table, matrices, knot)
            else:
                _step_drop_in(count, table, matrices, knot)
            for j in range(count):
                joint = record(table, j)
                joint.angle_rad += joint.speed_rad_s * STEP_S
                joint.load_nm += joint.load_step_nm

            while reading < len(reading_steps) and reading_steps[reading] <= now:
                ago_s = (1 - reading_shares[reading]) * STEP_S
                for j in range(count):
                    joint, row = record(table, j), (reading * count + j) * len(blocks) + block
                    record(angles_rad, row).value = joint.angle_rad - joint.speed_rad_s * ago_s
                reading += 1


@njit(inline="always")
def _start(full: bool, count: int, table: Table, commands_rad: Singles) -> None:
    for j in range(count):
        joint, command_rad = record(table, j), commands_rad[0, j]
        joint.torque_nm = joint.load_nm = joint.load_step_nm
        joint.filtered_goal_rad = servo_law.goal(joint, command_rad)
        if full:
            state = servo_law.at_rest(lanes, joint, command_rad, joint.angle_rad, joint.load_nm)
            lanes.store(joint, state)


@njit(inline="always")
def _aim_loads(
    count: int, table: Table, changes: Table, loads: Singles, knot: int, steps: int
) -> None:
    """Set each load's change per step, so that it reaches its value at ``knot``."""
    for j in range(count):
        joint = record(table, j)
        gap_nm = loads[knot, j, count + 1] - joint.load_nm
        for k in range(count + 1):
            gap_nm += loads[knot, j, k] * record(changes, k).value
        joint.load_step_nm = gap_nm * (1 / steps)


@njit(inline="always")
def _step_full(count: int, table: Table, mobility: Singles, knot: int) -> None:
    """Run ``servo_law.step`` one stage at a time, which lets the processor overlap the joints.

    A joint's record serves as both its ``Servo`` and its ``State``.
    """
    for j in range(count):
        joint = record(table, j)
        joint.target_rad, joint.target_speed_rad_s = servo_law.follow_profile(
            lanes, joint, joint, joint.goal_rad, STEP_S
        )
    for j in range(count):
        joint = record(table, j)
        joint.filtered_error_rad, joint.drive_nm = servo_law.control(
            lanes, joint, joint, joint.target_rad - joint.angle_rad, STEP_S
        )
    for j in range(count):
        joint = record(table, j)
        joint.rotor_rad, joint.rotor_speed_rad_s, joint.bearing_nm, torque_nm = (
            servo_law.turn_gears(
                lanes, joint, joint, joint.drive_nm, joint.angle_rad, joint.speed_rad_s, STEP_S
            )
        )
        joint.impulse_nms = (torque_nm - joint.load_nm) * STEP_S
    for j in range(count):
        speed_rad_s = record(table, j).speed_rad_s
        for k in range(count):
            speed_rad_s += mobility[knot, j, k] * record(table, k).impulse_nms
        record(table, j).speed_rad_s = speed_rad_s


@njit(inline="always")
def _step_drop_in(count: int, table: Table, inertia_kgm2: Singles, knot: int) -> None:
    """Step the drop-in's motors. Their armature dominates, so the coupling can lag by a step."""
    for j in range(count):
        joint = record(table, j)
        speed_rad_s = joint.speed_rad_s
        behind_rad = joint.filtered_goal_rad - joint.goal_rad
        joint.filtered_goal_rad = joint.goal_rad + behind_rad * joint.goal_memory
        drive_nm = (
            joint.stiffness * (joint.filtered_goal_rad - joint.angle_rad)
            - joint.speed_gain * speed_rad_s
        )
        drive_nm = limit(lanes, drive_nm, joint.torque_limit) - joint.motor_damping * speed_rad_s
        change_nm = (drive_nm - joint.torque_nm) * joint.motor_gain
        joint.torque_nm += limit(lanes, change_nm, joint.torque_rate * STEP_S)

        own_kgm2 = joint.armature + inertia_kgm2[knot, j, j]
        net_nm = limit(lanes, joint.torque_nm, joint.torque_limit) - joint.load_nm
        momentum = own_kgm2 * speed_rad_s + net_nm * STEP_S
        for k in range(count):
            if k != j:
                momentum -= inertia_kgm2[knot, j, k] * record(table, k).speed_step_rad_s
        momentum -= limit(lanes, momentum, joint.friction * STEP_S)
        damping = joint.damping + joint.drag * abs(speed_rad_s)
        joint.next_speed_rad_s = momentum / (own_kgm2 + damping * STEP_S)
    for j in range(count):
        joint = record(table, j)
        joint.speed_step_rad_s = joint.next_speed_rad_s - joint.speed_rad_s
        joint.speed_rad_s = joint.next_speed_rad_s
