"""Excite an SO-101, record it, and calibrate its MuJoCo model. Each node ends by itself."""

import time
from pathlib import Path

from ament_index_python import get_package_share_path
from launch.actions import DeclareLaunchArgument, OpaqueFunction
from launch.events.process import ProcessExited
from launch_ros.actions import Node

from launch import LaunchContext, LaunchDescription

NODES = ("bridge", "excitation", "recorder", "calibration")
PARAMETERS = {
    "port": "The arm's serial port, such as /dev/ttyACM0.",
    "arm_id": "The id under which LeRobot calibrated the arm.",
    "lerobot_calibration": "LeRobot's calibration file, in place of arm_id.",
    "plan": "full, or short to try out a set-up.",
    "refine": "An earlier calibration: run what it lacks in place of a plan, and fit both.",
    "model": "Your own MJCF to calibrate, in place of the package's.",
}
"""Passed to the nodes as they are. Left empty, the config decides."""


def generate_launch_description() -> LaunchDescription:
    def argument(name: str, default: str, doc: str, *choices: str) -> DeclareLaunchArgument:
        return DeclareLaunchArgument(
            name, default_value=default, description=doc, choices=choices or None
        )

    return LaunchDescription(
        [
            *(argument(name, "", doc) for name, doc in PARAMETERS.items()),
            argument("virtual", "false", "Use the virtual arm.", "true", "false"),
            argument("start", "false", "Move without waiting for a call.", "true", "false"),
            argument("out", time.strftime("calibration_%Y%m%d_%H%M%S"), "A new folder."),
            argument("config", "", "A file of parameters that override the package's."),
            argument("namespace", "", "Keeps the topics of several arms apart."),
            argument("discovery", "LOCALHOST", "Who may reach the arm.", "LOCALHOST", "SUBNET"),
            OpaqueFunction(function=_nodes),
        ]
    )


def _nodes(context: LaunchContext) -> list[Node]:
    given = context.launch_configurations
    overrides = {name: given[name] for name in (*PARAMETERS, "out") if given[name]}
    if given["virtual"] == "true":
        overrides["virtual_arm"] = "0"
    if "true" in (given["virtual"], given["start"]):
        overrides["start"] = True
    own_config = (
        [Path(given["config"]).expanduser().resolve(strict=True)] if given["config"] else []
    )
    config = get_package_share_path("sim2real_calib") / "config"
    return [
        Node(
            package="sim2real_calib",
            executable=name,
            name=name,
            namespace=given["namespace"] or "/",
            parameters=[config / f"{name}.yaml", *own_config, overrides],
            additional_env={
                "ROS_AUTOMATIC_DISCOVERY_RANGE": given["discovery"],
                "RCUTILS_CONSOLE_OUTPUT_FORMAT": "{message}",
            },
            output="screen",
            sigterm_timeout="30",  # Parking takes longer than the usual 5 s.
            on_exit=_fail_with,
        )
        for name in NODES
    ]


def _fail_with(event: ProcessExited, _: LaunchContext) -> None:
    # Only an exception gives `ros2 launch` a non-zero status. It also shuts the others down.
    if event.returncode < 0 and event.process_name.startswith("bridge"):
        raise RuntimeError(
            "the bridge was killed, so the servos hold their last goal. Run `sim2real-calib park`, "
            "or `sim2real-calib release` while you support the arm."
        )
    if event.returncode:
        raise RuntimeError(f"{event.process_name} failed; its own message is above")
