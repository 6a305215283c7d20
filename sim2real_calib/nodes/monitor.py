"""The calibration node's watch over an arm in ordinary use. It publishes no command."""

import struct
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from diagnostic_msgs.msg import DiagnosticArray, DiagnosticStatus, KeyValue
from rclpy.qos import QoSProfile, ReliabilityPolicy
from sensor_msgs.msg import JointState
from std_msgs.msg import Float64MultiArray

from sim2real_calib.arm.so101 import JOINTS
from sim2real_calib.drift.check import Check
from sim2real_calib.drift.history import CURRENT_NAME, History
from sim2real_calib.drift.recalibrate import check_motion, refit
from sim2real_calib.drift.watch import Watch
from sim2real_calib.errors import InputError
from sim2real_calib.logs.recording import Recording
from sim2real_calib.logs.rosbag import foreign, topics
from sim2real_calib.nodes.base import RunNode
from sim2real_calib.nodes.worker import Worker

_TYPES = {topics.JOINT_STATE: JointState, topics.ARRAY: Float64MultiArray}
_NEVER_BLOCKS = QoSProfile(depth=2000, reliability=ReliabilityPolicy.BEST_EFFORT)
"""A reliable subscriber that falls behind could hold up the arm's driver."""
_SILENT_TICKS = 5


class Monitor:
    """Joins a ``Watch`` to the topics and the worker."""

    def __init__(
        self,
        node: RunNode,
        worker: Worker,
        history: History,
        watch: Watch,
        names: Sequence[str],
        model: Path | None,
        refits: bool,
    ) -> None:
        """``names`` are those of the topics of states and of commands."""
        self._node, self._worker, self._history, self._watch = node, worker, history, watch
        self._model, self._refits = model, refits
        self._current, self._status = history.find(CURRENT_NAME), ""
        self._names = dict(zip(("pos", "cmd"), map(node.resolve_topic_name, names), strict=True))
        self._unheard = dict(self._names)
        self._silent_ticks = 0
        self._diagnostics = node.create_publisher(DiagnosticArray, topics.DIAGNOSTICS.name, 10)
        node.subscribe(topics.DESCRIPTION, self._on_description)
        node.create_subscription(
            DiagnosticArray, topics.DIAGNOSTICS.name, self._on_diagnostics, _NEVER_BLOCKS
        )
        node.create_timer(1.0, self._tick)

    def _on_description(self, data: bytes) -> None:
        self._watch.registers = topics.decode_document(data)["registers"]

    def _on_diagnostics(self, message: DiagnosticArray) -> None:
        pairs = [pair for row in message.status if row.name in JOINTS for pair in row.values]
        self._watch.supplies_v.extend(float(p.value) for p in pairs if p.key == "voltage_v")

    def _on_joints(self, kind: str, type_name: str, data: bytes) -> None:
        self._silent_ticks *= kind != "pos"
        arrival_ns = self._node.get_clock().now().nanoseconds
        try:
            self._watch.add(kind, foreign.decode(type_name, data), arrival_ns)
        except (InputError, struct.error) as error:
            text = f"A message on {self._names[kind]} was ignored: {error}"
            self._node.log.warning(text, throttle_duration_sec=60)

    def _subscribe(self) -> None:
        """Drivers command with either type, which only a publisher can tell."""
        for kind, name in list(self._unheard.items()):
            if publishers := self._node.get_publishers_info_by_topic(name):
                if (type_name := publishers[0].topic_type) not in _TYPES:
                    raise InputError(f"{name} must be a {' or a '.join(_TYPES)}, not {type_name}")
                hear = partial(self._on_joints, kind, type_name)
                self._node.create_subscription(
                    _TYPES[type_name], self._unheard.pop(kind), hear, _NEVER_BLOCKS, raw=True
                )

    def _tick(self) -> None:
        self._subscribe()
        self._silent_ticks += 1
        if not self._worker.busy:
            if (current := self._history.find(CURRENT_NAME)) != self._current:
                self._current = current
                self._watch.forget()
            if log := self._watch.take():
                job = partial(check_motion, self._current, log)
                self._worker.submit(job, partial(self._on_check, log))
        self._report()

    def _on_check(self, log: Recording, check: Check) -> None:
        if (logs := self._watch.score(log, check)) and self._refits:
            job = partial(refit, self._history, logs, check.findings, self._model)
            self._worker.submit(job, self._node.log.info)

    def _report(self) -> None:
        level = DiagnosticStatus.WARN if self._watch.drift else DiagnosticStatus.OK
        status = self._watch.status
        if (self._unheard or self._silent_ticks > _SILENT_TICKS) and not self._watch.drift:
            names = " and ".join(self._unheard.values()) or self._names["pos"]
            level, status = DiagnosticStatus.STALE, f"Waiting for messages on {names}."
        if status != self._status:
            self._status = status
            self._node.log.info(status)
        values = {"calibration": self._current.name}
        if (check := self._watch.latest) and check.compared_s:
            values["error_deg"] = f"{check.error_deg:.3f}"
        row = DiagnosticStatus(level=level, name="drift", message=status, hardware_id="so101")
        row.values = [KeyValue(key=key, value=value) for key, value in values.items()]
        message = DiagnosticArray(status=[row])
        message.header.stamp = self._node.get_clock().now().to_msg()
        self._diagnostics.publish(message)
