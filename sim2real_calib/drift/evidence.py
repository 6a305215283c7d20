"""Weighs what a change would explain against what the model's own error could imitate."""

from collections.abc import Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Literal, Self

import numpy as np

from sim2real_calib.arm.so101 import JOINTS, SO101
from sim2real_calib.arm.sts3215 import RAD_PER_TICK
from sim2real_calib.arrays import Bools, Floats
from sim2real_calib.errors import InputError
from sim2real_calib.estimation.optimiser import Prediction
from sim2real_calib.estimation.parameters import Values
from sim2real_calib.fit.problem import ArmProblem
from sim2real_calib.logs.recording import Motion, Recording, arm_motion
from sim2real_calib.logs.screening import latest_described
from sim2real_calib.logs.windows import Exclusion, Window
from sim2real_calib.model.calibration import read_manifest
from sim2real_calib.model.lanes import WIDTH
from sim2real_calib.model.replay import BAND_SIGMAS, ErrorBound, load_members, unknown_rad
from sim2real_calib.results.folder import StoredFit

# A calibration folder, as the standard that later motion is held against.

_STEP_S = 0.2
_SHARES = np.linspace(0.02, 0.98, 25)
_ALIKE = 0.1


@dataclass(frozen=True, eq=False)
class Baseline(StoredFit):
    """What an arm was like, and how sure that is.

    Attributes:
        members: Samples of ``values`` from the posterior.
        leftover: The error that the fit left.
    """

    members: Values
    leftover: ErrorBound

    @classmethod
    def load(cls, folder: Path) -> Self:
        fit = StoredFit.load(folder)
        try:
            members = load_members(fit.folder, fit.calibration)
            leftover = ErrorBound.from_manifest(read_manifest(fit.folder))
        except (KeyError, TypeError) as error:
            raise InputError(f"{folder} is not a whole calibration: it lacks {error}") from error
        return cls(**vars(fit), members=members, leftover=leftover)

    @property
    def described(self) -> Recording | None:
        """The latest of its logs that has the servos' settings."""
        log = latest_described(self.recordings)
        return log if log.registers else None

    @property
    def limits_rad_s2(self) -> Floats:
        """The acceleration limits that it saw, the published one first."""
        others = sorted(set(self.accelerations.values()))
        return np.append(self.values["acceleration"], others)

    def twins(self, motion: Motion) -> list[int]:
        """Return the indices of its recordings whose commands were much like these."""
        own = _habits(motion)
        return [
            index
            for index, theirs in enumerate(self._habits)
            if np.all(np.abs(own - theirs).sum((0, 2)) <= _ALIKE * _spread(theirs).sum((0, 2)))
        ]

    @cached_property
    def _habits(self) -> list[Floats]:
        return [_habits(arm_motion(log)) for log in self.recordings]


def _habits(motion: Motion) -> Floats:
    """Return quantiles of the arm's commands and of their steps, which need no common clock."""
    commands_rad = motion.commands_at(motion.steps_s(_STEP_S))[:, :-1]
    steps_rad = np.diff(commands_rad, axis=0, prepend=commands_rad[:1])
    return np.asarray(np.quantile([commands_rad, steps_rad], _SHARES, axis=1))


def _spread(habits: Floats) -> Floats:
    return np.asarray(np.abs(habits - np.median(habits, axis=0)))


# The ways in which an arm changes, each as one amount that moves the full model's values.

type Kind = Literal["payload", "friction", "voltage", "gains", "delay", "lag", "horn"]

_GRID = np.array([0.25, 0.5, 0.75, 1, 1.25, 1.5, 1.9, 2.4, 3, 3.8, 4.8, 6, 8, 11, 16])
STEPS = np.concatenate([-_GRID[::-1], [0], _GRID])
"""The amounts that are tried, in units of the least that matters."""

