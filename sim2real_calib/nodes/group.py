"""Starts the four nodes as the launch file does, for machines that have rclpy but no ``launch``."""

import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Mapping
from pathlib import Path

from sim2real_calib.control.interrupts import catch_interrupts
from sim2real_calib.errors import CalibError
from sim2real_calib.nodes import NODES, environment


def config_folder() -> Path:
    """Return the checkout's ``config``, or the one that pip or colcon installed."""
    for root in Path(__file__).resolve().parents:
        for folder in (root / "config", root / "share" / "sim2real_calib" / "config"):
            if (folder / "excitation.yaml").is_file():
                return folder
    raise CalibError("the nodes' config folder is missing. Install sim2real_calib again.")


def start_node(
    name: str, namespace: str, parameters: Mapping[str, object]
) -> subprocess.Popen[bytes]:
    """Start one node on this host only. It ignores the parameters that it does not declare."""
    command = [sys.executable, "-m", "sim2real_calib.nodes", name, "--ros-args"]
    command += ["-r", f"__ns:={namespace}", "--params-file", str(config_folder() / f"{name}.yaml")]
    for key, value in parameters.items():
        command += ["-p", f"{key}:={json.dumps(value, ensure_ascii=False)}"]
    return subprocess.Popen(command, env=os.environ | environment())


def run_group(namespace: str, parameters: Mapping[str, object]) -> int:
    """Run the nodes to their end. The first to fail ends the others, and gives the exit status."""
    with catch_interrupts() as interrupts:
        parameters = {**parameters, "await_calibration": True}
        processes = [start_node(name, namespace, parameters) for name in NODES]
        status, ending = 0, False
        while True:
            codes = [process.poll() for process in processes]
            if not status:  # A signal's code is negative, and becomes 1.
                status = next((max(code, 1) for code in codes if code), 0)
            if None not in codes:
                return status or int(bool(interrupts))
            if (status or interrupts) and not ending:
                ending = True
                for process in processes:
                    process.send_signal(signal.SIGTERM)
            time.sleep(0.1)
