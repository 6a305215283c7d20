"""What the launch files share. Only they can import this, since it needs ``launch``."""

from collections.abc import Callable, Mapping
from pathlib import Path

from ament_index_python import get_package_share_path
from launch.actions import DeclareLaunchArgument, OpaqueFunction
from launch.events.process import ProcessExited
from launch_ros.actions import Node

from launch import LaunchContext, LaunchDescription

type Actions = Callable[[LaunchContext], list[Node]]

NODES = ("bridge", "excitation", "recorder", "calibration")
MODEL = {"model": "Your own MJCF to calibrate, in place of the package's."}
RUN = {
    "port": "The arm's serial port, such as /dev/ttyACM0.",
    "arm_id": "The id under which LeRobot calibrated the arm.",
    "lerobot_calibration": "LeRobot's calibration file, in place of arm_id.",
    "plan": "full, or short to try out a set-up.",
    **MODEL,
}


def argument(name: str, default: str | None, doc: str, *choices: str) -> DeclareLaunchArgument:
    return DeclareLaunchArgument(
        name, default_value=default, description=doc, choices=choices or None
    )


def run_arguments() -> list[DeclareLaunchArgument]:
    return [
        argument("virtual", "false", "Use the virtual arm.", "true", "false"),
        argument("start", "false", "Move without waiting for a call.", "true", "false"),
    ]


def describe(
    passed: Mapping[str, str], own: list[DeclareLaunchArgument], actions: Actions
) -> LaunchDescription:
    """``passed`` go to the nodes as they are. Left empty, the config decides."""
    return LaunchDescription(
        [
            *own,
            *(argument(name, "", doc) for name, doc in passed.items()),
            argument("config", "", "A file of parameters that override the package's."),
            argument("namespace", "", "Keeps the topics of several arms apart."),
            argument("discovery", "LOCALHOST", "Who may reach the arm.", "LOCALHOST", "SUBNET"),
            OpaqueFunction(function=actions),
        ]
    )


def overrides(context: LaunchContext, *names: str) -> dict[str, object]:
    return {name: value for name in names if (value := context.launch_configurations[name])}


def run_nodes(
    context: LaunchContext, parameters: Mapping[str, object], then: Actions = lambda _: []
) -> list[Node]:
    """Return the four nodes of one run, after the last of which ``then`` follows."""
    given, own = context.launch_configurations, overrides(context, *RUN) | dict(parameters)
    if given["virtual"] == "true":
        own["virtual_arm"] = "0"
    if "true" in (given["virtual"], given["start"]):
        own["start"] = True
    ended: list[ProcessExited] = []

    def on_exit(event: ProcessExited, context: LaunchContext) -> list[Node]:
        _fail_with(event, context)
        ended.append(event)
        return then(context) if len(ended) == len(NODES) and not context.is_shutdown else []

    return [node(context, name, own, on_exit) for name in NODES]


def _fail_with(event: ProcessExited, _: LaunchContext) -> None:
    # Only an exception gives `ros2 launch` a non-zero status. It also shuts the others down.
    if event.returncode < 0 and event.process_name.startswith("bridge"):
        raise RuntimeError(
            "the bridge was killed, so the servos hold their last goal. Run `sim2real-calib park`, "
            "or `sim2real-calib release` while you support the arm."
        )
    if event.returncode:
        raise RuntimeError(f"{event.process_name} failed; its own message is above")


def node(
    context: LaunchContext,
    name: str,
    parameters: Mapping[str, object],
    on_exit: Callable[[ProcessExited, LaunchContext], list[Node] | None] = _fail_with,
) -> Node:
    given = context.launch_configurations
    configs = [get_package_share_path("sim2real_calib") / "config" / f"{name}.yaml"]
    if given["config"]:
        configs.append(Path(given["config"]).expanduser().resolve(strict=True))
    return Node(
        package="sim2real_calib",
        executable=name,
        namespace=given["namespace"] or "/",
        parameters=[*configs, parameters],
        additional_env={
            "ROS_AUTOMATIC_DISCOVERY_RANGE": given["discovery"],
            "RCUTILS_CONSOLE_OUTPUT_FORMAT": "{message}",
        },
        output="screen",
        sigterm_timeout="30",  # Parking takes longer than the usual 5 s.
        on_exit=on_exit,
    )