TITLES: dict[Kind, str] = {
    "payload": "payload",
    "voltage": "supply",
    "gains": "P gain",
    "delay": "delay",
    "lag": "acceleration limit",
    "friction": "friction",
    "horn": "horn angle",
}
_SCALED: dict[Kind, dict[str, int]] = {
    "friction": {"friction": 1},
    "voltage": {"stiffness": 1, "torque_limit": 1},
    # The firmware's D term and start-up push do not grow with P.
    "gains": {"stiffness": 1, "derivative_time": -1, "startup": -1},
    "lag": {"acceleration": -1},
}
_SHIFTED: dict[Kind, str] = {"payload": "payload", "delay": "delay", "horn": "offset"}


@dataclass(frozen=True)
class ChangeHypothesis:
    """One way of changing.

    Attributes:
        kind: What changes.
        least: A smaller amount is no news: an arm varies that much from day to day. It is in SI
            units for a payload, a delay and a horn, and else the logarithm of a factor.
        gross: Logs that would hide this amount say nothing about this suspect.
        joint: The one joint that it concerns, if any.
    """

    kind: Kind
    least: float
    gross: float
    joint: str | None = None

    @property
    def title(self) -> str:
        return f"the {TITLES[self.kind]}{f' of {self.joint}' if self.joint else ''}"

    def applied(self, values: Values, amounts: Floats | float) -> Values:
        """Return the values after this change, with a row for each of several amounts."""
        by_joint = np.multiply.outer(amounts, np.equal(JOINTS, self.joint) if self.joint else [1])
        if name := _SHIFTED.get(self.kind):
            return values | {name: values[name] + by_joint}
        powers = _SCALED[self.kind].items()
        return values | {name: values[name] * np.exp(power * by_joint) for name, power in powers}

    def size(self, amount: float, signed: bool = True) -> str:
        sign = "+" if signed else ""
        match self.kind:
            case "payload":
                return f"{1000 * amount:{sign}.0f} g"
            case "delay":
                return f"{1000 * amount:{sign}.0f} ms"
            case "horn":
                return f"{np.degrees(amount):{sign}.0f}°"
        return f"{np.expm1(-amount if signed and self.kind == 'lag' else amount):{sign}.0%}"

    def describe(self, amount: float) -> str:
        """Say what the motion looks like."""
        return {
            "payload": "The arm moves as if its payload had changed by {size}.",
            "friction": "The friction of {joint} has changed by about {size}.",
            "voltage": "The servos push as if their supply had changed by {size}.",
            "gains": "The servos push as if their P gain had changed by {size}.",
            "delay": "The delay from command to motion has changed by {size}.",
            "lag": "The arm lags as if its acceleration limit had changed by {size}.",
            "horn": "Gravity pulls as if the horn of {joint} had turned by {size}.",
        }[self.kind].format(joint=self.joint or "every joint", size=self.size(amount))


SUSPECTS = (
    ChangeHypothesis("payload", 0.015, 0.15),
    ChangeHypothesis("voltage", 0.1, 0.5),
    ChangeHypothesis("gains", 0.14, 0.7),
    ChangeHypothesis("delay", 0.005, 0.04),
    ChangeHypothesis("lag", 0.35, 1.7),
    *(ChangeHypothesis("friction", 0.17, 1.1, joint) for joint in (None, *JOINTS)),
    # No other joint's angle changes the pull of gravity.
    *(
        ChangeHypothesis("horn", np.radians(4), np.radians(30), JOINTS[index])
        for index in SO101.gravity_loaded
    ),
)


BIN_S = 0.1
CONVINCING = 4.0
"""The score from which a change counts."""

_KNEE = 2.5
_BLOCK_BINS = 20
_CORRELATED_BINS = 2.0
_SYSTEMATIC = 0.2
"""The share of the model's error that may look like one change, however long the logs are."""
_STUCK_RAD = 0.1


