"""Move a real arm through the plan and record a bag, without ROS."""

import argparse
import shlex
from contextlib import ExitStack, closing
from pathlib import Path
from typing import TYPE_CHECKING

from sim2real_calib.cli.arm_options import add_calibration, add_port, load_calibration
from sim2real_calib.cli.progress import stages
from sim2real_calib.cli.prompt import add_yes, wait_for_word
from sim2real_calib.control.interrupts import abort_on_interrupts, catch_interrupts
from sim2real_calib.errors import CalibError

if TYPE_CHECKING:
    from sim2real_calib.cli.recording_run import RecordingRun
    from sim2real_calib.control.bridge import BridgeSettings
    from sim2real_calib.excitation.plan import Design


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_port(parser)
    add_calibration(parser)
    parser.add_argument("--out", type=Path, required=True, metavar="BAG", help="a new folder")
    parser.add_argument(
        "--dry-run", action="store_true", help="move nothing, and show the plan in BAG.html"
    )
    add_yes(parser)
    plan = parser.add_mutually_exclusive_group()
    plan.add_argument(
        "--plan",
        default="full",
        help="full, short to try out a set-up, or probe for `check` (full)",
    )
    plan.add_argument(
        "--refine", type=Path, metavar="DIR", help="or the run that this calibration most needs"
    )
    parser.add_argument(
        "--rate", type=float, default=100, metavar="HZ", help="bus cycles per second (100)"
    )
    set_up = parser.add_argument_group("set-up", "Lengths are in metres; see docs/safety.md.")
    for name, metavar, text in (
        ("--table-height", "M", "the table above the base's underside, negative on a pedestal"),
        ("--tool-length", "M", "how far a tool reaches beyond the fingertips"),
        ("--payload", "KG", "the mass at the tip"),
    ):
        set_up.add_argument(name, type=float, default=0, metavar=metavar, help=f"{text} (0)")
    set_up.add_argument(
        "--keep-in",
        type=float,
        nargs=5,
        default=(),
        metavar=("BACK", "FRONT", "RIGHT", "LEFT", "TOP"),
        help="a box to stay in, such as -0.3 0.5 -0.4 0.4 0.6",
    )
    set_up.add_argument(
        "--pan-zero",
        type=float,
        metavar="RAD",
        help="what pan reads when pointing forwards; vouches for its sign, for a lopsided box",
    )
    set_up.add_argument(
        "--reversed", nargs="+", default=(), metavar="JOINT", help="joints that count backwards"
    )


def run(arguments: argparse.Namespace) -> int:
    plan = f"designing the run that {arguments.refine} needs" if arguments.refine else "the plan"
    checking = f"Checking the arm and {plan}"
    if arguments.dry_run:
        with abort_on_interrupts(), stages() as begin:
            begin(checking)
            outcome = _dry_run(arguments)
        print(outcome)
        return 0
    with catch_interrupts() as interrupts, ExitStack() as resources:
        with abort_on_interrupts():
            with stages() as begin:
                begin(checking)
                recording = _prepare(arguments, resources)
            print(*recording.briefing, sep="\n", flush=True)
            wait_for_word(arguments, "Move the arm now?")
        recording.carry_out(interrupts)
        result, bag = recording.run, recording.bag
        if result.causes:
            receipt = f" {bag.receipt(False)}" if bag.has_motion else ""
            raise CalibError(result.ending_with_ways_on(arguments.port) + receipt)
    print(result.ending, bag.receipt(True))
    print(f"Next: {_next_step(arguments)}")
    return 0


def _next_step(arguments: argparse.Namespace) -> str:
    bag = shlex.quote(str(arguments.out))
    if arguments.plan == "short":
        return "record the full plan, without --plan and with a new --out."
    if arguments.plan == "probe":
        return f"sim2real-calib check DIR {bag}"
    prior = f" --prior {shlex.quote(str(arguments.refine))}" if arguments.refine else ""
    # A calibration folder keeps its recording in `bag`.
    inside = arguments.out.name == "bag" and arguments.out.parent.name
    folder = str(arguments.out.parent) if inside else f"{arguments.out}_model"
    return f"sim2real-calib fit {bag}{prior} --out {shlex.quote(folder)}"


def _prepare(arguments: argparse.Namespace, resources: ExitStack) -> "RecordingRun":
    from sim2real_calib.arm.bus import LeRobotBus
    from sim2real_calib.cli.recording_run import RecordingRun
    from sim2real_calib.logs.rosbag.writer import BagWriter

    inputs = load_calibration(arguments), _settings(arguments), _design(arguments)
    bag = resources.enter_context(closing(BagWriter(arguments.out)))
    bus = resources.enter_context(closing(LeRobotBus(arguments.port)))
    return RecordingRun(bus, *inputs, bag)


def _dry_run(arguments: argparse.Namespace) -> str:
    from sim2real_calib.arm.bus import LeRobotBus
    from sim2real_calib.excitation.preview import dry_run

    inputs = load_calibration(arguments), _settings(arguments), _design(arguments)
    with closing(LeRobotBus(arguments.port)) as bus:
        return dry_run(bus, *inputs, arguments.out)


def _design(arguments: argparse.Namespace) -> "Design":
    from sim2real_calib.excitation.designs import find_design

    if not arguments.refine:
        return find_design(arguments.plan)
    from sim2real_calib.excitation.optimal_design import refined_design

    return refined_design(arguments.refine)


def _settings(arguments: argparse.Namespace) -> "BridgeSettings":
    from sim2real_calib.control.bridge import BridgeSettings
    from sim2real_calib.safety.description import Workspace

    workspace = Workspace(
        table_height_m=arguments.table_height,
        tool_length_m=arguments.tool_length,
        payload_kg=arguments.payload,
        keep_in_m=tuple(arguments.keep_in),
        pan_zero_rad=arguments.pan_zero,
    )
    return BridgeSettings(arguments.rate, reversed_joints=arguments.reversed, workspace=workspace)
