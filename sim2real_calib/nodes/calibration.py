"""The node that turns a bag into a model, and keeps that model true."""

import struct
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from diagnostic_msgs.msg import DiagnosticArray, DiagnosticStatus, KeyValue
from rclpy.qos import QoSProfile, ReliabilityPolicy
from sensor_msgs.msg import JointState
from std_msgs.msg import Float64MultiArray

from sim2real_calib.arm.so101 import JOINTS
from sim2real_calib.calibrate import check_inputs, check_same_model
from sim2real_calib.drift.check import DriftCheck, Verdict
from sim2real_calib.drift.evidence import Baseline
from sim2real_calib.drift.history import History
from sim2real_calib.drift.recalibrate import (
    Watch,
    check_bag,
    check_motion,
    fit_bag,
    refit,
)
from sim2real_calib.errors import CalibError, InputError
from sim2real_calib.logs.recording import Recording
from sim2real_calib.logs.rosbag import foreign, topics
from sim2real_calib.model.base import BaseModel
from sim2real_calib.nodes.base import NODE, RunNode
from sim2real_calib.nodes.worker import Worker
from sim2real_calib.results.fit_result import FitResult
from sim2real_calib.results.folder import check_free
from sim2real_calib.results.history import CURRENT_NAME

_JOINT_TYPES = {topics.JOINT_STATE: JointState, topics.ARRAY: Float64MultiArray}
# A reliable subscriber that falls behind could hold up the arm's driver.
_NEVER_BLOCKS = QoSProfile(depth=NODE.stream_depth, reliability=ReliabilityPolicy.BEST_EFFORT)


@dataclass(frozen=True)
class CalibrationNodeConfig:
    """The node's timers. Tuned by judgement."""

    poll_every_s: float = 0.2  # For the worker's progress, and for a switch in the history.
    monitor_tick_s: float = 1.0  # Each tick publishes the monitor's status.
    stale_ticks: int = 5  # After this many without a reading, that status is stale.
    warn_every_s: float = 60  # About messages that cannot be read.


CALIBRATION_NODE = CalibrationNodeConfig()


class CalibrationNode(RunNode):
    """Fits or checks a complete recording, or monitors an arm, and publishes the model in use."""

    def __init__(self, resources: ExitStack) -> None:
        outputs = (topics.CALIBRATION_READY, topics.MJCF, topics.SUMMARY)
        super().__init__("calibration", resources, outputs)
        self._task = self.setting("task", "fit", "fit or check a recording, or monitor an arm.")
        self._out = self.out_folder()
        self._model = self.path("model", "Your own MJCF to calibrate, in place of the package's.")
        self._prior = self.path("refine", "An earlier calibration, whose motion is added.")
        root = self.path("history", "The arm's history, whose `current` is published.")
        self._history = History(root) if root else None
        self._stay = self.setting("stay", False, "Keep running, to serve the topics and service.")
        topic_names = (
            self.setting("state_topic", topics.STATES.name, "The readings to monitor."),
            self.setting("command_topic", topics.SENT_COMMANDS.name, "The goals that they follow."),
        )
        watch = Watch(self.setting("check_every_s", 30.0, "The motion in each of its checks."))
        refits = self.setting("refit", True, "Refit from that motion if a change lasts.")
        self._bag, self._bag_is_open = self._out / "bag", False
        self._published: Path | None = None
        self._check_input()
        self._worker = Worker(background=self._task == "monitor")
        resources.callback(self._worker.close)
        if self._history and self._task == "monitor":
            self._stay = True
            _DriftMonitor(
                self, self._worker, self._history, watch, topic_names, self._model, refits
            )
        else:
            self.subscribe(topics.RECORDING, self._on_recording)
            self.expect("a recording")
            self.offer("calibrate", self._begin)
        self._poll()
        self.create_timer(CALIBRATION_NODE.poll_every_s, self._poll)
        # The arm may move from now on, so all that is slow or can be refused comes before this.
        self.publish(topics.CALIBRATION_READY, topics.encode_document({"task": self._task}))

    def interrupt(self, insisted: bool) -> None:
        if self._worker.busy and self._task != "monitor":
            raise CalibError(
                f"the {self._task} was interrupted. The recording is kept in {self._bag}."
            )
        super().interrupt(insisted)

    def _check_input(self) -> None:
        """Bad input should show now, rather than after the arm has done its work."""
        if self._task not in ("fit", "check", "monitor"):
            raise InputError(f"the task must be fit, check or monitor, not '{self._task}'")
        fits = self._task == "fit"
        if not fits and not (self._history and self._history.current):
            raise InputError(
                f"to {self._task} an arm, give a history with a current calibration. "
                "`sim2real-calib history HISTORY --add DIR` begins one."
            )
        if self._task != "monitor":
            check_inputs(self._out, model=self._model, prior=self._prior)
        if self._history:
            self._history.check_can_take(self._out if fits else self._history.new_folder())
        if self._history and (present := self._history.current):
            check_same_model(Baseline.load(present), BaseModel.load(self._model))

    def _on_recording(self, data: bytes) -> None:
        recording = topics.decode_document(data)
        self._bag, self._bag_is_open = Path(recording["bag"]), recording["state"] == "open"
        if self._worker.busy or self._bag_is_open:
            return
        if recording["state"] == "complete":
            self._begin()
        else:
            self.finished |= not self._stay

    def _begin(self) -> str:
        if self._worker.busy or self._bag_is_open:
            raise CalibError(
                f"{'the recording' if self._bag_is_open else 'a fit'} is still running"
            )
        check_free(self._out)
        self.activity.update(f"Beginning the {self._task}")
        if self._history and self._task == "check":
            present = self._history.find(CURRENT_NAME)
            self._worker.submit(partial(check_bag, present, self._bag, self._out), self._on_check)
            return f"Checking {self._bag}."
        job = partial(fit_bag, self._bag, self._out, self._model, self._prior, self._history)
        self._worker.submit(job, self._on_fit)
        return f"Fitting {self._bag}. The result will be on {topics.SUMMARY.name}."

    def _on_check(self, check: DriftCheck) -> None:
        if check.verdict is Verdict.CANNOT_TELL:
            raise CalibError(check.summary())
        self.log.info(check.summary())
        # After a change, this node makes way for the one that fits.
        self.finished |= check.verdict is Verdict.CHANGED or not self._stay

    def _on_fit(self, summary: str) -> None:
        self.log.info(summary)
        if not self._history:
            self._publish_model(self._out)
        self.finished |= not self._stay

    def _poll(self) -> None:
        try:
            self._worker.poll(self.activity.begin)
        except CalibError as error:
            if not (self._stay and self._worker.alive):
                raise
            self.log.error(str(error))
        if not self._worker.busy:
            self.activity.end()
        if self._history and (current := self._history.current) and current != self._published:
            self._publish_model(current)

    def _publish_model(self, folder: Path) -> None:
        self._published = folder
        result = FitResult.load(folder)
        mjcf = result.model_path.read_text(encoding="utf-8")
        self.publish(topics.MJCF, topics.encode_text(mjcf))
        self.publish(topics.SUMMARY, topics.encode_text(result.summary()))


