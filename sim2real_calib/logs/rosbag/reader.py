"""Reads a bag front to back, without its metadata.yaml. foreign.py decodes other programs'."""

import io
import math
import re
import shutil
import sqlite3
import struct
import tempfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import IO, Any, get_args

import lz4.frame  # type: ignore[import-untyped]
import numpy as np
import zstandard
from rosbags.serde import SerdeError

from sim2real_calib.arm.so101 import JOINTS
from sim2real_calib.arrays import Floats, Ints
from sim2real_calib.errors import InputError
from sim2real_calib.logs.conventions import is_of_arm
from sim2real_calib.logs.options import INFER, ReadOptions
from sim2real_calib.logs.recording import Channel, Recording, Role, Segment
from sim2real_calib.logs.rosbag import topics
from sim2real_calib.logs.rosbag.foreign import read_foreign
from sim2real_calib.logs.rosbag.topics import (
    NS_PER_S,
    JointSample,
    RawTopic,
    Topic,
)
from sim2real_calib.logs.windows import WINDOWS

type Messages = Mapping[Topic, Sequence[bytes]]
type Message = tuple[str, str, int, bytes | None]
"""A topic, its type, when the recorder got the message in ns, and its data if that is wanted."""

MAX_KEPT_BYTES = 2_000_000_000  # What is read into memory at once.
_DOCUMENT_KEYS = {topics.DESCRIPTION: "format", topics.PLAN: "segments", topics.RUN_STATUS: "phase"}
_SUFFIXES = (".mcap", ".db3", ".mcap.zstd", ".db3.zstd")
_KEPT_TYPES = {*topics.JOINT_TYPES, topics.STRING, topics.DIAGNOSTIC_ARRAY}
# lz4 raises RuntimeError, and a record that ends early struct.error.
_DAMAGE = (ValueError, KeyError, RuntimeError, struct.error, zstandard.ZstdError, sqlite3.Error)

# From the MCAP specification.
_MAGIC = b"\x89MCAP0\r\n"
_SCHEMA, _CHANNEL, _MESSAGE, _CHUNK, _DATA_END = 3, 4, 5, 6, 15
_RECORD = struct.Struct("<BQ")
_MESSAGE_HEAD = struct.Struct("<H4xQ8x")
_CHUNK_HEAD = struct.Struct("<24xII")
_MAX_RECORD_BYTES = 2**30


def read_bag(path: Path, options: ReadOptions = INFER) -> Recording:
    """Read a bag's folder or its one file, even if it was cut short or lost its metadata.yaml."""
    found, damaged = read_topics(path)
    if damaged and not found:
        raise InputError(f"{damaged[0].name} is damaged or empty: no message in it can be read")
    notes = [f"{file.name} is cut short or damaged; it was read up to there." for file in damaged]
    suffix = f"/{topics.DESCRIPTION.name}"
    namespaces = [name.removesuffix(suffix) for name in found if name.endswith(suffix)]
    if not namespaces:
        return read_foreign(str(path), found, options, notes)
    chosen = [name for name in namespaces if options.arm and is_of_arm(name, options.arm)]
    chosen = chosen or namespaces
    if len(chosen) > 1:
        raise InputError(f"it holds the arms {', '.join(namespaces)}. Choose one with --arm.")
    names = {topic: f"{chosen[0]}/{topic.name}" for topic in topics.RECORDED}
    messages = {topic: found[name].messages for topic, name in names.items() if name in found}
    try:
        return to_recording(str(path), messages, notes)
    except (SerdeError, ValueError, KeyError, TypeError, OverflowError, RecursionError) as error:
        raise InputError(f"it does not follow sim2real_calib's bag format: {error}") from error


