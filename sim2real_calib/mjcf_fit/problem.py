"""Joins stretches of a rig's runs to its simulator, as problems for the optimiser."""

import math
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, Future
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from sim2real_calib.arrays import Floats
from sim2real_calib.errors import InputError
from sim2real_calib.estimation.optimiser import (
    Estimate,
    FiniteDifferenceJacobian,
    Prediction,
    Problem,
    Target,
)
from sim2real_calib.estimation.parameters import Space, Values
from sim2real_calib.mjcf_fit.fields import choose
from sim2real_calib.mjcf_fit.model import DELAYS, Rig
from sim2real_calib.mjcf_fit.objective import Objective, View, distribution, noise_levels, structure
from sim2real_calib.mjcf_fit.signals import Run, ShootingSegment, Signal, Starts
from sim2real_calib.mjcf_fit.simulator import Simulator

_FINELY, _ROUGHLY = 0.001, 0.005
_KNEE = 2.5
_RESOLUTION, _DISTRIBUTION_RESOLUTION = 0.5, 1e-4


class _InTurn(Executor):
    """The simulator has threads of its own."""

    def submit[T](self, job: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:  # noqa: ANN401
        future = Future[T]()
        future.set_result(job(*args, **kwargs))
        return future


class MjcfProblem:
    """A rig, the runs that it is fitted to, and the objective.

    Attributes:
        noise: Each output's, as the readings themselves show it.
        scales: What each column that the objective compares is divided by.
    """

    def __init__(
        self,
        rig: Rig,
        outputs: Sequence[Signal],
        runs: Sequence[Run],
        objective: Objective,
        simulator: Simulator | None = None,
    ) -> None:
        self.rig, self.outputs, self.runs, self.objective = rig, outputs, runs, objective
        self.simulator = simulator or Simulator(rig, outputs)
        self.noise = noise_levels([run.motion.readings for run in runs], [s.array for s in outputs])
        self.starts = Starts(rig.model, outputs, self.noise)
        spaces = [objective.space(rig.model, outputs, run.motion) for run in runs]
        tables = [view(run.motion.readings) for run, (_, view) in zip(runs, spaces, strict=True)]
        self.scales = self.noise if objective.plain else _scales(objective, tables)
        self._columns, self._signals = spaces[0][0], [signal.name for signal in outputs]
        logs = [name for run in runs for name in (Path(run.name).name, run.name)]
        valid, what = [*self._columns, *logs], "a column or a log, which a weight must name"
        self._weight = {
            choose(name.lower() if name.lower() in valid else name, valid, what): weight
            for name, weight in objective.weights.items()
        }
        if not any(self._weights(run, self._columns).any() for run in runs):
            raise InputError("the weights leave nothing to fit")
        # A delay's cost has a ripple with the period of a step.
        self._grains = {
            binding.parameter.name: self.simulator.step_s / max(binding.gains)
            for binding in rig.bindings
            if binding.fields[0].cells[0].array in DELAYS
        }
        self._views = WeakKeyDictionary[ShootingSegment, View]()

    def space(self, stretches: Sequence[ShootingSegment]) -> Space:
        starts = [stretch.parameter for stretch in stretches if stretch.doubt is not None]
        return Space([*(binding.parameter for binding in self.rig.bindings), *starts])

    def problem(
        self, stretches: Sequence[ShootingSegment], samples: float = 0, plain: bool = False
    ) -> Problem:
        """Pose the objective, or with ``plain`` that of the readings as they are.

        Against the prior, a column counts as this many ``samples``, or by default as all its rows.
        """
        plain |= self.objective.plain
        views = [self._plain_view(each) if plain else self._view(each) for each in stretches]
        tables = [view(each.motion.readings) for view, each in zip(views, stretches, strict=True)]

        def predictor(values: Values) -> Callable[[int], Prediction]:
            def predict(index: int) -> Prediction:
                predicted = self.simulator.predict(values, stretches[index])
                candidates = np.moveaxis(predicted, -1, 0)
                if plain:
                    return np.moveaxis(np.nan_to_num(views[index](candidates)), 0, -1)
                return np.nan_to_num(np.stack([*map(views[index], candidates)], axis=-1))

            return predict

        aligned = self.objective.aligned
        return Problem(
            predictor,
            # Rows stand for seconds, since those of features and distributions have no time.
            [Target(table, period_s=1.0) for table in tables],
            _InTurn(),
            resolution=_RESOLUTION if aligned else _DISTRIBUTION_RESOLUTION,
            robustness=_KNEE if self.objective.loss == "huber" else math.inf,
            correlation_s=max(sum(map(len, tables)) / samples, 1) if samples else 1,
            identity=tuple(stretches),
            jacobian=FiniteDifferenceJacobian(
                self.space(stretches), self._grains, _ROUGHLY if samples else _FINELY
            ),
        )

    def errors(self, stretches: Sequence[ShootingSegment], values: Values) -> list[Floats]:
        """Return the predictions less the readings, in the outputs' own units."""
        return [self.simulator.predict(values, s)[..., 0] - s.motion.readings for s in stretches]

    def misfit(self, stretches: Sequence[ShootingSegment], estimate: Estimate) -> float:
        """Return the largest error that is not noise, in units of the noise."""
        if not self.objective.aligned:
            return math.inf
        errors = self.errors(stretches, estimate.values)
        counted = [self._weights(stretch.run, self._signals) > 0 for stretch in stretches]
        scaled = [np.where(c, e / self.noise, np.nan) for c, e in zip(counted, errors, strict=True)]
        return float(structure(scaled).max())

    def cost(self, stretches: Sequence[ShootingSegment], estimate: Estimate) -> float:
        return float(self.problem(stretches).costs(estimate.values, noise=1).sum())

    def _weights(self, run: Run, columns: Sequence[str]) -> Floats:
        weights = self._weight
        own = weights.get(run.name, weights.get(Path(run.name).name, 1))
        return np.array([own * weights.get(name, 1) for name in columns], dtype=float)

    def _gains(self, run: Run, columns: Sequence[str], scales: Floats) -> Floats:
        """Return what each column is multiplied by: NaN for one that does not count."""
        largest = max(self._weights(each, columns).max() for each in self.runs)
        gains = np.sqrt(self._weights(run, columns) / largest) / scales
        return np.where(gains > 0, gains, np.nan)

    def _plain_view(self, stretch: ShootingSegment) -> View:
        scales = self.scales if self.objective.plain else self.noise
        gains = self._gains(stretch.run, self._signals, scales)
        return lambda table: gains * table

    def _view(self, stretch: ShootingSegment) -> View:
        if stretch not in self._views:
            _, space = self.objective.space(self.rig.model, self.outputs, stretch.motion)
            gains = self._gains(stretch.run, self._columns, self.scales)
            last: View = np.asarray
            if not self.objective.aligned:
                last = distribution(self.objective.loss, gains * space(stretch.motion.readings))
            self._views[stretch] = lambda table: last(gains * space(table))
        return self._views[stretch]


def _scales(objective: Objective, tables: Sequence[Floats]) -> Floats:
    scales = noise_levels(tables)
    if not objective.aligned or np.isinf(scales).all():
        scales = np.nanstd(np.concatenate(tables), axis=0)
        scales = np.where(scales > 0, scales, np.fmax(np.abs(tables[0][0]) / 100, 1e-6))
    # A millimetre counts alike in each direction.
    return np.full(3, scales.max()) if objective.tool_tip else scales
