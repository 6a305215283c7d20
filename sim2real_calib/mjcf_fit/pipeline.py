"""The fit of a rig, from its logs to all that is published. docs/any-model.md has the steps."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial

import numpy as np

from sim2real_calib.arrays import Floats
from sim2real_calib.errors import InputError
from sim2real_calib.estimation.optimiser import Progress
from sim2real_calib.estimation.posterior import Posterior
from sim2real_calib.logs.recording import Recording
from sim2real_calib.manifest import Finding, FittedField
from sim2real_calib.mjcf_fit import diagnostics
from sim2real_calib.mjcf_fit.diagnostics import MissingTerm, find_missing_term
from sim2real_calib.mjcf_fit.model import Rig
from sim2real_calib.mjcf_fit.objective import OBJECTIVE, Objective
from sim2real_calib.mjcf_fit.prediction import Trace, trace, trace_unseen
from sim2real_calib.mjcf_fit.problem import MjcfProblem
from sim2real_calib.mjcf_fit.signals import (
    SEGMENTS,
    Experiment,
    Signal,
    outputs_of,
    runs_of,
    shows_every_position,
    signals,
    split_at_gaps,
)
from sim2real_calib.mjcf_fit.simulator import LOST, Simulator, check_steps
from sim2real_calib.mjcf_fit.solver import (
    Solution,
    by_windows,
    descend,
    in_windows,
    is_chaotic,
    most_starts,
    pilot,
    search_widely,
    starting,
    with_free_starts,
)
from sim2real_calib.model.residual import Learned, learn


@dataclass(frozen=True)
class PipelineConfig:
    """Tuned by judgement."""

    most_predictions: int = 100_000_000  # Readings times parameters, which one Jacobian holds.
    fitted_share: float = 6 / 7  # Of each run, if there are no other logs to score on.
    curve_points: int = 41  # A cost curve has this many points,
    curve_reach: float = 5.0  # out to this coordinate, which is under a hundredth from each bound.


PIPELINE = PipelineConfig()


@dataclass(frozen=True)
class RigFit:
    """All that a fit found.

    Attributes:
        solution: The estimate, and the problem and segments that it was made on.
        parameters: Each one's value and interval.
        posterior: Their joint uncertainty.
        published: The model with the values written in.
        simulator: Returns that model's, which is built once, since meshes make that slow.
        held_out: Motion that a fit had not seen when it predicted it. Empty if timing is ignored.
        validated: That motion is of other logs. Otherwise it is the end of each run.
        findings: What to know before trusting it, the gravest first.
    """

    solution: Solution
    parameters: Mapping[str, FittedField]
    posterior: Posterior
    published: Rig
    simulator: Callable[[], Simulator]
    held_out: Sequence[Trace]
    validated: bool
    findings: Sequence[Finding]

    @property
    def problem(self) -> MjcfProblem:
        return self.solution.problem

    @property
    def fitted(self) -> Sequence[Trace]:
        """The fitted motion, through the published model."""
        return [trace(self.simulator(), segment) for segment in self.solution.settled]

    def compared(self) -> dict[str, Sequence[Trace]]:
        """Return the held-out motion, or else the fitted, through the stock and fitted models."""
        shown = self.held_out or self.fitted
        stock = Simulator(replace(self.problem.rig, bindings=()), self.problem.outputs)
        return {"stock": [trace(stock, t.segment, t.start_s) for t in shown], "fitted": shown}

    def learn_residual(self) -> Learned:
        """Learn from what is left of the fitted motion, and let the held-out motion decide."""
        fitted = self.fitted
        ends_s = [np.inf if self.validated else _end_s(each.segment.run) for each in fitted]
        judges = self.held_out
        if not (self.validated or self.solution.windowed):
            judges = [replace(t, start_s=end_s) for t, end_s in zip(fitted, ends_s, strict=True)]
        return learn(
            [each.predicted(0, end_s) for each, end_s in zip(fitted, ends_s, strict=True)],
            [each.predicted(each.start_s, np.inf) for each in judges],
        )

    def cost_curves(self) -> dict[str, tuple[Floats, Floats]]:
        """Return values across each parameter's bounds, and their cost over the estimate's."""
        values, curves = self.solution.estimate.values, {}
        least_squares = self.problem.least_squares(pilot(self.problem, self.solution.segments))
        grid = np.linspace(-PIPELINE.curve_reach, PIPELINE.curve_reach, PIPELINE.curve_points)
        for name, parameter in self.problem.rig.space.parameters.items():
            trials = diagnostics.repeated(values, len(grid) + 1)
            trials[name][1:, 0] = parameter.to_value(grid)
            costs = least_squares.costs(trials, noise=1).sum(axis=0) + 1e-12
            order = trials[name][:, 0].argsort()
            curves[name] = trials[name][order, 0], costs[order] / costs[0]
        return curves


def fit_rig(
    rig: Rig,
    logs: Sequence[Recording],
    validate: Sequence[Recording],
    objective: Objective,
    seed: int,
    progress: Progress,
) -> RigFit:
    """Without logs to ``validate`` on, score on each run's end, and then fit that too."""
    outputs = outputs_of(rig.model, logs)
    _check_columns(rig, outputs, logs, validate)
    runs, others = (
        [run for log in each for run in _runs(rig, log, outputs)] for each in (logs, validate)
    )
    _check_size(rig, runs, others)
    can_restart = objective.aligned and shows_every_position(rig.model, outputs)
    gaps = [*diagnostics.of_gaps([*runs, *others], can_restart)]
    if can_restart:
        runs, others = (split_at_gaps(each, most_starts(rig.model)) for each in (runs, others))
    problem = MjcfProblem.of(rig, outputs, runs, objective)
    if objective.aligned and not others:
        solution, missing, held_out = _solve_and_score_ends(problem, seed, progress)
    else:
        (solution, missing), held_out = solve(problem, seed, progress), []
    if np.nanmax(np.abs(solution.errors)) > LOST / 2:
        raise InputError(
            "the simulation blows up wherever it was tried. "
            "Check the model's timestep, the bounds and the log's units."
        )

    progress("Estimating the uncertainty")
    wrong = objective.aligned and solution.misfit > OBJECTIVE.significant_misfit
    chaotic = objective.aligned and not solution.windowed and is_chaotic(solution)
    posterior = diagnostics.posterior_of(solution, wrong, chaotic)
    parameters = dict(diagnostics.describe(solution, posterior, missing))
    live = [binding for binding in rig.bindings if not parameters[binding.parameter.name].inert]
    published = replace(rig, bindings=live).at(solution.estimate.values)
    simulator = cache(partial(Simulator, published, outputs))
    if others:
        progress("Scoring")
        settled = MjcfProblem.of(published, outputs, runs, Objective(), simulator())
        held_out = [t for run in others for t in trace_unseen(settled, run, solution.windowed)]
    findings = [
        *([diagnostics.of_misfit(solution.misfit, missing, chaotic)] if wrong else ()),
        *gaps,
        *diagnostics.of_simulation(published, solution.settled),
        *diagnostics.of_experiment(problem, parameters),
        *diagnostics.of_parameters(rig, parameters),
    ]
    return RigFit(
        solution, parameters, posterior, published, simulator, held_out, bool(others), findings
    )


