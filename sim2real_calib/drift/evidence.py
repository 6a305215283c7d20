"""Weighs how well each hypothesis of a change explains new motion.

A change counts only as far as the model's own error could not imitate it.
"""

from collections.abc import Mapping, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import chain, groupby
from pathlib import Path
from typing import Literal, Self

import numpy as np

from sim2real_calib.arm.robot import Robot
from sim2real_calib.arm.sts3215 import RAD_PER_TICK
from sim2real_calib.arrays import Bools, Floats
from sim2real_calib.errors import InputError
from sim2real_calib.estimation.optimiser import Prediction
from sim2real_calib.estimation.parameters import Values
from sim2real_calib.fit.full_model import LimitCosts, try_limits
from sim2real_calib.fit.problem import ArmProblem
from sim2real_calib.logs.recording import Recording, arm_motion
from sim2real_calib.logs.screening import latest_described
from sim2real_calib.logs.windows import Window, cut, duration_s, most_informative
from sim2real_calib.model.lanes import WIDTH
from sim2real_calib.model.replay import BAND_SIGMAS, ErrorBound, load_members, unknown_rad
from sim2real_calib.results.folder import StoredFit

type Kind = Literal["payload", "voltage", "gains", "delay", "lag", "friction", "horn"]


@dataclass(frozen=True)
class EvidenceConfig:
    """How evidence is weighed. Tuned on arm_a's fit, touching and earlier, and on virtual arms."""

    bin_s: float = 0.1  # Errors are means over this long.
    # The amounts that are tried, of either sign, in units of a hypothesis's least.
    steps: tuple[float, ...] = (0.25, 0.5, 0.75, 1, 1.25, 1.5, 1.9, 2.4, 3, 3.8, 4.8, 6, 8, 11, 16)
    convincing_sigmas: float = 4.0  # A change counts from this score.
    knee_sigmas: float = 2.5  # Beyond this, an error's cost grows only as its logarithm.
    correlated_bins: float = 2.0  # The noise stays alike for this many bins.
    block_bins: int = 20  # Blocks of this many bins must agree on a change.
    systematic_share: float = 0.2  # Of the model's error, which longer logs do not average out.
    stuck_rad: float = 0.1  # A joint that travels or turns back by less may rest anywhere
    stuck_sigmas: float = 3.0  # within its friction's dead band, which is this many sigmas.
    scatter_s: float = 480.0  # The baseline's scatter is measured on this much of its motion,
    stretch_s: float = 25.0  # in stretches as long as a probe.


EVIDENCE = EvidenceConfig()


@dataclass(frozen=True)
class ChangeHypothesis:
    """One way in which an arm changes, as a single amount that moves the full model's values."""

    kind: Kind
    least: float  # A smaller amount is not reported: an arm varies that much from day to day.
    gross: float  # Logs that would hide this amount say nothing about this hypothesis.
    shifts: str | None = None  # The parameter to which the amount is added, in its SI unit.
    # Or else the parameters that are multiplied by exp(amount) to these powers.
    scales: Mapping[str, int] = field(default_factory=dict, hash=False)
    joint: str | None = None  # The one joint that it concerns, if any.
    joint_mask: tuple[bool, ...] = (True,)

    def applied(self, values: Values, amounts: Floats | float) -> Values:
        """Return the values after this change, with a row for each of several amounts."""
        by_joint = np.multiply.outer(amounts, self.joint_mask)
        if self.shifts:
            return values | {self.shifts: values[self.shifts] + by_joint}
        powers = self.scales.items()
        return values | {name: values[name] * np.exp(power * by_joint) for name, power in powers}


def hypotheses(robot: Robot) -> list[ChangeHypothesis]:
    """Return every change that is looked for. Their amounts are tuned by judgement."""

    def of_joint(hypothesis: ChangeHypothesis, joint: str) -> ChangeHypothesis:
        mask = tuple(name == joint for name in robot.joint_names)
        return replace(hypothesis, joint=joint, joint_mask=mask)

    friction = ChangeHypothesis("friction", least=0.17, gross=1.1, scales={"friction": 1})
    horn = ChangeHypothesis("horn", least=np.radians(4), gross=np.radians(30), shifts="offset")
    supply = {"stiffness": 1, "torque_limit": 1}
    # The firmware's D term and start-up push do not grow with P.
    p_gain = {"stiffness": 1, "derivative_time": -1, "startup": -1}
    return [
        ChangeHypothesis("payload", least=0.015, gross=0.15, shifts="payload"),
        ChangeHypothesis("voltage", least=0.1, gross=0.5, scales=supply),
        ChangeHypothesis("gains", least=0.14, gross=0.7, scales=p_gain),
        ChangeHypothesis("delay", least=0.005, gross=0.04, shifts="delay"),
        ChangeHypothesis("lag", least=0.35, gross=1.7, scales={"acceleration": -1}),
        friction,
        *(of_joint(friction, joint) for joint in robot.joint_names),
        # No other joint's angle changes the pull of gravity.
        *(of_joint(horn, joint.name) for joint in robot.joints if joint.gravity_loaded),
    ]


