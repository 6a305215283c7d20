"""Fits the states that rollouts start from: each run's own, or those of many short windows."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice

import mujoco
import numpy as np

from sim2real_calib.arrays import Floats, rms
from sim2real_calib.estimation.optimiser import ENSEMBLE, Estimate, Problem, Progress, gauss_newton
from sim2real_calib.estimation.search import cma_search
from sim2real_calib.mjcf_fit.objective import MISSING
from sim2real_calib.mjcf_fit.problem import MjcfProblem
from sim2real_calib.mjcf_fit.signals import Run, ShootingSegment, Signal
from sim2real_calib.mjcf_fit.simulator import Simulator

# The local search for a rig's parameters, over horizons that grow.

FEW_SAMPLES = 100
"""While the model is still wrong, its errors are far from independent."""
ITERATIONS, LEAPS = 25, 4
_FIRST_READINGS, _FIRST_S = 24, 0.25
_JUMPS, _WORTH_A_JUMP = 2, 2.0
_FAR = 5.0
_PILOT_STEPS = 10_000


@dataclass(frozen=True)
class Solution:
    """An estimate, and the stretches on which it was made."""

    stretches: Sequence[ShootingSegment]
    estimate: Estimate
    windowed: bool = False

    @property
    def settled(self) -> list[ShootingSegment]:
        """The stretches with their fitted starts written in."""
        return [stretch.settled(self.estimate.values) for stretch in self.stretches]


def descend(study: MjcfProblem, stretches: Sequence[ShootingSegment], start: Estimate) -> Solution:
    """Fit ever longer beginnings of the stretches, and then all of them.

    Each is matched before errors of phase or a later contact make the cost of the next jagged, and
    most iterations are spent on short rollouts.
    """
    start = replace(start, anchor=None)
    estimate, stuck = start, False
    shorter = [*horizons(stretches)] if study.objective.aligned else []
    for parts in shorter:
        if study.misfit(parts, estimate):
            estimate = _match(study, parts, estimate, leap=not stuck)
            stuck = stuck or study.misfit(parts, estimate) > 0
        estimate = replace(estimate, anchor=None)
        if parts in shorter[-2:-1] and not (stuck or study.rig.jagged):
            # Steps on a quarter of the data save some on all of it, and make its half needless.
            estimate = replace(
                gauss_newton(study.problem(parts, plain=True), estimate, 3), anchor=None
            )
            break
    if stuck and study.objective.plain:  # A wrong model is not worth the last digits.
        rough = study.problem(stretches, FEW_SAMPLES * len(stretches))
        estimate = gauss_newton(rough, estimate, ITERATIONS)
        if study.misfit(stretches, estimate) > _FAR:
            return Solution(stretches, estimate)
    # A user's features may be blind to something that misled that.
    origins = (
        [estimate, start] if study.objective.features and estimate is not start else [estimate]
    )
    ends = [_settle(study.problem(stretches), origin) for origin in origins]
    return Solution(stretches, min(ends, key=lambda end: study.cost(stretches, end)))


def polish(study: MjcfProblem, solution: Solution) -> Solution:
    """Refine a solution that is already near, on its stretches as they now are."""
    wrong = study.objective.plain and study.misfit(solution.stretches, solution.estimate) > MISSING
    problem = study.problem(solution.stretches, wrong * FEW_SAMPLES * len(solution.stretches))
    return replace(solution, estimate=gauss_newton(problem, solution.estimate, ITERATIONS))


def _settle(problem: Problem, start: Estimate) -> Estimate:
    """Refine. If that ends at a kink, with slopes that still promise a gain, jump past it."""
    best = trial = gauss_newton(problem, start, ITERATIONS)
    for _ in range(_JUMPS):
        noise = problem.noise(trial.values)
        precision, slope = problem.normal_equations(trial, noise)
        step = -np.linalg.solve(precision, slope)
        if -slope @ step < _WORTH_A_JUMP * problem.jacobian.min_gain * _cost(problem, best, noise):
            break
        point = trial.point + step / max(np.abs(step).max(), 1)
        trial = gauss_newton(problem, Estimate.guess(best.space, point), ITERATIONS)
        best = min(best, trial, key=lambda end: _cost(problem, end, noise))
    return best


def _cost(problem: Problem, estimate: Estimate, noise: float) -> float:
    return float(problem.costs(estimate.values, noise).sum() + estimate.point @ estimate.point)


def _match(
    study: MjcfProblem, parts: Sequence[ShootingSegment], start: Estimate, leap: bool
) -> Estimate:
    """Refine only until what is left looks like noise."""
    problem = study.problem(parts, FEW_SAMPLES, plain=True)
    estimate = gauss_newton(problem, start, ITERATIONS, lambda each: not study.misfit(parts, each))
    if not leap or not study.misfit(parts, estimate):
        return estimate
    # Wide probes see past a kink, as where a contact lasts a step longer.
    leapt = gauss_newton(
        replace(problem, jacobian=ENSEMBLE), Estimate.guess(start.space, estimate.point), LEAPS
    )
    ends = estimate, gauss_newton(problem, leapt, ITERATIONS)
    return min(ends, key=lambda end: problem.costs(end.values, noise=1).sum())


def pilot(study: MjcfProblem, stretches: Sequence[ShootingSegment]) -> Sequence[ShootingSegment]:
    """Return as much of the stretches as trials can afford."""
    if not study.objective.plain:
        return stretches
    return beginnings(stretches, _PILOT_STEPS * study.simulator.step_s / len(stretches))


def horizons(stretches: Sequence[ShootingSegment]) -> Iterator[list[ShootingSegment]]:
    """Yield beginnings that double in length, up to half of the longest stretch."""
    longest = max((stretch.motion for stretch in stretches), key=lambda each: each.duration_s)
    first_s = max(_FIRST_S, longest.duration_s * _FIRST_READINGS / len(longest.time_s))
    for halvings in range(int(np.log2(longest.duration_s / first_s)), 0, -1):
        yield beginnings(stretches, longest.duration_s / 2**halvings)


def beginnings(stretches: Sequence[ShootingSegment], length_s: float) -> list[ShootingSegment]:
    return [stretch.until(stretch.motion.time_s[0] + length_s) for stretch in stretches]


def carried(
    study: MjcfProblem, stretches: Sequence[ShootingSegment], estimate: Estimate
) -> Estimate:
    """Return the estimate's parameters, with these stretches' starts as they were guessed."""
    space, size = study.space(stretches), len(study.rig.bindings)
    return Estimate.guess(space, np.pad(estimate.point[:size], (0, space.size - size)))


# The global search for a rig's parameters, for where the local one ends in the wrong place.

_CLEARLY_LOWER = 0.95
_STEPS, _EVALUATIONS = 600_000, 800
"""The most that one round spends."""
_ROUNDS, _JAGGED_ROUNDS = 3, 6
_WIDE_SIGMA, _NEAR_SIGMA = 0.5, 0.05
_NEAR_MISFIT = 3.0
_REACH = 4.5
"""Scouts come within a hundredth of each bound."""


def search(study: MjcfProblem, best: Solution, seed: int, progress: Progress) -> Solution:
    """Search until a round adds nothing. With impacts, first where the misfit begins."""
    jagged = study.rig.jagged
    enough = 1e-9 if jagged else MISSING
    if (misfit := study.misfit(best.stretches, best.estimate)) < enough:
        return best
    random, affordable = np.random.default_rng(seed), pilot(study, best.stretches)
    rounds = _rounds(study, affordable, best.estimate, _JAGGED_ROUNDS if jagged else _ROUNDS)
    for count, parts in enumerate(rounds, 1):
        progress(f"Searching widely, round {count}")
        near = jagged and misfit < _NEAR_MISFIT
        found = _evolved(study, affordable if near else parts, best.estimate, near, random)
        found = _extended(study, affordable, found)
        rival = gauss_newton(study.problem(affordable), replace(best.estimate, anchor=None), LEAPS)
        ratio = study.cost(affordable, found) / (study.cost(affordable, rival) + 1e-12)
        if ratio < (1 if near else _CLEARLY_LOWER):
            best = better(
                study, best, Solution(best.stretches, _extended(study, best.stretches, found))
            )
        elif not jagged and (study.objective.aligned or ratio < 1 / _CLEARLY_LOWER):
            break
        if (misfit := study.misfit(best.stretches, best.estimate)) < enough:
            break
    return best


def better(
    study: MjcfProblem, old: Solution, new: Solution, share: float = _CLEARLY_LOWER
) -> Solution:
    costs = [study.cost(each.stretches, each.estimate) for each in (old, new)]
    explained = not study.misfit(new.stretches, new.estimate)
    return new if explained or costs[1] < share * costs[0] else old


def _extended(
    study: MjcfProblem, stretches: Sequence[ShootingSegment], found: Estimate
) -> Estimate:
    """Refine on all the stretches. Horizons may lead there better, or astray again."""
    direct = gauss_newton(study.problem(stretches), found, ITERATIONS)
    if not study.objective.aligned or not study.misfit(stretches, direct):
        return direct
    ends = direct, descend(study, stretches, found).estimate
    return min(ends, key=lambda end: study.cost(stretches, end))


def _rounds(
    study: MjcfProblem, stretches: Sequence[ShootingSegment], estimate: Estimate, count: int
) -> Iterator[Sequence[ShootingSegment]]:
    shorter = horizons(stretches) if study.objective.plain and study.rig.jagged else ()
    yield from islice((parts for parts in shorter if study.misfit(parts, estimate)), 2)
    yield from [stretches] * count


def _evolved(
    study: MjcfProblem,
    parts: Sequence[ShootingSegment],
    best: Estimate,
    near: bool,
    random: np.random.Generator,
) -> Estimate:
    """Search ``near`` the best estimate, or else all within the bounds, wherever that is."""
    problem, space, size = study.problem(parts), best.space, len(study.rig.bindings)

    def whole(points: Floats) -> Floats:
        return np.hstack([points, np.tile(near * best.point[size:], (len(points), 1))])

    def cost(points: Floats) -> Floats:
        costs = problem.costs(space.values(whole(points)), noise=1).sum(axis=0)
        return np.asarray(FEW_SAMPLES * np.log(costs + 1e-12) + 0.1 * (points**2).sum(axis=1))

    steps = sum(part.motion.duration_s for part in parts) / study.simulator.step_s
    half = max(min(_EVALUATIONS, int(_STEPS / steps)) // 2, 8)
    if near:
        scouts = best.point[:size] + _NEAR_SIGMA * random.standard_normal((8, size))
    else:
        parameters = study.rig.space.parameters.values()
        centres = np.concatenate([p.to_coordinate(p.median) for p in parameters])
        spreads = np.array([p.spread for p in parameters], dtype=float)
        scouts = ((random.uniform(-_REACH, _REACH, (half, size)) - centres) / spreads).clip(-6, 6)
    found = cma_search(
        cost, scouts, _NEAR_SIGMA if near else _WIDE_SIGMA, half * (1 + near), random
    )
    return Estimate.guess(space, whole(found[None])[0])


_FIRST_ROWS = 5
_DIVERGED_SHARE, _WINDOW_S, _MOST_STARTS = 0.2, 0.5, 160
_NUDGE = 1e-7
_CHAOTIC_GROWTH = 100.0


def most_starts(model: mujoco.MjModel) -> int:
    """Return how many stretches can have their starts fitted together."""
    return int(_MOST_STARTS // (2 * max(model.nv, 1)))


def windows(study: MjcfProblem, run: Run, start_s: float = 0) -> list[ShootingSegment]:
    edges_s = np.arange(start_s, run.motion.time_s[-1], _WINDOW_S)
    pieces = (run.motion.between(edge_s, edge_s + _WINDOW_S) for edge_s in edges_s)
    return [study.starts.in_motion(run, piece) for piece in pieces if len(piece.time_s) > 3]


def with_free_starts(study: MjcfProblem, best: Solution, progress: Progress) -> Solution:
    if not study.objective.aligned:
        return best
    noisy = any(_start_matters(study, stretch, best.estimate) for stretch in best.stretches)
    if not noisy and not study.misfit(best.stretches, best.estimate):
        return best
    progress("Fitting the state in which each run starts")
    most = most_starts(study.rig.model)
    stretches = [
        study.starts.in_motion(run, run.motion) if index < most else study.starts.at_rest(run)
        for index, run in enumerate(study.runs)
    ]
    parts = pilot(study, stretches)
    freed = descend(study, parts, carried(study, stretches, best.estimate))
    if parts != stretches:  # Long runs cannot afford to be rolled out for each number of a start.
        stretches = [stretch.settled(freed.estimate.values) for stretch in stretches]
        start = carried(study, stretches, best.estimate)
        freed = polish(study, Solution(stretches, start))
    return better(study, best, freed, share=1.01) if noisy else better(study, best, freed)


def _start_matters(study: MjcfProblem, stretch: ShootingSegment, estimate: Estimate) -> bool:
    """Tell whether the noise of a start that was read would outlast the first few readings."""
    modelled = vars(study.starts.as_modelled(stretch.run))
    shifted, count = replace(stretch, qpos=stretch.qpos.copy(), qvel=stretch.qvel.copy()), 0
    for signal, noise in zip(study.outputs, study.noise, strict=True):
        state = vars(shifted).get(signal.array)
        if state is not None and state[signal.index] != modelled[signal.array][signal.index]:
            state[signal.index] += noise
            count += 1
    if not count:
        return False
    before, after = (study.errors([each], estimate.values)[0] for each in (stretch, shifted))
    first = np.nanmean((before[:_FIRST_ROWS] / study.noise) ** 2)
    return bool(np.nansum(((after - before) / study.noise) ** 2) > _FIRST_ROWS * count or first > 2)


def _error_share(study: MjcfProblem, solution: Solution) -> float:
    """Return the errors that are not noise, as a share of how much the outputs vary."""
    errors = np.concatenate(study.errors(solution.stretches, solution.estimate.values))
    readings = np.concatenate([run.motion.readings for run in study.runs])
    excess = np.nansum((rms(errors) / study.noise) ** 2 - 1)
    return float(np.sqrt(max(excess, 0) / (np.nansum(np.nanvar(readings, 0) / study.noise**2) + 1)))


def is_chaotic(study: MjcfProblem, solution: Solution) -> bool:
    """Tell whether a rollout magnifies a small error of its start a hundredfold.

    Its cost then lies in valleys so narrow and bent that a search loses its way, and that the
    curvature says nothing about the uncertainty, even where the readings are matched.
    """
    if study.rig.jagged:  # An impact that slips by a step would pass for it.
        return False
    model, values = study.rig.model, solution.estimate.values
    simulator = study.simulator
    if not study.starts.complete:
        simulator = Simulator(study.rig, [Signal("", "qpos", index) for index in range(model.nq)])
    positions = [index for index, signal in enumerate(simulator.outputs) if signal.array == "qpos"]
    for stretch in solution.stretches:
        nudged = replace(stretch, qpos=stretch.qpos.copy())
        # Each joint by another amount, which no symmetry of the rig cancels.
        mujoco.mj_integratePos(model, nudged.qpos, np.cos(np.arange(model.nv)), _NUDGE)
        change = simulator.predict(values, nudged) - simulator.predict(values, stretch)
        if (rms(change[:, positions, 0]) > _CHAOTIC_GROWTH * _NUDGE).any():
            return True
    return False


def in_windows(study: MjcfProblem, start: Estimate) -> Solution | None:
    """Multiple shooting: fit short windows, each with its own start, if any has enough readings."""
    pieces = [window for run in study.runs for window in windows(study, run)]
    pieces = pieces[:: len(pieces) * 2 * study.rig.model.nv // _MOST_STARTS + 1]
    if not pieces:
        return None
    return replace(descend(study, pieces, carried(study, pieces, start)), windowed=True)


def by_windows(study: MjcfProblem, whole: Solution, progress: Progress) -> Solution:
    """Go over to windows if the rig is unstable or chaotic, or let them lead to a better fit."""
    if whole.windowed or not (study.objective.aligned and study.starts.complete):
        return whole
    if _error_share(study, whole) < _DIVERGED_SHARE and not is_chaotic(study, whole):
        return whole
    progress("Fitting short windows, because whole runs diverge")
    if (fitted := in_windows(study, Estimate.guess(study.space([])))) is None:
        return whole
    start = Solution(whole.stretches, carried(study, whole.stretches, fitted.estimate))
    # Bounces magnify errors too, but windows that start amid them fit worse than a whole run.
    if study.misfit(fitted.stretches, fitted.estimate) < MISSING and is_chaotic(study, start):
        return fitted
    whole = better(study, whole, descend(study, start.stretches, start.estimate))
    diverged = _error_share(study, whole) > max(_DIVERGED_SHARE, 10 * _error_share(study, fitted))
    return fitted if diverged else whole
