"""Paths as callers of the Python interface give them."""

import os
from collections.abc import Iterable
from pathlib import Path

type PathLike = str | os.PathLike[str]


def optional_path(path: PathLike | None) -> Path | None:
    return None if path is None else Path(path)


def path_list(paths: PathLike | Iterable[PathLike]) -> list[Path]:
    """Return several paths, or a lone one, as a list."""
    return [Path(paths)] if isinstance(paths, str | os.PathLike) else [*map(Path, paths)]
