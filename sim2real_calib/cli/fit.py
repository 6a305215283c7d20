"""Calibrate a model from bags, LeRobot data sets or CSV logs."""

import argparse
from pathlib import Path

from sim2real_calib.cli.log_options import LOG_HELP, add_log_options, log_options
from sim2real_calib.cli.progress import stages
from sim2real_calib.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("logs", nargs="+", type=Path, metavar="LOG", help=LOG_HELP)
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="a new folder")
    parser.add_argument(
        "--validate",
        nargs="+",
        type=Path,
        default=(),
        metavar="LOG",
        help="logs to score on (by default, part of the motion is held out)",
    )
    parser.add_argument("--model", type=Path, metavar="MJCF", help="your own SO-101 model")
    parser.add_argument("--prior", type=Path, metavar="DIR", help="a calibration to update")
    parser.add_argument("--alignment", type=Path, metavar="JSON", help="the file that align wrote")
    parser.add_argument("--assume", type=Path, metavar="YAML", help="your own priors")
    parser.add_argument("--seed", type=int, default=0, help="of the search (0)")
    add_log_options(parser)


def run(arguments: argparse.Namespace) -> int:
    from sim2real_calib.calibrate import calibrate
    from sim2real_calib.export.summary import summarise

    if arguments.seed < 0:
        raise InputError("--seed must not be negative")
    with stages() as progress:
        calibrate(
            arguments.logs,
            arguments.out,
            validate=arguments.validate,
            model=arguments.model,
            prior=arguments.prior,
            alignment=arguments.alignment,
            assume=arguments.assume,
            options=log_options(arguments),
            seed=arguments.seed,
            progress=progress,
        )
    print(f"\n{summarise(arguments.out)}")
    return 0
