"""Excite an SO-101, record it, and calibrate its MuJoCo model. Each node ends by itself."""

import time

from launch import LaunchDescription
from sim2real_calib.nodes import launching

_PASSED = {
    "refine": "An earlier calibration: run what it lacks in place of a plan, and fit both.",
    "rviz_calibration": "A calibration, in whose model's frame the readings are also published.",
}


def generate_launch_description() -> LaunchDescription:
    out = launching.argument("out", time.strftime("calibration_%Y%m%d_%H%M%S"), "A new folder.")
    return launching.describe(
        launching.RUN | _PASSED,
        [out, *launching.run_arguments()],
        lambda context: launching.run_nodes(context, launching.overrides(context, "out", *_PASSED)),
    )