def solve(
    problem: MjcfProblem, seed: int, progress: Progress
) -> tuple[Solution, MissingTerm | None]:
    """Return the best fit and, if it leaves more than noise, what the model may lack."""
    _check_problem(problem)
    progress("Fitting")
    starts = problem.starts
    start_of = starts.at_rest if problem.objective.aligned else starts.as_modelled
    resting = [start_of(run) for run in problem.runs]
    as_modelled = all(np.array_equal(s.qpos, starts.as_modelled(s.run).qpos) for s in resting)
    remedy = _remedy_nonsmooth if problem.rig.nonsmooth else _remedy_smooth
    best, missing = remedy(descend(problem, resting), as_modelled, seed, progress)
    return best.rescaled().polished() if best.model_is_wrong else best, missing


def _remedy_nonsmooth(
    first: Solution, as_modelled: bool, seed: int, progress: Progress
) -> tuple[Solution, MissingTerm | None]:
    """With impacts, a misfit is far more often a wrong minimum than a missing term."""
    # A free start can hide a wrong contact, so one that agrees with the model is freed last.
    best = first if as_modelled else with_free_starts(first, progress)
    best = search_widely(best, seed, progress)
    if as_modelled and (freed := with_free_starts(best, progress)) is not best:
        best = search_widely(freed, seed, progress)
    best = by_windows(best, progress)
    return best, find_missing_term(best, progress)


