"""The entry point, and the arguments of every command.

A command's module is imported only when the command runs, so that --help is instant.
"""

import atexit
import gc
import io
import os
import sys
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from importlib import import_module
from pathlib import Path
from typing import NamedTuple, get_args

from sim2real_calib.cli.terminal import stages
from sim2real_calib.errors import CalibError
from sim2real_calib.export import TARGETS
from sim2real_calib.logs.options import Units
from sim2real_calib.mjcf_fit import Loss

_LOG_HELP = "a bag, a CSV file, a SAGE folder, or a LeRobot data set's folder or Hub id"
_FOLDER_HELP = "a calibration, or a history"


class Command(NamedTuple):
    """A row of ``COMMANDS``, which is at the end of this file."""

    summary: str
    add_arguments: Callable[[ArgumentParser], None]
    module: str  # Its function with the command's name takes the arguments, and returns the status.
    slow_to_load: bool = False  # Whether to show a first stage while the module loads numba.


def main(argv: Sequence[str] | None = None) -> int:
    """Run one subcommand and return its exit status. A signal's is 128 more than its number."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # Not every terminal has ° and ….
    try:
        try:
            return _run(argv)
        finally:
            sys.stdout.flush()
    except KeyboardInterrupt:  # Commands that move an arm catch the signal first, and park it.
        return 130
    except BrokenPipeError:
        # Python flushes again on its way out. Dying of SIGPIPE instead could cut a run short.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141


def _run(argv: Sequence[str] | None) -> int:
    parser = ArgumentParser(
        prog="sim2real-calib", description="Calibrate a MuJoCo model of your SO-101."
    )
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, command in COMMANDS.items():
        subparser = subparsers.add_parser(name, help=command.summary, description=command.summary)
        command.add_arguments(subparser)
        subparser.set_defaults(command=name)
    arguments = parser.parse_args(argv)
    try:
        return _load(arguments.command)(arguments)
    except CalibError as error:
        print(f"sim2real-calib: {error}", file=sys.stderr)
        return error.exit_status


def _load(name: str) -> Callable[[Namespace], int]:
    command = COMMANDS[name]
    with ExitStack() as stack:
        if command.slow_to_load:
            # Collecting numba's many objects, as it loads and at exit, would take a tenth of a fit.
            gc.set_threshold(200_000)
            atexit.register(gc.freeze)
            begin = stack.enter_context(stages())
            begin("Starting")
        module = import_module(f"sim2real_calib.cli.{command.module}")
    run: Callable[[Namespace], int] = getattr(module, name)
    return run


def _demo_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="a new folder")
    parser.add_argument("--arm", default="0", help="a seed, or a YAML file of hidden values (0)")
    parser.add_argument("--plan", default="full", help="full, or short to try out a set-up")
    parser.add_argument("--dry-run", action="store_true", help="only show the plan, in DIR.html")


def _align_arguments(parser: ArgumentParser) -> None:
    _add_port(parser)
    _add_calibration(parser)
    parser.add_argument(
        "--out",
        type=Path,
        default="alignment.json",
        metavar="FILE",
        help="a new file (%(default)s)",
    )


def _record_arguments(parser: ArgumentParser) -> None:
    _add_port(parser)
    _add_calibration(parser)
    parser.add_argument("--out", type=Path, required=True, metavar="BAG", help="a new folder")
    parser.add_argument(
        "--dry-run", action="store_true", help="move nothing, and show the plan in BAG.html"
    )
    _add_yes(parser)
    plan = parser.add_mutually_exclusive_group()
    plan.add_argument(
        "--plan",
        default="full",
        help="full, short to try out a set-up, or probe for `check` (full)",
    )
    plan.add_argument(
        "--refine", type=Path, metavar="DIR", help="or the run that this calibration most needs"
    )
    parser.add_argument(
        "--rate", type=float, default=100, metavar="HZ", help="bus cycles per second (100)"
    )
    set_up = parser.add_argument_group("set-up", "Lengths are in metres; see docs/safety.md.")
    for name, metavar, text in (
        ("--table-height", "M", "the table above the base's underside, negative on a pedestal"),
        ("--tool-length", "M", "how far a tool reaches beyond the fingertips"),
        ("--payload", "KG", "the mass at the tip"),
    ):
        set_up.add_argument(name, type=float, default=0, metavar=metavar, help=f"{text} (0)")
    set_up.add_argument(
        "--keep-in",
        type=float,
        nargs=5,
        default=(),
        metavar=("BACK", "FRONT", "RIGHT", "LEFT", "TOP"),
        help="a box to stay in, such as -0.3 0.5 -0.4 0.4 0.6",
    )
    set_up.add_argument(
        "--pan-zero",
        type=float,
        metavar="RAD",
        help="what pan reads when pointing forwards; vouches for its sign, for a lopsided box",
    )
    set_up.add_argument(
        "--reversed", nargs="+", default=(), metavar="JOINT", help="joints that count backwards"
    )


def _port_and_yes_arguments(parser: ArgumentParser) -> None:
    _add_port(parser)
    _add_yes(parser)


def _inspect_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("log", type=Path, metavar="LOG", help=_LOG_HELP)
    _add_log_options(parser)


def _grade_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("logs", nargs="*", type=Path, metavar="LOG", help=_LOG_HELP)
    parser.add_argument("--plan", metavar="NAME", help="or a plan: full, short or probe")
    parser.add_argument("--json", action="store_true", help="print every figure, as JSON")
    _add_log_options(parser)


def _fit_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("logs", nargs="+", type=Path, metavar="LOG", help=_LOG_HELP)
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="a new folder")
    parser.add_argument(
        "--validate",
        nargs="+",
        type=Path,
        default=(),
        metavar="LOG",
        help="logs to score on (by default, part of the motion is held out)",
    )
    parser.add_argument("--model", type=Path, metavar="MJCF", help="your own model")
    parser.add_argument("--prior", type=Path, metavar="DIR", help="a calibration to update")
    parser.add_argument("--alignment", type=Path, metavar="JSON", help="the file that align wrote")
    parser.add_argument("--assume", type=Path, metavar="YAML", help="your own priors")
    parser.add_argument("--seed", type=int, default=0, help="of the search (0)")
    parser.add_argument("--residual", action="store_true", help="also learn what error is left")
    add = parser.add_argument_group(
        "any model", "Fit fields of --model that you choose."
    ).add_argument
    add("--parameters", type=Path, metavar="YAML", help="names, fields and bounds")
    add("--loss", choices=get_args(Loss.__value__), help="the last two ignore timing (huber)")
    add("--weight", type=_weight, action="append", metavar="NAME=W", help="of a column or a log")
    add("--tool-tip", metavar="SITE", help="compare this site's position, not the joints'")
    add("--cost-curves", action="store_true", help="plot the cost along each parameter")
    _add_log_options(parser)


def _replay_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, metavar="DIR", help=_FOLDER_HELP)
    parser.add_argument("log", type=Path, metavar="LOG", help=_LOG_HELP)
    parser.add_argument("--out", type=Path, required=True, metavar="CSV", help="the prediction")
    parser.add_argument("--band", action="store_true", help="add a 90%% band for the real arm")
    _add_log_options(parser)


def _export_arguments(parser: ArgumentParser) -> None:
    targets = "; ".join(f"{name}: {target.summary}" for name, target in TARGETS.items())
    parser.add_argument("folder", type=Path, metavar="DIR", help=_FOLDER_HELP)
    parser.add_argument("--to", required=True, choices=TARGETS, metavar="TARGET", help=targets)
    parser.add_argument("--out", type=Path, help="a new folder (default: DIR/export/TARGET)")
    parser.add_argument(
        "--timestep", type=float, metavar="SECONDS", help="your physics step (default: the model's)"
    )
    parser.add_argument("--urdf", type=Path, metavar="FILE", help="your URDF, for --to urdf")


def _check_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, metavar="DIR", help=_FOLDER_HELP)
    parser.add_argument("logs", nargs="+", type=Path, metavar="LOG", help=_LOG_HELP)
    _add_log_options(parser)


def _history_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("root", type=Path, metavar="HISTORY", help="a folder of calibrations")
    add = parser.add_mutually_exclusive_group().add_argument
    add("--add", type=Path, metavar="DIR", help="a calibration; it becomes current if it is better")
    add("--compare", nargs=2, metavar=("OLD", "NEW"), help="two names; one may be 'current'")
    add("--roll-back", nargs="?", const="", metavar="NAME", help="by default, to the one before")
    parser.add_argument(
        "--on",
        nargs="+",
        type=Path,
        default=(),
        metavar="LOG",
        help="logs to add or compare on (by default, the held-out part of the new one's bag)",
    )
    _add_log_options(parser)


def _add_port(parser: ArgumentParser) -> None:
    parser.add_argument("--port", required=True, help="the arm's serial port, such as /dev/ttyACM0")


def _add_calibration(parser: ArgumentParser) -> None:
    arm = parser.add_mutually_exclusive_group(required=True)
    arm.add_argument("--arm-id", metavar="ID", help="the id under which LeRobot calibrated the arm")
    arm.add_argument("--lerobot-calibration", type=Path, metavar="JSON", help="or LeRobot's file")


def _add_yes(parser: ArgumentParser) -> None:
    parser.add_argument("--yes", action="store_true", help="go ahead without asking first")


def _add_log_options(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("reading logs", "Needed only if a message asks.").add_argument
    add("--units", choices=get_args(Units.__value__), help="normalised is LeRobot's -100..100")
    add("--lerobot-calibration", type=Path, metavar="JSON", help="the follower's, for its ranges")
    add("--state-topic", metavar="TOPIC", help="a bag's positions")
    add("--command-topic", metavar="TOPIC", action="append", help="its commands; may be repeated")
    add("--arm", metavar="NAME", help="one of two arms, such as left")
    add("--episodes", metavar="LIST", help="a data set's, such as 0-9,12")
    add("--fps", type=float, help="the rate at which a data set was really recorded")


def _weight(text: str) -> tuple[str, float]:
    name, _, weight = text.rpartition("=")
    try:
        return name, float(weight if name else "")
    except ValueError:
        raise ArgumentTypeError(f"'{text}' does not look like hinge_pos=0.5") from None


COMMANDS = {
    "demo": Command(
        "Run the four ROS 2 nodes on a virtual arm, and compare the result with its hidden values.",
        _demo_arguments,
        "demo",
    ),
    "align": Command(
        "Find every joint's sign and offset from three poses that you set by hand.",
        _align_arguments,
        "align",
    ),
    "record": Command(
        "Move a real arm through the plan and record a bag, without ROS.",
        _record_arguments,
        "drive",
    ),
    "park": Command(
        "Fold an arm that a stopped run left holding, and turn its torque off.",
        _port_and_yes_arguments,
        "drive",
    ),
    "release": Command(
        "Turn an arm's torque off, while you support it.",
        _port_and_yes_arguments,
        "release",
    ),
    "inspect": Command(
        "Tell what a log holds, and whether it can be fitted.",
        _inspect_arguments,
        "logs",
    ),
    "grade": Command(
        "Say what a fit could learn from logs or from a plan, and what is missing.",
        _grade_arguments,
        "logs",
    ),
    "fit": Command(
        "Calibrate a model from bags, LeRobot data sets or CSV logs.",
        _fit_arguments,
        "models",
        slow_to_load=True,
    ),
    "replay": Command(
        "Predict a log's positions from its commands, with a calibration's best model.",
        _replay_arguments,
        "models",
        slow_to_load=True,
    ),
    "export": Command(
        "Refit a calibration for a training simulator, or for domain randomisation.",
        _export_arguments,
        "models",
        slow_to_load=True,
    ),
    "check": Command(
        "Tell whether an arm has changed. Exit status 0: no, 3: yes, 4: these logs cannot tell.",
        _check_arguments,
        "history",
        slow_to_load=True,
    ),
    "history": Command(
        "List, add to, compare or roll back one arm's calibrations.",
        _history_arguments,
        "history",
    ),
}
