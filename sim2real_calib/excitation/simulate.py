"""A whole run on the virtual arm's stepped clock, for tests and benchmarks."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

from sim2real_calib.arm.serial_driver import SerialDriver
from sim2real_calib.arm.virtual.arm import VirtualArm
from sim2real_calib.arm.virtual.hidden import HiddenArm
from sim2real_calib.arm.virtual.stepped import SteppedBus
from sim2real_calib.control.bridge import Bridge, BridgeSettings
from sim2real_calib.control.run import Phase
from sim2real_calib.errors import CalibError
from sim2real_calib.excitation.designs import find_design
from sim2real_calib.excitation.plan import Design, fit_plan
from sim2real_calib.excitation.player import Player, cycles
from sim2real_calib.logs.recording import Recording
from sim2real_calib.logs.rosbag.reader import to_recording
from sim2real_calib.logs.rosbag.topics import NS_PER_S, Topic
from sim2real_calib.logs.rosbag.writer import BagWriter

_EPOCH_NS = 1_700_000_000 * NS_PER_S


class SimulatedRun:
    """The bridge and the player on a virtual arm. Iterate over it to inject faults on the way."""

    def __init__(
        self, arm: VirtualArm, plan: str | Design = "full", settings: BridgeSettings | None = None
    ) -> None:
        self._log: list[tuple[Topic, bytes, int]] = []
        self.bus = SteppedBus(arm)
        settings = settings or BridgeSettings(reversed_joints=arm.hidden.reversed_joints)
        driver = SerialDriver(self.bus, arm.calibration)
        self.bridge = Bridge(driver, settings, self.now_ns, self._publish)
        self.plan = fit_plan(find_design(plan) if isinstance(plan, str) else plan, self.bridge.arm)
        self.player = Player(self.plan, self._publish)

    def __iter__(self) -> Iterator[Phase]:
        return cycles(self.bridge, self.player, self.now_ns, self.bus.sleep)

    def recording(self) -> Recording:
        """Return what ``read_bag`` would make of the run so far."""
        messages = defaultdict(list)
        for topic, data, _ in self._log:
            messages[topic].append(data)
        return to_recording("virtual arm", messages)

    def write_bag(self, folder: Path) -> None:
        with closing(BagWriter(folder)) as writer:
            for entry in self._log:
                writer.write(*entry)

    def now_ns(self) -> int:
        return _EPOCH_NS + round(self.bus.now() * NS_PER_S)

    def _publish(self, topic: Topic, data: bytes, stamp_ns: int) -> None:
        self._log.append((topic, data, stamp_ns))


def record_virtual(
    hidden: HiddenArm, bag: Path | None = None, plan: str | Design = "full", rate_hz: float = 100.0
) -> Recording:
    """Run a plan through the guard and the bridge, and also write it to ``bag`` if given.

    The bridge is told which joints are reversed, as a user would tell it. The recording is not.

    Raises:
        CalibError: The arm was refused, or the run stopped early.
    """
    settings = BridgeSettings(rate_hz=rate_hz, reversed_joints=hidden.reversed_joints)
    run = SimulatedRun(VirtualArm(hidden), plan, settings)
    for _ in run:
        pass
    if bag:
        run.write_bag(bag)
    if causes := run.bridge.run.causes:
        raise CalibError(f"the run stopped early: {' '.join(causes)}")
    return run.recording()
