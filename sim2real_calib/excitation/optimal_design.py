"""Designs the run that best shrinks what a calibration left uncertain.

It chains motions like the default plan's, each time taking the one that gains most per second.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from threadpoolctl import threadpool_limits

from sim2real_calib.arm.so101 import JOINTS, SO101
from sim2real_calib.arrays import Floats
from sim2real_calib.errors import InputError
from sim2real_calib.estimation.parameters import Space, Values
from sim2real_calib.excitation import designs
from sim2real_calib.excitation.designs import MOTION, Script
from sim2real_calib.excitation.plan import STEP_S, Design, Piece
from sim2real_calib.fit.grade import FisherSums, Forecast, LinearisedMotion, space_about
from sim2real_calib.logs.recording import Motion
from sim2real_calib.logs.screening import other_settings
from sim2real_calib.manifest import load_servo_manifest
from sim2real_calib.model.calibration import SAMPLES_NAME, Calibration, load_samples
from sim2real_calib.safety.description import ArmDescription
from sim2real_calib.safety.preflight import RefusalError


@dataclass(frozen=True)
class RefineConfig:
    """Tuned by judgement, unless marked."""

    budget_s: float = 68.0  # Derived: with its opening and closing, no longer than the default.
    poses: tuple[str, ...] = (*MOTION.tour, "reaching up", "hand hanging", "leaning back")
    multisines_per_pose: int = 3
    least_variance: float = 1e-6  # Of a point's coordinate, where a parameter was fixed.


REFINE = RefineConfig()


def refined_design(folder: Path) -> Design:
    """Return the design that adds most to this calibration. ``fit_plan`` checks it like any other.

    Raises:
        InputError: The folder holds no calibration with a posterior.
    """
    manifest = load_servo_manifest(folder)
    calibration, samples = Calibration.from_manifest(manifest, folder), load_samples(folder)
    space = space_about(calibration.values)
    try:
        covariance = _covariance(space, samples)
    except (KeyError, ValueError) as error:
        raise InputError(f"{folder / SAMPLES_NAME} does not hold the model's samples") from error
    fitted_registers = [log.registers for log in manifest.logs if log.registers and log.fitted_s]

    def design(arm: ArmDescription) -> list[Piece]:
        if joints := ", ".join(SO101.names_of(calibration.signs < arm.signs)):
            raise RefusalError(
                f"the arm was not moved: the calibration found {joints} reversed. "
                "Say so with --reversed, or reversed_joints."
            )
        present = arm.servos.settings.get("registers", {})
        for fitted in fitted_registers:
            for joint, name in other_settings(fitted, present).items():
                raise RefusalError(
                    f"the arm was not moved: {joint} has another {name} than in the logs of "
                    f"{folder}, so this run could not be fitted with them. Give this arm's own "
                    "calibration, or record the full plan and fit it afresh."
                )
        script = Script(arm, seed=1)
        script.warm_up()
        with threadpool_limits(1):
            for action in _Planner(Forecast(space, covariance), covariance, arm).choose():
                action.write(script)
        script.finish()
        return script.pieces

    return design


@dataclass(frozen=True, eq=False)
class _Action:
    """A move from one pose to another, or a motion about one."""

    start: str
    end: str
    name: str = ""
    motion_rad: Floats | None = None

    def write(self, script: Script) -> None:
        if self.motion_rad is None:
            script.go(self.end)
        else:
            script.add(f"{self.name}: {self.start}", self.motion_rad)


def _covariance(space: Space, samples: Values) -> Floats:
    rows = [
        [parameter.to_coordinate(row) for row in samples[name]]
        for name, parameter in space.parameters.items()
    ]
    to_points = np.linalg.pinv(np.vstack([*space.axes.values()]))
    points = np.asarray_chkfinite(np.hstack(rows)) @ to_points.T
    return np.asarray(np.cov(points.T, bias=True) + REFINE.least_variance * np.eye(space.size))


class _Planner:
    """Forecasts every action once, in the model's frame, and then picks among them."""

    def __init__(self, forecast: Forecast, covariance: Floats, arm: ArmDescription) -> None:
        self._forecast, self._covariance = forecast, covariance
        self._poses = ("home", *REFINE.poses)
        self._moves = {pair: _Action(*pair) for pair in itertools.permutations(self._poses, 2)}
        self._unused = list(_motions(Script(arm, seed=2)))
        self._sums: dict[_Action, FisherSums] = {}
        self._duration_s: dict[_Action, float] = {}
        for action in (*self._moves.values(), *self._unused):
            script = Script(arm)
            script.go(action.start)
            action.write(script)
            angles_rad = arm.signs * script.pieces[-1].angles_rad
            time_s = STEP_S * np.arange(len(angles_rad), dtype=float)
            motion = Motion(time_s, angles_rad, time_s, angles_rad)
            self._sums[action] = forecast.sums([LinearisedMotion(motion, forecast.space.medians)])
            self._duration_s[action] = STEP_S * len(angles_rad)

    def choose(self) -> Iterator[_Action]:
        """Yield actions that lead from home back to home, within the budget."""
        pose, left_s, seen = "home", REFINE.budget_s, self._forecast.sums([])
        while options := [
            option
            for option in self._options(pose)
            if self._seconds([*option, *self._way(option[-1].end, "home")]) <= left_s
        ]:
            variance = self._variance(seen, [])
            gains = [(variance - self._variance(seen, o)) / self._seconds(o) for o in options]
            for action in options[np.argmax(gains)]:
                if action.motion_rad is not None:
                    self._unused.remove(action)
                pose, seen = action.end, seen + self._sums[action]
                left_s -= self._duration_s[action]
                yield action
        yield from self._way(pose, "home")

    def _options(self, pose: str) -> Iterator[list[_Action]]:
        yield from (self._way(pose, end) for end in self._poses if end != pose)
        yield from ([*self._way(pose, action.start), action] for action in self._unused)

    def _way(self, start: str, end: str) -> list[_Action]:
        return [] if start == end else [self._moves[start, end]]

    def _seconds(self, actions: list[_Action]) -> float:
        return sum(self._duration_s[action] for action in actions)

    def _variance(self, seen: FisherSums, actions: list[_Action]) -> float:
        """Return the variance that would be left, in units of what is aimed for."""
        sums = sum((self._sums[action] for action in actions), seen)
        shortfalls = self._forecast.shortfalls(self._forecast.narrowed(self._covariance, sums))
        return sum(float(np.mean(each[each > 0] ** 2)) for each in shortfalls.values())


def _motions(script: Script) -> Iterator[_Action]:
    chirps_rad, reversals_rad = designs.chirps_together(), designs.reversals_together()
    for pose in REFINE.poses:
        yield _Action(pose, pose, "slow reversals", reversals_rad)
        yield _Action(pose, pose, "chirp", chirps_rad)
        for _ in range(REFINE.multisines_per_pose):
            yield _Action(pose, pose, "multisine", script.multisines(MOTION.multisine_s))
    # Steps are the most abrupt motion, so they stay where the arm is compact.
    yield _Action("home", "home", "steps of all joints", designs.steps_together())
    for joint in JOINTS:
        yield _Action("home", "home", f"steps of {joint}", designs.steps_alone(joint))
