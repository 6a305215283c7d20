"""The result of either fit, which is its calibration folder."""

import shutil
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from math import radians
from pathlib import Path
from typing import Self

from sim2real_calib.arrays import Floats
from sim2real_calib.errors import InputError
from sim2real_calib.files import PathLike
from sim2real_calib.logs.options import INFER, ReadOptions
from sim2real_calib.logs.read import read_log
from sim2real_calib.logs.recording import Recording
from sim2real_calib.manifest import Finding, FittedValue, Manifest, ServoManifest, load_manifest
from sim2real_calib.results import summary
from sim2real_calib.results.folder import ALIGNMENT_NAME, FILE_NAMES, publishing

type Log = Recording | PathLike
type Logs = Log | Iterable[Log]


@dataclass(frozen=True)
class FitResult:
    """What ``calibrate`` or ``identify`` found. Each kind's simulator loads only when it is used.

    Example:
        >>> result = FitResult.load("my_arm")
        >>> result.parameters["elbow_flex.stiffness"].value
        >>> time_s, columns = result.predict("other_run.csv")

    Attributes:
        folder: The calibration folder.
        manifest: All that its calibration.json holds.
    """

    folder: Path
    manifest: Manifest

    @classmethod
    def load(cls, folder: PathLike) -> Self:
        return cls(Path(folder), load_manifest(folder))

    def save(self, folder: PathLike) -> Self:
        """Copy the fit's own files to a folder that holds no calibration, and return the copy."""
        load_manifest(self.folder)  # It says so if the folder has gone.
        with publishing(Path(folder), self.model_path.name) as draft:
            for name in (self.model_path.name, ALIGNMENT_NAME, *FILE_NAMES):
                if (source := self.folder / name).exists():
                    (shutil.copytree if source.is_dir() else shutil.copy)(source, draft / name)
        return replace(self, folder=Path(folder))

    @property
    def model_path(self) -> Path:
        """The fitted MJCF."""
        return self.folder / self.manifest.model_name

    @property
    def parameters(self) -> Mapping[str, FittedValue]:
        """The estimates by name. A servo's own are named ``<joint>.<parameter>``."""
        if isinstance(self.manifest, ServoManifest):
            return self.manifest.all_parameters
        return self.manifest.parameters

    @property
    def findings(self) -> Sequence[Finding]:
        """What to know before trusting the fit, the gravest first."""
        return summary.findings(self.manifest)

    @property
    def scores(self) -> dict[str, dict[str, float]]:
        """The held-out RMS errors of the ``stock`` and the ``fitted`` model, by column.

        Angles are in radians. A servo fit's ``fitted`` model is the full one, and ``drop_in`` is
        its plain MJCF. There are no scores under a loss that ignores time.
        """
        if isinstance(manifest := self.manifest, ServoManifest):
            return {
                "fitted" if model == "full" else model: {
                    f"{joint}_pos": radians(errors_deg[joint])
                    for joint in manifest.joints
                    if joint in errors_deg
                }
                for model, errors_deg in manifest.held_out.error_deg.items()
            }
        if manifest.held_out is None:
            return {}
        return {
            model: {column: errors[model] for column, errors in manifest.held_out.rms.items()}
            for model in ("stock", "fitted")
        }

    def summary(self) -> str:
        """Return the lines that ``sim2real-calib fit`` prints."""
        return summary.summary_text(self.manifest, self.folder)

    def read_log(self, path: PathLike, options: ReadOptions = INFER) -> Recording:
        """Read a log as this fit read its own."""
        if isinstance(self.manifest, ServoManifest):
            return read_log(path, options)
        from sim2real_calib.mjcf_fit.prediction import StoredRig

        return StoredRig.load(self.folder).read(path, options)

    def predict(self, log: Log, band: bool = False) -> tuple[Floats, dict[str, Floats]]:
        """Return a log's times and each predicted column, from its commands and first readings.

        A learned residual is included. With ``band``, a servo fit adds ``<joint>_low`` and
        ``<joint>_high``, which hold the real joint nine times in ten.
        """
        recording = log if isinstance(log, Recording) else self.read_log(log)
        if isinstance(self.manifest, ServoManifest):
            from sim2real_calib.model.replay import predict

            return predict(self.folder, recording, band)
        if band:
            raise InputError(f"{self.folder} was fitted with --parameters, so it has no --band")
        from sim2real_calib.mjcf_fit.prediction import StoredRig

        return StoredRig.load(self.folder).predict(recording)


def as_recordings(logs: Logs, read: Callable[[Path], Recording]) -> list[Recording]:
    """Return one log or several as a list, having read those that were given as paths."""
    if isinstance(logs, str) or not isinstance(logs, Iterable):
        logs = [logs]
    return [log if isinstance(log, Recording) else read(Path(log)) for log in logs]
