"""Reads the raw messages of a rosbag2 folder, front to back and without its metadata.yaml."""

import io
import re
import shutil
import sqlite3
import struct
import tempfile
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO

import zstandard

from sim2real_calib.errors import InputError
from sim2real_calib.logs.joint_messages import JOINT_TYPES
from sim2real_calib.logs.mcap_file import Message, read_mcap

MAX_KEPT_BYTES = 2_000_000_000
_SUFFIXES = (".mcap", ".db3", ".mcap.zstd", ".db3.zstd")
_KEPT_TYPES = {*JOINT_TYPES, "std_msgs/msg/String", "diagnostic_msgs/msg/DiagnosticArray"}
# lz4 raises RuntimeError, and a record that ends early struct.error.
_DAMAGE = (ValueError, KeyError, RuntimeError, struct.error, zstandard.ZstdError, sqlite3.Error)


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
                            f"{path} has over {MAX_KEPT_BYTES / 1e9:g} GB of joint messages. "
                            "Give some of its files."
                        )
        except _DAMAGE:
            damaged.append(file)
        except OSError as error:
            raise InputError(f"cannot read {file}: {error.strerror}") from error
    return found, damaged


def _storage_files(path: Path) -> list[Path]:
    if not path.exists():
        raise InputError(f"{path} does not exist")
    candidates = set(path.glob("*")) if path.is_dir() else {path}
    # A file that was unpacked by hand lies beside its compressed self.
    files = [
        file
        for file in sorted(candidates)
        if file.name.endswith(_SUFFIXES) and file.with_suffix("") not in candidates
    ]
    if not files:
        raise InputError(f"{path} is not a bag: it has no .mcap or .db3 file")
    # rosbag2 numbers the parts of a split bag without padding.
    return sorted(files, key=lambda file: [int(n) for n in re.findall(r"\d+", file.name)])


def _read_file(file: Path) -> Iterator[Message]:
    with file.open("rb") as stream:
        if file.suffix == ".db3" and _whole_pages_bytes(stream) == file.stat().st_size:
            yield from _read_sqlite(file)
        elif file.suffix == ".mcap":
            yield from read_mcap(stream, _KEPT_TYPES)
        elif file.name.endswith(".mcap.zstd"):
            yield from read_mcap(zstandard.ZstdDecompressor().stream_reader(stream), _KEPT_TYPES)
        else:
            with tempfile.NamedTemporaryFile(delete_on_close=False) as copy:
                if file.suffix == ".zstd":
                    zstandard.ZstdDecompressor().copy_stream(stream, copy)
                else:
                    shutil.copyfileobj(stream, copy)
                copy.truncate(_whole_pages_bytes(copy))
                copy.close()  # Windows lets SQLite open it only then.
                yield from _read_sqlite(Path(copy.name))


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
