"""The command ``demo``: the four nodes on a virtual arm, and its hidden values beside the fit's."""

import math
import os
from argparse import Namespace
from importlib.util import find_spec
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table

from sim2real_calib.arm.serial_driver import SerialDriver
from sim2real_calib.arm.so101 import JOINTS
from sim2real_calib.arm.virtual.arm import VirtualArm
from sim2real_calib.arm.virtual.hidden import HiddenArm
from sim2real_calib.arm.virtual.motor import truth
from sim2real_calib.arm.virtual.port import require_pseudo_terminals
from sim2real_calib.arm.virtual.stepped import SteppedBus
from sim2real_calib.cli.terminal import joint_heading
from sim2real_calib.control.bridge import BridgeSettings
from sim2real_calib.errors import CalibError, InputError
from sim2real_calib.excitation.designs import find_design
from sim2real_calib.excitation.preview import dry_run
from sim2real_calib.manifest import load_servo_manifest
from sim2real_calib.nodes.group import run_group

_DEG = math.degrees(1)
_ROWS = (
    # The name in calibration.json and in JointTruth; the unit shown, its factor, and decimals.
    ("offset", "offset_rad", "°", _DEG, 1),
    ("delay", "delay_s", "ms", 1000, 1),
    ("stiffness", "stiffness_nm_rad", "N·m/rad", 1, 1),
    ("damping", "damping_nms_rad", "N·m·s", 1, 2),
    ("friction", "friction_nm", "N·m", 1, 2),
    ("armature", "armature_kgm2", "g·m²", 1000, 1),
    ("torque_limit", "torque_limit_nm", "N·m", 1, 2),
    ("backlash", "backlash_rad", "°", _DEG, 2),
)


def demo(arguments: Namespace) -> int:
    hidden = HiddenArm.load(arguments.arm)
    design = find_design(arguments.plan)
    out: Path = arguments.out
    if arguments.dry_run:
        settings = BridgeSettings(reversed_joints=hidden.reversed_joints)
        driver = SerialDriver(SteppedBus(VirtualArm(hidden)), hidden.calibration())
        print(dry_run(driver, settings, design, out))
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


def print_recovery(hidden: HiddenArm, folder: Path) -> None:
    """Print one pair of rows for each parameter, in 80 columns."""
    manifest = load_servo_manifest(folder)
    true = truth(hidden)
    table = Table("", "", box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for joint in JOINTS:
        table.add_column(f"{joint_heading(joint)} ", justify="right")
    for name, field, unit, factor, decimals in _ROWS:
        fitted = [manifest.joints[joint].parameters[name] for joint in JOINTS]
        table.add_row(
            f"{name.replace('_', ' ')}, {unit}",
            "hidden",
            *(f"{factor * getattr(true[joint], field):z.{decimals}f} " for joint in JOINTS),
        )
        table.add_row(
            "",
            "recovered",
            *(
                f"{factor * each.value:z.{decimals}f}{' ' if each.identified else '?'}"
                for each in fitted
            ),
            style="bold",
        )
    payload = manifest.parameters["payload"]
    console = Console(highlight=False)
    console.print(table)
    console.print(
        f"Payload: {1000 * hidden.payload_kg:.0f} g hidden, {1000 * payload.value:z.0f} g"
        f"{'' if payload.identified else '?'} recovered.\n"
        "? marks a value that this motion could not determine."
    )


def _check_installed() -> None:
    require_pseudo_terminals()
    if not find_spec("rclpy"):
        raise CalibError(
            'the demo needs ROS 2 and LeRobot. In the clone, run `pip install ".[demo]"`, '
            "or source Jazzy if you have it."
        )
    if not find_spec("lerobot"):
        raise CalibError('the demo needs LeRobot. In the clone, run `pip install ".[lerobot]"`.')
