"""The commands that look at logs, ``inspect`` and ``grade``, and how every command reads one."""

import json
import math
from argparse import Namespace
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from sim2real_calib.arm.so101 import JOINTS
from sim2real_calib.cli.terminal import BeginStage, joint_heading, stages
from sim2real_calib.errors import InputError
from sim2real_calib.logs.options import ReadOptions
from sim2real_calib.logs.overview import describe
from sim2real_calib.logs.read import read_log
from sim2real_calib.logs.recording import Recording

if TYPE_CHECKING:  # Only `grade` loads it, with numba, so that `inspect` stays quick.
    from sim2real_calib.fit.grade import Grade

_GRADE_ROWS = (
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


def inspect(arguments: Namespace) -> int:
    with stages() as begin:
        begin("Reading the log")
        recording = read_log(arguments.log, read_options(arguments))
        lines = describe(recording, begin)
    print("", *lines, sep="\n")
    return 0


def grade(arguments: Namespace) -> int:
    if bool(arguments.logs) == (arguments.plan is not None):
        raise InputError("name either logs or a --plan to grade")
    if arguments.json:
        print(json.dumps(_grade(arguments, lambda _: None).to_document(), indent=1))
    else:
        with stages() as begin:
            result = _grade(arguments, begin)
        _print_grade(result)
    return 0


def read_options(arguments: Namespace) -> ReadOptions:
    return ReadOptions(
        units=arguments.units,
        lerobot_calibration=arguments.lerobot_calibration,
        state_topic=arguments.state_topic,
        command_topics=tuple(arguments.command_topic or ()),
        arm=arguments.arm,
        episodes=arguments.episodes,
        fps=arguments.fps,
    )


def read_logs(paths: Iterable[Path], arguments: Namespace) -> list[Recording]:
    return [read_log(path, read_options(arguments)) for path in paths]


def _grade(arguments: Namespace, begin: BeginStage) -> "Grade":
    begin("Reading the logs" if arguments.logs else "Running the plan on a virtual arm")
    from sim2real_calib.fit.grade import grade_recordings

    recordings = read_logs(arguments.logs, arguments)
    if not recordings:
        from sim2real_calib.arm.virtual.hidden import HiddenArm
        from sim2real_calib.excitation.simulate import record_virtual

        usual = HiddenArm.from_seed(0).changed(supply_v=7.4, p_gain=16, acceleration=254)
        recordings = [record_virtual(usual, plan=arguments.plan)]
    begin("Grading the motion")
    return grade_recordings(recordings)


def _print_grade(grade: "Grade") -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Table

    table = Table(f"{grade.duration_s:.0f} s of motion", box=box.SIMPLE_HEAD, pad_edge=False)
    for joint in JOINTS:
        table.add_column(joint_heading(joint), justify="right")
    table.add_row("amplitude, dead bands", *(f"{each:.0f}" for each in grade.dead_bands))
    table.add_row("time saturated", *(f"{each:.1%}" for each in grade.saturated_share))
    for name, unit, factor, decimals in _GRADE_ROWS:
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
