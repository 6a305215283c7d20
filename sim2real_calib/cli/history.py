"""List, add to, compare or roll back one arm's calibrations."""

import argparse
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sim2real_calib.cli.log_options import add_log_options, log_options
from sim2real_calib.cli.progress import stages
from sim2real_calib.errors import InputError

if TYPE_CHECKING:
    from sim2real_calib.drift.history import History
    from sim2real_calib.logs.recording import Recording

_ADD_A_LOG = "Add --on LOG to compare their errors."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("root", type=Path, metavar="HISTORY", help="a folder of calibrations")
    add = parser.add_mutually_exclusive_group().add_argument
    add("--add", type=Path, metavar="DIR", help="a calibration; it becomes current if it is better")
    add("--compare", nargs=2, metavar=("OLD", "NEW"), help="two names; one may be 'current'")
    add("--roll-back", nargs="?", const="", metavar="NAME", help="by default, to the one before")
    parser.add_argument(
        "--on",
        nargs="+",
        type=Path,
        default=(),
        metavar="LOG",
        help="logs to add or compare on (by default, the held-out part of the new one's bag)",
    )
    add_log_options(parser)


def run(arguments: argparse.Namespace) -> int:
    from sim2real_calib.drift.history import History

    history = History(arguments.root)
    if arguments.add:
        _add(history, arguments)
    elif arguments.compare:
        _compare(history, arguments)
    elif arguments.roll_back is not None:
        print(history.roll_back(arguments.roll_back or None))
    else:
        print(*_listing(history), sep="\n")
    return 0


def _add(history: "History", arguments: argparse.Namespace) -> None:
    with stages() as begin:
        begin("Comparing it with the current calibration" if history.current else "Copying it")
        logs = _held_out(arguments.add, arguments) if history.current else []
        event = history.offer(arguments.add, logs)
    print(event)


def _compare(history: "History", arguments: argparse.Namespace) -> None:
    from sim2real_calib.drift.history import compare_models
    from sim2real_calib.results.folder import StoredFit

    old, new = map(history.find, arguments.compare)
    with stages() as begin:
        begin("Comparing the two")
        before, after, logs = StoredFit.load(old), StoredFit.load(new), _held_out(new, arguments)
        try:
            errors = str(compare_models(before, after, logs)) if logs else _ADD_A_LOG
        except InputError as error:
            if arguments.on:
                raise
            errors = f"{error} {_ADD_A_LOG}"  # The values are worth printing all the same.
    moved = list(_moved(old, new))
    print(f"Values with no overlap between their 95% intervals:{'' if moved else ' none'}")
    print(*moved, errors, sep="\n")


def _held_out(folder: Path, arguments: argparse.Namespace) -> "list[Recording]":
    from sim2real_calib.logs.read import read_log

    paths = arguments.on or folder.glob("bag")
    return [read_log(path, log_options(arguments)) for path in paths]


def _listing(history: "History") -> Iterator[str]:
    from sim2real_calib.model.calibration import Calibration, read_manifest

    if not (folders := history.folders()):
        raise InputError(f"{history.root} holds no calibration folders. Begin with --add DIR.")
    latest = {event.name: f"{event.action} {event.time}" for event in history.events()}
    current, link = history.current, history.root / "current"
    if current == link:  # A copy that matches none of the others.
        folders.append(link)
    width = max(len(folder.name) for folder in folders)
    yield f"  {'Name':{width}}  Own error  Last event"
    for folder in folders:
        Calibration.load(folder)  # It says so if this is no arm's.
        error_deg = read_manifest(folder)["held_out"]["error_deg"]["full"]["arm"]
        mark = "*" if folder == current else " "
        yield f"{mark} {folder.name:{width}}  {error_deg:8.2f}°  {latest.get(folder.name, '')}"
    if not current or not current.is_dir():
        yield "None is current. Choose one with --roll-back NAME."
    elif not link.is_dir():
        yield f"* is current, but {link} does not lead to it. `--roll-back current` mends that."
    else:
        yield f"* is {link}"


def _moved(old: Path, new: Path) -> Iterator[str]:
    before, after = _entries(old), _entries(new)
    for name, then in before.items():
        if (now := after[name])["low"] > then["high"] or now["high"] < then["low"]:
            yield f"  {name:28} {then['value']:8.4f} → {now['value']:<8.4f} {now['unit']}"


def _entries(folder: Path) -> dict[str, Any]:
    from sim2real_calib.model.calibration import read_manifest

    manifest = read_manifest(folder)
    owners = {"": manifest} | {f"{joint}.": each for joint, each in manifest["joints"].items()}
    return {
        prefix + name: entry
        for prefix, owner in owners.items()
        for name, entry in owner["parameters"].items()
    }
