"""Users' files: their paths, writing one whole or not at all, and reading YAML entries."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

import yaml

from sim2real_calib.errors import InputError

type PathLike = str | os.PathLike[str]


def optional_path(path: PathLike | None) -> Path | None:
    return None if path is None else Path(path)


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


def read_entries[T](path: Path, example: str, parse: Callable[[str, Any], T]) -> list[T]:
    """Parse each entry of a YAML file, whose lines look like ``example``."""
    try:
        entries = yaml.load(path.read_bytes(), _Loader)
        if not isinstance(entries, dict) or not entries:
            raise InputError(f"it must hold lines such as '{example}'")
        return [parse(key, entry) for key, entry in entries.items()]
    except (OSError, yaml.YAMLError, InputError) as error:
        raise InputError(f"cannot use {path}: {' '.join(str(error).split())}") from error


class _Loader(yaml.BaseLoader):
    """Keeps numbers as typed, and refuses a repeated key, which PyYAML would silently drop."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        mapping = super().construct_mapping(node, deep)
        keys = [key.value for key, _ in node.value]
        if len(keys) > len(mapping):
            raise InputError(f"'{max(keys, key=keys.count)}' stands twice")
        return mapping
