"""Probe an SO-101, and calibrate it again only if it has changed."""

import json

from launch.actions import LogInfo

from launch import Action, LaunchContext, LaunchDescription
from sim2real_calib.nodes import launching
from sim2real_calib.nodes.arguments import claim_folder


def generate_launch_description() -> LaunchDescription:
    own = [launching.history_argument(), *launching.run_arguments()]
    return launching.describe(launching.RUN, own, _nodes)


def _nodes(context: LaunchContext) -> list[Action]:
    history = launching.history(context)
    shared = {"history": str(history), "refine": ""}

    def fit(context: LaunchContext) -> list[Action]:
        out = claim_folder(history)
        return launching.run_nodes(context, shared | {"task": "fit", "out": str(out)})

    if not any(history.glob("*/calibration.json")):
        if (history / "calibration.json").exists():
            raise RuntimeError(
                f"{history} is one calibration. Begin a history with it: "
                f"sim2real-calib history HISTORY --add {history}"
            )
        return fit(context)
    probe = claim_folder(history / "probes")

    def fit_if_changed(context: LaunchContext) -> list[Action]:
        path = probe / "check.json"  # A probe that was parked before it moved leaves none.
        changed = path.exists() and json.loads(path.read_bytes())["verdict"] == "changed"
        return [LogInfo(msg="A new calibration follows."), *fit(context)] if changed else []

    check = shared | {"out": str(probe), "task": "check", "plan": "probe"}
    return launching.run_nodes(context, check, fit_if_changed)
