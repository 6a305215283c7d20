"""The STS3215's law, from a command to the torque on its link. docs/method.md has the equations.

It is written once, as pure functions over an array namespace ``xp``, and acts on each element of
its arrays. ``xp`` is NumPy, ``jax.numpy``, torch or, under numba, ``model.lanes``. So that the file
can be copied next to any trainer, it imports only the standard library and runs on Python 3.10.

Example:
    >>> servo = configure(values, step_s)
    >>> state = at_rest(np, servo, command_rad, angle_rad, load_nm)
    >>> state, torque_nm = step(np, servo, state, command_rad, angle_rad, speed_rad_s, step_s)

The link is the simulator's. It keeps ``SHAFT_INERTIA_KGM2`` as its armature and has no damping or
friction. The caller holds each command back by ``delay_steps``.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

Array = Any
Namespace = Any
"""Has ``clip``, ``minimum`` and ``sqrt``."""

# numba freezes plain numbers into compiled code, so these are not in a dataclass.
SHAFT_INERTIA_KGM2 = 0.003  # Derived: the armature that keeps the gear's spring stable to 5 ms.
LEAD_STEPS = 1.5  # Derived: by this many steps, acting on a command at once leads the real servo.
SWITCH_RAD = 5e-4  # Tuned by judgement: each switch is a ramp this wide, which smooths the cost.
BEARING_NM_RAD = 20.0  # Tuned by judgement: the bearing's stiffness before it slips.
MAX_REST_ERROR_RAD = 0.15  # Tuned by judgement: the most that friction and gravity explain at rest.


class Servo(NamedTuple):
    """A servo's parameters for one timestep, under their names and units in calibration.json."""

    goal_scale: Array
    goal_bias: Array
    acceleration: Array
    top_speed: Array
    dead_zone: Array
    stiffness: Array
    derivative_time: Array
    startup: Array
    torque_limit: Array
    friction: Array
    drive_friction: Array
    load_friction: Array
    breakaway: Array
    breakaway_speed: Array
    backlash: Array
    gear_stiffness: Array
    gear_damping: Array
    play_damping: Array
    bearing_friction: Array
    # These follow from the armature, the damping, the derivative's filter and the timestep.
    filter_gain_hz: Array
    inertia_kgm2: Array
    mobility_per_kgm2: Array


class State(NamedTuple):
    """What a servo carries from one step to the next."""

    target_rad: Array  # Where the firmware's motion profile has got to.
    target_speed_rad_s: Array
    filtered_error_rad: Array
    rotor_rad: Array  # As seen through the gears, at the link.
    rotor_speed_rad_s: Array
    bearing_nm: Array


def configure(values: Mapping[str, Array], step_s: float) -> Servo:
    """Return the servo for a calibration's values."""
    rotor_kgm2 = values["armature"] - SHAFT_INERTIA_KGM2
    # Half of the damping acts on the old speed and half on the new, so the step adds no inertia.
    damping_kgm2 = values["damping"] * step_s / 2
    derived = {
        "filter_gain_hz": 1 / (values["derivative_filter"] + step_s / 2),
        "inertia_kgm2": rotor_kgm2 - damping_kgm2,
        "mobility_per_kgm2": 1 / (rotor_kgm2 + damping_kgm2),
    }
    return Servo(*({**values, **derived}[name] for name in Servo._fields))


def delay_steps(xp: Namespace, delay_s: Array, step_s: float) -> Array:
    """Return how many steps to hold a command back, so that the lag is the same at any timestep."""
    return xp.clip(delay_s / step_s + LEAD_STEPS, 0, None)


def at_rest(
    xp: Namespace, servo: Servo, command_rad: Array, angle_rad: Array, load_nm: Array
) -> State:
    """Return the state of a servo that stands at this angle, with its gears carrying the load."""
    error_rad = goal(servo, command_rad) - angle_rad
    # A goal far beyond what friction and gravity explain has only just been sent, so it fades out.
    held_rad = 2 * limit(xp, error_rad, MAX_REST_ERROR_RAD) - limit(
        xp, error_rad, 2 * MAX_REST_ERROR_RAD
    )
    play_rad = servo.backlash * limit(xp, load_nm / servo.bearing_friction, 1) / 2
    rotor_rad = angle_rad + play_rad + load_nm / servo.gear_stiffness
    zero = 0 * load_nm
    return State(angle_rad + held_rad, zero, held_rad, rotor_rad, zero, zero)


