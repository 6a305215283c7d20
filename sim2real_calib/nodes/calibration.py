"""The node that turns a bag into a model, and keeps that model true."""

from contextlib import ExitStack
from functools import partial
from pathlib import Path

from sim2real_calib.calibrate import check_inputs
from sim2real_calib.drift.check import Check, Verdict
from sim2real_calib.drift.evidence import Baseline
from sim2real_calib.drift.history import CURRENT_NAME, History
from sim2real_calib.drift.recalibrate import check_bag, check_model, fit_bag
from sim2real_calib.drift.watch import Watch
from sim2real_calib.errors import CalibError, InputError
from sim2real_calib.logs.rosbag import topics
from sim2real_calib.model.calibration import MJCF_NAME
from sim2real_calib.nodes.base import RunNode
from sim2real_calib.nodes.monitor import Monitor
from sim2real_calib.nodes.worker import Worker
from sim2real_calib.results.folder import check_free
from sim2real_calib.results.summary import summarise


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
        names = (
            self.setting("state_topic", topics.STATES.name, "The readings to monitor."),
            self.setting("command_topic", topics.SENT_COMMANDS.name, "The goals that they follow."),
        )
        watch = Watch(self.setting("check_every_s", 30.0, "The motion in each of its checks."))
        refits = self.setting("refit", True, "Refit from that motion if a change lasts.")
        self._bag, self._recording = self._out / "bag", False
        self._published: Path | None = None
        self._check_input()
        self._worker = Worker(background=self._task == "monitor")
        resources.callback(self._worker.close)
        if self._history and self._task == "monitor":
            self._stay = True
            Monitor(self, self._worker, self._history, watch, names, self._model, refits)
        else:
            self.subscribe(topics.RECORDING, self._on_recording)
            self.expect("a recording")
            self.offer("calibrate", self._begin)
        self._poll()
        self.create_timer(0.2, self._poll)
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
            Baseline.load(present)
            check_model(present, self._model)

    def _on_recording(self, data: bytes) -> None:
        recording = topics.decode_document(data)
        self._bag, self._recording = Path(recording["bag"]), recording["state"] == "open"
        if self._worker.busy or self._recording:
            return
        if recording["state"] == "complete":
            self._begin()
        else:
            self.finished |= not self._stay

    def _begin(self) -> str:
        if self._worker.busy or self._recording:
            raise CalibError(f"{'the recording' if self._recording else 'a fit'} is still running")
        check_free(self._out)
        self.activity.update(f"Beginning the {self._task}")
        if self._history and self._task == "check":
            present = self._history.find(CURRENT_NAME)
            self._worker.submit(partial(check_bag, present, self._bag, self._out), self._on_check)
            return f"Checking {self._bag}."
        job = partial(fit_bag, self._bag, self._out, self._model, self._prior, self._history)
        self._worker.submit(job, self._on_fit)
        return f"Fitting {self._bag}. The result will be on {topics.SUMMARY.name}."

    def _on_check(self, check: Check) -> None:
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
        mjcf = (folder / MJCF_NAME).read_text(encoding="utf-8")
        self.publish(topics.MJCF, topics.encode_text(mjcf))
        self.publish(topics.SUMMARY, topics.encode_text(summarise(folder)))
