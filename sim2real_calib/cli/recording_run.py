"""The bridge, the player and the bag in one process, with a progress bar."""

import gc
import time

from rich.progress import BarColumn, Progress, TextColumn

from sim2real_calib.arm.bus import Bus
from sim2real_calib.arm.calibration import ArmCalibration
from sim2real_calib.errors import CalibError
from sim2real_calib.excitation.plan import Design, fit_plan
from sim2real_calib.excitation.player import Player
from sim2real_calib.excitation.session import cycles
from sim2real_calib.logs.bag_writer import BagWriter
from sim2real_calib.logs.topics import Topic
from sim2real_calib.safety.bridge import Bridge, BridgeSettings, steady_clock
from sim2real_calib.safety.interrupts import Interrupts
from sim2real_calib.safety.last_run import remember
from sim2real_calib.safety.monitor import Stop


class RecordingRun:
    """Checks the arm and the plan when created, and moves only in ``carry_out``.

    Attributes:
        bag: Where it is recorded.
        run: Where the run stands, and why it ended.
        briefing: What the user should read before giving the word.
    """

    def __init__(
        self,
        bus: Bus,
        calibration: ArmCalibration,
        settings: BridgeSettings,
        design: Design,
        bag: BagWriter,
    ) -> None:
        self.bag = bag
        self._bag_error: CalibError | None = None
        self._clock = steady_clock()
        self._bridge = Bridge(bus, calibration, settings, self._clock, self._store)
        self._plan = fit_plan(design, self._bridge.arm)
        if self._bag_error:
            raise self._bag_error
        self.run = self._bridge.run
        self.briefing = (
            *self._bridge.arm.notes,
            *remember(self._bridge.arm),
            self._plan.briefing(),
        )

    def carry_out(self, interrupts: Interrupts) -> None:
        """Return when the arm is parked, holding or unmoved."""
        player = Player(self._plan, self._store)
        gc.freeze()  # A full collection of everything imported would take several cycles.
        # The bar draws in a thread of its own, so a blocked terminal cannot stall the arm.
        bar = Progress(
            BarColumn(20), TextColumn("{task.description}"), refresh_per_second=4, transient=True
        )
        with bar:
            task = bar.add_task("", total=self._plan.duration_s)
            for phase in cycles(self._bridge, player, self._clock, time.sleep):
                if interrupts:
                    self.run.interrupt(interrupts.insisted)
                if self._bag_error:
                    self.run.stop(Stop(f"Recording failed: {self._bag_error}.", park=True))
                bar.update(
                    task,
                    completed=self._plan.duration_s - player.remaining_s,
                    description=player.progress if phase.commanded else "Stopping. Ctrl+C holds.",
                )

    def _store(self, topic: Topic, data: bytes, stamp_ns: int) -> None:
        """Write to the bag, but never let a full disk break into a cycle."""
        if not self._bag_error:
            try:
                self.bag.write(topic, data, stamp_ns)
            except CalibError as error:
                self._bag_error = error
