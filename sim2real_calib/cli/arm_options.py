"""The flags of every command that talks to an arm."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from sim2real_calib.arm.lerobot_calibration import ArmCalibration


def add_port(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--port", required=True, help="the arm's serial port, such as /dev/ttyACM0")


def add_calibration(parser: argparse.ArgumentParser) -> None:
    arm = parser.add_mutually_exclusive_group(required=True)
    arm.add_argument("--arm-id", metavar="ID", help="the id under which LeRobot calibrated the arm")
    arm.add_argument("--lerobot-calibration", type=Path, metavar="JSON", help="or LeRobot's file")


def load_calibration(arguments: argparse.Namespace) -> "ArmCalibration":
    from sim2real_calib.arm.lerobot_calibration import ArmCalibration, find_calibration

    return ArmCalibration.load(arguments.lerobot_calibration or find_calibration(arguments.arm_id))
