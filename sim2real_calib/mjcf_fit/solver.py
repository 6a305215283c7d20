"""Searches for a rig's parameters: locally over growing horizons, and by three remedies.

The remedies are to fit each run's initial state, to shoot from many short windows where whole runs
diverge, and to search the whole of the bounds where the local search ends in the wrong minimum.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from typing import Self

import mujoco
import numpy as np
from numpy.typing import ArrayLike

from sim2real_calib.arrays import Floats, rms
from sim2real_calib.estimation.optimiser import ENSEMBLE, Estimate, Problem, Progress, gauss_newton
from sim2real_calib.estimation.search import cma_search
from sim2real_calib.mjcf_fit.objective import OBJECTIVE
from sim2real_calib.mjcf_fit.problem import MjcfProblem
from sim2real_calib.mjcf_fit.signals import Experiment, Segments, ShootingSegment, Signal
from sim2real_calib.mjcf_fit.simulator import Simulator


@dataclass(frozen=True)
class SolverConfig:
    """Tuned on the three example rigs. Points are in the prior's standard deviations."""

    iterations: int = 25  # The most that one Gauss-Newton search takes,
    short_iterations: int = 4  # or a short one,
    warm_start_iterations: int = 3  # or the warm start on a quarter of the data.
    rough_samples: int = 100  # The errors of a wrong model count as this many samples.
    first_horizon_s: float = 0.25  # The first horizon is this long,
    first_horizon_readings: int = 24  # and has this many readings.
    hopeless_misfit: float = 5.0  # A fit with more is not refined to the last digit.
    jumps: int = 2  # How often a search jumps past a kink,
    jump_promise: float = 2.0  # if the slopes promise this many negligible gains.
    pilot_steps: int = 10_000  # Trials simulate no more than this.
    better_ratio: float = 0.95  # A remedy must lower the cost to this share.
    # The wide search.
    rounds: int = 3
    nonsmooth_rounds: int = 6
    round_steps: int = 600_000  # One round simulates at most this many steps,
    round_evaluations: int = 800  # of at most this many candidates.
    wide_sigma: float = 0.5
    wide_reach: float = 4.5  # Starts reach this coordinate, a hundredth from each bound,
    wide_limit: float = 6.0  # but no point beyond this.
    near_misfit: float = 3.0  # Under this, a nonsmooth cost is searched near the estimate,
    near_sigma: float = 0.05  # with this spread,
    near_starts: int = 8  # from this many starts.
    prior_weight: float = 0.1
    # Initial states and windows.
    start_rows: int = 5  # The error of a start may show in this many readings,
    start_variance: float = 2.0  # and with this mean square, in units of the noise.
    noisy_start_ratio: float = 1.01  # Noisy starts are fitted, unless the cost rises above this.
    most_state_dimensions: int = 160  # The most that all free starts have together.
    window_s: float = 0.5
    diverged_share: float = 0.2  # Runs diverge if their error is this share of their motion,
    diverged_ratio: float = 10.0  # and this many times that of the windows.
    chaos_nudge: float = 1e-7  # A rig is chaotic if this error of its start
    chaos_growth: float = 100.0  # grows this many times.


SOLVER = SolverConfig()


@dataclass(frozen=True)
class Solution:
    """An estimate, with the problem and the segments on which it was made."""

    problem: MjcfProblem
    segments: Segments
    estimate: Estimate
    windowed: bool = False

    @cached_property
    def misfit(self) -> float:
        return self.problem.misfit(self.segments, self.estimate)

    @property
    def cost(self) -> float:
        return self.problem.least_squares(self.segments).cost(self.estimate)

    @property
    def errors(self) -> Floats:
        return np.concatenate(self.problem.errors(self.segments, self.estimate.values))

    @property
    def model_is_wrong(self) -> bool:
        """Whether readings that are compared as they are show that the model lacks something."""
        return self.problem.objective.plain and self.misfit > OBJECTIVE.significant_misfit

    @property
    def rig_point(self) -> Floats:
        """The estimate's point without the segments' starts."""
        return self.estimate.point[: len(self.problem.rig.bindings)]

    @property
    def settled(self) -> list[ShootingSegment]:
        """The segments with their fitted starts written in."""
        return [segment.settled(self.estimate.values) for segment in self.segments]

    def refined(self, samples: float = 0, iterations: int = SOLVER.iterations) -> Self:
        least_squares = self.problem.least_squares(self.segments, samples * len(self.segments))
        return replace(self, estimate=gauss_newton(least_squares, self.estimate, iterations))

    def polished(self) -> Self:
        """Refine a solution that is already near, but only roughly if the model is wrong."""
        return self.refined(SOLVER.rough_samples if self.model_is_wrong else 0)

    def rescaled(self) -> Self:
        """Keep the cleanest sensor from deciding how a wrong model's error is shared out."""
        return replace(self, problem=self.problem.scaled_by(self.errors))


