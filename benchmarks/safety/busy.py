"""Short runs in a row through the four nodes, each to its model, on two busy cores."""

import argparse
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np

from sim2real_calib.logs.rosbag import topics
from sim2real_calib.logs.rosbag.reader import read_bag, read_topics
from sim2real_calib.manifest import load_servo_manifest
from sim2real_calib.nodes.group import run_group

_CORES = 2
_SPIN = "import os, sys\nwhile os.getppid() == int(sys.argv[1]): sum(range(100_000))"
"""It also ends by itself if the benchmark is killed."""


@contextmanager
def _busy_processes(count: int) -> Iterator[None]:
    with ExitStack() as processes:
        for _ in range(count):
            command = [sys.executable, "-c", _SPIN, str(os.getpid())]
            processes.callback(processes.enter_context(subprocess.Popen(command)).kill)
        yield


def _run(seed: int) -> tuple[bool, str]:
    """Return whether the run ended with a model, and a line about it."""
    with tempfile.TemporaryDirectory() as folder:
        parameters = {"virtual_arm": str(seed), "start": True, "plan": "short", "out": folder}
        if status := run_group(f"/busy_{os.getpid()}_{seed}", parameters):
            return False, f"failed with status {status}"
        out = Path(folder)
        statuses = read_topics(out / "bag")[0][f"/{topics.RUN_STATUS.name}"].messages
        pauses = sum(topics.decode_document(data)["paused"] for data in statuses)
        gap_ms = 1000 * np.diff(read_bag(out / "bag").channels["gripper_pos"].time_s).max()
        error_deg = load_servo_manifest(out).held_out.error_deg["full"]["arm"]
    return True, f"{pauses} pauses, longest cycle {gap_ms:.0f} ms, held-out error {error_deg:.2f}°"


def main(runs: int = 20, busy: int = 4) -> bool:
    os.environ.setdefault("ROS_DOMAIN_ID", "78")
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:_CORES])
    completed = 0
    with _busy_processes(busy):
        for seed in range(runs):
            complete, line = _run(seed)
            completed += complete
            print(f"Arm {seed}, at a load of {os.getloadavg()[0]:.1f}: {line}.", flush=True)
    print(f"{completed} of {runs} runs completed beside {busy} busy processes.")
    return completed == runs


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.safety.busy", description=__doc__)
    parser.add_argument("--runs", type=int, default=20, help="how many runs (20)")
    parser.add_argument("--busy", type=int, default=4, help="how many busy processes (4)")
    sys.exit(not main(**vars(parser.parse_args())))
