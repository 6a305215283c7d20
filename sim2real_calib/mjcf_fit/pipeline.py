"""The fit of a rig, from its logs to all that is published. docs/any-model.md has the steps."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from sim2real_calib.arrays import Floats, rms
from sim2real_calib.errors import InputError
from sim2real_calib.estimation.optimiser import Estimate, Progress
from sim2real_calib.estimation.posterior import Posterior
from sim2real_calib.logs.recording import Recording
from sim2real_calib.mjcf_fit import diagnostics
from sim2real_calib.mjcf_fit.diagnostics import (
    Finding,
    Fitted,
    MissingTerm,
    describe,
    no_posterior,
    posterior_of,
    suspect,
)
from sim2real_calib.mjcf_fit.model import Rig
from sim2real_calib.mjcf_fit.objective import MISSING, Objective
from sim2real_calib.mjcf_fit.prediction import Trace, trace, trace_unseen
from sim2real_calib.mjcf_fit.problem import MjcfProblem
from sim2real_calib.mjcf_fit.signals import (
    FEWEST_READINGS,
    Run,
    ShootingSegment,
    Signal,
    outputs_of,
    runs_of,
    shows_every_position,
    signals,
    split_at_gaps,
)
from sim2real_calib.mjcf_fit.simulator import LOST, check_steps
from sim2real_calib.mjcf_fit.solver import (
    Solution,
    by_windows,
    carried,
    descend,
    in_windows,
    is_chaotic,
    most_starts,
    pilot,
    polish,
    search,
    with_free_starts,
)
from sim2real_calib.model.residual import Learned, learn

# Finds a rig's parameters. Each remedy is tried only while more than noise is left.


def solve(study: MjcfProblem, seed: int, progress: Progress) -> tuple[Solution, MissingTerm | None]:
    """Return the best fit and, if it leaves more than noise, what the model may lack."""
    aligned, starts = study.objective.aligned, study.starts
    resting = [(starts.at_rest if aligned else starts.as_modelled)(run) for run in study.runs]
    best = descend(study, resting, Estimate.guess(study.space(resting)))
    modelled = all(np.array_equal(s.qpos, starts.as_modelled(s.run).qpos) for s in resting)
    # A start that is free can hide a wrong contact, so there a modelled one is doubted last.
    if not (modelled and study.rig.jagged):
        best = with_free_starts(study, best, progress)
    # Rollouts that diverge leave an error with any model, so that is ruled out first.
    if not study.rig.jagged:
        best = by_windows(study, best, progress)
    # With impacts, a misfit is far more often a wrong minimum than a missing mechanism.
    suspicion, local = None if study.rig.jagged else find_suspect(study, best, progress), best
    if not (suspicion and suspicion.explains):
        best = _remedied(study, best, modelled, seed, progress)
        if modelled and best is not local and not study.rig.jagged:
            best = _without_needless_starts(study, best, resting, seed, progress)
        if best is not local or study.rig.jagged:
            suspicion = find_suspect(study, best, progress)
    return polish(study, best) if _rescale(study, best) else best, suspicion


def continued(study: MjcfProblem, heads: Solution) -> Solution:
    """Return a solution for the runs' beginnings as it stands on the study's whole runs."""
    if heads.windowed:
        return heads
    stretches = [
        replace(stretch, run=run, motion=run.motion)
        for stretch, run in zip(heads.stretches, study.runs, strict=True)
    ]
    return Solution(stretches, Estimate.guess(study.space(stretches), heads.estimate.point))


def finish(
    study: MjcfProblem, start: Solution, explained: bool, seed: int, progress: Progress
) -> Solution:
    """Go on to the whole runs, from a fit of their beginnings that may have ``explained`` those."""
    if start.windowed:
        start = in_windows(study, start.estimate) or start
    if not explained:
        _rescale(study, start)
    best = polish(study, start)
    if not explained:
        return best
    # The ends may be where the rollouts begin to diverge, or hold another impact.
    if not study.rig.jagged:
        best = by_windows(study, best, progress)
    return _remedied(study, best, False, seed, progress)


def _rescale(study: MjcfProblem, best: Solution) -> bool:
    """If the model is wrong, keep the cleanest sensor from deciding how its error is shared out."""
    if wrong := study.objective.plain and study.misfit(best.stretches, best.estimate) > MISSING:
        errors = np.concatenate(study.errors(best.stretches, best.estimate.values))
        study.scales = np.fmax(rms(errors), study.noise)
    return wrong


def _remedied(
    study: MjcfProblem, best: Solution, modelled: bool, seed: int, progress: Progress
) -> Solution:
    if best.windowed:
        return best
    if not study.rig.jagged:
        found = search(study, best, seed, progress)
        return best if found is best else by_windows(study, found, progress)
    best = search(study, best, seed, progress)
    if modelled and (freed := with_free_starts(study, best, progress)) is not best:
        best = search(study, freed, seed, progress)
    return by_windows(study, best, progress)


def _without_needless_starts(
    study: MjcfProblem,
    best: Solution,
    resting: Sequence[ShootingSegment],
    seed: int,
    progress: Progress,
) -> Solution:
    """Starts that were set free in a wrong minimum may only blur the right one."""
    if best.windowed or best.stretches is resting or study.misfit(best.stretches, best.estimate):
        return best
    again = descend(study, resting, carried(study, resting, best.estimate))
    again = search(study, again, seed, progress)
    return best if study.misfit(resting, again.estimate) else again


def find_suspect(study: MjcfProblem, best: Solution, progress: Progress) -> MissingTerm | None:
    if not study.objective.aligned or study.misfit(best.stretches, best.estimate) < MISSING:
        return None
    progress("Looking for a mechanism that the model lacks")
    return suspect(study, best)


_MAX_PREDICTIONS = 100_000_000
_FITTED_SHARE = 6 / 7
_CURVE_POINTS = 41


@dataclass(frozen=True)
class RigFit:
    """All that a fit found.

    Attributes:
        study: The model, the outputs and the objective.
        solution: The estimate, and the stretches that it was made on.
        parameters: Each one's value and interval.
        posterior: Their joint uncertainty.
        published: The model with the values written in.
        held_out: Motion that a fit had not seen when it predicted it. Empty if timing is ignored.
        validated: That motion is of other logs. Otherwise it is the end of each run.
        findings: What to know before trusting it, the gravest first.
    """

    study: MjcfProblem
    solution: Solution
    parameters: Mapping[str, Fitted]
    posterior: Posterior
    published: Rig
    held_out: Sequence[Trace]
    validated: bool
    findings: Sequence[Finding]

    def compared(self) -> dict[str, Sequence[Trace]]:
        """Return the held-out motion, or else the fitted, through the stock and fitted models."""
        outputs = self.study.outputs
        fitted = self.held_out or trace(self.published, outputs, self.solution.settled)
        stock = trace(self.study.rig, outputs, [each.stretch for each in fitted])
        stock = [replace(s, start_s=f.start_s) for s, f in zip(stock, fitted, strict=True)]
        return {"stock": stock, "fitted": fitted}

    def learn_residual(self) -> Learned:
        """Learn from what is left of the fitted motion, and let the held-out motion decide."""
        fitted = trace(self.published, self.study.outputs, self.solution.settled)
        ends_s = [np.inf if self.validated else _end_s(each.stretch.run) for each in fitted]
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
        problem = self.study.problem(pilot(self.study, self.solution.stretches))
        for name, parameter in self.study.rig.space.parameters.items():
            grid = parameter.to_value(np.linspace(-5, 5, _CURVE_POINTS))
            trials = {key: np.tile(value, (len(grid) + 1, 1)) for key, value in values.items()}
            trials[name][1:, 0] = grid
            costs = problem.costs(trials, noise=1).sum(axis=0) + 1e-12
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
    study = first = MjcfProblem(rig, outputs, runs, objective)
    if objective.aligned and not others:
        # This study never sees the ends, so that not even their noise can shape its fit.
        heads = [run.part(0, _end_row(run)) for run in runs]
        first = MjcfProblem(rig, outputs, heads, objective, study.simulator)
    _check_study(first)

    progress("Fitting")
    solution, suspicion = solve(first, seed, progress)
    held_out: list[Trace] = []
    if first is not study:
        progress("Scoring on the end of each run, and then fitting that too")
        explained = not first.misfit(solution.stretches, solution.estimate)
        solution = continued(study, solution)
        held_out = _ends(first, runs, solution)
        solution = finish(study, solution, explained, seed, progress)
        if explained:
            suspicion = find_suspect(study, solution, progress)
    errors = np.concatenate(study.errors(solution.stretches, solution.estimate.values))
    if np.nanmax(np.abs(errors)) > LOST / 2:
        raise InputError(
            "the simulation blows up wherever it was tried. "
            "Check the model's timestep, the bounds and the log's units."
        )

    progress("Estimating the uncertainty")
    misfit = study.misfit(solution.stretches, solution.estimate) if objective.aligned else 0
    wrong = misfit > MISSING
    chaotic = objective.aligned and not solution.windowed and is_chaotic(study, solution)
    if wrong and chaotic:
        posterior = no_posterior(study, solution)
    else:
        posterior = posterior_of(study, solution, wrong or chaotic)
    parameters = dict(describe(study, solution, posterior, suspicion))
    live = [binding for binding in rig.bindings if not parameters[binding.parameter.name].inert]
    published = replace(rig, bindings=live).at(solution.estimate.values)
    if others:
        progress("Scoring")
        settled = MjcfProblem(published, outputs, runs, Objective())
        held_out = [
            each for run in others for each in trace_unseen(settled, run, solution.windowed)
        ]
    findings = [
        *([diagnostics.of_misfit(misfit, suspicion, chaotic)] if wrong else ()),
        *gaps,
        *diagnostics.of_simulation(published, solution.settled),
        *diagnostics.of_experiment(study, parameters),
        *diagnostics.of_parameters(rig, parameters),
    ]
    return RigFit(
        study, solution, parameters, posterior, published, held_out, bool(others), findings
    )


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


def _runs(rig: Rig, log: Recording, outputs: Sequence[Signal]) -> list[Run]:
    runs = runs_of(rig.model, log, outputs)
    if min((len(run.motion.time_s) for run in runs), default=0) < FEWEST_READINGS:
        raise InputError(f"{log.name} has a run of fewer than {FEWEST_READINGS} readings")
    return runs


def _check_size(rig: Rig, runs: Sequence[Run], others: Sequence[Run]) -> None:
    check_steps(rig.model, [*runs, *others])
    count = sum(run.motion.readings.size for run in runs)
    if count * len(rig.bindings) > _MAX_PREDICTIONS:
        raise InputError(
            f"{count:,} readings times {len(rig.bindings)} parameters is over the limit of "
            f"{_MAX_PREDICTIONS:,}. Use fewer of either."
        )


def _check_study(study: MjcfProblem) -> None:
    for signal, noise in zip(study.outputs, study.noise, strict=True):
        if np.isinf(noise):
            raise InputError(f"the column {signal.name} has too few values to fit. Remove it.")
    # A loss that these readings do not allow is refused as it is posed.
    study.problem([study.starts.as_modelled(run) for run in study.runs])


def _end_row(run: Run) -> int:
    """Return the first row that is held out, if there are no other logs to score on."""
    return int(_FITTED_SHARE * len(run.motion.time_s))


def _end_s(run: Run) -> float:
    return float(run.motion.time_s[_end_row(run)])


def _ends(first: MjcfProblem, runs: Sequence[Run], heads: Solution) -> list[Trace]:
    """Predict the end of each run, with the values that were fitted to its beginning."""
    values = heads.estimate.values
    if heads.windowed:
        settled = MjcfProblem(first.rig.at(values), first.outputs, first.runs, Objective())
        return [each for run in runs for each in trace_unseen(settled, run, True, _end_s(run))]
    return [
        Trace(settled, first.simulator.predict(values, stretch)[..., 0], _end_s(stretch.run))
        for stretch, settled in zip(heads.stretches, heads.settled, strict=True)
    ]
