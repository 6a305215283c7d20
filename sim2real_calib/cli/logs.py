"""The commands that look at logs, ``inspect`` and ``grade``, and how every command reads one."""

import json
import math
import textwrap
from argparse import Namespace
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from sim2real_calib.arm.so101 import JOINTS
from sim2real_calib.arrays import Floats
from sim2real_calib.cli.terminal import BeginStage, joint_heading, stages
from sim2real_calib.errors import InputError
from sim2real_calib.logs.options import ReadOptions
from sim2real_calib.logs.read import read_log
from sim2real_calib.logs.recording import Motion, Recording, arm_motion, interpolate, split_episodes
from sim2real_calib.logs.screening import UnfittableError, screen
from sim2real_calib.logs.windows import cut, duration_s, gaps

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


@dataclass(frozen=True)
class OverviewConfig:
    """How a log's motion is measured and judged. Tuned by judgement."""

    lag_rows: int = 5000  # The lag is found on this many readings,
    lags_s: tuple[float, ...] = tuple(np.arange(0, 0.5, 0.005).tolist())  # among these.
    speed_over_s: float = 0.05
    top_speed_quantile: float = 0.999
    min_travel_deg: float = 10.0  # A log is good if each joint travels this far,
    fast_deg_s: float = 60.0  # one gets this fast,
    ample_s: float = 60.0  # and this much of it can be fitted.


OVERVIEW = OverviewConfig()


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


def describe(recording: Recording, begin: BeginStage = lambda _: None) -> list[str]:
    """Return the lines that ``inspect`` prints. Nothing is simulated for them."""
    begin("Measuring its motion")
    robot, motion = recording.robot, arm_motion(recording)
    angles_deg = np.degrees(motion.readings_at(motion.time_s))
    read = ~np.isnan(motion.readings).all(axis=0)
    moved = read & (np.ptp(angles_deg, axis=0) > OVERVIEW.min_travel_deg)
    speeds_deg_s, lags_s = _top_speeds_deg_s(motion.time_s, angles_deg), _lags_s(motion)
    lines = [
        *_head(recording, motion),
        f"  {'':13} {'from':>6} {'to':>6} {'top speed':>10} {'lag':>7}",
    ]
    for j in np.flatnonzero(read):
        lag = f"{1000 * lags_s[j]:.0f} ms" if moved[j] else "–"
        travel = f"{angles_deg[:, j].min():z5.0f}° {angles_deg[:, j].max():z5.0f}°"
        lines.append(f"  {robot.joint_names[j]:13} {travel} {speeds_deg_s[j]:7.0f}°/s {lag:>7}")
    del motion, angles_deg  # Screening makes its own, and hours of them are large.

    begin("Looking for what would spoil a fit")
    try:
        (recording,), motions = screen([recording], 1)
        usable_s = duration_s(cut([recording], motions, 1))
        verdict = _verdict(usable_s, robot.names_of(~moved), speeds_deg_s[robot.is_arm].max())
    except InputError as error:
        verdict = f"Not usable: {error.args[1] if isinstance(error, UnfittableError) else error}"
    notes = [
        textwrap.fill(f"- {note}", 96, subsequent_indent="  ")
        for note in recording.notes
        if note != f"Units: {recording.units}."  # The head has said so.
    ]
    return [*lines, "", *notes, textwrap.fill(verdict, 96)]


def _head(recording: Recording, motion: Motion) -> Iterator[str]:
    parts = [part for part in split_episodes(recording, motion) if len(part.time_s) > 1]
    lost_s = [end_s - start_s for part in parts for start_s, end_s in gaps(part)]
    episodes = f" in {len(recording.episodes)} episodes" if len(recording.episodes) > 1 else ""
    yield recording.name
    yield f"  Length  {sum(part.duration_s for part in parts):.1f} s{episodes}"
    yield f"  Rate    positions {_rate(motion.time_s)}, commands {_rate(motion.command_time_s)}"
    yield f"  Gaps    {f'{len(lost_s)}, the longest {max(lost_s):.2f} s' if lost_s else 'none'}"
    yield f"  Units   {recording.units}\n"


def _verdict(usable_s: float, still: Sequence[str], top_deg_s: float) -> str:
    shortcomings = {
        "a minute or more would be better": usable_s < OVERVIEW.ample_s,
        f"it shows little of {', '.join(still)}": bool(still),
        "it is too slow to show inertia or torque limits": top_deg_s < OVERVIEW.fast_deg_s,
    }
    lacks = [text for text, applies in shortcomings.items() if applies]
    but = f", but {', and '.join(lacks)}" if lacks else ""
    return (
        f"Usable: {usable_s:.0f} s can be fitted{but}. "
        "`sim2real-calib grade` forecasts each parameter's precision."
    )


def _rate(time_s: Floats) -> str:
    return f"{1 / np.median(np.diff(time_s)):.3g} Hz" if len(time_s) > 1 else "once"


def _top_speeds_deg_s(time_s: Floats, angles_deg: Floats) -> Floats:
    rows = min(max(round(OVERVIEW.speed_over_s / np.median(np.diff(time_s))), 1), len(time_s) - 1)
    speeds = (angles_deg[rows:] - angles_deg[:-rows]) / (time_s[rows:] - time_s[:-rows])[:, None]
    return np.asarray(np.quantile(np.abs(speeds), OVERVIEW.top_speed_quantile, axis=0))


def _lags_s(motion: Motion) -> Floats:
    """Return the shift that brings each joint's commands closest to its positions."""
    time_s = motion.time_s[:: len(motion.time_s) // OVERVIEW.lag_rows + 1]
    angles_rad = motion.readings_at(time_s)
    commands_rad = np.asfortranarray(motion.commands)  # Else each interpolation copies a column.
    misses = [
        (interpolate(time_s - lag_s, motion.command_time_s, commands_rad) - angles_rad).std(axis=0)
        for lag_s in OVERVIEW.lags_s
    ]
    return np.array(OVERVIEW.lags_s)[np.argmin(misses, axis=0)]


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
