"""The only code that writes to an arm: one reading and one guarded goal in each cycle."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from sim2real_calib.arm.bus import LEROBOT_ACCELERATION, Bus, BusError, Feedback
from sim2real_calib.arm.lerobot_calibration import ArmCalibration
from sim2real_calib.arm.so101 import JOINTS
from sim2real_calib.arm.sts3215 import RAD_PER_TICK
from sim2real_calib.arrays import Floats
from sim2real_calib.control.run import Phase, Run
from sim2real_calib.errors import InputError
from sim2real_calib.logs.rosbag import topics
from sim2real_calib.logs.rosbag.topics import Diagnostic, JointSample, Topic, encode_diagnostics
from sim2real_calib.safety.description import ArmDescription, Workspace
from sim2real_calib.safety.monitor import name_alarms
from sim2real_calib.safety.preflight import check_arm, median_supply_v, remarks

# The servos' health and the loop's timing, a few times a second.

_INTERVAL_NS = 250_000_000


class Diagnostics:
    """Sums up the cycles since the last report."""

    def __init__(self) -> None:
        self.bus_errors = 0
        self._starts_ns: list[int] = []
        self._longest_read_ns = 0
        encode_diagnostics(0, [])  # The first call compiles code, so it must not fall in a cycle.

    def update(self, start_ns: int, read_ns: int, feedback: Feedback) -> bytes | None:
        """Count one cycle, and return a DiagnosticArray when one is due."""
        self._starts_ns.append(start_ns)
        self._longest_read_ns = max(self._longest_read_ns, read_ns)
        if start_ns - self._starts_ns[0] < _INTERVAL_NS:
            return None
        periods_ms = np.diff(self._starts_ns) / 1e6
        timing = {
            "mean_period_ms": float(periods_ms.mean()),
            "longest_period_ms": float(periods_ms.max()),
            "longest_read_ms": self._longest_read_ns / 1e6,
            "bus_errors": self.bus_errors,
        }
        self._starts_ns, self._longest_read_ns = [start_ns], 0
        servos = [_servo(index, feedback) for index in range(len(JOINTS))]
        return encode_diagnostics(start_ns, [*servos, Diagnostic("loop", timing)])


def _servo(index: int, feedback: Feedback) -> Diagnostic:
    status = int(feedback.status[index])
    values = {
        "voltage_v": feedback.voltage_v[index],
        "temperature_c": feedback.temperature_c[index],
        "load": feedback.load[index],
        "alarms": status,
    }
    return Diagnostic(JOINTS[index], values, name_alarms(status) if status else "")


type Clock = Callable[[], int]
"""Returns nanoseconds."""
type Publish = Callable[[Topic, bytes, int], None]
"""Takes a topic, a CDR message and its stamp."""

_MAX_FAILURES = 10
_FORGIVEN_PER_CYCLE = 0.1  # So a bus that loses one cycle in ten, or more, is given up.
_CHECK_READINGS = 5
_HALF_READ_NS = 1_000_000
_STALLED_READ_NS = 25_000_000


@dataclass(frozen=True)
class BridgeSettings:
    """What the user may choose. The bridge node's parameters describe each one."""

    rate_hz: float = 100.0
    command_timeout_s: float = 0.18
    reversed_joints: Sequence[str] = ()
    workspace: Workspace = field(default_factory=Workspace)

    def __post_init__(self) -> None:
        if not 50 <= self.rate_hz <= 250:
            raise InputError(f"the rate must be 50 to 250 Hz, not {self.rate_hz:g}")
        if not 0 < self.command_timeout_s <= 5:
            raise InputError("the command timeout must be above 0 and at most 5 s")
        if unknown := [name for name in self.reversed_joints if name not in JOINTS]:
            raise InputError(f"there is no joint '{unknown[0]}', only {', '.join(JOINTS)}")

    @property
    def signs(self) -> Floats:
        return np.where(np.isin(JOINTS, list(self.reversed_joints)), -1.0, 1.0)


def steady_clock() -> Clock:
    """Return a clock that starts at the Unix time, and does not jump when that is adjusted."""
    # On Windows, the monotonic clock ticks only every 16 ms.
    epoch_ns = time.time_ns() - time.perf_counter_ns()
    return lambda: epoch_ns + time.perf_counter_ns()


