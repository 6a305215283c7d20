"""Excite an SO-101, record it, and calibrate its MuJoCo model. Each node ends by itself."""

from pathlib import Path

from launch import Action, LaunchContext, LaunchDescription
from sim2real_calib.nodes import launching
from sim2real_calib.nodes.arguments import claim_folder

_PASSED = {
    "refine": "An earlier calibration: run what it lacks in place of a plan, and fit both.",
    "rviz_calibration": "A calibration, in whose model's frame the readings are also published.",
}


def generate_launch_description() -> LaunchDescription:
    out = launching.argument("out", "", "A new folder. Left empty, it is named for the time.")
    return launching.describe(launching.RUN | _PASSED, [out, *launching.run_arguments()], _nodes)


def _nodes(context: LaunchContext) -> list[Action]:
    # The name is not the argument's default, which the next included launch would inherit.
    out = context.launch_configurations["out"] or str(claim_folder(Path(), "calibration_"))
    return launching.run_nodes(context, launching.overrides(context, *_PASSED) | {"out": out})
