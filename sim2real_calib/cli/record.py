"""Move a real arm through the plan and record a bag, without ROS."""

import argparse
import sys
from pathlib import Path

from sim2real_calib.errors import CalibError, InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--port", required=True, help="the arm's serial port, such as /dev/ttyACM0")
    arm = parser.add_mutually_exclusive_group(required=True)
    arm.add_argument("--arm-id", metavar="ID", help="the id under which LeRobot calibrated the arm")
    arm.add_argument("--lerobot-calibration", type=Path, metavar="JSON", help="or LeRobot's file")
    parser.add_argument("--out", type=Path, required=True, metavar="BAG", help="a new folder")
    parser.add_argument("--yes", action="store_true", help="move without asking first")
    parser.add_argument("--plan", default="full", help="full, or short to try out a set-up")
    parser.add_argument(
        "--rate", type=float, default=100, metavar="HZ", help="bus cycles per second (100)"
    )
    parser.add_argument(
        "--table-height",
        type=float,
        default=0,
        metavar="M",
        help="the table above the base's underside, negative for an arm on a pedestal (0)",
    )
    parser.add_argument(
        "--reversed", nargs="+", default=(), metavar="JOINT", help="joints that count backwards"
    )


def run(arguments: argparse.Namespace) -> int:
    from contextlib import closing

    from sim2real_calib.arm.bus import LeRobotBus
    from sim2real_calib.arm.calibration import ArmCalibration, find_calibration
    from sim2real_calib.cli.recording_run import RecordingRun
    from sim2real_calib.excitation.designs import find_design
    from sim2real_calib.logs.bag_writer import BagWriter
    from sim2real_calib.safety.bridge import BridgeSettings

    design = find_design(arguments.plan)
    settings = BridgeSettings(
        rate_hz=arguments.rate,
        table_height_m=arguments.table_height,
        reversed_joints=arguments.reversed,
    )
    calibration = ArmCalibration.load(
        arguments.lerobot_calibration or find_calibration(arguments.arm_id)
    )
    with closing(BagWriter(arguments.out)) as bag, closing(LeRobotBus(arguments.port)) as bus:
        recording = RecordingRun(bus, calibration, settings, design, bag)
        print(*recording.briefing, sep="\n", flush=True)
        if not arguments.yes:
            _wait_for_word()
        recording.carry_out()
        result = recording.run
        if result.causes:
            raise CalibError(f"{result.ending} {bag.receipt(False) if bag.has_motion else ''}")
    print(result.ending, bag.receipt(True))
    print(f"Next: sim2real-calib fit {bag.folder} --out DIR")
    return 0


def _wait_for_word() -> None:
    try:
        answer = input("Move the arm now? [y/N] ")
    except EOFError:
        raise InputError("nobody can answer here. Add --yes to let the arm move.") from None
    except KeyboardInterrupt:
        print(file=sys.stderr)
        answer = "no"
    if answer.strip().lower() not in ("y", "yes"):
        raise CalibError("the arm was not moved")
