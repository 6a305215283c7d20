"""Walks an MCAP file front to back.

Unlike the ``mcap`` library, this steps over the messages that are not wanted, and keeps the whole
records of a chunk that was cut short, which can be all of a short recording.
"""

import io
import struct
import zlib
from collections.abc import Container, Iterator
from typing import IO

import lz4.frame  # type: ignore[import-untyped]
import zstandard

type Message = tuple[str, str, int, bytes | None]
"""A topic, its type, when the recorder got the message in ns, and its data if that is wanted."""

_MAGIC = b"\x89MCAP0\r\n"
_SCHEMA, _CHANNEL, _MESSAGE, _CHUNK, _DATA_END = 3, 4, 5, 6, 15
_RECORD = struct.Struct("<BQ")
_MESSAGE_HEAD = struct.Struct("<H4xQ8x")
_CHUNK_HEAD = struct.Struct("<24xII")
_MAX_RECORD_BYTES = 2**30


def read_mcap(stream: IO[bytes], types: Container[str]) -> Iterator[Message]:
    """Yield every message. Raise ``ValueError`` where the file is damaged or ends too early."""
    if stream.read(len(_MAGIC)) != _MAGIC:
        raise ValueError("not an MCAP file")
    walk = _Walk(types)
    yield from walk.records(stream)
    if not walk.complete:
        raise ValueError("cut short")


class _Walk:
    def __init__(self, types: Container[str]) -> None:
        self._types = types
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
        if kind in self._types:
            return topic, kind, log_ns, _exactly(stream, size)
        stream.seek(size, io.SEEK_CUR)
        return topic, kind, log_ns, None

    def _chunk(self, stream: IO[bytes]) -> Iterator[Message]:
        checksum, length = _CHUNK_HEAD.unpack(stream.read(_CHUNK_HEAD.size))
        compression, size = struct.unpack(f"<{length % 256}sQ", stream.read(length % 256 + 8))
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
