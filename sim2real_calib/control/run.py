"""The state machine of a run, from a checked arm to a parked or holding one.

    waiting ──start──▶ ready ──command──▶ moving ──park or stop──▶ braking ──▶ parking ──▶ parked
       │                 │                                            │           │
       └─────────────────┴──stop──▶ cancelled                         └───────────┴──▶ holding

A moving run pauses while it has no commands, and goes on if they come back in time.

It lives in the bridge, so the arm parks even if its commander is gone. It does no I/O.
"""

import shlex
from collections import deque
from dataclasses import dataclass
from enum import StrEnum, auto

import numpy as np

from sim2real_calib.arm.driver import Reading
from sim2real_calib.arm.so101 import JOINTS, SO101
from sim2real_calib.arrays import Floats
from sim2real_calib.logs.rosbag.topics import NS_PER_S, JointSample
from sim2real_calib.safety.description import ArmDescription
from sim2real_calib.safety.guard import BadCommandError, CommandQueue, Envelope, Guard, stalled_ns
from sim2real_calib.safety.monitor import FaultDetector, Stop
from sim2real_calib.safety.roll_stop import RollStop
from sim2real_calib.safety.route import ROUTE, Route, glide
from sim2real_calib.safety.statics import Relief, Statics


@dataclass(frozen=True)
class RunConfig:
    """How a run pauses, brakes and parks. Tuned by judgement."""

    max_pause_s: float = 5.0  # A commander that has not come back by then is taken to be dead.
    caught_up_rad: float = 0.1  # After a pause, the goals move slowly until they are this close.
    backlog_ns: int = 500_000_000  # After a stall, a commander's newest target may take this long.
    at_rest_rad: float = 0.15
    held_rad: float = 0.6  # No servo that still holds its goal is further from it.
    braking_s: float = 0.3
    relief_s: float = 0.6  # Time to see whether a relieved joint sinks.
    settle_s: float = 0.4  # At rest, before the torque goes off.
    max_stride: int = 4  # Periods of the way back that one late cycle may cover.


RUN = RunConfig()


class Phase(StrEnum):
    """Where a run stands."""

    WAITING = auto()
    READY = auto()
    MOVING = auto()
    BRAKING = auto()
    PARKING = auto()
    PARKED = auto()
    HOLDING = auto()
    CANCELLED = auto()

    @property
    def idle(self) -> bool:
        """Whether the run has yet to write to the arm."""
        return self in (Phase.WAITING, Phase.READY)

    @property
    def commanded(self) -> bool:
        """Whether the run takes commands."""
        return self in (Phase.READY, Phase.MOVING)

    @property
    def final(self) -> bool:
        return self in _OUTCOMES

    @property
    def outcome(self) -> str:
        """What a final phase means for the person at the desk."""
        return _OUTCOMES[self]


_OUTCOMES = {
    Phase.PARKED: "The arm is parked and its torque is off.",
    Phase.HOLDING: "The servos hold their last goal.",
    Phase.CANCELLED: "The arm was not moved.",
}


