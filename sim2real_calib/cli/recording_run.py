"""The bridge, the player and the bag in one process."""

from sim2real_calib.arm.bus import Bus
from sim2real_calib.arm.lerobot_calibration import ArmCalibration
from sim2real_calib.cli.driving import drive
from sim2real_calib.control.bridge import Bridge, BridgeSettings, steady_clock
from sim2real_calib.control.interrupts import Interrupts
from sim2real_calib.errors import CalibError
from sim2real_calib.excitation.plan import Design, fit_plan
from sim2real_calib.excitation.player import Player
from sim2real_calib.logs.rosbag.topics import Topic
from sim2real_calib.logs.rosbag.writer import BagWriter
from sim2real_calib.safety.monitor import Stop
from sim2real_calib.safety.preflight import remember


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

        def heed_user_and_bag() -> None:
            if interrupts:
                self.run.interrupt(interrupts.insisted)
            if self._bag_error:
                self.run.stop(Stop(f"Recording failed: {self._bag_error}.", park=True))

        drive(self._bridge, Player(self._plan, self._store), self._clock, heed_user_and_bag)

    def _store(self, topic: Topic, data: bytes, stamp_ns: int) -> None:
        """Write to the bag, but never let a full disk break into a cycle."""
        if not self._bag_error:
            try:
                self.bag.write(topic, data, stamp_ns)
            except CalibError as error:
                self._bag_error = error