def _remedy_smooth(
    first: Solution, as_modelled: bool, seed: int, progress: Progress
) -> tuple[Solution, MissingTerm | None]:
    """Rule out wrong starts, divergence and a missing term before the costly wide search."""
    local = by_windows(with_free_starts(first, progress), progress)
    missing = find_missing_term(local, progress)
    if (missing and missing.explains) or (best := _escaped(local, seed, progress)) is local:
        return local, missing
    if as_modelled and not (best.windowed or best.segments is first.segments or best.misfit):
        # Starts that were set free in a wrong minimum may only blur the right one.
        resting = descend(first.problem, first.segments, best.rig_point)
        resting = search_widely(resting, seed, progress)
        best = best if resting.misfit else resting
    return best, find_missing_term(best, progress)


def _escaped(local: Solution, seed: int, progress: Progress) -> Solution:
    """Search widely, and see whether the runs diverge at a better minimum."""
    if local.windowed or (found := search_widely(local, seed, progress)) is local:
        return local
    return by_windows(found, progress)


def _solve_and_score_ends(
    problem: MjcfProblem, seed: int, progress: Progress
) -> tuple[Solution, MissingTerm | None, list[Trace]]:
    """Fit the beginning of each run, predict its end, and then fit that too."""
    rig, outputs, runs = problem.rig, problem.outputs, problem.runs
    # This problem never sees the ends, so that not even their noise can shape its fit.
    heads = [run.part(0, _end_row(run)) for run in runs]
    first = MjcfProblem.of(rig, outputs, heads, problem.objective, problem.simulator)
    early, missing = solve(first, seed, progress)

    progress("Scoring on the end of each run, and then fitting that too")
    if early.windowed:
        settled = MjcfProblem.of(rig.at(early.estimate.values), outputs, heads, Objective())
        ends = [each for run in runs for each in trace_unseen(settled, run, True, _end_s(run))]
        best = in_windows(problem, early.rig_point) or replace(early, problem=problem)
    else:
        pairs = zip(early.segments, runs, strict=True)
        whole = [replace(segment, run=run, motion=run.motion) for segment, run in pairs]
        best = starting(problem, whole, early.estimate.point)
        values, simulator = best.estimate.values, problem.simulator
        ends = [
            Trace(each.settled(values), simulator.predict(values, each)[..., 0], _end_s(each.run))
            for each in whole
        ]
    if early.misfit:
        return (best.rescaled() if best.model_is_wrong else best).polished(), missing, ends

    # The ends may be where the rollouts begin to diverge, or hold another impact.
    best = best.polished()
    if not rig.nonsmooth:
        best = _escaped(by_windows(best, progress), seed, progress)
    elif not best.windowed:
        best = by_windows(search_widely(best, seed, progress), progress)
    return best, find_missing_term(best, progress), ends


def _check_columns(
    rig: Rig, outputs: Sequence[Signal], logs: Sequence[Recording], validate: Sequence[Recording]
) -> None:
    for log in (*logs, *validate):
        if not (own := outputs_of(rig.model, [log])):
            valid = [name for name, signal in signals(rig.model).items() if signal.array != "ctrl"]
            raise InputError(
                f"{log.name} has no column of a joint or a sensor, such as {', '.join(valid[:8])}"
            )
        if {*own}.isdisjoint(outputs):
            raise InputError(f"{log.name} measures nothing that the fitted logs do")


def _runs(rig: Rig, log: Recording, outputs: Sequence[Signal]) -> list[Experiment]:
    runs, fewest = runs_of(rig.model, log, outputs), SEGMENTS.fewest_readings
    if min((len(run.motion.time_s) for run in runs), default=0) < fewest:
        raise InputError(f"{log.name} has a run of fewer than {fewest} readings")
    return runs


def _check_size(rig: Rig, runs: Sequence[Experiment], others: Sequence[Experiment]) -> None:
    check_steps(rig.model, [*runs, *others])
    count = sum(run.motion.readings.size for run in runs)
    if count * len(rig.bindings) > PIPELINE.most_predictions:
        raise InputError(
            f"{count:,} readings times {len(rig.bindings)} parameters is over the limit of "
            f"{PIPELINE.most_predictions:,}. Use fewer of either."
        )


def _check_problem(problem: MjcfProblem) -> None:
    for signal, noise in zip(problem.outputs, problem.noise, strict=True):
        if np.isinf(noise):
            raise InputError(f"the column {signal.name} has too few values to fit. Remove it.")
    # A loss that these readings do not allow is refused as it is posed.
    problem.least_squares([problem.starts.as_modelled(run) for run in problem.runs])


def _end_row(run: Experiment) -> int:
    """Return the first row that is held out, if there are no other logs to score on."""
    return int(PIPELINE.fitted_share * len(run.motion.time_s))


def _end_s(run: Experiment) -> float:
    return float(run.motion.time_s[_end_row(run)])
