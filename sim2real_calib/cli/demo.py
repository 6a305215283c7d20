"""Run the four ROS 2 nodes on a virtual arm, and compare the result with its hidden values."""

import argparse
import os
from importlib.util import find_spec
from pathlib import Path

from sim2real_calib.errors import CalibError, InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="a new folder")
    parser.add_argument("--arm", default="0", help="a seed, or a YAML file of hidden values (0)")
    parser.add_argument("--plan", default="full", help="full, or short to try out a set-up")
    parser.add_argument("--dry-run", action="store_true", help="only show the plan, in DIR.html")


def run(arguments: argparse.Namespace) -> int:
    from sim2real_calib.arm.virtual.hidden import HiddenArm
    from sim2real_calib.cli.recovery import print_recovery
    from sim2real_calib.excitation.designs import find_design
    from sim2real_calib.nodes.group import run_group

    hidden = HiddenArm.load(arguments.arm)
    design = find_design(arguments.plan)
    out: Path = arguments.out
    if arguments.dry_run:
        from sim2real_calib.arm.virtual.arm import VirtualArm
        from sim2real_calib.arm.virtual.stepped import SteppedBus
        from sim2real_calib.control.bridge import BridgeSettings
        from sim2real_calib.excitation.preview import dry_run

        settings = BridgeSettings(reversed_joints=hidden.reversed_joints)
        print(dry_run(SteppedBus(VirtualArm(hidden)), hidden.calibration(), settings, design, out))
        return 0
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"{out} is in use, and nothing is ever overwritten. Choose another --out.")
    _check_installed()
    print(
        f"Starting four nodes and the virtual arm {arguments.arm}. No real arm will move.",
        flush=True,
    )
    parameters = {
        "virtual_arm": arguments.arm,
        "reversed_joints": ",".join(hidden.reversed_joints),
        "start": True,
        "plan": arguments.plan,
        "out": str(out),
    }
    # A namespace of its own keeps the demo away from a real arm's bridge on this host.
    if status := run_group(f"/demo_{os.getpid()}", parameters):
        return status
    print_recovery(hidden, out)
    return 0


def _check_installed() -> None:
    from sim2real_calib.arm.virtual.port import require_pseudo_terminals

    require_pseudo_terminals()
    if not find_spec("rclpy"):
        raise CalibError(
            'the demo needs ROS 2 and LeRobot. In the clone, run `pip install ".[demo]"`, '
            "or source Jazzy if you have it."
        )
    if not find_spec("lerobot"):
        raise CalibError('the demo needs LeRobot. In the clone, run `pip install ".[lerobot]"`.')
