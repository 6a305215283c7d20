"""A file whose writer does not wait for the disk."""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path


class BackgroundFile:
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
