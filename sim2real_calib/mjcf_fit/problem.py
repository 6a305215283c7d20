"""A rig's runs and an objective, as least-squares problems over any shooting segments."""

import math
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor, Future
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import ArrayLike

from sim2real_calib.arrays import Floats, rms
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
from sim2real_calib.mjcf_fit.model import Rig
from sim2real_calib.mjcf_fit.objective import (
    OBJECTIVE,
    Objective,
    View,
    distribution,
    noise_levels,
    structure,
)
from sim2real_calib.mjcf_fit.signals import (
    Experiment,
    InitialStates,
    Segments,
    ShootingSegment,
    Signal,
)
from sim2real_calib.mjcf_fit.simulator import Simulator


@dataclass(frozen=True)
class MjcfProblem:
    """A rig, the runs that it is fitted to, and the objective. ``of`` makes one.

    Attributes:
        noise: Each output's, as the readings themselves show it.
        columns: The names of what the objective compares.
        scales: What each of those is divided by.
        weights: The objective's, by the names as they are spelt here.
    """

    rig: Rig
    outputs: Sequence[Signal]
    runs: Sequence[Experiment]
    objective: Objective
    simulator: Simulator
    noise: Floats
    columns: Sequence[str]
    scales: Floats
    weights: Mapping[str, float]
    _views: WeakKeyDictionary[ShootingSegment, View] = field(
        default_factory=WeakKeyDictionary, init=False
    )

    @classmethod
    def of(
        cls,
        rig: Rig,
        outputs: Sequence[Signal],
        runs: Sequence[Experiment],
        objective: Objective,
        simulator: Simulator | None = None,
    ) -> Self:
        simulator = simulator or Simulator(rig, outputs)
        noise = noise_levels([run.motion.readings for run in runs], [s.array for s in outputs])
        views = [objective.view(rig.model, outputs, run.motion) for run in runs]
        tables = [view(run.motion.readings) for run, (_, view) in zip(runs, views, strict=True)]
        columns, scales = views[0][0], noise if objective.plain else _scales(objective, tables)
        valid = [*columns, *(name for run in runs for name in (Path(run.name).name, run.name))]
        what = "a column or a log, which a weight must name"
        weights = {
            choose(name.lower() if name.lower() in valid else name, valid, what): weight
            for name, weight in objective.weights.items()
        }
        problem = cls(rig, outputs, runs, objective, simulator, noise, columns, scales, weights)
        if not any(problem._weights(run, columns).any() for run in runs):
            raise InputError("the weights leave nothing to fit")
        return problem

    @property
    def starts(self) -> InitialStates:
        return InitialStates(self.rig.model, self.outputs, self.noise)

    def scaled_by(self, errors: Floats) -> Self:
        """Divide each output by the size of these errors, where that exceeds its noise."""
        return replace(self, scales=np.fmax(rms(errors), self.noise))

    def space(self, segments: Segments) -> Space:
        """Return the space of the rig's parameters, followed by the segments' free starts."""
        starts = [segment.parameter for segment in segments if segment.free]
        return Space([*(binding.parameter for binding in self.rig.bindings), *starts])

    def guess(self, segments: Segments, point: ArrayLike = ()) -> Estimate:
        """Start a search from a point. Any dimensions that it lacks start at their priors."""
        space, point = self.space(segments), np.asarray(point, dtype=float)
        return Estimate.guess(space, np.append(point, np.zeros(space.size - len(point))))

    def least_squares(self, segments: Segments, samples: float = 0, plain: bool = False) -> Problem:
        """Pose the objective, or with ``plain`` that of the readings as they are.

        Against the prior, a column counts as this many ``samples``, or by default as all its rows.
        """
        plain |= self.objective.plain
        views = [self._plain_view(each) if plain else self._view(each) for each in segments]
        tables = [view(each.motion.readings) for view, each in zip(views, segments, strict=True)]

        def predictor(values: Values) -> Callable[[int], Prediction]:
            def predict(index: int) -> Prediction:
                candidates = np.moveaxis(self.simulator.predict(values, segments[index]), -1, 0)
                if plain:
                    return np.moveaxis(np.nan_to_num(views[index](candidates)), 0, -1)
                return np.nan_to_num(np.stack([*map(views[index], candidates)], axis=-1))

            return predict

        step_sizes = {  # A delay's cost ripples with the period of a simulation step.
            binding.parameter.name: self.simulator.step_s / max(binding.gains)
            for binding in self.rig.bindings
            if binding.is_delay
        }
        aligned = self.objective.aligned
        min_gain = OBJECTIVE.rough_min_gain if samples else OBJECTIVE.min_gain
        return Problem(
            predictor,
            # Rows stand for seconds, since those of features and distributions have no time.
            [Target(table, period_s=1.0) for table in tables],
            _InThisThread(),
            resolution=OBJECTIVE.resolution if aligned else OBJECTIVE.distribution_resolution,
            robustness=OBJECTIVE.huber_knee if self.objective.loss == "huber" else math.inf,
            correlation_s=max(sum(map(len, tables)) / samples, 1) if samples else 1,
            jacobian=FiniteDifferenceJacobian(self.space(segments), step_sizes, min_gain),
            identity=tuple(segments),
        )

    def errors(self, segments: Segments, values: Values) -> list[Floats]:
        """Return the predictions less the readings, in the outputs' own units."""
        return [self.simulator.predict(values, s)[..., 0] - s.motion.readings for s in segments]

    def misfit(self, segments: Segments, estimate: Estimate) -> float:
        """Return the largest error that is not noise, in units of the noise. Zero is a match."""
        if not self.objective.aligned:
            return math.inf
        errors, names = self.errors(segments, estimate.values), [s.name for s in self.outputs]
        counted = [self._weights(segment.run, names) > 0 for segment in segments]
        scaled = [np.where(c, e / self.noise, np.nan) for c, e in zip(counted, errors, strict=True)]
        return float(structure(scaled).max())

    def _weights(self, run: Experiment, columns: Sequence[str]) -> Floats:
        of_run = self.weights.get(run.name, self.weights.get(Path(run.name).name, 1))
        return np.array([of_run * self.weights.get(name, 1) for name in columns], dtype=float)

    def _gains(self, run: Experiment, columns: Sequence[str], scales: Floats) -> Floats:
        """Return what each column is multiplied by: NaN for one that does not count."""
        largest = max(self._weights(each, columns).max() for each in self.runs)
        gains = np.sqrt(self._weights(run, columns) / largest) / scales
        return np.where(gains > 0, gains, np.nan)

    def _plain_view(self, segment: ShootingSegment) -> View:
        scales = self.scales if self.objective.plain else self.noise
        gains = self._gains(segment.run, [signal.name for signal in self.outputs], scales)
        return lambda table: gains * table

    def _view(self, segment: ShootingSegment) -> View:
        if segment not in self._views:
            _, columns = self.objective.view(self.rig.model, self.outputs, segment.motion)
            gains = self._gains(segment.run, self.columns, self.scales)
            summary: View = np.asarray
            if not self.objective.aligned:
                measured = gains * columns(segment.motion.readings)
                summary = distribution(self.objective.loss, measured)
            self._views[segment] = lambda table: summary(gains * columns(table))
        return self._views[segment]


class _InThisThread(Executor):
    """Runs each job at once, since the simulator has threads of its own."""

    def submit[T](self, job: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:  # noqa: ANN401
        future = Future[T]()
        future.set_result(job(*args, **kwargs))
        return future


def _scales(objective: Objective, tables: Sequence[Floats]) -> Floats:
    """Return the noise of derived columns, or their spread where noise has no meaning."""
    scales = noise_levels(tables)
    if not objective.aligned or np.isinf(scales).all():
        scales = np.nanstd(np.concatenate(tables), axis=0)
        if_constant = np.fmax(np.abs(tables[0][0]) / 100, OBJECTIVE.least_noise)
        scales = np.where(scales > 0, scales, if_constant)
    # A millimetre counts alike in each direction.
    return np.full(3, scales.max()) if objective.tool_tip else scales
