"""The demo's closing table: the virtual arm's hidden values beside the recovered ones."""

import json
import math
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table

from sim2real_calib.arm.so101 import JOINTS
from sim2real_calib.arm.virtual.hidden import HiddenArm
from sim2real_calib.arm.virtual.motor import truth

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
_HEADINGS = ("pan", "lift", "elbow", "wrist", "roll", "gripper")


def print_recovery(hidden: HiddenArm, folder: Path) -> None:
    """Print one pair of rows for each parameter, in 80 columns."""
    calibration = json.loads((folder / "calibration.json").read_bytes())
    true = truth(hidden)
    table = Table("", "", box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for heading in _HEADINGS:
        table.add_column(f"{heading} ", justify="right")
    for name, field, unit, factor, decimals in _ROWS:
        fitted = [calibration["joints"][joint]["parameters"][name] for joint in JOINTS]
        table.add_row(
            f"{name.replace('_', ' ')}, {unit}",
            "hidden",
            *(f"{factor * getattr(true[joint], field):z.{decimals}f} " for joint in JOINTS),
        )
        table.add_row(
            "",
            "recovered",
            *(
                f"{factor * p['value']:z.{decimals}f}{' ' if p['identified'] else '?'}"
                for p in fitted
            ),
            style="bold",
        )
    payload = calibration["parameters"]["payload"]
    console = Console(highlight=False)
    console.print(table)
    console.print(
        f"Payload: {1000 * hidden.payload_kg:.0f} g hidden, {1000 * payload['value']:z.0f} g"
        f"{'' if payload['identified'] else '?'} recovered.\n"
        "? marks a value that this motion could not determine."
    )