class Bridge:
    """Joins a bus to a ``Run``, and publishes what was read and what was really sent.

    Creating it checks the arm and writes nothing. After ``run.start()``, the first command turns
    the torque on.

    Attributes:
        arm: The arm as it was found.
        run: Takes requests to start, to park and to stop.
    """

    def __init__(
        self,
        bus: Bus,
        calibration: ArmCalibration,
        settings: BridgeSettings,
        clock: Clock,
        publish: Publish,
        rest_rad: Floats | None = None,
    ) -> None:
        self._bus = bus
        self._clock = clock
        self._publish = publish
        self.arm = _inspect(bus, calibration, settings, rest_rad)
        self.run = Run(self.arm, settings.command_timeout_s)
        self._diagnostics = Diagnostics()
        self._failures = 0.0
        self._driving = self._released = False
        self._status: tuple[Phase, bool, int] | None = None
        self._stopped_ns: int | None = None
        publish(topics.DESCRIPTION, topics.encode_document(self.arm.to_document()), clock())

    @classmethod
    def for_parking(cls, bus: Bus, before: ArmDescription, clock: Clock) -> Self:
        """Return a bridge whose cycles fold an arm, from any pose, as it was ``before`` a run."""
        settings = BridgeSettings(
            rate_hz=before.rate_hz,
            reversed_joints=np.array(JOINTS)[before.signs < 0].tolist(),
            workspace=before.workspace,
        )
        bridge = cls(bus, before.calibration, settings, clock, lambda *_: None, before.rest_rad)
        bridge.run.recover()
        return bridge

    def command(self, command: JointSample) -> None:
        self.run.command(command, self._clock())

    def cycle(self) -> JointSample | None:
        """Read, decide and write once. Return the reading, or None if a transfer failed."""
        try:
            state = self._exchange()
            self._failures = max(0, self._failures - _FORGIVEN_PER_CYCLE)
        except BusError as error:
            state = None
            self._failures += 1 + len(error.silent_joints)  # Each was a failed transfer too.
            self._diagnostics.bus_errors += 1
            if self._failures >= _MAX_FAILURES and not self.run.phase.final:
                self.run.lose_bus(f"The bus is lost: {str(error).rstrip('.')}.")
        if self.run.phase is Phase.PARKED and not self._released:
            self._release()
        self.publish_status()
        return state

    def _exchange(self) -> JointSample:
        asked_ns, read_ns, feedback = self._timed_read()
        if read_ns > _STALLED_READ_NS:
            # Nothing tells when that reading was taken, and a wrong stamp looks like a jump.
            asked_ns, read_ns, feedback = self._timed_read()
        # The servos answer at once, so a long transfer means that this process was kept waiting.
        state = JointSample(
            asked_ns + min(read_ns // 2, _HALF_READ_NS),
            self.arm.calibration.to_rad(feedback.position_ticks),
            feedback.speed_ticks_s.astype(float) * RAD_PER_TICK,
            feedback.load,
        )
        try:
            if (goal_rad := self.run.step(state, feedback)) is not None:
                self._write(goal_rad)
        finally:
            self._publish(topics.STATES, state.encode(), state.stamp_ns)
        if report := self._diagnostics.update(asked_ns, read_ns, feedback):
            self._publish(topics.DIAGNOSTICS, report, self._clock())
        return state

    def _timed_read(self) -> tuple[int, int, Feedback]:
        """Return when the servos were asked, how long the transfer took, and their answer."""
        asked_ns = self._clock()
        feedback = self._bus.read_feedback()
        return asked_ns, self._clock() - asked_ns, feedback

    def _write(self, goal_rad: Floats) -> None:
        if not self._driving:
            self._bus.set_acceleration(LEROBOT_ACCELERATION)
        goal_ticks = self.arm.calibration.to_ticks(goal_rad)
        sent = JointSample(self._clock(), self.arm.calibration.to_rad(goal_ticks))
        self._bus.write_goals(goal_ticks)
        self._publish(topics.SENT_COMMANDS, sent.encode(), sent.stamp_ns)
        if not self._driving and not all(r["Torque_Enable"] for r in self.arm.registers.values()):
            # A goal is only reported to turn the torque on. After one, no stale goal is chased.
            self._bus.set_torque(True)
        self._driving = True

    def _release(self) -> None:
        self._released = True
        try:
            self._bus.set_torque(False)
        except BusError as error:
            self.run.lose_bus(f"The arm is at rest, but {error}")

    def publish_status(self) -> None:
        """Publish the run's phase, pause and causes if they have changed. Each cycle does so."""
        if (status := (self.run.phase, self.run.paused, len(self.run.causes))) == self._status:
            return
        self._status = status
        now_ns = self._clock()
        if self.run.causes and self._stopped_ns is None:
            self._stopped_ns = self.run.paused_ns or now_ns
        document = {
            "phase": self.run.phase,
            "paused": self.run.paused,
            "cause": " ".join(self.run.causes),
            "stopped_ns": self._stopped_ns,
        }
        self._publish(topics.RUN_STATUS, topics.encode_document(document), now_ns)


def _inspect(
    bus: Bus, calibration: ArmCalibration, settings: BridgeSettings, rest_rad: Floats | None
) -> ArmDescription:
    registers = bus.read_registers()
    readings = _read_several(bus)
    check_arm(calibration, registers, readings, settings.signs, to_park=rest_rad is not None)
    if rest_rad is None:
        reach_rad = calibration.half_range_rad
        rest_rad = calibration.to_rad(readings[-1].position_ticks).clip(-reach_rad, reach_rad)
    return ArmDescription(
        calibration=calibration,
        registers={joint: _while_driven(registers[joint]) for joint in JOINTS},
        rest_rad=rest_rad,
        signs=settings.signs,
        workspace=settings.workspace,
        supply_v=median_supply_v(readings),
        rate_hz=settings.rate_hz,
        notes=remarks(registers),
    )


def _while_driven(registers: dict[str, int]) -> dict[str, int]:
    """Return a servo's settings as they are once the bridge has set the acceleration."""
    cap = registers["Maximum_Acceleration"] or LEROBOT_ACCELERATION
    return registers | {"Acceleration": min(cap, LEROBOT_ACCELERATION)}


def _read_several(bus: Bus) -> list[Feedback]:
    readings: list[Feedback] = []
    failures = 0
    while len(readings) < _CHECK_READINGS:
        try:
            readings.append(bus.read_feedback())
        except BusError:
            failures += 1
            if failures == _MAX_FAILURES:
                raise
    return readings
