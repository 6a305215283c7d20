"""Logs in CSV files: our table of ``time,<joint>_cmd,<joint>_pos``, and NVIDIA SAGE's runs."""

import csv
import hashlib
import json
import math
import re
from array import array
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from sim2real_calib.arrays import Floats, Ints
from sim2real_calib.errors import InputError
from sim2real_calib.files import replacing
from sim2real_calib.logs.conventions import choose_arm, to_mid_range, to_radians, whole_arms
from sim2real_calib.logs.options import ReadOptions
from sim2real_calib.logs.recording import Channel, Recording, to_channels

MAX_BYTES = 500_000_000  # What is read into memory at once.
_SUFFIXES = ("_cmd", "_pos")
_BLANKS = ("", "na", "n/a", "#n/a", "null", "none", "-")
_SPREADSHEET_MARK = re.compile(r"#[^\s\d.+-]\S*")
_SAMPLE = re.compile(r"[-−+.]*\d|#")


def read_table(path: Path, options: ReadOptions) -> Recording:
    """Read a table. If its columns are an SO-101's, give it our names, units and zero."""
    table = read_csv(path)
    read, commanded = (
        [name.removesuffix(end) for name in table.channels if name.endswith(end)]
        for end in ("_pos", "_cmd")
    )
    if not whole_arms(read):
        if whole_arms(commanded):
            missing = [f"{name}_pos" for name in commanded if name not in read]
            raise InputError(f"it has no values for {', '.join(missing)}")
        return table
    channels = {
        joint + end: table.channels[name + end]
        for joint, name in choose_arm(read, options.arm).items()
        for end in _SUFFIXES
        if name + end in table.channels
    }
    return to_mid_range(to_radians(replace(table, channels=channels), options))


def read_csv(path: Path, also: Collection[str] = ()) -> Recording:
    """Read a table as it stands, with the columns in ``also``. A blank is a sample not taken."""
    if path.stat().st_size > MAX_BYTES:
        raise InputError(f"it is larger than {MAX_BYTES // 10**6} MB. Split it.")
    try:
        line_numbers, columns = _parse(path.read_text(encoding="utf-8-sig").splitlines(), also)
    except csv.Error as error:
        raise InputError(str(error)) from error

    for name, values in columns.items():
        if (endless := np.flatnonzero(np.isinf(values))).size:
            raise InputError(f"line {line_numbers[endless[0]]} has an infinite {name}")
    time_s = columns.pop("time")
    if (untimed := np.flatnonzero(np.isnan(time_s))).size:
        raise InputError(f"line {line_numbers[untimed[0]]} has no time")
    if (back := np.flatnonzero(np.diff(time_s) < 0)).size:
        raise InputError(
            f"time runs backwards in line {line_numbers[back[0] + 1]}. "
            "Sort the rows by time, and keep each run in a file of its own."
        )
    return Recording(str(path), to_channels(time_s, columns, columns.values()))


def read_sage(folder: Path, options: ReadOptions) -> Recording:
    """Read a folder with joint_list.txt, control.csv and state_motor.csv, stamped in µs."""
    names = (folder / "joint_list.txt").read_text(encoding="utf-8-sig").split()
    joints, channels = choose_arm(names, options.arm), {}
    for kind, file in (("cmd", "control.csv"), ("pos", "state_motor.csv")):
        try:
            table = np.array(_sage_rows(folder / file, len(names)))
        except csv.Error as error:
            raise InputError(f"{file} is not CSV: {error}") from error
        for joint, name in joints.items():
            values = table[:, 1 + names.index(name)]
            channels[f"{joint}_{kind}"] = Channel.of_samples(table[:, 0] / 1e6, values)
    return to_radians(Recording(str(folder), channels), options, gripper_scale=1.0)


def write_csv(path: Path, time_s: Floats, columns: Mapping[str, Floats]) -> None:
    table = np.column_stack([time_s, *np.round([*columns.values()], 7)])
    with replacing(path) as file:
        csv.writer(file, lineterminator="\n").writerow(["time", *columns])
        np.savetxt(file, table, ["%s", *["%.14g"] * len(columns)], ",")  # Stamps keep every digit.


def write_prediction(path: Path, time_s: Floats, columns: Mapping[str, Floats]) -> None:
    """Write a CSV file, and beside it the checksum that lets a later prediction replace it.

    Its columns cannot mark it: a recording of a rig that moves by itself has just the same ones.
    """
    check_replaceable(path)
    write_csv(path, time_s, columns)
    if path.is_file():
        with replacing(_checksum_path(path)) as file:
            file.write(_checksum(path))


def check_replaceable(path: Path) -> None:
    """Refuse to write over anything but an earlier prediction that has not changed since."""
    if path.is_file() and path.stat().st_size:
        stored = _checksum_path(path)
        if not stored.is_file() or stored.read_bytes() != _checksum(path).encode():
            raise InputError(
                f"{path} may be a recording, not a prediction that replay wrote there. "
                "Choose another file, or remove it."
            )


