"""Compiled stand-ins for MuJoCo, which replay one motion for many parameter candidates at once."""

from collections.abc import Mapping

import numpy as np
from numba import njit
from numpy.typing import NDArray

from sim2real_calib.arm.so101 import JOINTS
from sim2real_calib.arrays import Floats, Ints
from sim2real_calib.compiling import compiled, is_cached
from sim2real_calib.logs.motion import Motion
from sim2real_calib.model import servo
from sim2real_calib.model.base import BaseModel
from sim2real_calib.model.lanes import WIDTH, Table, larger, record, table_dtype
from sim2real_calib.model.loads import Mounting, loads_along
from sim2real_calib.model.servo import SERVO, SHAFT_INERTIA_KGM2, clip

type Singles = NDArray[np.float32]

STEP_S = 0.004
_KNOT_STEPS = 5
_COUNT = len(JOINTS)

_DROP_IN = (
    *("stiffness", "motor_damping", "torque_limit", "torque_rate"),
    *("damping", "drag", "friction", "armature"),
)
_STATE = ("load", "load_change", "speed_change", "next_speed", "filtered_goal")
_LINK = table_dtype(("delay", "motor_gain", "goal_memory", "speed_gain", *_STATE, *_DROP_IN))
_DROP_IN_LEAD_STEPS = 0.5  # MuJoCo samples a command at the start of a step, not as its mean.
_VALUE = table_dtype(("value",))