def read_topics(path: Path) -> tuple[dict[str, RawTopic], list[Path]]:
    """Return the topics that have messages, and the files that could be read only in part."""
    found: dict[str, RawTopic] = {}
    damaged, kept_bytes = [], 0
    for file in _storage_files(path):
        try:
            for name, kind, log_ns, data in _read_file(file):
                topic = found.get(name) or found.setdefault(name, RawTopic(kind))
                topic.count += 1
                if data is not None:
                    if data.startswith(zstandard.FRAME_HEADER):  # No CDR message starts so.
                        data = zstandard.decompress(data)
                    topic.log_ns.append(log_ns)
                    topic.messages.append(data)
                    if (kept_bytes := kept_bytes + len(data)) > MAX_KEPT_BYTES:
                        raise InputError(
                            f"it has over {MAX_KEPT_BYTES / 1e9:g} GB of joint messages. "
                            "Give some of its files."
                        )
        except _DAMAGE:
            damaged.append(file)
        except OSError as error:
            raise InputError(f"cannot read {file.name}: {error.strerror}") from error
    return found, damaged


def to_recording(name: str, messages: Messages, notes: Sequence[str] = ()) -> Recording:
    """Decode a run's messages. Time starts at the last reading before the first command."""
    description = topics.decode_document(messages[topics.DESCRIPTION][-1])
    if description["format"] > topics.FORMAT:
        raise InputError(
            f"it has bag format {description['format']}, but this version of sim2real_calib "
            f"reads up to {topics.FORMAT}. Upgrade it."
        )
    sent_ns, sent_rad = _stack(messages, topics.SENT_COMMANDS)
    read_ns, read_rad = _stack(messages, topics.STATES)
    if min(len(sent_ns), len(read_ns)) < 2:
        raise InputError("it holds no motion: it ends before the arm's first commands")
    # Before the first goal and after the last one, the arm may be limp.
    first = max(int(np.searchsorted(read_ns, sent_ns[0], side="right")) - 1, 0)
    driven = slice(first, np.searchsorted(read_ns, sent_ns[-1], side="right") + 1)
    origin_ns = int(read_ns[first])
    read_s, sent_s = (read_ns[driven] - origin_ns) / NS_PER_S, (sent_ns - origin_ns) / NS_PER_S
    channels = {}
    for index, joint in enumerate(JOINTS):
        channels[f"{joint}_cmd"] = Channel(sent_s, sent_rad[:, index])
        channels[f"{joint}_pos"] = Channel(read_s, read_rad[driven, index])

    status = _last_document(messages, topics.RUN_STATUS)
    notes = [*notes, *map(str, [*description["notes"], *status.get("notes", ())])]
    end_s = float(read_s[-1])
    if status.get("cause"):
        end_s = min(end_s, (status["stopped_ns"] - origin_ns) / NS_PER_S - WINDOWS.before_stop_s)
    return Recording(
        name=name,
        channels=channels,
        segments=_segments(_last_document(messages, topics.PLAN), origin_ns, end_s),
        registers=_registers(description["registers"]),
        supply_v=_supply_v(messages.get(topics.DIAGNOSTICS, ())),
        notes=(*notes, *_ending(status), *_gaps(read_s)),
    )


def is_of_the_run(topic: Topic, data: bytes) -> bool:
    """Tell a message of the run from one that another node published under the same name."""
    if topic.type == topics.JOINT_STATE:
        return _is_from_bridge(topic, JointSample.decode(data))
    if topic == topics.DIAGNOSTICS:
        return bool(_voltages_v(data))
    try:
        return _DOCUMENT_KEYS[topic] in topics.decode_document(data)
    except (TypeError, ValueError):
        return False


def _stack(messages: Messages, topic: Topic) -> tuple[Ints, Floats]:
    decoded = map(JointSample.decode, messages.get(topic, ()))
    samples = [sample for sample in decoded if _is_from_bridge(topic, sample)]
    stamps_ns, order = np.unique(
        np.array([sample.stamp_ns for sample in samples], dtype=np.int64), return_index=True
    )
    return stamps_ns, np.array([sample.position_rad for sample in samples])[order]


def _is_from_bridge(topic: Topic, sample: JointSample) -> bool:
    """A ``joint_state_publisher`` for this arm has the same joints, but reports no duty."""
    arrays = [sample.position_rad, sample.duty] if topic == topics.STATES else [sample.position_rad]
    return sample.joints == JOINTS and all(
        len(array) == len(JOINTS) and all(map(math.isfinite, array.tolist())) for array in arrays
    )


