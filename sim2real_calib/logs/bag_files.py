"""Reads the raw messages of a rosbag2 folder, front to back and without its metadata.yaml."""

import re
import sqlite3
import struct
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

from mcap.exceptions import McapError
from mcap.records import Channel, Message
from mcap.stream_reader import StreamReader
from zstandard import ZstdError

from sim2real_calib.errors import InputError

# ValueError covers a wrong checksum, and struct.error a record that ends early.
_DAMAGE = (McapError, ValueError, struct.error, ZstdError, sqlite3.DatabaseError)


def read_messages(path: Path) -> tuple[dict[str, list[bytes]], list[Path]]:
    """Return the CDR messages by topic, and the files that could be read only in part."""
    messages: dict[str, list[bytes]] = defaultdict(list)
    damaged = []
    for file in _storage_files(path):
        try:
            for topic, data in _READERS[file.suffix](file):
                messages[topic].append(data)
        except _DAMAGE:
            damaged.append(file)
        except OSError as error:
            raise InputError(f"cannot read {file}: {error.strerror}") from error
    return dict(messages), damaged


def _storage_files(path: Path) -> list[Path]:
    if not path.exists():
        raise InputError(f"{path} does not exist")
    candidates = list(path.glob("*")) if path.is_dir() else [path]
    if files := [file for file in candidates if file.suffix in _READERS]:
        # rosbag2 numbers the parts of a split bag without padding.
        return sorted(files, key=lambda file: [int(n) for n in re.findall(r"\d+", file.stem)])
    if any(file.suffix == ".zstd" for file in candidates):
        raise InputError(f"{path} is a compressed bag. Unpack its files with zstd -d first.")
    raise InputError(f"{path} is not a bag: it has no .mcap or .db3 file")


def _read_mcap(file: Path) -> Iterator[tuple[str, bytes]]:
    topics = {}
    with file.open("rb") as stream:
        for record in StreamReader(stream, validate_crcs=True).records:
            if isinstance(record, Channel):
                topics[record.id] = record.topic
            elif isinstance(record, Message):
                yield topics[record.channel_id], record.data


def _read_sqlite(file: Path) -> Iterator[tuple[str, bytes]]:
    with closing(sqlite3.connect(f"{file.resolve().as_uri()}?mode=ro", uri=True)) as database:
        yield from database.execute(
            "SELECT name, data FROM messages JOIN topics ON topic_id = topics.id "
            "ORDER BY messages.id"
        )


_READERS = {".mcap": _read_mcap, ".db3": _read_sqlite}
