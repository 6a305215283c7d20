"""Calibrate a model from bags, LeRobot data sets or CSV logs."""

import argparse
import atexit
import gc
from collections.abc import Callable
from pathlib import Path
from typing import get_args

from sim2real_calib.cli.log_options import LOG_HELP, add_log_options, log_options
from sim2real_calib.cli.progress import stages
from sim2real_calib.errors import InputError
from sim2real_calib.mjcf_fit import Loss

_SERVO_ONLY = ("prior", "alignment", "assume")
_FIELDS_ONLY = ("loss", "weight", "tool_tip", "cost_curves")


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
    add_log_options(parser)


def run(arguments: argparse.Namespace) -> int:
    if arguments.seed < 0:
        raise InputError("--seed must not be negative")
    for name in _SERVO_ONLY if arguments.parameters else _FIELDS_ONLY:
        if getattr(arguments, name):
            verb = "does not go with" if arguments.parameters else "needs"
            raise InputError(f"--{name.replace('_', '-')} {verb} --parameters")
    # Sweeping numba's many objects, as it loads and at exit, would take a tenth of a fit's time.
    gc.set_threshold(200_000)
    atexit.register(gc.freeze)
    with stages() as progress:
        progress("Starting")
        summary = (_fit_fields if arguments.parameters else _fit_servos)(arguments, progress)
    print(f"\n{summary}")
    return 0


def _fit_servos(arguments: argparse.Namespace, progress: Callable[[str], None]) -> str:
    from sim2real_calib.calibrate import calibrate
    from sim2real_calib.results.summary import summarise

    calibrate(
        arguments.logs,
        arguments.out,
        validate=arguments.validate,
        model=arguments.model,
        prior=arguments.prior,
        alignment=arguments.alignment,
        assume=arguments.assume,
        residual=arguments.residual,
        options=log_options(arguments),
        seed=arguments.seed,
        progress=progress,
    )
    return summarise(arguments.out)


def _fit_fields(arguments: argparse.Namespace, progress: Callable[[str], None]) -> str:
    from sim2real_calib.identify import Objective, identify
    from sim2real_calib.results.mjcf_fit import summarise

    identify(
        arguments.logs,
        arguments.out,
        parameters=arguments.parameters,
        model=arguments.model,
        validate=arguments.validate,
        objective=Objective(
            arguments.loss or "huber", dict(arguments.weight or ()), arguments.tool_tip
        ),
        residual=arguments.residual,
        cost_curves=arguments.cost_curves,
        options=log_options(arguments),
        seed=arguments.seed,
        progress=progress,
    )
    return summarise(arguments.out)


def _weight(text: str) -> tuple[str, float]:
    name, _, weight = text.rpartition("=")
    try:
        return name, float(weight if name else "")
    except ValueError:
        raise argparse.ArgumentTypeError(f"'{text}' does not look like hinge_pos=0.5") from None