def _registers(stored: Mapping[str, Any]) -> dict[str, dict[str, int]]:
    names = dict.fromkeys(name for joint in JOINTS for name in stored[joint])
    return {joint: {name: int(stored[joint][name]) for name in names} for joint in JOINTS}


def _last_document(messages: Messages, topic: Topic) -> dict[str, Any]:
    return topics.decode_document(messages[topic][-1]) if messages.get(topic) else {}


def _segments(plan: Mapping[str, Any], origin_ns: int, end_s: float) -> tuple[Segment, ...]:
    segments = []
    for entry in plan.get("segments", ()):
        start_s, stop_s = ((entry[key] - origin_ns) / NS_PER_S for key in ("start_ns", "end_ns"))
        if entry["role"] not in get_args(Role.__value__):
            raise ValueError(f"a segment has the role {entry['role']!r}")
        if start_s < end_s:
            # Part of a repeat can no longer be compared with the others, but it can be fitted.
            role: Role = "fit" if entry["role"] == "repeat" and stop_s > end_s else entry["role"]
            segments.append(Segment(entry["name"], max(start_s, 0), min(stop_s, end_s), role))
    return tuple(segments)


def _supply_v(messages: Sequence[bytes]) -> float | None:
    voltages_v = [voltage_v for data in messages for voltage_v in _voltages_v(data)]
    return float(np.median(voltages_v)) if voltages_v else None


def _voltages_v(diagnostics: bytes) -> list[float]:
    """Return each servo's voltage, or none if the report is not the bridge's."""
    rows = topics.decode_diagnostics(diagnostics)
    try:
        return [float(rows[joint]["voltage_v"]) for joint in JOINTS]
    except (KeyError, ValueError):
        return []


def _ending(status: Mapping[str, Any]) -> list[str]:
    if status.get("cause"):
        return [f"The run stopped early: {status['cause']}"]
    return [] if status.get("phase") == "parked" else ["The recording ends before the run did."]


def _gaps(read_s: Floats) -> list[str]:
    intervals_s = np.diff(read_s)
    gaps_s = intervals_s[intervals_s > WINDOWS.gap_periods * np.median(intervals_s)]
    if not gaps_s.size:
        return []
    return [f"Gaps in the readings: {gaps_s.size}, the longest {1000 * gaps_s.max():.0f} ms."]


def _storage_files(path: Path) -> list[Path]:
    candidates = {path} if path.is_file() else set(path.glob("*"))
    # A file that was unpacked by hand lies beside its compressed self.
    files = [
        file
        for file in sorted(candidates)
        if file.name.endswith(_SUFFIXES) and file.with_suffix("") not in candidates
    ]
    if not files:
        raise InputError("it is not a bag: it has no .mcap or .db3 file")
    # rosbag2 numbers the parts of a split bag without padding.
    return sorted(files, key=lambda file: [int(n) for n in re.findall(r"\d+", file.name)])


def _read_file(file: Path) -> Iterator[Message]:
    with file.open("rb") as stream:
        if file.suffix == ".db3" and _whole_pages_bytes(stream) == file.stat().st_size:
            yield from _read_sqlite(file)
        elif file.suffix == ".mcap":
            yield from _read_mcap(stream)
        elif file.name.endswith(".mcap.zstd"):
            yield from _read_mcap(zstandard.ZstdDecompressor().stream_reader(stream))
        else:
            with tempfile.NamedTemporaryFile(delete_on_close=False) as copy:
                if file.suffix == ".zstd":
                    zstandard.ZstdDecompressor().copy_stream(stream, copy)
                else:
                    shutil.copyfileobj(stream, copy)
                copy.truncate(_whole_pages_bytes(copy))
                copy.close()  # Windows lets SQLite open it only then.
                yield from _read_sqlite(Path(copy.name))


def _read_mcap(stream: IO[bytes]) -> Iterator[Message]:
    """Yield every message. Raise ``ValueError`` where the file is damaged or ends too early."""
    if stream.read(len(_MAGIC)) != _MAGIC:
        raise ValueError("not an MCAP file")
    walk = _McapWalk()
    yield from walk.records(stream)
    if not walk.complete:
        raise ValueError("cut short")


