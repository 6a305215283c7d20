"""Serve a virtual arm: print its port, then run until standard input has a line or ends."""

import argparse
import sys
from pathlib import Path

from sim2real_calib.arm.virtual.arm import VirtualArm
from sim2real_calib.arm.virtual.hidden import HiddenArm
from sim2real_calib.arm.virtual.port import pseudo_terminal, serve
from sim2real_calib.arm.virtual.wire import Wire
from sim2real_calib.errors import InputError


def main() -> None:
    parser = argparse.ArgumentParser("python -m sim2real_calib.arm.virtual", description=__doc__)
    parser.add_argument("arm", help="a seed, or a YAML file of hidden values")
    parser.add_argument("calibration", type=Path, help="a new file for its LeRobot calibration")
    arguments = parser.parse_args()
    try:
        hidden = HiddenArm.load(arguments.arm)
        with arguments.calibration.open("x") as file:  # Never overwrite a real arm's.
            file.write(hidden.calibration().to_json())
    except (InputError, OSError) as error:
        parser.error(str(error))
    wire = Wire(VirtualArm(hidden))
    with pseudo_terminal() as (servo_end, port):
        print(port, flush=True)
        serve(wire, servo_end, sys.stdin.fileno())


if __name__ == "__main__":
    main()
