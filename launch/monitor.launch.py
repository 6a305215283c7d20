"""Watch an SO-101 in ordinary use, and refit its model if it changes. Nothing here can move it."""

from pathlib import Path

from launch_ros.actions import Node

from launch import LaunchContext, LaunchDescription
from sim2real_calib.nodes import launching

_PASSED = {
    "state_topic": "The readings, as JointState.",
    "command_topic": "The goals that they follow, as JointState or Float64MultiArray.",
    **launching.MODEL,
}


def generate_launch_description() -> LaunchDescription:
    history = launching.argument("history", None, "The folder of this arm's calibrations.")
    return launching.describe(_PASSED, [history], _nodes)


def _nodes(context: LaunchContext) -> list[Node]:
    history = Path(context.launch_configurations["history"]).expanduser().absolute()
    own = {"task": "monitor", "history": str(history), **launching.overrides(context, *_PASSED)}
    return [launching.node(context, "calibration", own)]