@dataclass(frozen=True)
class ChangeEvidence:
    """What some motion says of one hypothesis."""

    hypothesis: ChangeHypothesis
    amount: float  # What explains the motion best.
    sigma: float  # Its standard deviation, without the baseline's scatter.
    explained: float  # How far that amount lowers the cost.
    score: float  # The same, in standard deviations of what an unchanged arm would show.
    visible: float  # The least amount that this motion would have shown, or infinity.

    @property
    def convincing(self) -> bool:
        return self.score > EVIDENCE.convincing_sigmas and abs(self.amount) > self.hypothesis.least


@dataclass(frozen=True, eq=False)
class Baseline(StoredFit):
    """A calibration, as the standard that later motion is compared with."""

    members: Values  # Samples of ``values`` from the posterior.
    error_bound: ErrorBound  # The error that the fit left.

    @classmethod
    def load(cls, folder: Path) -> Self:
        fit = StoredFit.load(folder)
        try:
            members = load_members(fit.folder, fit.calibration)
        except KeyError as error:
            raise InputError(f"{folder} is not a whole calibration: it lacks {error}") from error
        error_bound = ErrorBound.stored_in(fit.manifest)
        return cls(**vars(fit), members=members, error_bound=error_bound)

    @property
    def described(self) -> Recording | None:
        """The latest of its logs that has the servos' settings."""
        log = latest_described(self.recordings)
        return log if log.registers else None

    @property
    def limits_rad_s2(self) -> Floats:
        """The acceleration limits that its logs had, the published one first."""
        return np.append(self.values["acceleration"], sorted(set(self.accelerations.values())))


