"""What the launch files share. It runs in `ros2`'s interpreter, which may lack MuJoCo."""

import signal
import sys
from collections.abc import Callable, Mapping
from difflib import get_close_matches
from pathlib import Path

import yaml
from ament_index_python import get_package_share_path
from launch.actions import DeclareLaunchArgument, GroupAction, OpaqueFunction
from launch.events.process import ProcessExited
from launch.logging import get_logger
from launch.utilities import perform_substitutions
from launch_ros.actions import Node

from launch import Action, LaunchContext, LaunchDescription
from sim2real_calib.nodes import NODES, arguments, environment

type Actions = Callable[[LaunchContext], list[Action]]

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
    start = "Move without waiting for a call. Left empty, only the virtual arm does."
    return [
        argument("virtual", "false", "Use the virtual arm.", "true", "false"),
        argument("start", "", start, "true", "false", ""),
        *(argument(name, "", limit.doc) for name, limit in arguments.LIMITS.items()),
    ]


def history_argument() -> DeclareLaunchArgument:
    return argument("history", None, "The folder of this arm's calibrations.")


def history(context: LaunchContext) -> Path:
    if not (given := context.launch_configurations["history"]):
        raise RuntimeError("history must name a folder")
    return Path(given).expanduser().absolute()


def describe(
    passed: Mapping[str, str], own: list[DeclareLaunchArgument], actions: Actions
) -> LaunchDescription:
    """Return a launch file's description, whose ``actions`` run once its arguments are checked.

    ``passed`` names and documents the arguments that go to the nodes as they are. For one that is
    left empty, the config decides. ``own`` are the arguments that the file reads itself.
    """
    declared = [
        *own,
        *(argument(name, "", doc) for name, doc in passed.items()),
        argument("config", "", "A file of parameters that override the package's."),
        argument("namespace", "", "Keeps the topics of several arms apart."),
        argument("discovery", "LOCALHOST", "Who may reach the arm.", "LOCALHOST", "SUBNET"),
    ]

    def check_arguments(context: LaunchContext) -> None:
        given, names = context.launch_configurations, [each.name for each in declared]
        arguments.refuse_inherited(given, names)
        if arguments.is_launched_directly(Path(context.locals.current_launch_file_path), sys.argv):
            arguments.refuse_unknown(given, names)
        else:  # Any other name may be the parent's own.
            for warning in arguments.suspected_limits(given):
                get_logger("sim2real_calib").warning(warning)

    def mark_as_used(context: LaunchContext) -> None:
        given = context.launch_configurations
        for each in declared:
            if given[each.name] != perform_substitutions(context, each.default_value or []):
                given[each.name] = arguments.Used(given[each.name])

    steps = (check_arguments, actions, mark_as_used)
    return LaunchDescription([*declared, *(OpaqueFunction(function=step) for step in steps)])


def overrides(context: LaunchContext, *names: str) -> dict[str, object]:
    return {name: value for name in names if (value := context.launch_configurations[name])}


def run_nodes(
    context: LaunchContext, parameters: Mapping[str, object], then: Actions = lambda _: []
) -> list[Action]:
    """Return the four nodes of one run, after the last of which ``then`` follows."""
    given = dict(context.launch_configurations)
    own = overrides(context, *RUN) | dict(parameters) | arguments.limits(given)
    own["await_calibration"] = True
    if given["virtual"] == "true":
        own |= {"virtual_arm": "0", "start": True}
    if given["start"]:
        own["start"] = given["start"] == "true"
    ended: list[ProcessExited] = []

    def resume(context: LaunchContext) -> list[Action]:
        # A group that included this launch has by now taken back its arguments and namespace.
        context.launch_configurations.update(given)
        return then(context)

    def on_exit(event: ProcessExited, context: LaunchContext) -> Action | None:
        _fail_with(event, context)
        ended.append(event)
        if len(ended) < len(NODES) or context.is_shutdown:
            return None
        return GroupAction([OpaqueFunction(function=resume)])

    return [node(context, name, own, on_exit) for name in NODES]


def _fail_with(event: ProcessExited, context: LaunchContext) -> None:
    # Only an exception gives `ros2 launch` a non-zero status. It also shuts the others down.
    # SIGINT can only kill a node that has not begun, since it catches the signal from then on.
    killed = event.returncode < 0 and event.returncode != -signal.SIGINT
    if killed and event.process_name.startswith("bridge"):
        raise RuntimeError(
            "the bridge was killed, so the servos hold their last goal. Run `sim2real-calib park`, "
            "or `sim2real-calib release` while you support the arm."
        )
    if event.returncode:
        ending = "was stopped" if context.is_shutdown else "failed"
        raise RuntimeError(f"{event.process_name} {ending}; its own message is above")


def node(
    context: LaunchContext,
    name: str,
    parameters: Mapping[str, object],
    on_exit: Callable[[ProcessExited, LaunchContext], Action | None] = _fail_with,
) -> Node:
    given = context.launch_configurations
    configs = [get_package_share_path("sim2real_calib") / "config" / f"{name}.yaml"]
    sections: dict[str, set[str]] = {}
    if given["config"]:
        configs.append(Path(given["config"]).expanduser().absolute())
        sections = _sections(configs[1])
        _check_spelling(sections, configs[0].parent)
    return Node(
        package="sim2real_calib",
        executable=name,
        # Only a named node's arguments outrank a config's section for that node. Always naming it
        # would make a second run warn of duplicates.
        name=name if sections.keys() - {"/**"} else None,
        namespace=given["namespace"],
        parameters=[*configs, parameters],
        additional_env=environment(given["discovery"]),
        output="screen",
        sigterm_timeout="30",  # Parking takes longer than the usual 5 s.
        on_exit=on_exit,
    )


def _check_spelling(sections: Mapping[str, set[str]], defaults: Path) -> None:
    """ROS ignores a misspelt limit. Other unknown names may be meant for other nodes."""
    known = {name for path in defaults.glob("*.yaml") for name in _sections(path)["/**"]}
    ours = {name for key in sections if key.endswith(("*", *NODES)) for name in sections[key]}
    for name in sorted(ours - known):
        for meant in get_close_matches(name, known, n=1, cutoff=0.85):
            raise RuntimeError(f"the config sets {name}, which no node has. Did you mean {meant}?")


def _sections(config: Path) -> dict[str, set[str]]:
    """Return the names of the parameters under each top-level key."""
    try:
        document = yaml.safe_load(config.read_bytes())
        return {key: set(part.get("ros__parameters", ())) for key, part in document.items()}
    except (yaml.YAMLError, AttributeError, TypeError):
        raise RuntimeError(
            f"{config} is not a ROS parameter file, which begins `/**:` and `ros__parameters:`"
        ) from None
