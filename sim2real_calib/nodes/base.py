"""What the four nodes share: parameters, topics as CDR bytes, and the loop that spins them."""

import gc
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

import rclpy
from diagnostic_msgs.msg import DiagnosticArray
from rcl_interfaces.msg import ParameterDescriptor
from rclpy.duration import Duration
from rclpy.executors import SingleThreadedExecutor
from rclpy.node import Node
from rclpy.publisher import Publisher
from rclpy.qos import DurabilityPolicy, QoSProfile
from rclpy.signals import SignalHandlerOptions
from sensor_msgs.msg import JointState
from std_msgs.msg import String
from std_srvs.srv import Trigger

from sim2real_calib.activity import Activity
from sim2real_calib.control.interrupts import Interrupts
from sim2real_calib.errors import CalibError, InputError
from sim2real_calib.logs.rosbag import topics
from sim2real_calib.logs.rosbag.topics import Topic

_TYPES = {
    topics.JOINT_STATE: JointState,
    topics.DIAGNOSTIC_ARRAY: DiagnosticArray,
    topics.STRING: String,
}


@dataclass(frozen=True)
class NodeConfig:
    """The queues and waits of every node. Tuned by judgement, unless marked."""

    stream_depth: int = 2000  # Ten seconds at 200 Hz, for a recorder whose disk stalls.
    latched_depth: int = 10
    delivery_s: float = 4.0  # Derived: Fast DDS asks for acknowledgements every 3 s.
    signal_poll_s: float = 0.1  # The longest that a signal goes unnoticed.


NODE = NodeConfig()


class RunNode(Node):
    """A node that serves one run, and then sets ``finished`` or raises ``CalibError``.

    Attributes:
        log: The node's logger.
        activity: Shows the progress of long work.
        resources: Closed when the node ends, however it does.
        finished: Ends the process with status 0.
    """

    def __init__(self, name: str, resources: ExitStack, outputs: tuple[Topic, ...]) -> None:
        super().__init__(name)
        self.log = self.get_logger()
        self.resources = resources
        self.finished = False
        self.outputs: dict[Topic, Publisher] = {
            topic: self.create_publisher(_TYPES[topic.type], topic.name, _qos(topic))
            for topic in outputs
        }
        resources.callback(self.destroy_node)
        resources.callback(self._deliver_last_messages)
        self.activity = resources.enter_context(closing(Activity(self.log.info)))

    def interrupt(self, insisted: bool) -> None:  # noqa: ARG002
        """Respond to a signal. It is called again and again until the node ends."""
        self.finished = True

    def setting[Value: (bool, float, str)](self, name: str, default: Value, doc: str) -> Value:
        """Declare a read-only parameter, and return its value."""
        # The type is checked here, since ROS would refuse a rate of 200 for not being 200.0.
        descriptor = ParameterDescriptor(description=doc, read_only=True, dynamic_typing=True)
        value: Value = self.declare_parameter(name, default, descriptor).value
        kind = type(default)
        if type(value) is not kind and (type(value) is not int or kind is bool):
            raise InputError(f"the parameter {name} must be a {kind.__name__}, not {value!r}")
        return kind(value)

    def path(self, name: str, doc: str) -> Path | None:
        """Declare a file or folder that may be left empty."""
        return Path(given).expanduser() if (given := self.setting(name, "", doc)) else None

    def out_folder(self) -> Path:
        """Declare the parameter that the recorder and the calibration have in common."""
        doc = "The calibration folder. The bag is its subfolder `bag`."
        return Path(self.setting("out", "calibration", doc)).expanduser()

    def publish(self, topic: Topic, data: bytes, _stamp_ns: int = 0) -> None:
        self.outputs[topic].publish(data)

    def subscribe(
        self, topic: Topic, callback: Callable[[bytes], None], depth: int = NODE.stream_depth
    ) -> None:
        qos = _qos(topic, depth)
        self.create_subscription(_TYPES[topic.type], topic.name, callback, qos, raw=True)

    def expect(self, what: str) -> None:
        """Log what this node waits for, and its namespace, since it hears no node in another."""
        self.log.info(f"The {self.get_name()} node in {self.get_namespace()!r} waits for {what}.")

    def offer(self, name: str, action: Callable[[], str]) -> None:
        """Serve a Trigger. The action returns the reply, or refuses with a ``CalibError``."""

        def serve(_: Trigger.Request, response: Trigger.Response) -> Trigger.Response:
            try:
                response.message, response.success = action(), True
            except CalibError as error:
                response.message = str(error)
            return response

        self.create_service(Trigger, name, serve)

    def _deliver_last_messages(self) -> None:
        deadline_s = time.monotonic() + NODE.delivery_s
        for publisher in self.outputs.values():
            publisher.wait_for_all_acked(Duration(seconds=max(deadline_s - time.monotonic(), 0)))


def run_node(
    create: Callable[[ExitStack], RunNode], interrupts: Interrupts, launcher_pid: int
) -> None:
    """Spin a node until it ends, and exit with its status."""
    # The node's error is reported at once, since closing can take seconds, and can fail too.
    with _reporting(), ExitStack() as resources, _reporting():
        # rclpy's own handlers would end communication while the arm still has to park.
        rclpy.init(signal_handler_options=SignalHandlerOptions.NO)
        resources.callback(rclpy.shutdown)
        node = create(resources)
        executor = SingleThreadedExecutor()
        executor.add_node(node)
        gc.freeze()  # A full collection of everything imported would take several bus cycles.
        while not node.finished:
            # SIGTERM ends `ros2 launch` without signalling its nodes, which get a new parent.
            if interrupts or os.getppid() != launcher_pid:
                node.interrupt(interrupts.insisted)
            executor.spin_once(timeout_sec=NODE.signal_poll_s)


@contextmanager
def _reporting() -> Iterator[None]:
    try:
        yield
    except CalibError as error:
        rclpy.logging.get_logger("sim2real_calib").error(f"error: {error}")
        sys.exit(error.exit_status)


def _qos(topic: Topic, depth: int = NODE.stream_depth) -> QoSProfile:
    if topic.latched:
        return QoSProfile(depth=NODE.latched_depth, durability=DurabilityPolicy.TRANSIENT_LOCAL)
    return QoSProfile(depth=depth)
