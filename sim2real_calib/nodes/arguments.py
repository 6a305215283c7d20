"""Reads the launch files' arguments. It needs neither `launch` nor anything from pip."""

import atexit
import math
import re
import time
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from difflib import get_close_matches
from itertools import count
from pathlib import Path
from typing import NamedTuple

_READ_BY_LAUNCH = {
    "emulate_tty",
    "launch-prefix",
    "launch-prefix-filter",
    "ros_namespace",
    "sigkill_timeout",
    "sigterm_timeout",
}


class Limit(NamedTuple):
    """A parameter of the bridge that is a launch argument too. ``parse`` raises ValueError."""

    doc: str
    expected: str
    parse: Callable[[str], object]


def _number(text: str) -> float:
    if not math.isfinite(value := float(text)):
        raise ValueError(text)
    return value


def _boolean(text: str) -> bool:
    return bool(("false", "true").index(text.lower()))


def _words(text: str) -> list[str]:
    """Split a list, whether it is written with spaces, commas, brackets or quotes."""
    return re.findall(r"""[^\s,\[\]()'"]+""", text)


def _box(text: str) -> str:
    if len(sides := _words(text)) != 5:
        raise ValueError(text)
    return " ".join(str(_number(side)) for side in sides)


LIMITS = {
    "table_height_m": Limit("The table above the base's underside.", "a number", _number),
    "tool_length_m": Limit("How far a tool reaches beyond the fingertips.", "a number", _number),
    "payload_kg": Limit("The mass at the tip.", "a number", _number),
    "keep_in_m": Limit(
        "A box's back, front, right, left and top.",
        "five numbers, such as -0.3,0.5,-0.4,0.4,0.6",
        _box,
    ),
    "pan_zero_rad": Limit(
        "What pan reads when pointing forwards. Giving it vouches for pan's sign.",
        "a number",
        _number,
    ),
    "pan_known": Limit("Vouch for pan's sign and pan_zero_rad.", "true or false", _boolean),
    "reversed_joints": Limit(
        "Joints that count against the model, separated by commas.",
        "names of joints",
        lambda text: ",".join(_words(text)),
    ),
    "command_timeout_s": Limit("Pause after this long without a command.", "a number", _number),
}


def limits(given: Mapping[str, str]) -> dict[str, object]:
    """Return the limits that are not left empty, in the types that the bridge declares."""
    parameters: dict[str, object] = {}
    for name, limit in LIMITS.items():
        if text := given.get(name):
            try:
                parameters[name] = limit.parse(text)
            except ValueError:
                raise RuntimeError(f"{name} must be {limit.expected}, not '{text}'") from None
    if "pan_zero_rad" in parameters:  # As with `record --pan-zero`. Alone it would be ignored.
        parameters.setdefault("pan_known", True)
    return parameters


def is_launched_directly(launch_file: Path, command_line: Sequence[str]) -> bool:
    """Whether `ros2 launch` was given this file, rather than one that includes it.

    `launch` itself does not say: it includes the first file like any other, and keeps the
    arguments of all files in one dictionary.
    """
    by_name = {"sim2real_calib", launch_file.name} <= set(command_line)
    return by_name or launch_file.resolve() in (Path(word).resolve() for word in command_line)


def refuse_unknown(given: Iterable[str], declared: Collection[str]) -> None:
    """`launch` accepts any argument, so a misspelt limit would not apply."""
    for name in given:
        if name not in declared and name not in _READ_BY_LAUNCH:
            meant = get_close_matches(name, declared, n=1)
            advice = f"Did you mean {meant[0]}?" if meant else f"It has {', '.join(declared)}."
            raise RuntimeError(
                f"this launch file has no argument {name}. {advice} "
                "Other parameters go in a file, given as config:=FILE."
            )


class Used(str):
    """The value of an argument that one of our launch files has used.

    Outside a group, an include's arguments outlast it. Setting one again makes it a plain string.
    """


def refuse_inherited(given: Mapping[str, str], declared: Iterable[str]) -> None:
    """Refuse what is left over from an earlier include.

    It may have been meant for that arm alone, or by the parent for every arm. `launch` does not
    say which, and a wrong guess either way could loosen this arm's limits.
    """
    if inherited := [name for name in declared if isinstance(given[name], Used)]:
        raise RuntimeError(
            f"this include would inherit {', '.join(inherited)} from an earlier one. "
            "Put each include in a <group> of its own, or give this one its own values."
        )


def suspected_limits(given: Mapping[str, str]) -> list[str]:
    """Return a warning for each argument that resembles a limit which was left empty."""
    unset = [name for name in LIMITS if given.get(name) == ""]
    return [
        f"The argument {name} does not limit the arm. Did you mean {meant}?"
        for name in given
        if name not in LIMITS
        for meant in get_close_matches(name, unset, n=1, cutoff=0.75)
    ]


def claim_folder(parent: Path, prefix: str = "") -> Path:
    """Create a folder named for the time, which no other launch gets. Unused, it goes at exit."""
    name = prefix + time.strftime("%Y%m%d_%H%M%S")
    parent.mkdir(parents=True, exist_ok=True)
    for number in count():
        folder = parent / (f"{name}_{number}" if number else name)
        with suppress(FileExistsError):
            folder.mkdir()
            break
    atexit.register(_remove_if_empty, folder.absolute())
    return folder


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()
