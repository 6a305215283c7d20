"""Find every joint's sign and offset from three poses that you set by hand."""

import argparse
import os
import tempfile
from contextlib import closing
from pathlib import Path

from sim2real_calib.errors import CalibError, InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--port", required=True, help="the arm's serial port, such as /dev/ttyACM0")
    arm = parser.add_mutually_exclusive_group(required=True)
    arm.add_argument("--arm-id", metavar="ID", help="the id under which LeRobot calibrated the arm")
    arm.add_argument("--lerobot-calibration", type=Path, metavar="JSON", help="or LeRobot's file")
    parser.add_argument("--out", type=Path, required=True, metavar="FILE", help="a new JSON file")


def run(arguments: argparse.Namespace) -> int:
    from sim2real_calib.arm.bus import LeRobotBus
    from sim2real_calib.arm.calibration import ArmCalibration, find_calibration
    from sim2real_calib.cli.posing import check_arm, print_alignment, take_poses
    from sim2real_calib.export.poses import render_poses

    out = arguments.out
    if os.path.lexists(out):
        raise InputError(f"{out} exists, and is never overwritten. Choose another name.")
    calibration = ArmCalibration.load(
        arguments.lerobot_calibration or find_calibration(arguments.arm_id)
    )
    with closing(LeRobotBus(arguments.port)) as bus:
        check_arm(bus, calibration)
        try:
            out.parent.mkdir(parents=True, exist_ok=True)
            # Beside the result: this tries the folder first, and confined browsers cannot see /tmp.
            with tempfile.NamedTemporaryFile(
                prefix="poses-", suffix=".html", dir=out.parent
            ) as page:
                page.write(render_poses().encode())
                page.flush()
                print(f"Open the pictures: {Path(page.name).absolute().as_uri()}")
                alignment = take_poses(bus, calibration)
            print_alignment(alignment)
            with out.open("x") as file:
                file.write(alignment.to_json())
        except OSError as error:
            raise InputError(f"cannot write {out}: {error.strerror}") from error
        except KeyboardInterrupt:
            print()
            raise CalibError("stopped before the last pose, so nothing was saved") from None
    print(f"\nSaved {out}. Fold the arm into its rest pose before you let go.")
    print(f"Next: sim2real-calib fit LOG --alignment {out} --out DIR")
    return 0