class _McapWalk:
    """Steps over unwanted messages and keeps the whole records of a chunk that was cut short.

    The ``mcap`` library does neither, and one chunk can be all of a short recording.
    """

    def __init__(self) -> None:
        self._schemas = {0: ""}
        self._channels: dict[int, tuple[str, str]] = {}
        self.complete = False

    def records(self, stream: IO[bytes]) -> Iterator[Message]:
        while not self.complete and (head := stream.read(_RECORD.size)):
            opcode, size = _RECORD.unpack(head)
            if not opcode or size > _MAX_RECORD_BYTES:
                raise ValueError("not a record")
            if opcode == _MESSAGE and size >= _MESSAGE_HEAD.size:
                yield self._message(stream, size - _MESSAGE_HEAD.size)
            elif opcode == _CHUNK:
                yield from self._chunk(stream)
            elif opcode == _SCHEMA:
                body = _exactly(stream, size)
                self._schemas[int.from_bytes(body[:2], "little")] = _text(body, 2)
            elif opcode == _CHANNEL:
                channel, schema = struct.unpack_from("<HH", body := _exactly(stream, size))
                self._channels[channel] = _text(body, 4), self._schemas[schema]
            else:
                self.complete = opcode == _DATA_END
                stream.seek(size, io.SEEK_CUR)

    def _message(self, stream: IO[bytes], size: int) -> Message:
        channel, log_ns = _MESSAGE_HEAD.unpack(stream.read(_MESSAGE_HEAD.size))
        topic, kind = self._channels[channel]
        if kind in _KEPT_TYPES:
            return topic, kind, log_ns, _exactly(stream, size)
        stream.seek(size, io.SEEK_CUR)
        return topic, kind, log_ns, None

    def _chunk(self, stream: IO[bytes]) -> Iterator[Message]:
        checksum, length = _CHUNK_HEAD.unpack(stream.read(_CHUNK_HEAD.size))
        length %= 256  # Of the compression's name. A damaged one must not make us read much.
        compression, size = struct.unpack(f"<{length}sQ", stream.read(length + 8))
        if not (compression or checksum):
            return  # Its records follow like any others.
        data = stream.read(min(size, _MAX_RECORD_BYTES))
        whole = len(data) == size
        if compression == b"zstd":
            data = zstandard.ZstdDecompressor().decompressobj().decompress(data)
        elif compression == b"lz4":
            data = lz4.frame.LZ4FrameDecompressor().decompress(data)
        if whole and checksum and zlib.crc32(data) != checksum:
            raise ValueError("wrong checksum")
        yield from self.records(io.BytesIO(data))


def _exactly(stream: IO[bytes], size: int) -> bytes:
    if len(data := stream.read(size)) < size:
        raise ValueError("cut short")
    return data


def _text(body: bytes, start: int) -> str:
    (length,) = struct.unpack_from("<I", body, start)
    return body[start + 4 : start + 4 + length].decode()


def _whole_pages_bytes(database: IO[bytes]) -> int:
    """SQLite would fill up part of a page with zeros, which pass for positions."""
    size = database.seek(0, io.SEEK_END)
    database.seek(0)
    (stated,) = struct.unpack(">16xH", database.read(18))
    database.seek(0)
    return size - size % (stated if stated > 1 else 65536)


def _read_sqlite(file: Path) -> Iterator[Message]:
    # A killed recorder leaves its last messages in a journal. Without one, nothing need be locked.
    journal = file.with_name(f"{file.name}-wal")
    mode = "mode=ro" if journal.exists() and journal.stat().st_size else "immutable=1"
    with closing(sqlite3.connect(f"{file.resolve().as_uri()}?{mode}", uri=True)) as database:
        database.execute("PRAGMA writable_schema = ON")  # Opens a file that is cut short.
        yield from database.execute(
            # A damaged cell can be of any type.
            "SELECT printf('%s', name), printf('%s', type), ifnull(CAST(timestamp AS INT), 0), "
            f"CASE WHEN type IN ({', '.join('?' * len(_KEPT_TYPES))}) THEN CAST(data AS BLOB) END "
            "FROM messages CROSS JOIN topics ON topic_id = topics.id ORDER BY messages.id",
            tuple(_KEPT_TYPES),
        )
