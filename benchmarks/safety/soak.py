"""Ten minutes at 200 Hz through the nodes, and then what ``kill -9`` of each one loses."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from sim2real_calib.arrays import Floats
from sim2real_calib.excitation.designs import DESIGNS
from sim2real_calib.excitation.plan import STEP_S, Piece
from sim2real_calib.logs.rosbag import topics
from sim2real_calib.logs.rosbag.reader import read_bag, read_topics
from sim2real_calib.nodes import NODES
from sim2real_calib.nodes.group import start_node
from sim2real_calib.safety.description import ArmDescription

_RATE_HZ = 200
_DURATION_S = 600
_RECORDING_NODES = NODES[:3]


def _ten_minutes(arm: ArmDescription) -> list[Piece]:
    once = list(DESIGNS["short"](arm))
    return once * int(1 + _DURATION_S / (STEP_S * sum(len(piece.angles_rad) for piece in once)))


@contextmanager
def _nodes() -> Iterator[tuple[dict[str, subprocess.Popen[bytes]], Path]]:
    """Start a run of ten minutes. Yield the processes and the bag once that is being written."""
    os.environ["ROS_AUTOMATIC_DISCOVERY_RANGE"] = "LOCALHOST"
    os.environ.setdefault("ROS_DOMAIN_ID", "77")
    namespace = f"/soak_{os.getpid()}"
    with tempfile.TemporaryDirectory() as out:
        parameters = {"virtual_arm": "0", "start": True, "rate_hz": _RATE_HZ, "out": out}
        nodes = {name: start_node(name, namespace, parameters) for name in ("bridge", "recorder")}
        nodes["excitation"] = subprocess.Popen(
            [sys.executable, "-m", __name__, "--ros-args", "-r", f"__ns:={namespace}"],
            stderr=subprocess.DEVNULL,
        )
        try:
            bag = Path(out, "bag")
            while nodes["bridge"].poll() is None and not len(_stamps_s(bag, topics.SENT_COMMANDS)):
                time.sleep(0.5)
            yield nodes, bag
        finally:
            for node in nodes.values():
                node.terminate()
            for node in nodes.values():
                node.wait()


def _stamps_s(bag: Path, topic: topics.Topic) -> Floats:
    found = read_topics(bag)[0].get(f"/{topic.name}") if any(bag.glob("*")) else None
    messages = found.messages if found else []
    return np.array([topics.JointSample.decode(m).stamp_ns / topics.NS_PER_S for m in messages])


def _resident_mb(node: subprocess.Popen[bytes]) -> float:
    pages = int(Path(f"/proc/{node.pid}/statm").read_text().split()[1])
    return pages * os.sysconf("SC_PAGE_SIZE") / 1e6


def soak() -> bool:
    with _nodes() as (nodes, bag):
        time.sleep(60)
        early_mb = {name: _resident_mb(node) for name, node in nodes.items()}
        time.sleep(_DURATION_S - 65)
        growth_mb = {name: round(_resident_mb(n) - early_mb[name], 1) for name, n in nodes.items()}
        statuses = [node.wait() for node in nodes.values()]
        read_s, sent_s = (_stamps_s(bag, topic) for topic in (topics.STATES, topics.SENT_COMMANDS))
        notes = read_bag(bag).notes
    # Each cycle publishes one of each, so a lost message leaves the other without its partner.
    read_s = read_s[np.searchsorted(read_s, sent_s[0]) - 1 : np.searchsorted(read_s, sent_s[-1])]
    partners = np.bincount(np.searchsorted(read_s, sent_s) - 1, minlength=len(read_s))
    lost, periods_ms = int(np.abs(partners - 1).sum()), 1000 * np.diff(read_s)
    skipped = round((read_s[-1] - read_s[0]) * _RATE_HZ) - len(periods_ms)
    jitter_ms = float(np.percentile(np.abs(periods_ms - 1000 / _RATE_HZ), 99))
    print(f"{len(read_s)} cycles in {read_s[-1] - read_s[0]:.0f} s; statuses {statuses}; {notes}")
    print(f"Messages lost: {lost}. Cycles skipped: {skipped}. Growth in MB: {growth_mb}.")
    print(f"Jitter at p99: {jitter_ms:.2f} ms. Longest period: {periods_ms.max():.1f} ms.")
    return not (lost or any(statuses)) and jitter_ms < 1 and max(growth_mb.values()) < 5


def loss_to_kill_s(victim: str) -> float:
    """Return how much earlier than the kill the bag ends. It must still be fit to read."""
    with _nodes() as (nodes, bag):
        time.sleep(3)
        killed_s = time.time()
        nodes[victim].kill()
        for node in nodes.values():  # As the launch file does when a node fails.
            node.terminate()
        nodes["recorder"].wait()
        loss_s = max(killed_s - float(_stamps_s(bag, topics.STATES)[-1]), 0)
        print(f"kill -9 of the {victim} lost {loss_s:.2f} s: {read_bag(bag).notes}")
    return loss_s


def main() -> bool:
    return soak() & (max(map(loss_to_kill_s, _RECORDING_NODES)) <= 0.5)


if __name__ == "__main__":
    from sim2real_calib.nodes.__main__ import excitation

    DESIGNS["full"] = _ten_minutes
    excitation()
