"""Predicts a log with the model in a rig's calibration folder."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np

from sim2real_calib.arrays import Floats
from sim2real_calib.errors import InputError
from sim2real_calib.logs.options import INFER, ReadOptions
from sim2real_calib.logs.recording import Recording
from sim2real_calib.model.base import load_mjcf
from sim2real_calib.model.calibration import MANIFEST_NAME, read_manifest
from sim2real_calib.model.residual import Residual
from sim2real_calib.paths import PathLike
from sim2real_calib.rig.model import Rig
from sim2real_calib.rig.signals import outputs_of, read_recording, runs_of, signals
from sim2real_calib.rig.simulator import LOST, Simulator, check_steps, quietly
from sim2real_calib.rig.stretch import Starts


@dataclass(frozen=True)
class StoredRig:
    """A fitted model, the noise of the columns that it was fitted to, and its residual."""

    rig: Rig
    noise: Mapping[str, float]
    residual: Residual | None

    @classmethod
    def load(cls, folder: PathLike) -> Self:
        folder = Path(folder)
        manifest = read_manifest(folder)
        try:
            rig = Rig(*load_mjcf(folder / Path(manifest["model"]).name))
            known = signals(rig.model)
            noise = {known[name].name: float(c["noise"]) for name, c in manifest["columns"].items()}
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            path = folder / MANIFEST_NAME
            raise InputError(f"{path} is not a whole fit with --parameters: {error}") from error
        return cls(rig, noise, Residual.load(folder))

    def read(self, log: PathLike, options: ReadOptions = INFER) -> Recording:
        return read_recording(Path(log), self.rig.model, options)

    def predict(self, recording: Recording) -> tuple[Floats, dict[str, Floats]]:
        """Return the log's times and each column, from its commands and its first readings."""
        model, known, fitted = self.rig.model, signals(self.rig.model), len(self.noise)
        noise = {**self.noise}
        noise |= {s.name: 0.0 for s in outputs_of(model, [recording]) if s.name not in noise}
        outputs = [known[name] for name in noise]
        starts, simulator = (
            Starts(model, outputs, np.array([*noise.values()])),
            Simulator(self.rig, outputs),
        )
        runs, tables = runs_of(model, recording, outputs), []
        check_steps(model, runs)
        for run in runs:
            with quietly():
                table = simulator.predict({}, starts.at_rest(run))[..., 0]
            if np.abs(table).max() >= LOST:
                raise InputError(f"the simulation of {run.name} blows up. Check its units.")
            if self.residual:
                motion = replace(run.motion, commands=np.nan_to_num(run.motion.commands))
                table[:, :fitted] = self.residual.corrected(motion, table[:, :fitted])
            tables.append(table)
        time_s = np.concatenate([run.logged_s for run in runs])
        return time_s, dict(zip(noise, np.concatenate(tables).T, strict=True))
