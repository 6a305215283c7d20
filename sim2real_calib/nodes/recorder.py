"""The node that writes the bag."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from sim2real_calib.control.run import Phase
from sim2real_calib.errors import CalibError, InputError
from sim2real_calib.logs.rosbag import topics
from sim2real_calib.logs.rosbag.reader import is_of_the_run
from sim2real_calib.logs.rosbag.topics import Topic
from sim2real_calib.logs.rosbag.writer import BagWriter, McapStorage, Rosbag2Storage, Storage
from sim2real_calib.nodes.base import RunNode


@dataclass(frozen=True)
class RecorderConfig:
    """When the bag is closed. Tuned by judgement, unless marked.

    Time is counted in ticks of a timer, so that a stall of this process does not pass for silence.
    """

    tick_s: float = 0.1
    drain_ticks: int = 35  # Derived: Fast DDS repeats a dropped message within 3 s.
    interrupted_ticks: int = 20  # The wait after a signal, unless the arm is parking.
    lost_ticks: int = 100  # This much silence means that the bridge is gone.
    # These bound the end even if messages that look like the run's keep coming.
    max_drain_ticks: int = 100
    max_parking_ticks: int = 600


RECORDER = RecorderConfig()


class RecorderNode(RunNode):
    """Stores the run's messages as they come, and no others, until the last has arrived."""

    def __init__(self, resources: ExitStack) -> None:
        super().__init__("recorder", resources, (topics.RECORDING,))
        self._bag = BagWriter(self.out_folder() / "bag", self._storage())
        self._heard: set[Topic] = set()
        self._phase = Phase.WAITING
        self._quiet_ticks = self._ticks_since_end = self._ticks_since_interrupt = 0
        self._announced = self._interrupted = self._complete = False
        resources.callback(self._close)
        for topic in topics.RECORDED:
            self.subscribe(topic, partial(self._store, topic))
        self.expect("the bridge")
        self.create_timer(RECORDER.tick_s, self._tick)

    def interrupt(self, insisted: bool) -> None:  # noqa: ARG002
        """Stay while the arm parks, so that the bag tells how the run ended."""
        self._interrupted = True
        self.finished |= not self._announced

    def _storage(self) -> Callable[[Path], Storage]:
        writer = self.setting("writer", "mcap", "mcap, or rosbag2_py for its storage plugins.")
        storage_id = self.setting("storage_id", "mcap", "The plugin that rosbag2_py uses.")
        if writer == "rosbag2_py":
            return partial(Rosbag2Storage, storage_id=storage_id)
        if (writer, storage_id) != ("mcap", "mcap"):
            raise InputError("the writer must be rosbag2_py, or mcap with the storage_id mcap")
        return McapStorage

    def _store(self, topic: Topic, data: bytes) -> None:
        if not is_of_the_run(topic, data):
            return
        self._bag.write(topic, data, self.get_clock().now().nanoseconds)
        self._heard.add(topic)
        self._quiet_ticks = 0
        if topic == topics.RUN_STATUS and not self._phase.final:
            status = topics.decode_document(data)
            self._phase = Phase(status["phase"])
            self._complete = self._phase.final and not status["cause"]

    def _tick(self) -> None:
        self._quiet_ticks += 1
        if not self._announced and self._heard >= {topics.DESCRIPTION, topics.DIAGNOSTICS}:
            self._announced = True
            self._announce("open")
        if self._phase.final:
            self._ticks_since_end += 1
            drained = self._quiet_ticks > RECORDER.drain_ticks
            self.finished |= drained or self._ticks_since_end > RECORDER.max_drain_ticks
        elif self._interrupted:
            self._ticks_since_interrupt += 1
            parking = self._phase in (Phase.BRAKING, Phase.PARKING)
            patience_ticks = RECORDER.max_parking_ticks if parking else RECORDER.interrupted_ticks
            silent = self._quiet_ticks > RECORDER.interrupted_ticks
            self.finished |= silent or self._ticks_since_interrupt > patience_ticks
        elif self._announced and self._quiet_ticks > RECORDER.lost_ticks:
            raise CalibError("the bridge fell silent before the run was over")

    def _close(self) -> None:
        self._bag.close()
        self._announce("complete" if self._complete else "incomplete")
        if self._bag.has_motion:
            self.log.info(self._bag.receipt(self._complete))

    def _announce(self, state: str) -> None:
        document = {"bag": str(self._bag.folder.resolve()), "state": state}
        self.publish(topics.RECORDING, topics.encode_document(document))