class _DriftMonitor:
    """The task ``monitor``: joins a ``Watch`` to the topics and the worker. It commands nothing."""

    def __init__(
        self,
        node: RunNode,
        worker: Worker,
        history: History,
        watch: Watch,
        topic_names: tuple[str, str],
        model: Path | None,
        refits: bool,
    ) -> None:
        """``topic_names`` are those of the topics of states and of commands."""
        self._node, self._worker, self._history, self._watch = node, worker, history, watch
        self._model, self._refits = model, refits
        self._current, self._status = history.find(CURRENT_NAME), ""
        states, commands = map(node.resolve_topic_name, topic_names)
        self._names = {"pos": states, "cmd": commands}
        self._unheard = dict(self._names)
        self._silent_ticks = 0
        self._diagnostics = node.create_publisher(DiagnosticArray, topics.DIAGNOSTICS.name, 10)
        node.subscribe(topics.DESCRIPTION, self._on_description)
        node.create_subscription(
            DiagnosticArray, topics.DIAGNOSTICS.name, self._on_diagnostics, _NEVER_BLOCKS
        )
        node.create_timer(CALIBRATION_NODE.monitor_tick_s, self._tick)

    def _on_description(self, data: bytes) -> None:
        self._watch.registers = topics.decode_document(data)["registers"]

    def _on_diagnostics(self, message: DiagnosticArray) -> None:
        pairs = [pair for row in message.status if row.name in JOINTS for pair in row.values]
        self._watch.supplies_v.extend(float(p.value) for p in pairs if p.key == "voltage_v")

    def _on_joints(self, kind: str, type_name: str, data: bytes) -> None:
        if kind == "pos":
            self._silent_ticks = 0
        arrival_ns = self._node.get_clock().now().nanoseconds
        try:
            self._watch.add(kind, foreign.decode(type_name, data), arrival_ns)
        except (InputError, struct.error) as error:
            text = f"A message on {self._names[kind]} was ignored: {error}"
            self._node.log.warning(text, throttle_duration_sec=CALIBRATION_NODE.warn_every_s)

    def _subscribe(self) -> None:
        """Wait for each topic's publisher, since only it tells which of the types is in use."""
        for kind, name in list(self._unheard.items()):
            if publishers := self._node.get_publishers_info_by_topic(name):
                if (type_name := publishers[0].topic_type) not in _JOINT_TYPES:
                    raise InputError(
                        f"{name} must be a {' or a '.join(_JOINT_TYPES)}, not {type_name}"
                    )
                hear = partial(self._on_joints, kind, type_name)
                self._node.create_subscription(
                    _JOINT_TYPES[type_name], self._unheard.pop(kind), hear, _NEVER_BLOCKS, raw=True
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

    def _on_check(self, log: Recording, check: DriftCheck) -> None:
        if (logs := self._watch.score(log, check)) and self._refits:
            job = partial(refit, self._history, logs, check.findings, self._model)
            self._worker.submit(job, self._node.log.info)

    def _report(self) -> None:
        level = DiagnosticStatus.WARN if self._watch.drift else DiagnosticStatus.OK
        status = self._watch.status
        silent = self._unheard or self._silent_ticks > CALIBRATION_NODE.stale_ticks
        if silent and not self._watch.drift:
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