@dataclass(frozen=True)
class Comparison:
    """Windows of motion beside a baseline's replays of them."""

    baseline: Baseline
    windows: Sequence[Window]
    problem: ArmProblem  # The replay, with each log's acceleration limit and without its contacts.
    # By window, the baseline's predictive spread, which is the unit of the errors. It widens with
    # speed, and on motion unlike any that was fitted.
    sigmas_rad: Sequence[Floats]
    systematic_shares: Prediction  # By bin and joint, how much of the error does not average out.

    @classmethod
    def of(cls, baseline: Baseline, windows: Sequence[Window], pool: Executor) -> Self:
        """Begin with the acceleration limits that suit an unchanged arm, and with no contacts."""
        values, signs = baseline.values, baseline.calibration.signs
        problem = ArmProblem(baseline.base, pool, signs).linearised(windows, values)
        replays = problem.least_squares(windows)
        spreads_rad = replays.each(baseline.members, lambda _, members: unknown_rad(members))
        sticking_rad = values["friction"] / values["stiffness"] / EVIDENCE.stuck_sigmas
        one_way = _never_turns_back(windows)
        sigmas_rad, shares = [], []
        for window, predicted_rad, spread_rad in zip(
            windows, replays.predictions(values), spreads_rad, strict=True
        ):
            bound_rad = baseline.error_bound.along(window.motion.time_s, predicted_rad)
            band_rad = np.hypot(bound_rad, spread_rad).clip(min=RAD_PER_TICK / 2)
            # A joint that hardly travels, or only one way, repeats the same error throughout.
            travel_rad = np.ptp(window.motion.readings_at(window.motion.time_s), axis=0)
            stuck = one_way | (travel_rad < EVIDENCE.stuck_rad)
            sigmas_rad.append(np.hypot(band_rad / BAND_SIGMAS, stuck * sticking_rad))
            bins = len(band_rad) // _bin_rows(window)
            shares.append(np.tile(np.where(stuck, 1, EVIDENCE.systematic_share), (bins, 1)))
        comparison = cls(baseline, windows, problem, sigmas_rad, np.concatenate(shares).astype("f"))
        return comparison.with_best_limits(values)

    def limit_costs(self, values: Values) -> LimitCosts:
        """Replay each log with each acceleration limit that the baseline's logs had."""
        noise_rad = self.problem.excluding(()).least_squares(self.windows).noise(values)
        limits_rad_s2 = self.baseline.limits_rad_s2
        return try_limits(self.problem, self.windows, values, limits_rad_s2, noise_rad)

    def with_best_limits(self, values: Values) -> Self:
        """Give each log the one of those limits that suits it best."""
        tried = self.limit_costs(values)
        best = {log: cost.argmin() for log, cost in tried.costs.items()}
        others = {log: float(tried.limits_rad_s2[index]) for log, index in best.items() if index}
        return replace(self, problem=self.problem.with_acceleration_limits(others))

    def without_contacts(self, values: Values) -> Self:
        """Leave out where the arm differs from these values as if it touched something."""
        contacts = self.problem.excluding(()).find_contacts(self.windows, values)
        # What the gripper holds has weight, so a grasp says nothing of the other joints either.
        contacts = [replace(each, grasp=False) for each in contacts]
        return replace(self, problem=self.problem.excluding(contacts))

    def errors(self, values: Values) -> Prediction:
        """Return the errors in sigmas by bin, joint and candidate, with NaN where none counts."""
        replays = self.problem.with_acceleration_limits({}).least_squares(self.windows)
        published = float(self.baseline.limits_rad_s2[0])
        limits = [
            self.problem.acceleration_limits_rad_s2.get(w.log, published) for w in self.windows
        ]
        # A change of the published limit scales each log's own limit alike.
        scale = values["acceleration"] / published
        predict = {x: replays.predictor(values | {"acceleration": scale * x}) for x in set(limits)}

        def binned(index: int) -> Prediction:
            predicted, width = predict[limits[index]](index), _bin_rows(self.windows[index])
            rows = len(predicted) // width * width
            readings = replays.targets[index].readings[:rows]
            read = ~np.isnan(readings).reshape(-1, width, readings.shape[1])
            errors = predicted[:rows] - np.nan_to_num(readings[..., None]).astype("f")
            weights = read / self.sigmas_rad[index][:rows].reshape(read.shape)
            weights /= np.where(read.any(axis=1), read.sum(axis=1), np.nan)[:, None]
            errors = errors.reshape(*read.shape, -1)
            return np.asarray(np.einsum("bwjc,bwj->bjc", errors, weights.astype("f")))

        return np.concatenate(list(replays.pool.map(binned, range(len(self.windows)))))

    def weigh(
        self, values: Values, hypothesis: ChangeHypothesis, scatter: float = 0.0
    ) -> ChangeEvidence:
        """Find the best amount, and score it. ``scatter`` is its sigma in an unchanged arm."""
        amounts, errors, best = self._search(values, hypothesis)
        read, unchanged = np.isfinite(errors[..., 0]), int(np.abs(amounts).argmin())
        errors[~np.isfinite(errors)] = 0
        effects, left = _robust(errors - errors[..., [unchanged]]), _robust(errors[..., best])
        explained = float(np.sum(_robust(errors[..., unchanged]) ** 2 - left**2))

        # A joint that fits worse than it did, even after this change, is trusted less.
        misfit = np.sqrt(np.sum(left**2, axis=0) / read.sum(axis=0).clip(min=1)).clip(min=1)
        noises = _cost_noise(effects * misfit[:, None].astype("f"), self.systematic_shares) + 1e-9
        # A change acts throughout. What only some blocks support is a bump.
        support = np.sum(effects[..., best] * left, axis=1)
        by_block = np.add.reduceat(support, range(0, len(support), EVIDENCE.block_bins))
        score = max(explained / max(noises[best], float(np.linalg.norm(by_block))), 1e-9)

        sizes = np.abs(amounts).clip(min=1e-9)
        sigmas = sizes * noises / (np.sum(effects**2, axis=(0, 1)) + 1e-18)
        notable = sizes >= hypothesis.least
        shown = sizes[notable & (sizes > EVIDENCE.convincing_sigmas * np.hypot(sigmas, scatter))]
        sigma = sigmas[best] if notable[best] else sigmas[sizes == hypothesis.least].mean()
        return ChangeEvidence(
            hypothesis=hypothesis,
            amount=float(amounts[best]),
            sigma=float(sigma),
            explained=explained,
            score=float(1 / np.hypot(1 / score, scatter / sizes[best])),
            visible=float(shown.min(initial=np.inf)),
        )

    def _search(
        self, values: Values, hypothesis: ChangeHypothesis
    ) -> tuple[Floats, Prediction, int]:
        """Return the amounts tried, coarsely and then finely, their errors and the best's index."""
        least, steps = hypothesis.least, np.array(EVIDENCE.steps)
        amounts = least * np.concatenate([-steps[::-1], [0], steps])
        errors = self.errors(hypothesis.applied(values, amounts))
        best = _cheapest(errors, amounts / least)
        if abs(amounts[best]) < least:
            return amounts, errors, best
        low, high = amounts.take([best - 1, best + 1], mode="clip")
        finer = np.linspace(low, high, WIDTH)
        amounts = np.append(amounts, finer)
        errors = np.dstack([errors, self.errors(hypothesis.applied(values, finer))])
        return amounts, errors, _cheapest(errors, amounts / least)


