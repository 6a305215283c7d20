"""A grade, in 80 columns."""

import math

from rich import box
from rich.console import Console
from rich.table import Table

from sim2real_calib.arm.so101 import JOINTS
from sim2real_calib.fit.grade import Grade

_ROWS = (
    # The parameter; the unit shown, its factor, and decimals.
    ("offset", "°", math.degrees(1), 1),
    ("delay", "ms", 1000, 1),
    ("stiffness", "N·m/rad", 1, 2),
    ("damping", "N·m·s/rad", 1, 3),
    ("friction", "N·m", 1, 3),
    ("armature", "g·m²", 1000, 1),
    ("torque_limit", "N·m", 1, 2),
    ("backlash", "°", math.degrees(1), 2),
)


def print_grade(grade: Grade) -> None:
    table = Table(f"{grade.duration_s:.0f} s of motion", box=box.SIMPLE_HEAD, pad_edge=False)
    for joint in JOINTS:
        table.add_column(joint.removesuffix("_flex").rpartition("_")[2], justify="right")
    table.add_row("amplitude, dead bands", *(f"{each:.0f}" for each in grade.dead_bands))
    table.add_row("time saturated", *(f"{each:.1%}" for each in grade.saturated_share))
    for name, unit, factor, decimals in _ROWS:
        table.add_row(
            f"± {name.replace('_', ' ')}, {unit}",
            *(
                f"{factor * each:.{decimals}f}" if each else "–"
                for each in grade.information[name].deviation
            ),
        )
    payload_g = 1000 * grade.information["payload"].deviation.item()
    conditions = ", ".join(f"{name} {each:,.0f}" for name, each in grade.conditioning.items())
    console = Console(highlight=False, markup=False)
    console.print(table)
    console.print(
        f"± is what the motion resolves, as a standard deviation; payload ± {payload_g:.1f} g.",
        "A fit's intervals also allow for what the model simplifies.",
        f"Condition numbers: {conditions}.\n",
        *(grade.advice or ["Nothing is missing."]),
        sep="\n",
    )
