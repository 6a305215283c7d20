"""Serve a virtual arm: print its port, then run until standard input has a line or ends."""

import argparse
import shlex
import sys
from contextlib import suppress
from pathlib import Path

from sim2real_calib.arm.virtual.arm import VirtualArm
from sim2real_calib.arm.virtual.hidden import HiddenArm
from sim2real_calib.arm.virtual.port import pseudo_terminal, require_pseudo_terminals, serve
from sim2real_calib.arm.virtual.wire import Wire
from sim2real_calib.errors import InputError


def main() -> None:
    parser = argparse.ArgumentParser("python -m sim2real_calib.arm.virtual", description=__doc__)
    parser.add_argument("arm", help="a seed, or a YAML file of hidden values")
    parser.add_argument("calibration", type=Path, help="a file for its LeRobot calibration")
    arguments = parser.parse_args()
    try:
        require_pseudo_terminals()
        hidden = HiddenArm.load(arguments.arm)
        _save(hidden.calibration().to_json(), arguments.calibration)
    except (InputError, OSError) as error:
        parser.error(str(error))
    if sys.stdin.isatty():
        print("Starting the arm. The first start compiles it, for about 5 s…", file=sys.stderr)
    wire = Wire(VirtualArm(hidden))
    with pseudo_terminal() as (servo_end, port):
        print(port, flush=True)
        if sys.stdin.isatty():
            where = ["--port", port, "--lerobot-calibration", str(arguments.calibration.absolute())]
            print(
                "The arm runs until you press Enter. In another terminal:\n"
                f"sim2real-calib record {shlex.join(where)} --out my_arm/bag",
                file=sys.stderr,
            )
        with suppress(KeyboardInterrupt):
            serve(wire, servo_end, sys.stdin.fileno())


def _save(calibration: str, path: Path) -> None:
    if not (path.is_file() and path.read_bytes() == calibration.encode()):
        with path.open("x", encoding="utf-8") as file:  # Never overwrite a real arm's.
            file.write(calibration)


if __name__ == "__main__":
    main()
