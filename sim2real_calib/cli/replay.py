"""Predict a log's positions from its commands, with a calibration's full model."""

import argparse
from pathlib import Path

from sim2real_calib.cli.log_options import LOG_HELP, add_log_options, log_options
from sim2real_calib.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, metavar="DIR", help="a calibration folder")
    parser.add_argument("log", type=Path, metavar="LOG", help=LOG_HELP)
    parser.add_argument("--out", type=Path, required=True, metavar="CSV", help="the prediction")
    parser.add_argument("--band", action="store_true", help="add a 90%% band for the real arm")
    add_log_options(parser)


def run(arguments: argparse.Namespace) -> int:
    import numpy as np

    from sim2real_calib.logs.csv_log import check_replaceable, write_csv
    from sim2real_calib.logs.read import read_log
    from sim2real_calib.model.replay import predict

    out: Path = arguments.out
    try:
        check_replaceable(out)
        if out.resolve() == arguments.log.resolve():
            raise InputError(f"{out} is the log itself. Choose another file.")
        recording = read_log(arguments.log, log_options(arguments))
        time_s, positions_rad = predict(arguments.folder, recording, arguments.band)
        if recording.episodes:
            rows = np.searchsorted([*recording.episodes.values()], time_s, side="right") - 1
            positions_rad["episode"] = np.array([*recording.episodes], dtype=float)[rows]
        out.parent.mkdir(parents=True, exist_ok=True)
        write_csv(out, time_s, positions_rad)
    except OSError as error:
        raise InputError(f"cannot write {out}: {error.strerror}") from error
    for note in recording.notes:
        print(f"- {note}")
    print(f"Wrote {len(time_s)} rows to {out}")
    return 0