def step(
    xp: Namespace,
    servo: Servo,
    state: State,
    command_rad: Array,
    angle_rad: Array,
    speed_rad_s: Array,
    step_s: float,
) -> tuple[State, Array]:
    """Return the next state and the torque on the link, given the link's angle and speed."""
    target_rad, target_speed_rad_s = follow_profile(
        xp, servo, state, goal(servo, command_rad), step_s
    )
    filtered_error_rad, drive_nm = control(xp, servo, state, target_rad - angle_rad, step_s)
    rotor_rad, rotor_speed_rad_s, bearing_nm, torque_nm = turn_gears(
        xp, servo, state, drive_nm, angle_rad, speed_rad_s, step_s
    )
    following = State(
        target_rad, target_speed_rad_s, filtered_error_rad, rotor_rad, rotor_speed_rad_s, bearing_nm
    )
    return following, torque_nm


def goal(servo: Servo, command_rad: Array) -> Array:
    """Return the goal that a driver's rounding and unit conversion make of a logged command."""
    return servo.goal_scale * command_rad + servo.goal_bias


def follow_profile(
    xp: Namespace, servo: Servo, state: State, goal_rad: Array, step_s: float
) -> tuple[Array, Array]:
    """Return the next target and its speed, on the firmware's trapezoid that stops at the goal."""
    distance_rad = goal_rad - state.target_rad
    change_rad_s = servo.acceleration * step_s
    # The fastest speed from which whole steps of braking still stop at the goal.
    stoppable_rad_s = (
        xp.sqrt(0.25 * change_rad_s * change_rad_s + 2 * servo.acceleration * abs(distance_rad))
        - 0.5 * change_rad_s
    )
    wanted_rad_s = limit(
        xp, distance_rad * (1 / step_s), xp.minimum(stoppable_rad_s, servo.top_speed)
    )
    speed_rad_s = state.target_speed_rad_s + limit(
        xp, wanted_rad_s - state.target_speed_rad_s, change_rad_s
    )
    return state.target_rad + speed_rad_s * step_s, speed_rad_s


def control(
    xp: Namespace, servo: Servo, state: State, error_rad: Array, step_s: float
) -> tuple[Array, Array]:
    """Return the PD loop's next filtered error, and the torque that it asks of the motor."""
    error_rad = error_rad - limit(xp, error_rad, servo.dead_zone)
    error_rate_rad_s = (error_rad - state.filtered_error_rad) * servo.filter_gain_hz
    demand_rad = error_rad + servo.derivative_time * error_rate_rad_s
    demand_rad = demand_rad + servo.startup * limit(xp, demand_rad * (1 / SWITCH_RAD), 1)
    drive_nm = limit(xp, servo.stiffness * demand_rad, servo.torque_limit)
    return state.filtered_error_rad + error_rate_rad_s * step_s, drive_nm


def turn_gears(
    xp: Namespace,
    servo: Servo,
    state: State,
    drive_nm: Array,
    angle_rad: Array,
    speed_rad_s: Array,
    step_s: float,
) -> tuple[Array, Array, Array, Array]:
    """Return the rotor's next angle and speed, the bearing's friction and the link's torque."""
    # The gears are a damped spring with play.
    twist_rad = state.rotor_rad - angle_rad
    twist_rad = twist_rad - limit(xp, twist_rad, 0.5 * servo.backlash)
    engaged = limit(xp, abs(twist_rad) * (1 / SWITCH_RAD), 1)
    slip_rad_s = state.rotor_speed_rad_s - speed_rad_s
    damping = servo.play_damping + servo.gear_damping * engaged
    gear_nm = servo.gear_stiffness * twist_rad + damping * slip_rad_s

    # Their friction grows with the torque on either side, and is highest near standstill.
    friction_nm = (
        servo.friction + servo.drive_friction * abs(drive_nm) + servo.load_friction * abs(gear_nm)
    )
    slow = servo.breakaway_speed * servo.breakaway_speed
    squared_speed = state.rotor_speed_rad_s * state.rotor_speed_rad_s
    friction_nm = friction_nm * (1 + servo.breakaway * slow / (slow + squared_speed))

    # Friction takes away up to all of the rotor's momentum, so the rotor can stick.
    momentum = servo.inertia_kgm2 * state.rotor_speed_rad_s + (drive_nm - gear_nm) * step_s
    momentum = momentum - limit(xp, momentum, friction_nm * step_s)
    rotor_speed_rad_s = momentum * servo.mobility_per_kgm2

    bearing_nm = state.bearing_nm + speed_rad_s * (BEARING_NM_RAD * step_s)
    bearing_nm = limit(xp, bearing_nm, servo.bearing_friction)
    rotor_rad = state.rotor_rad + rotor_speed_rad_s * step_s
    return rotor_rad, rotor_speed_rad_s, bearing_nm, gear_nm - bearing_nm


def limit(xp: Namespace, value: Array, bound: Array) -> Array:
    """Clip to ±bound."""
    return xp.clip(value, -bound, bound)
