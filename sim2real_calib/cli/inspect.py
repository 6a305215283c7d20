"""Tell what a log holds, and whether it can be fitted."""

import argparse
from pathlib import Path

from sim2real_calib.cli.log_options import LOG_HELP, add_log_options, log_options
from sim2real_calib.cli.progress import stages


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("log", type=Path, metavar="LOG", help=LOG_HELP)
    add_log_options(parser)


def run(arguments: argparse.Namespace) -> int:
    from sim2real_calib.logs.overview import describe
    from sim2real_calib.logs.read import read_log

    with stages() as begin:
        begin("Reading the log")
        recording = read_log(arguments.log, log_options(arguments))
        lines = describe(recording, begin)
    print("", *lines, sep="\n")
    return 0
