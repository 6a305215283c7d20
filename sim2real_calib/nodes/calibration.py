"""The node that turns a bag into a model."""

from contextlib import ExitStack
from pathlib import Path

from sim2real_calib.errors import CalibError
from sim2real_calib.export.folder import check_free
from sim2real_calib.fit.stored import load_motion
from sim2real_calib.logs import topics
from sim2real_calib.model.base import BaseModel
from sim2real_calib.model.calibration import MJCF_NAME
from sim2real_calib.nodes.base import RunNode, run_node
from sim2real_calib.nodes.fit_process import FitProcess


class CalibrationNode(RunNode):
    """Fits when a recording is complete or when asked to, and publishes the result."""

    def __init__(self, resources: ExitStack) -> None:
        super().__init__("calibration", resources, (topics.MJCF, topics.SUMMARY))
        self._out = self.out_folder()
        model = self.setting("model", "", "Your own MJCF to calibrate, in place of the package's.")
        self._model = Path(model).expanduser() if model else None
        earlier = self.setting("refine", "", "An earlier calibration, whose motion is added.")
        self._prior = Path(earlier).expanduser() if earlier else None
        self._stay = self.setting("stay", False, "Keep running, to serve the topics and service.")
        self._bag = self._out / "bag"
        self._recording = False
        self._fit: FitProcess | None = None
        # Bad input should show now, rather than after the arm has done its work.
        check_free(self._out)
        BaseModel.load(self._model)
        if self._prior:
            load_motion(self._prior)
        resources.callback(self._end_fit)
        self.subscribe(topics.RECORDING, self._on_recording)
        self.offer("calibrate", self._begin_fit)
        self.create_timer(0.2, self._poll)

    def interrupt(self, insisted: bool) -> None:
        if self._fit:
            raise CalibError(f"the fit was interrupted. The recording is kept in {self._bag}.")
        super().interrupt(insisted)

    def _on_recording(self, data: bytes) -> None:
        recording = topics.decode_document(data)
        self._bag, self._recording = Path(recording["bag"]), recording["state"] == "open"
        if self._fit or self._recording:
            return
        if recording["state"] == "complete":
            self._begin_fit()
        else:
            self.finished |= not self._stay

    def _begin_fit(self) -> str:
        if self._fit or self._recording:
            raise CalibError(f"{'a fit' if self._fit else 'the recording'} is still running")
        check_free(self._out)
        self._fit = FitProcess(self._bag, self._out, self._model, self._prior)
        return f"Fitting {self._bag}. The result will be on {topics.SUMMARY.name}."

    def _poll(self) -> None:
        try:
            if not (self._fit and (summary := self._fit.poll(self.log.info))):
                return
        except CalibError as error:
            if not self._stay:
                raise
            self.log.error(str(error))
        else:
            self.publish(topics.MJCF, topics.encode_text((self._out / MJCF_NAME).read_text()))
            self.publish(topics.SUMMARY, topics.encode_text(summary))
            self.log.info(summary)
        self._end_fit()
        self.finished |= not self._stay

    def _end_fit(self) -> None:
        if self._fit:
            self._fit.close()
            self._fit = None


def main() -> None:
    run_node(CalibrationNode)


if __name__ == "__main__":
    main()