class Run:
    """Decides each cycle's goal. A stop latches: only a new run, from rest, takes commands again.

    Attributes:
        phase: Where the run stands.
        causes: Why it ended early, the first reason first. Empty for a run that went well.
        detector: What watches the arm for faults.
        paused_ns: When the goals froze, for want of commands or cycles, unless the run has resumed.
    """

    def __init__(self, arm: ArmDescription, command_timeout_s: float) -> None:
        self.phase = Phase.WAITING
        self.causes: list[str] = []
        self.paused_ns: int | None = None
        self._arm = arm
        self._command_timeout_s = command_timeout_s
        self._route = Route(arm)
        self._commands = CommandQueue(arm.rest_rad, arm.servos.half_range_rad)
        self._silent_cycles = self._braking_cycles = 0
        self._pause_cause = ""
        self._may_park = True
        self._recovering = self._catching_up = False
        self._relief = Relief(Statics(arm))
        self._way_back: deque[Floats] = deque()
        self._read_ns = self._backlog_until_ns = 0
        self._start_from(arm.rest_rad)

    @property
    def notes(self) -> list[str]:
        """Findings on the way that did not end the run."""
        return self._roll_stop.notes

    @property
    def ending(self) -> str:
        """Why a finished run stopped early, if it did, what it found, and how it left the arm."""
        return " ".join([*self.causes, *self.notes, self.phase.outcome])

    @property
    def paused(self) -> bool:
        """Whether the arm stands still, and waits for its commander."""
        return self.phase is Phase.MOVING and self.paused_ns is not None

    def ending_with_advice(self, port: str) -> str:
        """Return the ending of a stopped run, and what the user can do next."""
        if self.phase is Phase.HOLDING:
            port = shlex.quote(port)
            return (
                f"{self.ending} To fold the arm, clear its way and run `sim2real-calib park --port "
                f"{port}`. To let it go limp in your hands, run `sim2real-calib release --port "
                f"{port}`."
            )
        return self.ending

    def start(self) -> None:
        """Take the start command. Until it comes, joint commands are ignored."""
        if self.phase is Phase.WAITING:
            self.phase = Phase.READY

    def recover(self) -> None:
        """Start, only to fold an arm that an earlier run left holding."""
        self._recovering = True
        self.start()

    def command(self, command: JointSample, now_ns: int) -> None:
        if not self.phase.commanded:
            return
        try:
            self._commands.push(command, now_ns)
        except BadCommandError as error:
            self.stop(Stop(f"A command was refused: {error}.", park=True))
            return
        if not self._commands.dropped:
            self._silent_cycles, self.paused_ns = 0, None

    def park(self) -> None:
        """End the run. It counts as complete if the commander has brought the arm back."""
        if self.phase is Phase.MOVING and not self._away_from_rest(self._guard.goal_rad):
            self._brake()
        else:
            self.stop(Stop("The run was asked to park before its end.", park=True))

    def interrupt(self, insisted: bool) -> None:
        """Park on the first Ctrl+C, and hold on the second."""
        self.stop(Stop("The run was interrupted.", park=True))
        if insisted:
            self.stop(Stop("A second Ctrl+C stopped it from parking."))

    def stop(self, stop: Stop) -> None:
        ending = self.phase in (Phase.BRAKING, Phase.PARKING)
        if self.phase.final or (ending and stop.park):
            return
        if self._may_park:
            self.causes.append(stop.cause)
            self._may_park = stop.park
            if self.phase.idle:
                self.phase = Phase.CANCELLED
                return
            self._brake()
        if stop.pushing:
            self._end_pushing(stop.pushing)

    def lose_bus(self, cause: str) -> None:
        """Give up at once, since no goal can be trusted to arrive."""
        self.causes.append(cause)
        self.phase = Phase.CANCELLED if self.phase.idle else Phase.HOLDING

    def step(self, stamp_ns: int, reading: Reading) -> Floats | None:
        """Return the goal to send after this reading, if any."""
        self._position_rad = reading.position_rad
        elapsed_ns, self._read_ns = stamp_ns - self._read_ns, stamp_ns
        if not self.phase.idle and stalled_ns(elapsed_ns):
            self._handle_stall(elapsed_ns)
        if self.phase is Phase.READY and (self._commands or self._recovering):
            self._begin_moving()
        if self.phase.idle or self.phase.final:
            return None
        for stop in self.detector.check(self._guard.goal_rad, stamp_ns, reading):
            self.stop(stop)
        if self.phase is Phase.MOVING:
            self._follow_commands(stamp_ns)
        elif self.phase is Phase.BRAKING:
            self._await_standstill()
        elif self.phase is Phase.PARKING:
            self._follow_way_back(elapsed_ns / NS_PER_S)
        return None if self.phase is Phase.PARKED else self._guard.goal_rad

    def _handle_stall(self, elapsed_ns: int) -> None:
        began_ns, stalled_s = self._read_ns - elapsed_ns, elapsed_ns / NS_PER_S
        if stalled_s > self._command_timeout_s + RUN.max_pause_s:
            # By now someone may have taken the run for ended, and reached for the arm.
            self.paused_ns = self.paused_ns or began_ns
            self.stop(Stop(f"The bridge did not run for {stalled_s:.0f} s, too long to go on."))
        elif self.phase is Phase.MOVING:
            # Otherwise all that fell due meanwhile would be skipped.
            last_due_ns = self._commands.postpone(stalled_ns(elapsed_ns), began_ns)
            self._backlog_until_ns = max(last_due_ns, self._read_ns) + RUN.backlog_ns

    def _begin_moving(self) -> None:
        if not self._recovering and (moved := self._away_from_rest(self._position_rad)):
            self.stop(Stop(f"{moved} was moved after the arm was checked. Start again."))
            return
        far = np.abs(self._arm.servos.held_goal_rad - self._position_rad) > RUN.held_rad
        if self._recovering and far.any():
            cure = "Use `sim2real-calib release`, then switch the power off and on."
            self.stop(Stop(f"{JOINTS[far.argmax()]} reads far from the goal it holds. {cure}"))
            return
        self._start_from(self._position_rad)
        self.phase = Phase.MOVING
        if self._recovering:
            self._brake()

    def _start_from(self, position_rad: Floats) -> None:
        # A servo that already holds keeps its goal, or the joint would dip.
        near_rad = RUN.held_rad if self._recovering else RUN.at_rest_rad
        held_rad, reach_rad = self._arm.servos.held_goal_rad, self._arm.servos.half_range_rad
        holding = np.abs(held_rad - position_rad) < near_rad
        goal_rad = np.where(holding, held_rad, position_rad).clip(-reach_rad, reach_rad)
        envelope = Envelope.around(reach_rad, self._arm.rest_rad, goal_rad)
        self._guard = Guard(envelope, goal_rad, 1 / self._arm.rate_hz)
        self._roll_stop = RollStop(self._arm, position_rad)
        self.detector = FaultDetector(self._arm, position_rad)
        self._position_rad = position_rad

    def _follow_commands(self, now_ns: int) -> None:
        # Silence is counted in cycles, so a stall of the bridge is not blamed on the commander.
        self._silent_cycles += 1
        if self._silent_cycles >= self._command_timeout_s * self._arm.rate_hz:
            self._await_commander(now_ns)
        elif (target_rad := self._commands.target_rad(now_ns)) is not None:
            self._catching_up |= now_ns < self._backlog_until_ns
            before_rad = self._guard.goal_rad
            if obstacle := self._route.obstacle(self._advance(target_rad)):
                self._guard.hold(before_rad)
                self.stop(Stop(f"A command was refused: {obstacle}.", park=True))
            elif fault := self._roll_stop.fault:
                self.stop(fault)

    def _await_commander(self, now_ns: int) -> None:
        if self.paused_ns is None:
            self.paused_ns = now_ns
            why = self._commands.dropped
            self._pause_cause = f"sends commands that are {why}" if why else "fell silent"
            self._commands.clear()
            self._guard.hold(self._guard.goal_rad)
            self._catching_up = True  # A commander that keeps to the clock will have moved on.
        limit_s = self._command_timeout_s + RUN.max_pause_s
        if self._silent_cycles >= limit_s * self._arm.rate_hz:
            cause = f"The commander {self._pause_cause}: nothing to follow for {limit_s:.0f} s."
            self.stop(Stop(cause, park=True))

    def _advance(self, target_rad: Floats) -> Floats:
        target_rad = self._roll_stop.limit(target_rad, self._position_rad)
        if np.abs(target_rad - self._guard.goal_rad).max() <= RUN.caught_up_rad:
            self._catching_up = False
        full_speed = [joint.follows and not self._catching_up for joint in self.detector.joints]
        return self._guard.advance(target_rad, full_speed)

    def _brake(self) -> None:
        self.phase = Phase.BRAKING
        self._catching_up = False
        self._braking_cycles = round(RUN.braking_s * self._arm.rate_hz)
        self._guard.hold(self._guard.goal_rad)

    def _end_pushing(self, joints: tuple[int, ...]) -> None:
        from_rest_rad = np.abs(self._position_rad - self._arm.rest_rad)
        if from_rest_rad[SO101.gravity_loaded].max() < RUN.at_rest_rad:
            # A servo that was turned past its seam ignores every goal. At rest it can go limp.
            self.causes.append("If it ran off by itself, switch the power off and on.")
            self.phase = Phase.PARKED
        elif fresh := set(joints) - self._relief.joints:
            self._braking_cycles = round(RUN.relief_s * self._arm.rate_hz)
            self._guard.hold(self._relief.relieve(fresh, self._guard.goal_rad, self._position_rad))

    def _await_standstill(self) -> None:
        self._guard.hold(self._relief.catch(self._guard.goal_rad, self._position_rad))
        self._braking_cycles -= 1
        if self._braking_cycles > 0:
            return
        if not self._may_park:
            self.phase = Phase.HOLDING
        elif waypoints_rad := self._route.way_back(self._guard.goal_rad, self._recovering):
            path_rad = glide(waypoints_rad, ROUTE.speed_rad_s, 1 / self._arm.rate_hz)
            settling = round(RUN.settle_s * self._arm.rate_hz)
            self._way_back = deque(np.pad(path_rad, ((0, settling), (0, 0)), mode="edge"))
            self.phase = Phase.PARKING
        else:
            self.stop(Stop("The way back to rest may not be clear."))

    def _follow_way_back(self, elapsed_s: float) -> None:
        if self._way_back:
            # Keep to the clock, so that a slow bus still parks before a launcher kills the node.
            stride = min(round(elapsed_s * self._arm.rate_hz), RUN.max_stride, len(self._way_back))
            for _ in range(stride - 1):
                self._way_back.popleft()
            self._advance(self._way_back.popleft())
        elif short := self._away_from_rest(self._position_rad):
            self.stop(Stop(f"{short} did not get back to rest."))
        else:
            self.phase = Phase.PARKED

    def _away_from_rest(self, angles_rad: Floats) -> str | None:
        """Name the joint that is furthest from the rest pose, unless all are close to it."""
        distances_rad = np.abs(angles_rad - self._arm.rest_rad)
        return JOINTS[distances_rad.argmax()] if distances_rad.max() > RUN.at_rest_rad else None
