"""One millisecond of an STS3215's firmware, in position mode and in its integer arithmetic.

A servo is its ``memory``, the bytes that the bus sees, and its ``state``, a record of ``STATE``.
Duty is in ‰ and positive towards higher ticks.
"""

from collections import namedtuple
from typing import Any

import numpy as np
from numba import njit
from numpy.typing import NDArray

from sim2real_calib.arm.sts3215 import REGISTERS, TICKS_PER_TURN, Alarm
from sim2real_calib.arm.virtual.motor import MAX_DUTY
from sim2real_calib.compiling import compiled

type Memory = NDArray[np.uint8]
type State = np.void

STATE = np.dtype(
    [
        (name, np.int64)
        for name in (
            "position",  # Ticks, counting whole turns.
            "goal",  # Ticks.
            "target",  # The profile's position, in fine ticks.
            "target_speed",  # Fine ticks per millisecond.
            "can_stop",  # Whether the profile has had room to brake for this goal.
            "window_ms",
            "window_error",
            "error_change",
            "error_sum",
            "speed_ms",
            "speed_position",
            "speed",  # Ticks per second.
            "duty",
            "stall_ms",
            "stall_position",
            "stall_direction",
            "over_current_ms",
            "overload_latches",  # This and the next two are quirks, 0 or 1.
            "strong_derivative",
            "signed_current",
        )
    ]
)

# Facts of the firmware, which numba compiles in.
_FINE = 10_000  # Makes the Acceleration register a change of speed per millisecond.
_SPEED_WINDOW_MS = 20
_SPEED_UNIT_TICKS_S = 50
_STALL_TRAVEL_TICKS = 50
_COOLING_C = 5
_AMPS_PER_COUNT = 0.0065
_ZERO_SPEED_IS_FULL_BIT = 0x08
_MULTI_TURN_BIT = 0x10

# Compiled code cannot read a dict, but takes a named tuple's fields as constants.
_Addresses = namedtuple("_Addresses", REGISTERS)  # type: ignore[misc]
ADDRESS: Any = _Addresses._make(register.address for register in REGISTERS.values())
_BAD_VOLTAGE, _HOT = int(Alarm.VOLTAGE), int(Alarm.HEAT)
_OVER_CURRENT, _OVERLOAD = int(Alarm.CURRENT), int(Alarm.OVERLOAD)


@compiled()
def sense(
    memory: Memory, state: State, position: int, amps: float, volts: float, celsius: float
) -> None:
    """Take the sensors' readings into the state and the feedback registers."""
    state["position"] = position
    reported = position if memory[ADDRESS.Phase] & _MULTI_TURN_BIT else position % TICKS_PER_TURN
    _put_word(memory, ADDRESS.Present_Position, reported, 15)
    _put_word(memory, ADDRESS.Present_Velocity, state["speed"], 15)
    _put_word(memory, ADDRESS.Present_Load, -state["duty"], 10)
    amps = amps if state["signed_current"] else abs(amps)
    _put_word(memory, ADDRESS.Present_Current, round(amps / _AMPS_PER_COUNT), 15)
    memory[ADDRESS.Present_Voltage] = round(10 * volts)
    memory[ADDRESS.Present_Temperature] = min(255, round(celsius))
    memory[ADDRESS.Moving] = state["target_speed"] != 0


@compiled()
def control(memory: Memory, state: State, goal: int) -> int:
    """Run the loop once towards ``goal``, in ticks, and return the duty."""
    _estimate_speed(state)
    _watch_sensors(memory, state)
    duty = 0
    if memory[ADDRESS.Torque_Enable] == 1 and not _tripped(memory, _HOT | _BAD_VOLTAGE):
        _advance_profile(memory, state, goal)
        duty = _position_loop(memory, state)
    else:
        hold_here(state)
    duty = _limit_overload(memory, state, duty)
    state["duty"] = duty
    return max(-MAX_DUTY, min(MAX_DUTY, duty))


@compiled()
def hold_here(state: State) -> None:
    """Forget the goal, so that turning the torque on does not move the joint."""
    state["goal"] = state["position"]
    state["target"] = state["position"] * _FINE
    state["target_speed"] = state["window_error"] = state["error_change"] = state["error_sum"] = 0


@njit()
def _advance_profile(memory: Memory, state: State, goal: int) -> None:
    """Move the target along a trapezoid that stops at the goal."""
    if goal != state["goal"]:
        state["goal"], state["can_stop"] = goal, 0
    top_speed = _byte(memory, ADDRESS.Maximum_Velocity_Limit) * _SPEED_UNIT_TICKS_S
    requested = _word(memory, ADDRESS.Goal_Velocity) & 0x7FFF
    if requested or not memory[ADDRESS.Phase] & _ZERO_SPEED_IS_FULL_BIT:
        top_speed = min(top_speed, requested)
    top_speed *= _FINE // 1000
    step = _byte(memory, ADDRESS.Acceleration) or (
        _byte(memory, ADDRESS.Maximum_Acceleration) * _byte(memory, ADDRESS.Acceleration_Multiplier)
    )

    distance = goal * _FINE - state["target"]
    direction = np.sign(distance) if distance else -np.sign(state["target_speed"])
    distance, speed = abs(distance), state["target_speed"] * direction
    if step == 0:
        speed, state["can_stop"] = top_speed, 1
    elif speed < 0:
        speed = min(0, speed + step)
    else:
        braking_steps = speed // step
        braking_distance = braking_steps * speed - step * braking_steps * (braking_steps + 1) // 2
        if braking_distance <= distance:
            state["can_stop"] = 1
        speed = min(top_speed, speed + step) if braking_distance < distance else speed - step

    # A goal that arrived too late to brake for is overshot; any other ends the move exactly.
    if state["can_stop"] and speed >= distance:
        state["target"], state["target_speed"] = goal * _FINE, 0
    else:
        state["target_speed"] = speed * direction
        state["target"] += state["target_speed"]