def starting(problem: MjcfProblem, segments: Segments, point: ArrayLike = ()) -> Solution:
    return Solution(problem, segments, problem.guess(segments, point))


def descend(problem: MjcfProblem, segments: Segments, point: ArrayLike = ()) -> Solution:
    """Fit ever longer beginnings of the segments, and then all of them.

    Each is matched before errors of phase or a later contact give the next one false minima, and
    most iterations are spent on short rollouts.
    """
    estimate = start = problem.guess(segments, point)
    shorter, stuck = [*horizons(segments)] if problem.objective.aligned else [], False
    for parts in shorter:
        if problem.misfit(parts, estimate):
            estimate = _match(problem, parts, estimate, look_wide=not stuck)
            stuck = stuck or problem.misfit(parts, estimate) > 0
        if parts in shorter[-2:-1] and not (stuck or problem.rig.nonsmooth):
            # Warm-start on a quarter of the data, which is cheap, and skip the half.
            quarter = problem.least_squares(parts, plain=True)
            matched = problem.guess(parts, estimate.point)
            estimate = gauss_newton(quarter, matched, SOLVER.warm_start_iterations)
            break
    if stuck and problem.objective.plain:
        rough = Solution(problem, segments, estimate).refined(SOLVER.rough_samples)
        if rough.misfit > SOLVER.hopeless_misfit:
            return rough
        estimate = rough.estimate
    # The horizons compared plain readings, which may have flaws that a user's features ignore.
    origins = [estimate, start] if problem.objective.features and shorter else [estimate]
    whole = problem.least_squares(segments)
    ends = [_refine_past_kinks(whole, origin) for origin in origins]
    return Solution(problem, segments, min(ends, key=whole.cost))


def with_free_starts(best: Solution, progress: Progress) -> Solution:
    """Fit each run's initial state too, if a misfit is left or its first readings' noise lasts."""
    problem, starts = best.problem, best.problem.starts
    if not problem.objective.aligned:
        return best
    noisy = any(_start_matters(problem, segment, best.estimate) for segment in best.segments)
    if not (noisy or best.misfit):
        return best
    progress("Fitting the state in which each run starts")
    most = most_starts(problem.rig.model)
    segments = [
        starts.in_motion(run, run.motion) if index < most else starts.at_rest(run)
        for index, run in enumerate(problem.runs)
    ]
    freed = descend(problem, pilot(problem, segments), best.rig_point)
    if freed.segments != segments:  # Whole runs are too long to roll out for each start's slopes.
        settled = [segment.settled(freed.estimate.values) for segment in segments]
        freed = starting(problem, settled, best.rig_point).polished()
    return _better(best, freed, SOLVER.noisy_start_ratio if noisy else SOLVER.better_ratio)


def by_windows(whole: Solution, progress: Progress) -> Solution:
    """Go over to windows if the rig is unstable or chaotic, or let them lead to a better fit."""
    problem = whole.problem
    if whole.windowed or not (problem.objective.aligned and problem.starts.complete):
        return whole
    if _error_share(whole) < SOLVER.diverged_share and not is_chaotic(whole):
        return whole
    progress("Fitting short windows, because whole runs diverge")
    if (windowed := in_windows(problem)) is None:
        return whole
    # Bounces magnify errors too, but windows that start amid them fit worse than a whole run.
    matched = windowed.misfit < OBJECTIVE.significant_misfit
    if matched and is_chaotic(starting(problem, whole.segments, windowed.rig_point)):
        return windowed
    whole = _better(whole, descend(problem, whole.segments, windowed.rig_point))
    tolerated = max(SOLVER.diverged_share, SOLVER.diverged_ratio * _error_share(windowed))
    return windowed if _error_share(whole) > tolerated else whole


