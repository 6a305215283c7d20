"""The flags of every command that reads logs."""

import argparse
from pathlib import Path
from typing import get_args

from sim2real_calib.logs.options import ReadOptions, Units

LOG_HELP = "a bag, a CSV file, a SAGE folder, or a LeRobot data set's folder or Hub id"


def add_log_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("reading logs", "Needed only if a message asks.").add_argument
    add("--units", choices=get_args(Units.__value__), help="normalised is LeRobot's -100..100")
    add("--lerobot-calibration", type=Path, metavar="JSON", help="the follower's, for its ranges")
    add("--state-topic", metavar="TOPIC", help="a bag's positions")
    add("--command-topic", metavar="TOPIC", action="append", help="its commands; may be repeated")
    add("--arm", metavar="NAME", help="one of two arms, such as left")
    add("--episodes", metavar="LIST", help="a data set's, such as 0-9,12")
    add("--fps", type=float, help="the rate at which a data set was really recorded")


def log_options(arguments: argparse.Namespace) -> ReadOptions:
    return ReadOptions(
        units=arguments.units,
        lerobot_calibration=arguments.lerobot_calibration,
        state_topic=arguments.state_topic,
        command_topics=tuple(arguments.command_topic or ()),
        arm=arguments.arm,
        episodes=arguments.episodes,
        fps=arguments.fps,
    )
