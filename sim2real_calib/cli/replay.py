"""Predict a log's positions from its commands, with a calibration's best model."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

from sim2real_calib.cli.log_options import LOG_HELP, add_log_options, log_options
from sim2real_calib.cli.progress import stages
from sim2real_calib.errors import InputError

if TYPE_CHECKING:
    from sim2real_calib.arrays import Floats
    from sim2real_calib.logs.recording import Recording

type Replayed = tuple[Recording, tuple[Floats, dict[str, Floats]]]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, metavar="DIR", help="a calibration, or a history")
    parser.add_argument("log", type=Path, metavar="LOG", help=LOG_HELP)
    parser.add_argument("--out", type=Path, required=True, metavar="CSV", help="the prediction")
    parser.add_argument("--band", action="store_true", help="add a 90%% band for the real arm")
    add_log_options(parser)


def run(arguments: argparse.Namespace) -> int:
    with stages() as progress:
        progress("Replaying")
        recording, rows = _replay(arguments)
    for note in recording.notes:
        print(f"- {note}")
    print(f"Wrote {rows} rows to {arguments.out}")
    return 0


def _replay(arguments: argparse.Namespace) -> "tuple[Recording, int]":
    import numpy as np

    from sim2real_calib.logs.csv_log import check_replaceable, write_prediction
    from sim2real_calib.model.calibration import MANIFEST_NAME, read_manifest

    out: Path = arguments.out
    try:
        check_replaceable(out)
        if out.resolve() == arguments.log.resolve():
            raise InputError(f"{out} is the log itself. Choose another file.")
        if not (arguments.folder / MANIFEST_NAME).exists():
            from sim2real_calib.drift.history import in_use

            arguments.folder = in_use(arguments.folder)
        any_model = "model" in read_manifest(arguments.folder)
        recording, (time_s, columns) = (_of_fields if any_model else _of_servos)(arguments)
        if recording.episodes:
            rows = np.searchsorted([*recording.episodes.values()], time_s, side="right") - 1
            columns["episode"] = np.array([*recording.episodes], dtype=float)[rows]
        out.parent.mkdir(parents=True, exist_ok=True)
        write_prediction(out, time_s, columns)
    except OSError as error:
        raise InputError(f"cannot write {out}: {error.strerror}") from error
    return recording, len(time_s)


def _of_servos(arguments: argparse.Namespace) -> Replayed:
    from sim2real_calib.logs.read import read_log
    from sim2real_calib.model.replay import predict

    recording = read_log(arguments.log, log_options(arguments))
    return recording, predict(arguments.folder, recording, arguments.band)


def _of_fields(arguments: argparse.Namespace) -> Replayed:
    from sim2real_calib.mjcf_fit.prediction import StoredRig

    if arguments.band:
        raise InputError(f"{arguments.folder} was fitted with --parameters, so it has no --band")
    stored = StoredRig.load(arguments.folder)
    recording = stored.read(arguments.log, log_options(arguments))
    return recording, stored.predict(recording)
