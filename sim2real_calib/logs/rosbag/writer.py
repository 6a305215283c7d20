"""Writes a rosbag2 folder without ROS, so that a killed process loses only its last moments."""

import os
import shutil
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import IO, cast

import yaml
from mcap.writer import Writer

from sim2real_calib.errors import CalibError, InputError
from sim2real_calib.files import replacing
from sim2real_calib.logs.rosbag.topics import RECORDED, SENT_COMMANDS, Topic

FLUSH_INTERVAL_NS = 200_000_000  # docs/bags.md promises that a killed writer loses no more.

type Storage = McapStorage | Rosbag2Storage


class McapStorage:
    """One MCAP file through the ``mcap`` library, flushed five times a second."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir()
        self._path = folder / f"{folder.name}_0.mcap"
        self._file = _BackgroundFile(self._path)
        self._writer = Writer(cast("IO[bytes]", self._file))
        self._writer.start(profile="ros2")
        definitions = {topic.type: topic.definition.encode() for topic in RECORDED}
        schemas = {
            name: self._writer.register_schema(name, "ros2msg", definition)
            for name, definition in definitions.items()
        }
        self._channels = {
            topic: self._writer.register_channel(
                f"/{topic.name}", "cdr", schemas[topic.type], {"offered_qos_profiles": ""}
            )
            for topic in RECORDED
        }
        self._counts: Counter[Topic] = Counter()
        self._first_ns = self._last_ns = self._flushed_ns = 0

    def write(self, topic: Topic, data: bytes, stamp_ns: int) -> None:
        if not self._counts:
            self._first_ns = stamp_ns
        self._last_ns = max(self._last_ns, stamp_ns)
        self._counts[topic] += 1
        self._writer.add_message(self._channels[topic], stamp_ns, data, stamp_ns)
        if topic.latched or abs(stamp_ns - self._flushed_ns) >= FLUSH_INTERVAL_NS:
            self._writer.flush()  # type: ignore[no-untyped-call]
            self._flushed_ns = stamp_ns
            if not self._counts[SENT_COMMANDS]:  # A full disk should show before the arm moves.
                self._file.wait()

    def close(self) -> None:
        with closing(self._file):
            self._writer.finish()  # type: ignore[no-untyped-call]
        metadata = {"rosbag2_bagfile_information": self._metadata()}
        with replacing(self._path.with_name("metadata.yaml")) as file:
            yaml.safe_dump(metadata, file, sort_keys=False)

    def _metadata(self) -> dict[str, object]:
        def extent() -> dict[str, object]:
            return {
                "starting_time": {"nanoseconds_since_epoch": self._first_ns},
                "duration": {"nanoseconds": self._last_ns - self._first_ns},
                "message_count": self._counts.total(),
            }

        topics = [
            {
                "topic_metadata": {
                    "name": f"/{topic.name}",
                    "type": topic.type,
                    "serialization_format": "cdr",
                    "offered_qos_profiles": "",
                },
                "message_count": self._counts[topic],
            }
            for topic in RECORDED
        ]
        return {
            "version": 5,  # Humble's, which later releases read too.
            "storage_identifier": "mcap",
            **extent(),
            "topics_with_message_count": topics,
            "compression_format": "",
            "compression_mode": "",
            "relative_file_paths": [self._path.name],
            "files": [{"path": self._path.name, **extent()}],
        }


class Rosbag2Storage:
    """Hands messages to a rosbag2 storage plugin, which decides when they reach the disk."""

    def __init__(self, folder: Path, storage_id: str) -> None:
        try:
            import rosbag2_py
        except ImportError as error:
            raise InputError(f"the rosbag2_py writer needs rosbag2 ({error})") from error
        if storage_id not in (plugins := rosbag2_py.get_registered_writers()):
            raise InputError(
                f"rosbag2 has no storage plugin '{storage_id}', only {', '.join(sorted(plugins))}"
            )
        self._writer = rosbag2_py.SequentialWriter()
        self._writer.open(
            rosbag2_py.StorageOptions(uri=str(folder), storage_id=storage_id),
            rosbag2_py.ConverterOptions("cdr", "cdr"),
        )
        for number, topic in enumerate(RECORDED):
            self._writer.create_topic(
                rosbag2_py.TopicMetadata(
                    id=number, name=f"/{topic.name}", type=topic.type, serialization_format="cdr"
                )
            )

    def write(self, topic: Topic, data: bytes, stamp_ns: int) -> None:
        # The stubs ask for str, but the binding's std::string takes bytes unchanged.
        self._writer.write(f"/{topic.name}", data, stamp_ns)

    def close(self) -> None:
        self._writer.close()


class BagWriter:
    """A new bag. It never replaces anything, and leaves nothing behind if the arm never moved."""

    def __init__(self, folder: Path, storage: Callable[[Path], Storage] = McapStorage) -> None:
        if folder.exists():
            raise InputError(
                f"{folder} exists, and a recording is never overwritten. Choose another folder."
            )
        self._made_parent = not folder.parent.exists()
        try:
            folder.parent.mkdir(parents=True, exist_ok=True)
            self._storage = storage(folder)
        except (OSError, RuntimeError) as error:
            raise InputError(f"cannot create the bag {folder}: {error}") from error
        self.folder = folder
        self.has_motion = self._failed = False

    def write(self, topic: Topic, data: bytes, stamp_ns: int) -> None:
        self.has_motion |= topic == SENT_COMMANDS
        with self._writing():
            self._storage.write(topic, data, stamp_ns)

    def close(self) -> None:
        # After a failed write, failing again here would hide what became of the arm.
        with suppress(CalibError) if self._failed else nullcontext(), self._writing():
            self._storage.close()
        if not self.has_motion:
            shutil.rmtree(self.folder)
            if self._made_parent:
                with suppress(OSError):  # Someone else has put a file there.
                    self.folder.parent.rmdir()

    def receipt(self, complete: bool) -> str:
        """Tell the user where the recording is."""
        if complete:
            return f"The recording is in {self.folder}."
        return f"What was recorded is in {self.folder}."

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except (OSError, RuntimeError) as error:  # rosbag2_py raises the second.
            self._failed = True
            raise CalibError(f"cannot write the bag {self.folder}: {error}") from error


class _BackgroundFile:
    """A new file that a thread writes, since a busy SD card can block a write for seconds.

    After a failed write nothing more is stored, and each later flush raises that error.
    """

    def __init__(self, path: Path) -> None:
        self._file = path.open("xb")
        self._thread = ThreadPoolExecutor(1)
        self._pending = bytearray()
        self._size = 0
        self._error: OSError | None = None

    def write(self, data: bytes) -> None:
        self._pending += data
        self._size += len(data)

    def tell(self) -> int:
        return self._size

    def flush(self) -> None:
        """Hand what was written to the thread, and return at once."""
        self._raise_error()
        self._thread.submit(self._store, self._pending)
        self._pending = bytearray()

    def wait(self) -> None:
        """Return once the operating system has all that was written."""
        self.flush()
        self._thread.submit(self._raise_error).result()

    def close(self) -> None:
        """Return once all is on the disk."""
        with self._file, self._thread:
            self.wait()
            os.fsync(self._file.fileno())

    def _store(self, data: bytearray) -> None:
        try:
            self._raise_error()
            self._file.write(data)
            self._file.flush()
        except OSError as error:
            self._error = error

    def _raise_error(self) -> None:
        if self._error:
            raise self._error