@lru_cache(maxsize=1)
def baseline_scatter(baseline: Baseline) -> Mapping[ChangeHypothesis, float]:
    """Return each amount's scatter within the calibration's own motion, beyond its sigma.

    A real gearbox's friction varies with the angle and the hour, and the model's own error imitates
    other changes on other motion. Whatever did so during the calibration will do so again.
    """
    values, candidates = baseline.values, hypotheses(baseline.base.robot)

    def weigh(stretch: list[Window]) -> list[ChangeEvidence]:
        with ThreadPoolExecutor(1) as own:  # A stretch has too few windows to share them out.
            comparison = Comparison.of(baseline, stretch, own).without_contacts(values)
            return [comparison.weigh(values, each) for each in candidates]

    with ThreadPoolExecutor(2) as pool:
        weighed = list(chain.from_iterable(pool.map(weigh, _stretches(baseline.recordings))))

    def scatter(hypothesis: ChangeHypothesis) -> float:
        alike = [each for each in weighed if each.hypothesis.kind == hypothesis.kind]
        squares, variances = np.square([(each.amount, each.sigma) for each in alike]).T
        weights = 1 / (variances + hypothesis.least**2)
        return float(np.sqrt(max(np.average(squares - variances, weights=weights**2), 0)))

    return {each: scatter(each) for each in candidates}


def _stretches(logs: Sequence[Recording]) -> list[list[Window]]:
    windows = cut(logs, [arm_motion(log) for log in logs], len(logs))
    stretches = []
    for _, group in groupby(most_informative(windows, EVIDENCE.scatter_s), lambda each: each.log):
        own = list(group)
        count = int(np.clip(round(duration_s(own) / EVIDENCE.stretch_s), 1, len(own)))
        stretches += [[own[i] for i in part] for part in np.array_split(range(len(own)), count)]
    return stretches


def _never_turns_back(windows: Sequence[Window]) -> Bools:
    motions = [window.motion.between(window.start_s, np.inf) for window in windows]
    path_rad = np.concatenate([motion.readings_at(motion.time_s) for motion in motions])
    falls_rad = (np.maximum.accumulate(path_rad) - path_rad).max(axis=0)
    rises_rad = (path_rad - np.minimum.accumulate(path_rad)).max(axis=0)
    return np.asarray(np.minimum(falls_rad, rises_rad) < EVIDENCE.stuck_rad)


def _bin_rows(window: Window) -> int:
    return max(1, round(EVIDENCE.bin_s / window.period_s))


def _cauchy_costs(errors: Prediction) -> Prediction:
    return np.asarray(EVIDENCE.knee_sigmas**2 * np.log1p(np.square(errors / EVIDENCE.knee_sigmas)))


def _robust(errors: Prediction) -> Prediction:
    """Shrink large errors, so that their squares are their Cauchy costs."""
    return np.asarray(np.copysign(np.sqrt(_cauchy_costs(errors)), errors))


def _cheapest(errors: Prediction, steps: Floats) -> int:
    """Return the candidate of least cost. A slight penalty gives a tie to the smaller step."""
    return int(np.argmin(np.nansum(_cauchy_costs(errors), axis=(0, 1)) + np.abs(steps)))


def _cost_noise(effects: Prediction, systematic_shares: Prediction) -> Floats:
    """Return how much of the cost each candidate could seem to explain in an unchanged arm."""
    chance = EVIDENCE.correlated_bins * np.square(effects).sum(axis=(0, 1))
    systematic = np.square(np.einsum("bjc,bj->jc", np.abs(effects), systematic_shares)).sum(axis=0)
    return np.asarray(np.sqrt(chance + systematic))
