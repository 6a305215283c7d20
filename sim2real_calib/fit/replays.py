"""A window beside what the models predict for it."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from sim2real_calib.arrays import Floats
from sim2real_calib.fit.windows import Window


@dataclass(frozen=True)
class Replay:
    """One window in the arm's frame: the readings that count, and each model's prediction."""

    window: Window
    readings_rad: Floats
    predicted_rad: Mapping[str, Floats]

    @property
    def counted_s(self) -> float:
        return self.window.period_s * int(np.isfinite(self.readings_rad[:, :-1]).any(axis=1).sum())

    def errors_rad(self, model: str) -> Floats:
        return self.predicted_rad[model] - self.readings_rad