@dataclass(frozen=True)
class Evidence:
    """What some motion says of one suspect.

    Attributes:
        suspect: The way of changing.
        amount: What explains the motion best.
        sigma: Its standard deviation, for an arm that does not wander.
        explained: How far that lowers the cost.
        score: The same, in standard deviations of what no change could bring about.
        visible: The least amount that this motion would have shown, or infinity.
    """

    suspect: ChangeHypothesis
    amount: float
    sigma: float
    explained: float
    score: float
    visible: float

    @property
    def convincing(self) -> bool:
        return self.score > CONVINCING and abs(self.amount) > self.suspect.least


class Comparison:
    """Windows of motion beside a baseline's replays, as means over ``BIN_S``.

    Errors are in units of the baseline's predictive band. That widens with speed, and wherever
    the posterior's samples disagree, as they do on motion unlike any that was fitted.
    """

    def __init__(self, baseline: Baseline, windows: Sequence[Window], pool: Executor) -> None:
        bench = ArmProblem(baseline.base, pool, baseline.calibration.signs)
        bench = bench.linearised(windows, baseline.values)
        self.bench, self.windows = bench, windows
        problem = bench.least_squares(windows)
        unknowns_rad = problem.each(baseline.members, lambda _, each: unknown_rad(each))
        self._limit_rad_s2 = float(baseline.limits_rad_s2[0])
        luck_rad = baseline.values["friction"] / baseline.values["stiffness"] / 3
        one_way = _one_way(windows)
        self._sigmas_rad, shares = [], []
        for window, predicted_rad, spread_rad in zip(
            windows, problem.predictions(baseline.values), unknowns_rad, strict=True
        ):
            left_rad = baseline.leftover.along(window.motion.time_s, predicted_rad)
            band_rad = np.hypot(left_rad, spread_rad).clip(min=RAD_PER_TICK / 2)
            # A joint that hardly travels, or only one way, repeats an error that is partly luck.
            travel_rad = np.ptp(window.motion.readings_at(window.motion.time_s), axis=0)
            stuck = one_way | (travel_rad < _STUCK_RAD)
            self._sigmas_rad.append(np.hypot(band_rad / BAND_SIGMAS, stuck * luck_rad))
            bins = len(band_rad) // _bin_width(window)
            shares.append(np.tile(np.where(stuck, 1, _SYSTEMATIC), (bins, 1)))
        self._systematic = np.concatenate(shares).astype("f")

    def errors(self, values: Values) -> list[Prediction]:
        """Return each window's errors by bin, joint and candidate, with NaN where none counts."""
        problem = self.bench.with_acceleration_limits({}).least_squares(self.windows)
        # A log with a limit of its own shares in a change of the published one.
        limits = [
            self.bench.acceleration_limits_rad_s2.get(w.log, self._limit_rad_s2)
            for w in self.windows
        ]
        share = values["acceleration"] / self._limit_rad_s2
        predict = {x: problem.predictor(values | {"acceleration": share * x}) for x in set(limits)}

        def binned(index: int) -> Prediction:
            target, predicted = problem.targets[index], predict[limits[index]](index)
            width = _bin_width(self.windows[index])
            rows = len(predicted) // width * width
            read = ~np.isnan(target.readings[:rows]).reshape(-1, width, len(JOINTS))
            errors = predicted[:rows] - np.nan_to_num(target.readings[:rows, :, None]).astype("f")
            weights = read / self._sigmas_rad[index][:rows].reshape(read.shape)
            weights /= np.where(read.any(axis=1), read.sum(axis=1), np.nan)[:, None]
            errors = errors.reshape(*read.shape, -1)
            return np.asarray(np.einsum("bwjc,bwj->bjc", errors, weights.astype("f")))

        return list(problem.pool.map(binned, range(len(self.windows))))

    def leave_out_contacts(self, values: Values) -> list[Exclusion]:
        """Stop counting where the arm differs from these values as if it touched something."""
        contacts = self.bench.excluding(()).find_contacts(self.windows, values)
        # What the gripper holds has weight, so a grasp says nothing of the other joints either.
        self.bench = self.bench.excluding([replace(each, grasp=False) for each in contacts])
        return contacts

    def weigh(self, values: Values, suspect: ChangeHypothesis, wander: float = 0.0) -> Evidence:
        """Find the best amount. An unchanged arm seems to ``wander`` by that much, as a sigma."""
        amounts = suspect.least * STEPS
        errors = np.concatenate(self.errors(suspect.applied(values, amounts)))
        read, unchanged = np.isfinite(errors[..., 0]), int(np.abs(amounts).argmin())
        if abs(amounts[best := _best(errors, amounts / suspect.least)]) >= suspect.least:
            low, high = amounts.take([best - 1, best + 1], mode="clip")
            finer = np.linspace(low, high, WIDTH)
            more = np.concatenate(self.errors(suspect.applied(values, finer)))
            amounts, errors = np.append(amounts, finer), np.dstack([errors, more])
            best = _best(errors, amounts / suspect.least)
        errors[~np.isfinite(errors)] = 0
        effects, left = _tamed(errors - errors[..., [unchanged]]), _tamed(errors[..., best])
        explained = float(np.sum(_tamed(errors[..., unchanged]) ** 2 - left**2))

        # An arm that fits worse than it did, even after this change, earns it less trust.
        misfit = np.sqrt(np.sum(left**2, axis=0) / read.sum(axis=0).clip(min=1)).clip(min=1)
        doubts = _doubt(effects * misfit[:, None].astype("f"), self._systematic) + 1e-9
        # A change acts throughout. What only some stretches support is a bump.
        votes = np.sum(effects[..., best] * left, axis=1)
        dissent = np.linalg.norm(np.add.reduceat(votes, range(0, len(votes), _BLOCK_BINS)))
        score = max(explained / max(doubts[best], float(dissent)), 1e-9)
        sizes = np.abs(amounts).clip(min=1e-9)
        sigmas = sizes * doubts / (np.sum(effects**2, axis=(0, 1)) + 1e-18)
        telling = sizes >= suspect.least
        shown = sizes[telling & (sizes > CONVINCING * np.hypot(sigmas, wander))]
        return Evidence(
            suspect=suspect,
            amount=float(amounts[best]),
            sigma=float(sigmas[best] if telling[best] else sigmas[sizes == suspect.least].mean()),
            explained=explained,
            score=float(1 / np.hypot(1 / score, wander / sizes[best])),
            visible=float(shown.min(initial=np.inf)),
        )