def _checksum_path(path: Path) -> Path:
    path = path.resolve()
    return path.with_name(f".{path.name}.sha256")


def _checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _parse(lines: list[str], also: Collection[str]) -> tuple[Ints, dict[str, Floats]]:
    """Return each row's line number, and the columns in use."""
    start = next((i for i, line in enumerate(lines) if _is_header(line.lower(), also)), None)
    if start is None:
        example = ",".join(list(also)[:3]) or "shoulder_pan_cmd,shoulder_pan_pos"
        raise InputError(f"it has no header line such as 'time,{example}'")
    delimiter = max(",;\t|", key=lines[start].count)
    cells = next(csv.reader(lines[start : start + 1], delimiter=delimiter, skipinitialspace=True))
    header = [cell.strip().lower() for cell in cells]
    wanted = {"time", *also}
    used = {i: name for i, name in enumerate(header) if name in wanted or name.endswith(_SUFFIXES)}
    names = list(used.values())
    if "time" not in names:
        raise InputError(f"it has no 'time' column, only {', '.join(header)}")
    if twice := [name for name in names if names.count(name) > 1]:
        raise InputError(f"it has two columns named '{twice[0]}'")

    body = lines[start + 1 :]
    if (table := _plain_table(body, delimiter, len(header))) is not None:
        line_numbers, columns = start + 2 + np.arange(len(body)), table.T[list(used)]
    else:
        line_numbers, columns = _cell_by_cell(body, start + 1, delimiter, header, used)
    if len(line_numbers) < 2:
        raise InputError("it has fewer than two rows of samples")
    return line_numbers, dict(zip(names, np.ascontiguousarray(columns), strict=True))


def _plain_table(body: list[str], delimiter: str, width: int) -> Floats | None:
    """Read rows that hold nothing but numbers, which numpy does four times as fast."""
    with suppress(ValueError):
        if body and all(body):
            table = np.loadtxt(body, delimiter=delimiter, comments=None, ndmin=2)
            return table if table.shape == (len(body), width) else None
    return None


def _cell_by_cell(
    body: list[str], lines_before: int, delimiter: str, header: list[str], used: Mapping[int, str]
) -> tuple[Ints, Floats]:
    rows = csv.reader(body, delimiter=delimiter, skipinitialspace=True)
    width = max(i for i, name in enumerate(header) if name) + 1
    line_numbers, values = array("q"), array("d")
    for row in rows:
        line = lines_before + rows.line_num
        if _is_blank_or_comment(row, width):
            continue
        if len(row) < width or "".join(row[len(header) :]).strip():
            if len(row) < width and rows.line_num == len(body):
                break  # The logger was stopped in the middle of its last line.
            raise InputError(f"line {line} has {len(row)} cells, but the header has {width}")
        line_numbers.append(line)
        try:
            values.fromlist([float(row[i] or "nan") for i in used])
        except ValueError:
            values.fromlist([_number(row[i], line, name) for i, name in used.items()])
    return np.array(line_numbers), np.reshape(values, (-1, len(used))).T


def _is_blank_or_comment(row: list[str], width: int) -> bool:
    """Tell a comment from a row of samples that a spreadsheet began with #N/A or #####."""
    first = row[0].strip() if row else ""
    if not first.startswith("#"):
        return not (first or "".join(row).strip())
    marked = _SPREADSHEET_MARK.fullmatch(first) and len(row) >= width
    return not (marked and any(map(_SAMPLE.match, row[1:])))


def _is_header(line: str, also: Collection[str]) -> bool:
    return "_pos" in line or any(cell.strip('" ') in also for cell in re.split("[,;\t|]", line))


def _number(cell: str, line: int, column: str) -> float:
    try:
        return float(cell.replace(",", ".").replace("−", "-"))
    except ValueError:
        if cell.strip().lower() in _BLANKS:
            return math.nan
    raise InputError(f"line {line} has '{cell}' for {column}, which is not a number")


def _sage_rows(path: Path, joints: int) -> list[list[float]]:
    """Return each row's stamp and positions."""
    header, *lines = path.read_text(encoding="utf-8-sig").splitlines() or [""]
    delimiter = max(",;\t", key=header.count)
    columns = [cell.strip('" ').lower() for cell in header.split(delimiter)]
    if not {"timestamp", "positions"} <= set(columns):
        raise InputError(f"line 1 of {path.name} must name the columns timestamp and positions")
    reader, rows = csv.DictReader(lines, columns, delimiter=delimiter, skipinitialspace=True), []
    for row in reader:
        try:
            numbers = [float(row["timestamp"]), *map(float, json.loads(row["positions"]))]
        except (TypeError, ValueError, OverflowError, RecursionError):
            numbers = []
        if len(numbers) == 1 + joints:
            rows.append(numbers)
        # The last line may have been cut short.
        elif reader.line_num < len(lines) and lines[reader.line_num - 1].strip(f'{delimiter}" '):
            raise InputError(
                f"line {reader.line_num + 1} of {path.name} lacks a timestamp or {joints} positions"
            )
    if not rows:
        raise InputError(f"{path.name} has no samples")
    return rows
