"""Compiles functions with numba, and keeps the machine code between runs where it can."""

import inspect
import zlib
from collections.abc import Callable
from contextlib import suppress
from numbers import Number
from pathlib import Path
from types import ModuleType
from typing import cast

from numba import njit


def compiled[F: Callable[..., object]](**options: object) -> Callable[[F], F]:
    """Return ``njit`` with a cache. Use it on the functions that Python calls.

    numba's own cache notices edits only to the function's file, and not to the functions and
    constants that it takes from other files. So the cache's name here has a checksum of them all.
    """

    def decorate(function: F) -> F:
        source = _source(cast(ModuleType, inspect.getmodule(function)), set())
        function.__qualname__ += f"_{zlib.crc32(source):08x}"
        dispatcher = njit(**options)(function)  # type: ignore[call-overload]
        with suppress(RuntimeError):  # No folder can be written, so each run compiles.
            dispatcher.enable_caching()
        return cast(F, dispatcher)

    return decorate


def is_cached(function: Callable[..., object]) -> bool:
    """Tell whether an earlier run has stored this function's machine code."""
    folder = function.stats.cache_path  # type: ignore[attr-defined]
    return bool(folder) and any(Path(folder).glob(f"*.{function.__qualname__}-*.nbi"))


def _source(module: ModuleType, seen: set[ModuleType]) -> bytes:
    """Return a module's text and numbers, and those of the package's modules that it uses."""
    seen.add(module)
    package = module.__name__.partition(".")[0]
    parts = [Path(inspect.getfile(module)).read_bytes()]
    for value in vars(module).values():
        if isinstance(value, Number):
            parts.append(repr(value).encode())
        elif (used := inspect.getmodule(value)) and used not in seen:
            parts.append(_source(used, seen) if used.__name__.startswith(f"{package}.") else b"")
    return b"".join(parts)
