import itertools
import json
import os
import subprocess
import sys
import time

import pytest
import rclpy
from rclpy.executors import SingleThreadedExecutor
from rclpy.qos import DurabilityPolicy, QoSProfile
from std_msgs.msg import String
from std_srvs.srv import Trigger

from sim2real_calib.drift.history import History
from sim2real_calib.nodes.group import start_node

WORKER = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
WORKERS = int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", "1"))
DOMAINS = itertools.cycle(range(30 + WORKER, 102, WORKERS))  # Higher ones use ephemeral ports.
LATCHED = QoSProfile(depth=10, durability=DurabilityPolicy.TRANSIENT_LOCAL)
PATIENCE_S = 240  # Only a hang should run into this, not a busy machine.
LAST_WORDS_S = 10  # What ended nodes have sent may still be unread.


class Graph:
    """Node processes, and a node of the test's own that talks to them."""

    def __init__(self, context):
        self.namespace = f"/test_{os.getpid()}"  # Another checkout may be testing too.
        self.node = rclpy.create_node("probe", namespace=self.namespace, context=context)
        self.processes = {}
        self._executor = SingleThreadedExecutor(context=context)
        self._executor.add_node(self.node)

    def start(self, *names, **parameters):
        usual = {"virtual_arm": "0", "plan": "short"}
        for name in names:
            self.processes[name] = start_node(name, self.namespace, usual | parameters)

    def start_group(self, **parameters):
        """Start all four nodes as the demo does. The process ends only after the last of them."""
        call = f"run_group({self.namespace!r}, {parameters!r})"
        script = f"from sim2real_calib.nodes.group import run_group; raise SystemExit({call})"
        self.processes["group"] = subprocess.Popen([sys.executable, "-c", script])

    def until(self, condition):
        deadline_s = time.monotonic() + PATIENCE_S
        while not (result := condition()):
            assert time.monotonic() < deadline_s
            if all(process.poll() is not None for process in self.processes.values()):
                deadline_s = min(deadline_s, time.monotonic() + LAST_WORDS_S)
            self._executor.spin_once(timeout_sec=0.05)
        return result

    def latched(self, topic):
        """Return a list that fills with the topic's texts."""
        texts = []
        self.node.create_subscription(String, topic, lambda text: texts.append(text.data), LATCHED)
        return texts

    def announce(self, bag):
        """Stand in for a recorder that has completed this bag."""
        publisher = self.node.create_publisher(String, "recording", LATCHED)
        publisher.publish(String(data=json.dumps({"bag": str(bag), "state": "complete"})))

    def call(self, name, service=Trigger, **request):
        client = self.node.create_client(service, name)
        self.until(client.service_is_ready)
        return self.until(client.call_async(service.Request(**request)).result)

    def status(self, name):
        return self.processes[name].wait(PATIENCE_S)


@pytest.fixture
def domain(monkeypatch, tmp_path_factory):
    """A ROS domain for this test alone, on loopback."""
    monkeypatch.setenv("ROS_DOMAIN_ID", str(next(DOMAINS)))
    monkeypatch.setenv("ROS_AUTOMATIC_DISCOVERY_RANGE", "LOCALHOST")
    for name in ("ROS_LOG_DIR", "TMPDIR"):  # A killed node leaves its temporary files.
        monkeypatch.setenv(name, str(tmp_path_factory.mktemp("ros")))


@pytest.fixture
def graph(domain):  # noqa: ARG001
    context = rclpy.Context()
    context.init(args=[])
    graph = Graph(context)
    yield graph
    graph.node.destroy_node()  # First, or the nodes would wait for its acknowledgements.
    context.shutdown()
    for process in graph.processes.values():
        process.terminate()
    for name in graph.processes:
        graph.status(name)


@pytest.fixture
def history(calibrated, tmp_path):
    history = History(tmp_path / "arm")
    history.offer(calibrated, [])
    return history
