"""The commands that move an arm, ``record`` and ``park``: a bridge cycled in this process."""

import gc
import shlex
import sys
import threading
import time
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass

from rich.progress import BarColumn, Progress, TextColumn

from sim2real_calib.arm.bus import LeRobotBus
from sim2real_calib.arm.driver import Driver
from sim2real_calib.arm.lerobot_calibration import ArmCalibration, find_calibration
from sim2real_calib.arm.serial_driver import SerialDriver
from sim2real_calib.cli.terminal import BAR_COLUMNS, confirm, stages
from sim2real_calib.control.bridge import Bridge, BridgeSettings, Clock, steady_clock
from sim2real_calib.control.interrupts import Interrupts, abort_on_interrupts, catch_interrupts
from sim2real_calib.control.run import Phase, Run
from sim2real_calib.errors import CalibError
from sim2real_calib.excitation.designs import find_design
from sim2real_calib.excitation.plan import Design, fit_plan
from sim2real_calib.excitation.player import Player, cycles
from sim2real_calib.excitation.preview import dry_run
from sim2real_calib.logs.rosbag.topics import Topic
from sim2real_calib.logs.rosbag.writer import BagWriter
from sim2real_calib.safety.description import Workspace
from sim2real_calib.safety.monitor import Stop
from sim2real_calib.safety.preflight import recall, remember


@dataclass(frozen=True)
class DriveConfig:
    """How often a moving arm's progress is shown. Tuned by judgement."""

    bar_refresh_hz: float = 4  # In a terminal.
    line_every_s: float = 2.0  # In a pipe or a file.


DRIVE = DriveConfig()


def record(arguments: Namespace) -> int:
    plan = f"designing the run that {arguments.refine} needs" if arguments.refine else "the plan"
    checking = f"Checking the arm and {plan}"
    if arguments.dry_run:
        with abort_on_interrupts(), stages() as begin:
            begin(checking)
            calibration, settings, design = _inputs(arguments)
            with closing(LeRobotBus(arguments.port)) as bus:
                outcome = dry_run(SerialDriver(bus, calibration), settings, design, arguments.out)
        print(outcome)
        return 0
    with catch_interrupts() as interrupts, ExitStack() as resources:
        with abort_on_interrupts():
            with stages() as begin:
                begin(checking)
                calibration, settings, design = _inputs(arguments)
                bag = resources.enter_context(closing(BagWriter(arguments.out)))
                bus = resources.enter_context(closing(LeRobotBus(arguments.port)))
                recorder = _RecordedRun(SerialDriver(bus, calibration), settings, design, bag)
            print(recorder.briefing, flush=True)
            confirm(arguments, "Move the arm now?")
        run = recorder.carry_out(interrupts)
        if run.causes:
            receipt = f" {bag.receipt(False)}" if bag.has_motion else ""
            raise CalibError(run.ending_with_advice(arguments.port) + receipt)
    print(run.ending, bag.receipt(True))
    print(f"Next: {_next_step(arguments)}")
    return 0


def park(arguments: Namespace) -> int:
    with closing(LeRobotBus(arguments.port)) as bus:
        driver = SerialDriver(bus)
        before, clock = recall(driver), steady_clock()
        confirm(arguments, "The arm will fold slowly; Ctrl+C holds it. Is its way clear?")
        bridge = Bridge.for_parking(driver, before, clock)
        with catch_interrupts() as interrupts:

            def hold_on_ctrl_c() -> None:
                if interrupts.keyed:
                    bridge.run.stop(Stop("Ctrl+C stopped it from parking."))

            _drive(bridge, None, clock, hold_on_ctrl_c)
    if bridge.run.phase is not Phase.PARKED:
        raise CalibError(bridge.run.ending_with_advice(arguments.port))
    print(bridge.run.ending)
    return 0


def load_calibration(arguments: Namespace) -> ArmCalibration:
    return ArmCalibration.load(arguments.lerobot_calibration or find_calibration(arguments.arm_id))


