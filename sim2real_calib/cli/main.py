"""The entry point. Subcommands import their heavy parts when they run, so --help is instant."""

import argparse
import sys
from collections.abc import Sequence
from importlib import import_module

from sim2real_calib.errors import CalibError

COMMANDS = (
    "demo",
    "align",
    "record",
    "park",
    "release",
    "inspect",
    "grade",
    "fit",
    "replay",
    "export",
    "check",
    "history",
)


def main(argv: Sequence[str] | None = None) -> int:
    """Run one subcommand and return its exit status."""
    parser = argparse.ArgumentParser(
        prog="sim2real-calib", description="Calibrate a MuJoCo model of your SO-101."
    )
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    for name in COMMANDS:
        command = import_module(f"sim2real_calib.cli.{name}")
        subparser = subparsers.add_parser(name, help=command.__doc__, description=command.__doc__)
        command.add_arguments(subparser)
        subparser.set_defaults(run=command.run)
    arguments = parser.parse_args(argv)
    try:
        return int(arguments.run(arguments))
    except CalibError as error:
        print(f"sim2real-calib: {error}", file=sys.stderr)
        return error.exit_status
