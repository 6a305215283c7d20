"""Designs the run that best shrinks what a calibration left uncertain.

It chains motions like the default plan's, each time taking the one that gains most per second.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from threadpoolctl import threadpool_limits

from sim2real_calib.arm.so101 import JOINTS
from sim2real_calib.arrays import Floats
from sim2real_calib.errors import InputError
from sim2real_calib.estimation.parameters import Space, Values
from sim2real_calib.excitation import designs
from sim2real_calib.excitation.designs import Pitches, Script
from sim2real_calib.excitation.plan import STEP_S, Design, Piece
from sim2real_calib.fit.grade import Evidence, Forecast, Rehearsal, space_about
from sim2real_calib.logs.recording import Motion
from sim2real_calib.model.calibration import SAMPLES_NAME, Calibration, load_samples
from sim2real_calib.safety.preflight import RefusalError

_BUDGET_S = 68.0
"""With its opening and closing, the run then takes no longer than the default."""
_HOME = "home"
_POSES_RAD: dict[str, Pitches | None] = {
    _HOME: None,
    **designs.POSES_RAD,
    "reaching up": (-0.3, -1.1, -0.8),
    "hand hanging": (-0.45, -0.6, 0.9),
    "leaning back": (-0.95, -0.15, -0.1),
}
_MULTISINES_PER_POSE = 3
_LEAST_VARIANCE = 1e-6  # Of a point's coordinate, where a parameter was fixed.


@dataclass(frozen=True, eq=False)
class _Action:
    """A move from one pose to another, or a motion about one."""

    name: str
    start: str
    end: str
    motion_rad: Floats | None = None

    def write(self, script: Script) -> None:
        if self.motion_rad is None:
            script.go(self.name, _POSES_RAD[self.end])
        else:
            script.add(f"{self.name}: {self.start}", self.motion_rad)


def refined_design(folder: Path) -> Design:
    """Return the design that adds most to this calibration. ``fit_plan`` checks it like any other.

    Raises:
        InputError: The folder holds no calibration with a posterior.
    """
    calibration, samples = Calibration.load(folder), load_samples(folder)
    space = space_about(calibration.values)
    try:
        covariance = _covariance(space, samples)
    except (KeyError, ValueError) as error:
        raise InputError(f"{folder / SAMPLES_NAME} does not hold the model's samples") from error
    return partial(_design, calibration, Forecast(space, covariance), covariance)


def _covariance(space: Space, samples: Values) -> Floats:
    rows = [
        [parameter.to_coordinate(row) for row in samples[name]]
        for name, parameter in space.parameters.items()
    ]
    to_points = np.linalg.pinv(np.vstack([*space.axes.values()]))
    points = np.asarray_chkfinite(np.hstack(rows)) @ to_points.T
    return np.asarray(np.cov(points.T, bias=True) + _LEAST_VARIANCE * np.eye(space.size))


def _design(
    calibration: Calibration,
    forecast: Forecast,
    covariance: Floats,
    home_rad: Floats,
    signs: Floats,
) -> list[Piece]:
    if (undeclared := calibration.signs < signs).any():
        joints = ", ".join(np.array(JOINTS)[undeclared])
        raise RefusalError(
            f"the arm was not moved: the calibration found {joints} reversed. "
            "Say so with --reversed, or reversed_joints."
        )
    script = Script(home_rad, signs, seed=1)
    script.warm_up()
    with threadpool_limits(1):
        for action in _Planner(forecast, covariance, signs * home_rad).choose():
            action.write(script)
    script.wind_up()
    return script.pieces


class _Planner:
    """Rehearses every action once, in the model's frame, and then picks among them."""

    def __init__(self, forecast: Forecast, covariance: Floats, home_rad: Floats) -> None:
        self._forecast, self._covariance = forecast, covariance
        self._moves = {
            (start, end): _Action(end, start, end)
            for start, end in itertools.permutations(_POSES_RAD, 2)
        }
        self._unused = list(_motions(Script(home_rad, np.ones(len(JOINTS)), seed=2)))
        self._evidence: dict[_Action, Evidence] = {}
        self._duration_s: dict[_Action, float] = {}
        for action in (*self._moves.values(), *self._unused):
            script = Script(home_rad, np.ones(len(JOINTS)))
            script.go(action.start, _POSES_RAD[action.start])
            action.write(script)
            angles_rad = script.pieces[-1].angles_rad
            time_s = STEP_S * np.arange(len(angles_rad), dtype=float)
            motion = Motion(time_s, angles_rad, time_s, angles_rad)
            self._evidence[action] = forecast.evidence([Rehearsal(motion, forecast.space.medians)])
            self._duration_s[action] = STEP_S * len(angles_rad)

    def choose(self) -> Iterator[_Action]:
        """Yield actions that lead from home back to home, within the budget."""
        pose, left_s, seen = _HOME, _BUDGET_S, self._forecast.evidence([])
        while options := [
            option
            for option in self._options(pose)
            if self._seconds([*option, *self._way(option[-1].end, _HOME)]) <= left_s
        ]:
            doubt = self._doubt(seen, [])
            gains = [(doubt - self._doubt(seen, each)) / self._seconds(each) for each in options]
            for action in options[np.argmax(gains)]:
                if action.motion_rad is not None:
                    self._unused.remove(action)
                pose, seen = action.end, seen + self._evidence[action]
                left_s -= self._duration_s[action]
                yield action
        yield from self._way(pose, _HOME)

    def _options(self, pose: str) -> Iterator[list[_Action]]:
        yield from (self._way(pose, end) for end in _POSES_RAD if end != pose)
        yield from ([*self._way(pose, action.start), action] for action in self._unused)

    def _way(self, start: str, end: str) -> list[_Action]:
        return [] if start == end else [self._moves[start, end]]

    def _seconds(self, actions: list[_Action]) -> float:
        return sum(self._duration_s[action] for action in actions)

    def _doubt(self, seen: Evidence, actions: list[_Action]) -> float:
        """Return the variance that would be left, in units of what is aimed for."""
        evidence = sum((self._evidence[action] for action in actions), seen)
        shortfalls = self._forecast.shortfalls(self._forecast.narrowed(self._covariance, evidence))
        return sum(float(np.mean(each[each > 0] ** 2)) for each in shortfalls.values())


def _motions(script: Script) -> Iterator[_Action]:
    chirps_rad, reversals_rad = designs.chirps_together(), designs.reversals_together()
    for pose in (name for name in _POSES_RAD if name != _HOME):
        yield _Action("slow reversals", pose, pose, reversals_rad)
        yield _Action("chirp", pose, pose, chirps_rad)
        for _ in range(_MULTISINES_PER_POSE):
            yield _Action("multisine", pose, pose, script.multisines(3.0))
    # Steps are the most abrupt motion, so they stay where the arm is compact.
    yield _Action("steps of all joints", _HOME, _HOME, designs.steps_together())
    for joint in JOINTS:
        yield _Action(f"steps of {joint}", _HOME, _HOME, designs.steps_alone(joint))
