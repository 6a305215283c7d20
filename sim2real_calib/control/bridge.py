"""The only code that writes to an arm: one reading and one guarded goal in each cycle."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from sim2real_calib.arm.driver import Driver, DriverError, Reading
from sim2real_calib.arm.so101 import JOINTS
from sim2real_calib.arrays import Floats
from sim2real_calib.control.run import Phase, Run
from sim2real_calib.errors import InputError
from sim2real_calib.logs.rosbag import topics
from sim2real_calib.logs.rosbag.topics import Diagnostic, JointSample, Topic, encode_diagnostics
from sim2real_calib.safety.description import ArmDescription, Workspace
from sim2real_calib.safety.preflight import RefusalError, pose_problems

type Clock = Callable[[], int]
"""Returns nanoseconds."""
type Publish = Callable[[Topic, bytes, int], None]
"""Takes a topic, a CDR message and its stamp."""

_NOT_REPORTED = np.empty(0)  # How a JointState leaves out a quantity.


@dataclass(frozen=True)
class CycleConfig:
    """How the bridge judges and reports its transfers. Tuned by judgement."""

    max_failures: int = 10
    forgiven_per_cycle: float = 0.1  # So a bus that loses one cycle in ten, or more, is given up.
    half_read_ns: int = 1_000_000  # A reading is stamped at most this long after the request,
    stalled_read_ns: int = 25_000_000  # and one that takes longer than this is repeated.
    least_timeout_cycles: int = 5  # With fewer, the run would pause between ordinary commands.
    diagnostics_interval_ns: int = 250_000_000


CYCLE = CycleConfig()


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
        least_s = CYCLE.least_timeout_cycles / self.rate_hz
        if not least_s <= self.command_timeout_s <= 5:
            raise InputError(
                f"at {self.rate_hz:g} Hz the command timeout must be {least_s:g} to 5 s, not "
                f"{self.command_timeout_s:g}"
            )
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
    """Joins a driver to a ``Run``, and publishes what was read and what was really sent.

    Creating it checks the arm and writes nothing. After ``run.start()``, the first command turns
    the torque on.

    Attributes:
        arm: The arm as it was found.
        run: Takes requests to start, to park and to stop.
    """

    def __init__(
        self,
        driver: Driver,
        settings: BridgeSettings,
        clock: Clock,
        publish: Publish,
        rest_rad: Floats | None = None,
    ) -> None:
        self._driver = driver
        self._clock = clock
        self._publish = publish
        self.arm = _describe(driver, settings, rest_rad)
        self.run = Run(self.arm, settings.command_timeout_s)
        self._diagnostics = _Diagnostics()
        self._failures = 0.0
        self._driving = self._released = False
        self._status: tuple[Phase, bool, int] | None = None
        self._stopped_ns: int | None = None
        publish(topics.DESCRIPTION, topics.encode_document(self.arm.to_document()), clock())

    @classmethod
    def for_parking(cls, driver: Driver, before: ArmDescription, clock: Clock) -> Self:
        """Return a bridge whose cycles fold an arm, from any pose, as it was ``before`` a run."""
        settings = BridgeSettings(
            rate_hz=before.rate_hz,
            reversed_joints=np.array(JOINTS)[before.signs < 0].tolist(),
            workspace=before.workspace,
        )
        bridge = cls(driver, settings, clock, lambda *_: None, before.rest_rad)
        bridge.run.recover()
        return bridge

    def command(self, command: JointSample) -> None:
        self.run.command(command, self._clock())

    def cycle(self) -> JointSample | None:
        """Read, decide and write once. Return the reading, or None if a transfer failed."""
        try:
            state = self._exchange()
            self._failures = max(0, self._failures - CYCLE.forgiven_per_cycle)
        except DriverError as error:
            state = None
            self._failures += 1 + len(error.silent_joints)  # Each was a failed transfer too.
            self._diagnostics.count_error()
            if self._failures >= CYCLE.max_failures and not self.run.phase.final:
                self.run.lose_bus(f"The bus is lost: {str(error).rstrip('.')}.")
        if self.run.phase is Phase.PARKED and not self._released:
            self._release()
        self.publish_status()
        return state

    def publish_status(self) -> None:
        """Publish the run's phase, pause and causes if they have changed. Each cycle does so."""
        if (status := (self.run.phase, self.run.paused, len(self.run.causes))) == self._status:
            return
        self._status = status
        now_ns = self._clock()
        if self.run.causes and self._stopped_ns is None:
            self._stopped_ns = self.run.paused_ns or now_ns
        document: dict[str, object] = {
            "phase": self.run.phase,
            "paused": self.run.paused,
            "cause": " ".join(self.run.causes),
            "stopped_ns": self._stopped_ns,
        }
        if notes := self.run.notes:
            document["notes"] = notes
        self._publish(topics.RUN_STATUS, topics.encode_document(document), now_ns)

    def _exchange(self) -> JointSample:
        asked_ns, read_ns, reading = self._timed_read()
        if read_ns > CYCLE.stalled_read_ns:
            # Nothing tells when that reading was taken, and a wrong stamp looks like a jump.
            asked_ns, read_ns, reading = self._timed_read()
        # The servos answer at once, so a long transfer means that this process was kept waiting.
        state = JointSample(
            asked_ns + min(read_ns // 2, CYCLE.half_read_ns),
            reading.position_rad,
            _NOT_REPORTED if reading.speed_rad_s is None else reading.speed_rad_s,
            _NOT_REPORTED if reading.duty is None else reading.duty,
        )
        try:
            if (goal_rad := self.run.step(state.stamp_ns, reading)) is not None:
                self._write(goal_rad)
        finally:
            self._publish(topics.STATES, state.encode(), state.stamp_ns)
        if report := self._diagnostics.update(asked_ns, read_ns, reading):
            self._publish(topics.DIAGNOSTICS, report, self._clock())
        return state

    def _timed_read(self) -> tuple[int, int, Reading]:
        """Return when the servos were asked, how long the transfer took, and their answer."""
        asked_ns = self._clock()
        reading = self._driver.read()
        return asked_ns, self._clock() - asked_ns, reading

    def _write(self, goal_rad: Floats) -> None:
        send = self._driver.write_goals if self._driving else self._driver.take_hold
        sent = JointSample(self._clock(), send(goal_rad))
        self._driving = True
        self._publish(topics.SENT_COMMANDS, sent.encode(), sent.stamp_ns)

    def _release(self) -> None:
        self._released = True
        try:
            self._driver.release()
        except DriverError as error:
            self.run.lose_bus(f"The arm is at rest, but {error}")


def _describe(driver: Driver, settings: BridgeSettings, rest_rad: Floats | None) -> ArmDescription:
    """Refuse an unfit arm. Unless its rest pose is given, to park it there, it must be folded."""
    found = driver.inspect(to_park=rest_rad is not None)
    problems = found.problems
    if rest_rad is None:
        problems = problems or tuple(pose_problems(found.position_rad, settings.signs))
        reach_rad = found.servos.half_range_rad
        rest_rad = found.position_rad.clip(-reach_rad, reach_rad)
    if problems:
        raise RefusalError("\n  ".join(["the arm was not moved:", *problems]))
    return ArmDescription(
        servos=found.servos,
        rest_rad=rest_rad,
        signs=settings.signs,
        workspace=settings.workspace,
        supply_v=found.supply_v,
        rate_hz=settings.rate_hz,
        notes=found.notes,
    )


class _Diagnostics:
    """Reports the servos' health and the loop's timing, a few times a second."""

    def __init__(self) -> None:
        self._bus_errors = self._longest_read_ns = 0
        self._starts_ns: list[int] = []
        encode_diagnostics(0, [])  # The first call compiles code, so it must not fall in a cycle.

    def count_error(self) -> None:
        self._bus_errors += 1

    def update(self, start_ns: int, read_ns: int, reading: Reading) -> bytes | None:
        """Count one cycle, and return a DiagnosticArray when one is due."""
        self._starts_ns.append(start_ns)
        self._longest_read_ns = max(self._longest_read_ns, read_ns)
        if start_ns - self._starts_ns[0] < CYCLE.diagnostics_interval_ns:
            return None
        periods_ms = np.diff(self._starts_ns) / 1e6
        timing = {
            "mean_period_ms": float(periods_ms.mean()),
            "longest_period_ms": float(periods_ms.max()),
            "longest_read_ms": self._longest_read_ns / 1e6,
            "bus_errors": self._bus_errors,
        }
        self._starts_ns, self._longest_read_ns = [start_ns], 0
        return encode_diagnostics(start_ns, [*_servo_rows(reading), Diagnostic("loop", timing)])


def _servo_rows(reading: Reading) -> Iterator[Diagnostic]:
    if not (health := reading.health):
        return
    for index, joint in enumerate(JOINTS):
        alarm = health.alarms.get(index)
        values = {
            "voltage_v": health.voltage_v[index],
            "temperature_c": health.temperature_c[index],
            "load": np.nan if reading.duty is None else reading.duty[index],
            "alarms": alarm.code if alarm else 0,
        }
        yield Diagnostic(joint, values, alarm.name if alarm else "")
