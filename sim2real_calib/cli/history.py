"""The commands that follow one arm over time: ``check`` and ``history``."""

from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path

from sim2real_calib.arm.lerobot_calibration import ArmCalibration
from sim2real_calib.cli.logs import read_logs
from sim2real_calib.cli.terminal import stages
from sim2real_calib.drift.check import check_drift
from sim2real_calib.drift.evidence import Baseline
from sim2real_calib.drift.history import History, compare_models
from sim2real_calib.errors import InputError
from sim2real_calib.logs.recording import Recording
from sim2real_calib.manifest import load_servo_manifest
from sim2real_calib.model.calibration import Calibration
from sim2real_calib.results.folder import StoredFit
from sim2real_calib.results.history import CURRENT_NAME, in_use

_ADD_A_LOG = "Add --on LOG to compare their errors."


def check(arguments: Namespace) -> int:
    with stages() as begin:
        begin("Reading the logs")
        baseline = Baseline.load(in_use(arguments.folder))
        logs = read_logs(arguments.logs, arguments)
        path = arguments.lerobot_calibration if baseline.described else None
        result = check_drift(baseline, logs, ArmCalibration.load(path) if path else None, begin)
    print(f"\n{result.summary()}")
    if result.findings:
        print("To recalibrate, fit a recording of the full plan, without --prior.")
    return result.verdict


def history(arguments: Namespace) -> int:
    calibrations = History(arguments.root)
    if arguments.add:
        _add(calibrations, arguments)
    elif arguments.compare:
        _compare(calibrations, arguments)
    elif arguments.roll_back is not None:
        print(calibrations.roll_back(arguments.roll_back or None))
    else:
        print(*_listing(calibrations), sep="\n")
    return 0


def _add(history: History, arguments: Namespace) -> None:
    with stages() as begin:
        begin("Comparing it with the current calibration" if history.current else "Copying it")
        logs = _held_out(arguments.add, arguments) if history.current else []
        event = history.offer(arguments.add, logs)
    print(event)


def _compare(history: History, arguments: Namespace) -> None:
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


def _held_out(folder: Path, arguments: Namespace) -> list[Recording]:
    return read_logs(arguments.on or folder.glob("bag"), arguments)


def _listing(history: History) -> Iterator[str]:
    if not (folders := history.folders()):
        raise InputError(f"{history.root} holds no calibration folders. Begin with --add DIR.")
    latest = {event.name: f"{event.action} {event.time}" for event in history.events()}
    current, link = history.current, history.root / CURRENT_NAME
    if current == link:  # A copy that matches none of the others.
        folders.append(link)
    width = max(len(folder.name) for folder in folders)
    yield f"  {'Name':{width}}  Own error  Last event"
    causes = []
    for folder in folders:
        try:
            Calibration.load(folder)  # It checks the values too.
            error = f"{load_servo_manifest(folder).held_out.error_deg['full']['arm']:.2f}°"
        except InputError as cause:
            error = "damaged"
            causes.append(str(cause))
        mark = "*" if folder == current else " "
        yield f"{mark} {folder.name:{width}}  {error:>9}  {latest.get(folder.name, '')}"
    if len(causes) == len(folders):
        raise InputError(causes[0])
    yield from causes
    if not current:
        yield "None is current. Choose one with --roll-back NAME."
    elif not link.is_dir():
        yield f"* is current, but {link} does not lead to it. `--roll-back current` mends that."
    else:
        yield f"* is {link}"


def _moved(old: Path, new: Path) -> Iterator[str]:
    before, after = (load_servo_manifest(folder).all_parameters for folder in (old, new))
    for name, then in before.items():
        now = after[name]
        if now.low > then.high or now.high < then.low:
            yield f"  {name:28} {then.value:8.4f} → {now.value:<8.4f} {now.unit}"