@njit()
def _position_loop(memory: Memory, state: State) -> int:
    error = _divide(state["target"], _FINE) - state["position"]
    error -= max(
        -_byte(memory, ADDRESS.CW_Dead_Zone), min(_byte(memory, ADDRESS.CCW_Dead_Zone), error)
    )

    # The D term is sampled once per window and held in between.
    state["window_ms"] += 1
    if state["window_ms"] >= memory[ADDRESS.DTs]:
        state["error_change"] = error - state["window_error"]
        state["window_ms"], state["window_error"] = 0, error

    duty = (
        _divide(_byte(memory, ADDRESS.P_Coefficient) * error, 4)
        + _divide(
            _byte(memory, ADDRESS.D_Coefficient) * state["error_change"],
            4 if state["strong_derivative"] else 8,
        )
        + _divide(_byte(memory, ADDRESS.I_Coefficient) * state["error_sum"], 500)
    )
    duty += np.sign(duty) * _byte(memory, ADDRESS.Minimum_Startup_Force)
    limit = min(1000, _word(memory, ADDRESS.Torque_Limit))
    limited: int = max(-limit, min(limit, duty))
    if memory[ADDRESS.I_Coefficient] and state["speed"] == 0:
        state["error_sum"] += error - (duty - limited)
    return limited


@njit()
def _limit_overload(memory: Memory, state: State, duty: int) -> int:
    """Cut the duty once a hard push has gone nowhere for too long, until the demand falls."""
    reduced = 10 * _byte(memory, ADDRESS.Protective_Torque)
    if state["stall_direction"] == 0:
        if abs(duty) > 10 * _byte(memory, ADDRESS.Overload_Torque):
            state["stall_direction"], state["stall_position"] = np.sign(duty), state["position"]
            state["stall_ms"] = 0
        return duty

    overloaded = memory[ADDRESS.Status] & _OVERLOAD != 0
    moved = abs(state["position"] - state["stall_position"]) > _STALL_TRAVEL_TICKS
    if overloaded and state["overload_latches"]:
        return max(-reduced, min(reduced, duty))
    if duty * state["stall_direction"] < reduced or (moved and not overloaded):
        state["stall_direction"] = 0
        _flag(memory, _OVERLOAD, False)
        return duty

    state["stall_ms"] += 1
    _flag(memory, _OVERLOAD, state["stall_ms"] > 10 * _byte(memory, ADDRESS.Protection_Time))
    return reduced * state["stall_direction"] if _tripped(memory, _OVERLOAD) else duty


@njit()
def _watch_sensors(memory: Memory, state: State) -> None:
    in_range = (
        memory[ADDRESS.Min_Voltage_Limit]
        <= memory[ADDRESS.Present_Voltage]
        <= memory[ADDRESS.Max_Voltage_Limit]
    )
    _flag(memory, _BAD_VOLTAGE, not in_range)

    limit_c = _byte(memory, ADDRESS.Max_Temperature_Limit)
    excess_c = _byte(memory, ADDRESS.Present_Temperature) - limit_c
    _flag(memory, _HOT, excess_c >= -_COOLING_C if memory[ADDRESS.Status] & _HOT else excess_c > 0)

    over = 0 < _word(memory, ADDRESS.Protection_Current) <= _word(memory, ADDRESS.Present_Current)
    state["over_current_ms"] = state["over_current_ms"] + 1 if over else 0
    if memory[ADDRESS.Torque_Enable] == 1:
        patience_ms = 10 * _byte(memory, ADDRESS.Over_Current_Protection_Time)
        _flag(memory, _OVER_CURRENT, 0 < patience_ms < state["over_current_ms"])
        if _tripped(memory, _OVER_CURRENT):
            memory[ADDRESS.Torque_Enable] = 0


@njit()
def _estimate_speed(state: State) -> None:
    state["speed_ms"] += 1
    if state["speed_ms"] == _SPEED_WINDOW_MS:
        state["speed"] = (state["position"] - state["speed_position"]) * _SPEED_UNIT_TICKS_S
        state["speed_ms"], state["speed_position"] = 0, state["position"]


@njit()
def _tripped(memory: Memory, alarms: int) -> bool:
    return bool(memory[ADDRESS.Status] & memory[ADDRESS.Unloading_Condition] & alarms)


@njit()
def _flag(memory: Memory, alarm: int, raised: bool) -> None:
    status = _byte(memory, ADDRESS.Status)
    memory[ADDRESS.Status] = status | alarm if raised else status & ~alarm


@njit()
def _divide(dividend: int, divisor: int) -> int:
    """Round towards zero, as C does."""
    return dividend // divisor if dividend >= 0 else -(-dividend // divisor)


@njit()
def _byte(memory: Memory, address: int) -> int:
    """Widen a register, so that arithmetic on it is signed."""
    return int(np.int64(memory[address]))


@njit()
def _word(memory: Memory, address: int) -> int:
    return _byte(memory, address) + 256 * _byte(memory, address + 1)


@njit()
def _put_word(memory: Memory, address: int, value: int, sign_bit: int) -> None:
    raw = value if value >= 0 else -value | 1 << sign_bit
    memory[address], memory[address + 1] = raw & 0xFF, raw >> 8 & 0xFF
