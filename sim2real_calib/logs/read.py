"""Picks the reader for a log. Each is imported only when needed, because some load slowly."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from sim2real_calib.errors import InputError
from sim2real_calib.files import PathLike
from sim2real_calib.logs.csv_log import read_csv, read_sage
from sim2real_calib.logs.names import choose_arm, whole_arms
from sim2real_calib.logs.options import INFER, ReadOptions
from sim2real_calib.logs.recording import Recording
from sim2real_calib.logs.units import to_mid_range, to_radians

_BAG_FILE = re.compile(r".*\.(mcap|db3)(\.zstd)?")
_HUB_ID = re.compile(r"\w[\w-]*/\w[\w.-]*(?<!\.csv)")
_DATA_SET_INFO = "meta/info.json"


def read_log(path: PathLike, options: ReadOptions = INFER) -> Recording:
    """Read a log of any format. A data set is one recording, with gaps between its episodes."""
    with reading(Path(path)):
        return _read(Path(path), options)


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turn whatever is wrong with a log into a message that names it."""
    try:
        yield
    except OSError as error:
        cause = error.strerror or error
        raise InputError(f"cannot read {error.filename or path}: {cause}") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text. Save it as 'CSV UTF-8'.") from error
    except InputError as error:
        if str(error).startswith((str(path), "cannot ")):
            raise
        raise InputError(f"{path}: {error}") from error


def _read(path: Path, options: ReadOptions) -> Recording:
    bag_file = _BAG_FILE.fullmatch(path.name)
    on_hub = _HUB_ID.fullmatch(str(path)) and not (bag_file or os.path.lexists(path))
    if on_hub or (path / _DATA_SET_INFO).is_file():
        return _read_data_set(path, options, bool(on_hub))
    path.stat()
    if path.suffix == ".parquet" or any(path.glob("chunk-*/*.parquet")):
        raise InputError(f"give the data set's whole folder, the one that holds {_DATA_SET_INFO}")
    if (path / "state_motor.csv").is_file():
        return read_sage(path, options)
    if not (path.is_dir() or bag_file):
        return _in_arm_frame(read_csv(path), options)
    if (path / "bag").is_dir():  # A calibration folder.
        path /= "bag"
    if not (bag_file or any(_BAG_FILE.fullmatch(file.name) for file in path.iterdir())):
        raise InputError(
            "it is not a bag, a LeRobot data set or a SAGE run. If it holds several logs, name "
            f"them, as in {path}/*"
        )
    from sim2real_calib.logs.rosbag.reader import read_bag

    return read_bag(path, options)


def _read_data_set(path: Path, options: ReadOptions, on_hub: bool) -> Recording:
    from sim2real_calib.logs.data_set import read_data_set

    if not on_hub:
        return read_data_set(path, str(path), options)
    from sim2real_calib.logs.data_set import find_data_set

    return read_data_set(find_data_set(str(path)), str(path), options)


def _in_arm_frame(table: Recording, options: ReadOptions) -> Recording:
    """Give a CSV log LeRobot's names and our units, unless its columns are not an SO-101's."""
    names, commanded = (
        [name.removesuffix(end) for name in table.channels if name.endswith(end)]
        for end in ("_pos", "_cmd")
    )
    if not whole_arms(names):
        if whole_arms(commanded):
            missing = [f"{name}_pos" for name in commanded if name not in names]
            raise InputError(f"it has no values for {', '.join(missing)}")
        return table
    channels = {
        joint + end: table.channels[name + end]
        for joint, name in choose_arm(names, options.arm).items()
        for end in ("_cmd", "_pos")
        if name + end in table.channels
    }
    return to_mid_range(to_radians(replace(table, channels=channels), options))
