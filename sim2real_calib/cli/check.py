"""Tell whether an arm has changed. Exit status 0: no, 3: yes, 4: these logs cannot tell."""

import argparse
from pathlib import Path

from sim2real_calib.cli.log_options import LOG_HELP, add_log_options, log_options
from sim2real_calib.cli.progress import stages


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, metavar="DIR", help="a calibration, or a history")
    parser.add_argument("logs", nargs="+", type=Path, metavar="LOG", help=LOG_HELP)
    add_log_options(parser)


def run(arguments: argparse.Namespace) -> int:
    with stages() as begin:
        begin("Reading the logs")
        from sim2real_calib.arm.lerobot_calibration import ArmCalibration
        from sim2real_calib.drift.check import check_arm
        from sim2real_calib.drift.evidence import Baseline
        from sim2real_calib.drift.history import in_use
        from sim2real_calib.logs.read import read_log

        baseline, options = Baseline.load(in_use(arguments.folder)), log_options(arguments)
        path = options.lerobot_calibration if baseline.described else None
        logs = [read_log(log, options) for log in arguments.logs]
        check = check_arm(baseline, logs, ArmCalibration.load(path) if path else None, begin)
    print(f"\n{check.summary()}")
    if check.findings:
        print("To recalibrate, fit a recording of the full plan, without --prior.")
    return check.verdict