class Surrogate:
    """One motion, with the loads along it. Angles are in the arm's frame."""

    def __init__(self, base: BaseModel, mounting: Mounting, motion: Motion) -> None:
        self._mounting = np.append(mounting.offsets_rad, mounting.payload_kg)
        self._goals_rad = motion.mean_commands(STEP_S).astype(np.float32)
        knot_s = _KNOT_STEPS * STEP_S
        knots_s = motion.time_s[0] + knot_s * np.arange(len(self._goals_rad) // _KNOT_STEPS + 2)
        path_rad = motion.readings_at(knots_s)
        loads = loads_along(base, mounting, path_rad, knot_s)
        self._start_rad = path_rad[0]
        self._loads = np.dstack([loads.slopes, loads.torque_nm]).astype(np.float32)
        inertia_kgm2 = (loads.inertia_kgm2[1:] + loads.inertia_kgm2[:-1]) / 2
        self._inertia_kgm2 = inertia_kgm2.astype(np.float32)
        mobility = np.linalg.inv(inertia_kgm2 + SHAFT_INERTIA_KGM2 * np.eye(_COUNT))
        self._mobility = mobility.astype(np.float32)
        shares, steps = np.modf((motion.time_s - motion.time_s[0]) / STEP_S)
        self._reading_steps, self._reading_shares = steps.astype(np.int64), shares

    def predict(self, candidates: "Candidates") -> Singles:
        """Return the angles by reading, joint and candidate."""
        servos, links = candidates.servos.copy(), candidates.links.copy()
        servos["angle"] = self._start_rad[:, None]
        changes = candidates.mountings - self._mounting[:, None].astype(np.float32)
        angles = np.empty((len(self._reading_steps), _COUNT, len(servos) * WIDTH), np.float32)
        _replay(
            candidates.full,
            servos,
            links,
            changes.view(_VALUE)[..., 0],
            candidates.delay_steps,
            self._goals_rad,
            self._loads,
            self._mobility if candidates.full else self._inertia_kgm2,
            self._reading_steps,
            self._reading_shares,
            angles.reshape(-1).view(_VALUE),
        )
        return angles[..., : candidates.count]


class Candidates:
    """Parameter values of the full or the drop-in model, one row each, packed into lanes."""

    def __init__(self, values: Mapping[str, Floats]) -> None:
        self.full = "backlash" in values
        self.count = max(len(np.atleast_2d(value)) for value in values.values())
        blocks = -(-self.count // WIDTH)
        rows = np.minimum(np.arange(blocks * WIDTH), self.count - 1).reshape(blocks, WIDTH)
        packed = {
            name: np.broadcast_to(value, (self.count, _COUNT))[rows].transpose(0, 2, 1)
            for name, value in values.items()
        }
        self.servos, self.links = (
            np.zeros((blocks, _COUNT), SERVO),
            np.zeros((blocks, _COUNT), _LINK),
        )
        if self.full:
            servo.configure(self.servos, packed, STEP_S)
            delay = servo.delay_steps(packed["delay"], STEP_S)
        else:
            delay = packed["delay"] / STEP_S + _DROP_IN_LEAD_STEPS
            for name in _DROP_IN:
                self.links[name] = packed[name]
            self.links["motor_gain"] = -np.expm1(-STEP_S / packed["motor_lag"])
            # Only the exports' position actuators have these two.
            self.links["speed_gain"] = packed.get("speed_gain", 0)
            if "goal_lag" in packed:
                self.links["goal_memory"] = np.exp(-STEP_S / packed["goal_lag"])
            for name in ("goal_scale", "goal_bias"):
                self.servos[name] = packed[name]
        self.links["delay"] = delay
        self.delay_steps = np.dstack([delay.min(2), delay.max(2) + 2]).astype(np.int64)
        mountings = np.hstack([packed["offset"], packed["payload"][:, :1]])
        self.mountings = np.ascontiguousarray(mountings, np.float32)


def needs_compiling() -> bool:
    """Tell whether numba has yet to compile and store this module's loop."""
    return not is_cached(_replay)


@compiled(nogil=True, error_model="numpy")
def _replay(
    full: bool,
    all_servos: Table,
    all_links: Table,
    mounting_changes: Table,
    delay_steps: Ints,
    goals_rad: Singles,
    loads: Singles,
    matrices: Singles,
    reading_steps: Ints,
    reading_shares: Floats,
    angles: Table,
) -> None:
    blocks = len(all_servos)
    for block in range(blocks):
        servos, links, changes = all_servos[block], all_links[block], mounting_changes[block]
        _aim_loads(links, changes, loads, 0, 1)
        _start(full, servos, links, goals_rad)
        reading = 0
        for now in range(len(goals_rad)):
            knot = now // _KNOT_STEPS
            if now == knot * _KNOT_STEPS:
                _aim_loads(links, changes, loads, knot + 1, _KNOT_STEPS)
            for j in range(_COUNT):
                joint, link = record(servos, j), record(links, j)
                goal = 0 * link.delay
                for age in range(delay_steps[block, j, 0], delay_steps[block, j, 1]):
                    goal += larger(1 - abs(link.delay - age), 0) * goals_rad[max(now - age, 0), j]
                servo.receive(joint, goal)
            if full:
                _step_full(servos, links, matrices, knot)
            else:
                _step_drop_in(servos, links, matrices, knot)
            for j in range(_COUNT):
                joint, link = record(servos, j), record(links, j)
                joint.angle += joint.speed * STEP_S
                link.load += link.load_change

            while reading < len(reading_steps) and reading_steps[reading] <= now:
                ago_s = (1 - reading_shares[reading]) * STEP_S
                for j in range(_COUNT):
                    joint, out = record(servos, j), (reading * _COUNT + j) * blocks + block
                    record(angles, out).value = joint.angle - joint.speed * ago_s
                reading += 1


@njit(inline="always")
def _start(full: bool, servos: Table, links: Table, goals_rad: Singles) -> None:
    for j in range(_COUNT):
        joint, link = record(servos, j), record(links, j)
        joint.torque = link.load = link.load_change
        servo.receive(joint, goals_rad[0, j])
        link.filtered_goal = joint.goal
        if full:
            servo.settle(joint, link.load)


@njit(inline="always")
def _aim_loads(links: Table, changes: Table, loads: Singles, knot: int, steps: int) -> None:
    """Set each load's change per step, so that it reaches its value at ``knot``."""
    for j in range(_COUNT):
        link = record(links, j)
        gap = loads[knot, j, _COUNT + 1] - link.load
        for k in range(_COUNT + 1):
            gap += loads[knot, j, k] * record(changes, k).value
        link.load_change = gap * (1 / steps)


@njit(inline="always")
def _step_full(servos: Table, links: Table, mobility: Singles, knot: int) -> None:
    # Stage by stage, the processor overlaps the joints. One whole step is too long for that.
    for j in range(_COUNT):
        servo.move_target(record(servos, j), STEP_S)
    for j in range(_COUNT):
        servo.control(record(servos, j), STEP_S)
    for j in range(_COUNT):
        joint = record(servos, j)
        servo.turn_gears(joint, STEP_S)
        joint.torque = (joint.torque - record(links, j).load) * STEP_S
    for j in range(_COUNT):
        speed = record(servos, j).speed
        for k in range(_COUNT):
            speed += mobility[knot, j, k] * record(servos, k).torque
        record(servos, j).speed = speed


@njit(inline="always")
def _step_drop_in(servos: Table, links: Table, inertia: Singles, knot: int) -> None:
    """Step the drop-in's motors. Their armature dominates, so the coupling can lag by a step."""
    for j in range(_COUNT):
        joint, link = record(servos, j), record(links, j)
        link.filtered_goal = joint.goal + (link.filtered_goal - joint.goal) * link.goal_memory
        drive = link.stiffness * (link.filtered_goal - joint.angle) - link.speed_gain * joint.speed
        drive = clip(drive, link.torque_limit) - link.motor_damping * joint.speed
        joint.torque += clip((drive - joint.torque) * link.motor_gain, link.torque_rate * STEP_S)
        mass = link.armature + inertia[knot, j, j]
        momentum = mass * joint.speed + (clip(joint.torque, link.torque_limit) - link.load) * STEP_S
        for k in range(_COUNT):
            if k != j:
                momentum -= inertia[knot, j, k] * record(links, k).speed_change
        momentum -= clip(momentum, link.friction * STEP_S)
        link.next_speed = momentum / (mass + (link.damping + link.drag * abs(joint.speed)) * STEP_S)
    for j in range(_COUNT):
        joint, link = record(servos, j), record(links, j)
        link.speed_change, joint.speed = link.next_speed - joint.speed, link.next_speed