def _one_way(windows: Sequence[Window]) -> Bools:
    """Tell which joints never turn round."""
    motions = [window.motion.between(window.start_s, np.inf) for window in windows]
    path_rad = np.concatenate([motion.readings_at(motion.time_s) for motion in motions])
    falls_rad = np.maximum.accumulate(path_rad) - path_rad
    rises_rad = path_rad - np.minimum.accumulate(path_rad)
    return np.asarray(np.minimum(falls_rad.max(axis=0), rises_rad.max(axis=0)) < _STUCK_RAD)


def _bin_width(window: Window) -> int:
    return max(1, round(BIN_S / window.period_s))


def _tamed(errors: Prediction) -> Prediction:
    """Leave small errors as they are, and let large ones grow ever less."""
    return np.asarray(np.copysign(np.sqrt(_costs(errors)), errors))


def _costs(errors: Prediction) -> Prediction:
    return np.asarray(_KNEE**2 * np.log1p(np.square(errors / _KNEE)))


def _best(errors: Prediction, steps: Floats) -> int:
    """Return the candidate of least cost. Of those that differ in nothing, that is the mildest."""
    return int(np.argmin(np.nansum(_costs(errors), axis=(0, 1)) + np.abs(steps)))


def _doubt(effects: Prediction, shares: Prediction) -> Floats:
    """Return how much of each candidate's effect the model's error alone could seem to support."""
    chance = _CORRELATED_BINS * np.square(effects).sum(axis=(0, 1))
    systematic = np.square(np.einsum("bjc,bj->jc", np.abs(effects), shares)).sum(axis=0)
    return np.asarray(np.sqrt(chance + systematic))
