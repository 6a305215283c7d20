"""Writes a single file whole or not at all."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO


@contextmanager
def replacing(path: Path) -> Iterator[TextIO]:
    """Yield a UTF-8 text file that takes the place of ``path`` once all of it is on the disk.

    If anything fails before that, ``path`` stays as it was, and no draft is left.
    """
    if path.exists() and not path.is_file():  # A pipe or /dev/null must stay what it is.
        with path.open("w", encoding="utf-8", newline="") as file:
            yield file
        return
    path = path.resolve()  # A link stays a link.
    draft = path.with_name(f".writing-{os.getpid()}-{path.name}")
    try:
        with draft.open("w", encoding="utf-8", newline="") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