class _RecordedRun:
    """The bridge, the player and the bag. It checks the arm and the plan when it is created.

    Attributes:
        briefing: What the user should read before saying yes.
    """

    def __init__(
        self, driver: Driver, settings: BridgeSettings, design: Design, bag: BagWriter
    ) -> None:
        self._bag = bag
        self._bag_error: CalibError | None = None
        self._clock = steady_clock()
        self._bridge = Bridge(driver, settings, self._clock, self._store)
        arm = self._bridge.arm
        self._plan = fit_plan(design, arm)
        if self._bag_error:
            raise self._bag_error
        self.briefing = "\n".join((*arm.notes, *remember(arm), self._plan.briefing()))

    def carry_out(self, interrupts: Interrupts) -> Run:
        """Move the arm, and return the run once the arm is parked, holding or unmoved."""
        run = self._bridge.run

        def stop_if_needed() -> None:
            if interrupts:
                run.interrupt(interrupts.insisted)
            if self._bag_error:
                run.stop(Stop(f"Recording failed: {self._bag_error}.", park=True))

        _drive(self._bridge, Player(self._plan, self._store), self._clock, stop_if_needed)
        return run

    def _store(self, topic: Topic, data: bytes, stamp_ns: int) -> None:
        """Write to the bag, but never let a full disk break into a cycle."""
        if not self._bag_error:
            try:
                self._bag.write(topic, data, stamp_ns)
            except CalibError as error:
                self._bag_error = error


def _drive(
    bridge: Bridge, player: Player | None, clock: Clock, after_cycle: Callable[[], None]
) -> None:
    """Return when the arm is parked, holding or unmoved. ``after_cycle`` may stop the run."""
    gc.freeze()  # A full collection of everything imported would take several cycles.
    columns = BarColumn(BAR_COLUMNS), TextColumn("{task.description}")
    bar = Progress(*columns, refresh_per_second=DRIVE.bar_refresh_hz, transient=True)
    total_s = player.remaining_s if player else 0
    task = bar.add_task("", total=total_s or None)
    # Either writes from a thread of its own, so blocked or closed output cannot stall the arm.
    with bar if sys.stdout.isatty() else _printing(lambda: bar.tasks[0].description):
        for phase in cycles(bridge, player, clock, time.sleep):
            after_cycle()
            if player and phase.commanded:
                done_s = total_s - player.remaining_s
                bar.update(task, description=player.progress, completed=done_s)
            elif not phase.final:
                bar.update(task, description=f"{phase.capitalize()}. Ctrl+C holds the arm.")


@contextmanager
def _printing(line: Callable[[], str]) -> Iterator[None]:
    over = threading.Event()

    def keep_printing() -> None:
        with suppress(OSError):
            while not over.wait(DRIVE.line_every_s):
                print(line(), flush=True)

    (printer := threading.Thread(target=keep_printing)).start()
    try:
        yield
    finally:
        over.set()
        printer.join()


def _inputs(arguments: Namespace) -> tuple[ArmCalibration, BridgeSettings, Design]:
    calibration = load_calibration(arguments)
    workspace = Workspace(
        table_height_m=arguments.table_height,
        tool_length_m=arguments.tool_length,
        payload_kg=arguments.payload,
        keep_in_m=tuple(arguments.keep_in),
        pan_zero_rad=arguments.pan_zero,
    )
    settings = BridgeSettings(
        arguments.rate, reversed_joints=arguments.reversed, workspace=workspace
    )
    if not arguments.refine:
        return calibration, settings, find_design(arguments.plan)
    from sim2real_calib.excitation.optimal_design import refined_design  # It loads numba.

    return calibration, settings, refined_design(arguments.refine)


def _next_step(arguments: Namespace) -> str:
    bag = shlex.quote(str(arguments.out))
    if arguments.plan == "short":
        return "record the full plan, without --plan and with a new --out."
    if arguments.plan == "probe":
        return f"sim2real-calib check DIR {bag}"
    prior = f" --prior {shlex.quote(str(arguments.refine))}" if arguments.refine else ""
    # A calibration folder keeps its recording in `bag`.
    inside = arguments.out.name == "bag" and arguments.out.parent.name
    folder = str(arguments.out.parent) if inside else f"{arguments.out}_model"
    return f"sim2real-calib fit {bag}{prior} --out {shlex.quote(folder)}"
