"""Picks the reader for a log."""

from pathlib import Path

from sim2real_calib.errors import InputError
from sim2real_calib.logs.csv_log import read_csv
from sim2real_calib.logs.options import INFER, ReadOptions
from sim2real_calib.logs.recording import Recording


def read_log(path: Path, options: ReadOptions = INFER) -> Recording:  # noqa: ARG001
    """Read a log of any format. A data set is one recording, with gaps between its episodes."""
    try:
        if path.is_file() and path.suffix != ".mcap":
            return read_csv(path)
        path.stat()
        from sim2real_calib.logs.bag import read_bag  # Slow to import.

        return read_bag(path / "bag" if (path / "bag").is_dir() else path)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
