"""Reads the raw messages of a rosbag2 folder, front to back and without its metadata.yaml."""

import io
import re
import shutil
import sqlite3
import struct
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO

import lz4.frame  # type: ignore[import-untyped]
import zstandard

from sim2real_calib.errors import InputError
from sim2real_calib.logs.rosbag.topics import DIAGNOSTIC_ARRAY, JOINT_TYPES, STRING

type Message = tuple[str, str, int, bytes | None]
"""A topic, its type, when the recorder got the message in ns, and its data if that is wanted."""

MAX_KEPT_BYTES = 2_000_000_000  # What is read into memory at once.
_SUFFIXES = (".mcap", ".db3", ".mcap.zstd", ".db3.zstd")
_KEPT_TYPES = {*JOINT_TYPES, STRING, DIAGNOSTIC_ARRAY}
# lz4 raises RuntimeError, and a record that ends early struct.error.
_DAMAGE = (ValueError, KeyError, RuntimeError, struct.error, zstandard.ZstdError, sqlite3.Error)

# From the MCAP specification.
_MAGIC = b"\x89MCAP0\r\n"
_SCHEMA, _CHANNEL, _MESSAGE, _CHUNK, _DATA_END = 3, 4, 5, 6, 15
_RECORD = struct.Struct("<BQ")
_MESSAGE_HEAD = struct.Struct("<H4xQ8x")
_CHUNK_HEAD = struct.Struct("<24xII")
_MAX_RECORD_BYTES = 2**30


@dataclass
class RawTopic:
    """A topic's count of messages and, if a fit can use its type, their log times and CDR data."""

    type: str
    count: int = 0
    log_ns: list[int] = field(default_factory=list)
    messages: list[bytes] = field(default_factory=list)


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
