"""Find every joint's sign and offset from three poses that you set by hand."""

import argparse
import os
import shlex
import tempfile
from contextlib import closing
from pathlib import Path

from sim2real_calib.cli.arm_options import add_calibration, add_port, load_calibration
from sim2real_calib.errors import CalibError, InputError
from sim2real_calib.files import replacing


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_port(parser)
    add_calibration(parser)
    parser.add_argument(
        "--out",
        type=Path,
        default="alignment.json",
        metavar="FILE",
        help="a new file (%(default)s)",
    )


def run(arguments: argparse.Namespace) -> int:
    from sim2real_calib.arm.bus import LeRobotBus
    from sim2real_calib.cli.posing import check_arm, print_alignment, take_poses
    from sim2real_calib.results.poses import render_poses

    out = arguments.out
    _refuse_existing(out)
    calibration = load_calibration(arguments)
    with closing(LeRobotBus(arguments.port)) as bus:
        check_arm(bus, calibration)
        try:
            out.parent.mkdir(parents=True, exist_ok=True)
            # Beside the result: this tries the folder first, and confined browsers cannot see /tmp.
            with tempfile.NamedTemporaryFile(
                prefix="poses-", suffix=".html", dir=out.parent, delete_on_close=False
            ) as page:
                page.write(render_poses().encode())
                page.flush()
                print(f"Open the pictures: {Path(page.name).absolute().as_uri()}")
                alignment = take_poses(bus, calibration)
            print_alignment(alignment)
            _refuse_existing(out)  # Posing takes minutes.
            with replacing(out) as file:
                file.write(alignment.to_json())
        except OSError as error:
            raise InputError(f"cannot write {out}: {error.strerror}") from error
        except KeyboardInterrupt:
            print()
            raise CalibError("stopped before the last pose, so nothing was saved") from None
    print(f"\nSaved {out}. Fold the arm into its rest pose before you let go.")
    print(f"Next: add --alignment {shlex.quote(str(out))} to `sim2real-calib fit`.")
    return 0


def _refuse_existing(out: Path) -> None:
    if os.path.lexists(out):
        raise InputError(f"{out} exists, and is never overwritten. Choose another name.")
