"""Opens a log of any format. To add a format, add its reader to ``_choose_reader``."""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from sim2real_calib.errors import InputError
from sim2real_calib.files import PathLike
from sim2real_calib.logs.csv_log import read_sage, read_table
from sim2real_calib.logs.options import INFER, ReadOptions
from sim2real_calib.logs.recording import Recording

_BAG_FILE = re.compile(r".*\.(mcap|db3)(\.zstd)?")
_HUB_ID = re.compile(r"\w[\w-]*/\w[\w.-]*(?<!\.csv)")


def read_log(path: PathLike, options: ReadOptions = INFER) -> Recording:
    """Read a log of any format. A data set is one recording, with gaps between its episodes."""
    with reading(path := Path(path)):
        return _choose_reader(path)(path, options)


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Put the log's name before whatever is wrong with it. The readers call the log "it"."""
    try:
        yield
    except OSError as error:
        cause = error.strerror or error
        raise InputError(f"cannot read {error.filename or path}: {cause}") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text. Save it as 'CSV UTF-8'.") from error
    except InputError as error:
        raise InputError(f"{path}: {error}") from error


def _choose_reader(path: Path) -> Callable[[Path, ReadOptions], Recording]:
    """Recognise each format by its files. Readers that are slow to load are imported here."""
    bag_file = _BAG_FILE.fullmatch(path.name)
    on_hub = _HUB_ID.fullmatch(str(path)) and not (bag_file or os.path.lexists(path))
    if on_hub or (path / "meta/info.json").is_file():
        from sim2real_calib.logs.data_set import read_data_set

        return read_data_set
    path.stat()  # Raises if there is nothing at this path.
    if path.suffix == ".parquet" or any(path.glob("chunk-*/*.parquet")):
        raise InputError("give the data set's whole folder, the one that holds meta/info.json")
    if (path / "state_motor.csv").is_file():
        return read_sage
    if (path / "bag").is_dir():  # A calibration folder.
        return lambda folder, options: _choose_reader(folder / "bag")(folder / "bag", options)
    if bag_file or (path.is_dir() and any(_BAG_FILE.fullmatch(f.name) for f in path.iterdir())):
        from sim2real_calib.logs.rosbag.reader import read_bag

        return read_bag
    if not path.is_dir():
        return read_table
    raise InputError(
        "it is not a bag, a LeRobot data set or a SAGE run. If it holds several logs, name "
        f"them, as in {path}/*"
    )