def in_windows(problem: MjcfProblem, rig_point: ArrayLike = ()) -> Solution | None:
    """Multiple shooting: fit short windows, each with its own start, if any has enough readings."""
    every = [window for run in problem.runs for window in windows(problem, run)]
    some = every[:: len(every) * 2 * problem.rig.model.nv // SOLVER.most_state_dimensions + 1]
    return replace(descend(problem, some, rig_point), windowed=True) if some else None


def search_widely(best: Solution, seed: int, progress: Progress) -> Solution:
    """Search until a round adds nothing. With impacts, search first where the misfit begins."""
    problem, nonsmooth = best.problem, best.problem.rig.nonsmooth
    random, affordable = np.random.default_rng(seed), pilot(problem, best.segments)
    enough = 1e-9 if nonsmooth else OBJECTIVE.significant_misfit
    rounds, count = _rounds(problem, affordable, best.estimate), 0
    while best.misfit >= enough and (parts := next(rounds, None)):
        count += 1
        progress(f"Searching widely, round {count}")
        near = nonsmooth and best.misfit < SOLVER.near_misfit
        evolved = _evolved(problem, affordable if near else parts, best.estimate, near, random)
        found = _extended(Solution(problem, affordable, evolved))
        rival = starting(problem, affordable, best.estimate.point)
        ratio = found.cost / (rival.refined(iterations=SOLVER.short_iterations).cost + 1e-12)
        if ratio < (1 if near else SOLVER.better_ratio):
            best = _better(best, _extended(replace(found, segments=best.segments)))
        elif not nonsmooth and (problem.objective.aligned or ratio < 1 / SOLVER.better_ratio):
            break
    return best


def is_chaotic(solution: Solution) -> bool:
    """Tell whether a rollout greatly magnifies a small error of its start.

    Its cost then lies in valleys so narrow and bent that a search loses its way, and that the
    curvature says nothing about the uncertainty, even where the readings are matched.
    """
    rig, simulator = solution.problem.rig, solution.problem.simulator
    if rig.nonsmooth:  # An impact that slips by a step would pass for chaos.
        return False
    model, values = rig.model, solution.estimate.values
    if not solution.problem.starts.complete:
        simulator = Simulator(rig, [Signal("", "qpos", index) for index in range(model.nq)])
    positions = [index for index, signal in enumerate(simulator.outputs) if signal.array == "qpos"]
    for segment in solution.segments:
        nudged = replace(segment, qpos=segment.qpos.copy())
        # Each joint moves by another amount, which no symmetry of the rig cancels.
        mujoco.mj_integratePos(model, nudged.qpos, np.cos(np.arange(model.nv)), SOLVER.chaos_nudge)
        change = simulator.predict(values, nudged) - simulator.predict(values, segment)
        if (rms(change[:, positions, 0]) > SOLVER.chaos_growth * SOLVER.chaos_nudge).any():
            return True
    return False


def horizons(segments: Segments) -> Iterator[Segments]:
    """Yield beginnings that double in length, up to half of the longest segment."""
    longest = max((segment.motion for segment in segments), key=lambda each: each.duration_s)
    readings_s = longest.duration_s * SOLVER.first_horizon_readings / len(longest.time_s)
    first_s = max(SOLVER.first_horizon_s, readings_s)
    for halvings in range(int(np.log2(longest.duration_s / first_s)), 0, -1):
        yield _beginnings(segments, longest.duration_s / 2**halvings)


def within_steps(segments: Segments, steps: int) -> Segments:
    """Return beginnings of the segments that take this many simulation steps together."""
    return _beginnings(segments, steps * segments[0].model.opt.timestep / len(segments))


def pilot(problem: MjcfProblem, segments: Segments) -> Segments:
    """Return as much of the segments as trials can afford."""
    return within_steps(segments, SOLVER.pilot_steps) if problem.objective.plain else segments


def windows(problem: MjcfProblem, run: Experiment, start_s: float = 0) -> Segments:
    edges_s = np.arange(start_s, run.motion.time_s[-1], SOLVER.window_s)
    pieces = (run.motion.between(edge_s, edge_s + SOLVER.window_s) for edge_s in edges_s)
    return [problem.starts.in_motion(run, piece) for piece in pieces if len(piece.time_s) > 3]


def most_starts(model: mujoco.MjModel) -> int:
    """Return how many segments can have their starts fitted together."""
    return int(SOLVER.most_state_dimensions // (2 * max(model.nv, 1)))


def _beginnings(segments: Segments, length_s: float) -> Segments:
    return [segment.until(segment.motion.time_s[0] + length_s) for segment in segments]


def _better(old: Solution, new: Solution, ratio: float = SOLVER.better_ratio) -> Solution:
    return new if not new.misfit or new.cost < ratio * old.cost else old


def _match(problem: MjcfProblem, parts: Segments, start: Estimate, look_wide: bool) -> Estimate:
    """Refine only until what is left looks like noise."""
    rough = problem.least_squares(parts, SOLVER.rough_samples, plain=True)
    near = gauss_newton(rough, start, SOLVER.iterations, lambda e: not problem.misfit(parts, e))
    if not (look_wide and problem.misfit(parts, near)):
        return near
    # Wide probes see past a kink, as where a contact lasts a step longer.
    wide = replace(rough, jacobian=ENSEMBLE)
    far = gauss_newton(wide, problem.guess(parts, near.point), SOLVER.short_iterations)
    return min(near, gauss_newton(rough, far, SOLVER.iterations), key=rough.cost)


def _refine_past_kinks(problem: Problem, start: Estimate) -> Estimate:
    """Refine. If that ends at a kink, with slopes that still promise a gain, jump past it."""
    best = trial = gauss_newton(problem, start, SOLVER.iterations)
    for _ in range(SOLVER.jumps):
        noise = problem.noise(trial.values)
        precision, gradient = problem.normal_equations(trial, noise)
        step = -np.linalg.solve(precision, gradient)
        cost = problem.cost(best, noise, with_prior=True)
        if -gradient @ step < SOLVER.jump_promise * problem.jacobian.min_gain * cost:
            break
        beyond = Estimate.guess(best.space, trial.point + step / max(np.abs(step).max(), 1))
        trial = gauss_newton(problem, beyond, SOLVER.iterations)
        if problem.cost(trial, noise, with_prior=True) < cost:
            best = trial
    return best


def _start_matters(problem: MjcfProblem, segment: ShootingSegment, estimate: Estimate) -> bool:
    """Tell whether the noise of a start that was read would outlast the first few readings."""
    modelled = problem.starts.as_modelled(segment.run).state
    shifted, count = replace(segment, qpos=segment.qpos.copy(), qvel=segment.qvel.copy()), 0
    for signal, noise in zip(problem.outputs, problem.noise, strict=True):
        state = shifted.state.get(signal.array)
        if state is not None and state[signal.index] != modelled[signal.array][signal.index]:
            state[signal.index] += noise
            count += 1
    if not count:
        return False
    before, after = problem.errors([segment, shifted], estimate.values)
    lasting = np.nansum(((after - before) / problem.noise) ** 2) > SOLVER.start_rows * count
    first_variance = np.nanmean((before[: SOLVER.start_rows] / problem.noise) ** 2)
    return bool(lasting or first_variance > SOLVER.start_variance)


def _error_share(solution: Solution) -> float:
    """Return the errors that are not noise, as a share of how much the outputs vary."""
    noise = solution.problem.noise
    readings = np.concatenate([run.motion.readings for run in solution.problem.runs])
    excess = np.nansum((rms(solution.errors) / noise) ** 2 - 1)
    return float(np.sqrt(max(excess, 0) / (np.nansum(np.nanvar(readings, 0) / noise**2) + 1)))


def _rounds(problem: MjcfProblem, segments: Segments, estimate: Estimate) -> Iterator[Segments]:
    """Yield what each round of the wide search is judged on."""
    if problem.objective.plain and problem.rig.nonsmooth:
        yield from islice((p for p in horizons(segments) if problem.misfit(p, estimate)), 2)
    yield from [segments] * (SOLVER.nonsmooth_rounds if problem.rig.nonsmooth else SOLVER.rounds)


def _evolved(
    problem: MjcfProblem, parts: Segments, best: Estimate, near: bool, random: np.random.Generator
) -> Estimate:
    """Run CMA-ES on the rig's parameters, ``near`` the best estimate or else within the bounds."""
    least_squares, size = problem.least_squares(parts), len(problem.rig.bindings)

    def with_starts(points: Floats) -> Floats:
        return np.hstack([points, np.tile(near * best.point[size:], (len(points), 1))])

    def cost(points: Floats) -> Floats:
        costs = least_squares.costs(best.space.values(with_starts(points)), noise=1).sum(axis=0)
        prior = SOLVER.prior_weight * (points**2).sum(axis=1)
        return np.asarray(SOLVER.rough_samples * np.log(costs + 1e-12) + prior)

    steps = sum(part.motion.duration_s for part in parts) / problem.simulator.step_s
    budget = min(SOLVER.round_evaluations, int(SOLVER.round_steps / steps))
    half = max(budget // 2, SOLVER.near_starts)
    if near:
        shifts = SOLVER.near_sigma * random.standard_normal((SOLVER.near_starts, size))
        found = cma_search(cost, best.point[:size] + shifts, SOLVER.near_sigma, 2 * half, random)
    else:
        coordinates = random.uniform(-SOLVER.wide_reach, SOLVER.wide_reach, (half, size))
        starts = problem.rig.space.standardised(coordinates)
        starts = starts.clip(-SOLVER.wide_limit, SOLVER.wide_limit)
        found = cma_search(cost, starts, SOLVER.wide_sigma, half, random)
    return Estimate.guess(best.space, with_starts(found[None])[0])


def _extended(found: Solution) -> Solution:
    """Refine directly and, if a misfit is left, over growing horizons too."""
    direct = found.refined()
    if not (found.problem.objective.aligned and direct.misfit):
        return direct
    by_horizons = descend(found.problem, found.segments, found.estimate.point)
    return min(direct, by_horizons, key=lambda solution: solution.cost)
