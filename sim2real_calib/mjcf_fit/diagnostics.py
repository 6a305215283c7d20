"""How far to trust a rig's fit: what its model lacks, its intervals, and the findings."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from pathlib import Path

import mujoco
import numpy as np

from sim2real_calib.arrays import Floats, rms
from sim2real_calib.errors import InputError
from sim2real_calib.estimation.optimiser import Estimate, Problem, Progress
from sim2real_calib.estimation.parameters import Parameter, Values
from sim2real_calib.estimation.posterior import SIGMAS_95, Interval, Posterior, within_prior
from sim2real_calib.manifest import Finding, FittedField
from sim2real_calib.mjcf_fit.fields import find_fields, names
from sim2real_calib.mjcf_fit.model import UNKNOWNS, Binding, Rig
from sim2real_calib.mjcf_fit.objective import OBJECTIVE
from sim2real_calib.mjcf_fit.problem import MjcfProblem
from sim2real_calib.mjcf_fit.signals import Experiment, Segments, Signal, gap_rows
from sim2real_calib.mjcf_fit.simulator import Simulator
from sim2real_calib.mjcf_fit.solver import Solution, descend, within_steps


@dataclass(frozen=True)
class DiagnosticsConfig:
    """Tuned on the three example rigs."""

    # Terms that models usually lack. Each has what is added at first and at most: seconds, or for a
    # joint multiples of its inertia.
    usual_terms: tuple[tuple[str, float, float], ...] = (
        ("actuator/*/delay", 0.005, 0.2),
        ("joint/*/damping", 0.05, 100.0),
        ("joint/*/frictionloss", 0.05, 100.0),
        ("joint/*/armature", 0.02, 3.0),
    )
    term_steps: int = 10_000  # They are fitted on this many simulation steps,
    term_misfit_ratio: float = 0.7  # and must lower the misfit to this share.
    term_gain_share: float = 0.3  # One is named if it gains this share of what the best does.
    blocks: int = 100  # The posterior has at least this many blocks in the longest segment,
    longest_block_s: float = 0.1  # of at most this length.
    poor_of_value: float = 0.5  # An interval is poor if it is wider than this share of its value,
    poor_of_range: float = 0.02  # and than this share of its range.
    bound_reaches: float = 3.0  # A value is at a bound within this many half-widths,
    bound_of_range: float = 0.02  # and this share of its range,
    bound_of_value: float = 0.2  # and this share of the bound itself.
    driven_ratio: float = 5.0  # Only data bring a value this many times nearer to a bound.
    inert_change: float = 1e-4  # A parameter that changes less, in units of the noise, is inert.
    weak_ratio: float = 10.0  # Motion under this many times the noise is weak.
    watched_steps: int = 50_000  # Forces and energy are watched for this many steps.
    saturated_share: float = 0.15  # Of the time, at an actuator's force limit.
    gained_share: float = 0.1  # Of the energy that flows, the most that may come from nowhere.


DIAGNOSTICS = DiagnosticsConfig()


@dataclass(frozen=True)
class MissingTerm:
    """What a fit found that also had the terms which models usually lack.

    Attributes:
        fields: The paths that it needed, each with their mean value and unit.
        values: Where it put the user's own parameters.
        explains: It left nothing but noise.
    """

    fields: Mapping[str, tuple[float, str]]
    values: Values
    explains: bool


def find_missing_term(solution: Solution, progress: Progress) -> MissingTerm | None:
    """Fit again with the usual terms added, if a misfit is left. Return None unless they help."""
    problem, rig = solution.problem, solution.problem.rig
    if not problem.objective.aligned or solution.misfit < OBJECTIVE.significant_misfit:
        return None
    progress("Looking for a mechanism that the model lacks")
    if not (added := [*_usual_terms(rig)]):
        return None
    try:
        richer_rig = replace(rig, bindings=[*rig.bindings, *added])
        richer = MjcfProblem.of(richer_rig, problem.outputs, problem.runs, problem.objective)
    except InputError:  # The compiler overrides one of them.
        return None
    parts = within_steps(solution.segments, DIAGNOSTICS.term_steps)
    start = np.insert(solution.estimate.point, [len(rig.bindings)] * len(added), 0)
    found = descend(richer, parts, start)
    if not found.misfit < DIAGNOSTICS.term_misfit_ratio * problem.misfit(parts, solution.estimate):
        return None

    # Each term is judged by the cost of taking it away again.
    values = found.estimate.values
    without = repeated(values, len(added) + 1)
    for row, term in enumerate(added):
        without[term.parameter.name][row] = 0
    costs = richer.least_squares(parts).costs(without, noise=1).sum(axis=0)
    gains, needed = costs[:-1] - costs[-1], {}
    for term in compress(added, gains >= DIAGNOSTICS.term_gain_share * gains.max()):
        mean = np.mean(term.offsets) + np.mean(term.gains) * values[term.parameter.name].item()
        needed[term.parameter.name] = mean, term.fields[0].unit
    return MissingTerm(needed, values, explains=found.misfit < OBJECTIVE.significant_misfit)


def repeated(values: Values, count: int) -> Values:
    """Return this many copies of one candidate."""
    return {name: np.tile(value, (count, 1)) for name, value in values.items()}


def posterior_of(solution: Solution, wrong: bool, chaotic: bool) -> Posterior:
    """Return the posterior of the rig's parameters, with the runs' starts marginalised out.

    If the model is ``wrong`` or ``chaotic``, or the residuals are not readings, no error is trusted
    to average out: the parameters may have absorbed as much of it as is left. If it is both, the
    curvature means nothing, and the posterior keeps the prior's width.
    """
    problem, estimate, point = solution.problem, solution.estimate, solution.rig_point
    size, identity = len(point), np.eye(len(point))
    if wrong and chaotic:
        return Posterior(problem.rig.space, point, identity, 0 * identity, misfit=1)
    least_squares = problem.least_squares(solution.segments)
    longest = max((segment.motion for segment in solution.segments), key=lambda m: m.duration_s)
    block_share = min(1 / DIAGNOSTICS.blocks, DIAGNOSTICS.longest_block_s / longest.duration_s)
    by_reading = problem.objective.aligned and not problem.objective.features
    block_rows = len(longest.time_s) * block_share if by_reading else 1
    covariance = Posterior.about(estimate, least_squares, block_rows).covariance
    if wrong or chaotic or not by_reading:
        covariance = within_prior(covariance + _absorbed(least_squares, estimate), 1e-14)
    marginal = covariance[:size, :size]
    information = np.linalg.inv(marginal) - identity
    return Posterior(problem.rig.space, point, marginal, information, misfit=1)


def describe(
    solution: Solution, posterior: Posterior, missing: MissingTerm | None
) -> Iterator[tuple[str, FittedField]]:
    """Yield each parameter's value, interval and flags."""
    intervals, values = posterior.intervals(), solution.estimate.values
    for index, binding in enumerate(solution.problem.rig.bindings):
        name = binding.parameter.name
        value, interval = values[name].item(), intervals[name]
        inert = bool(interval.at_prior.item() and _is_inert(solution, binding.parameter))
        # Near a bound the search's coordinate is stretched, and an interval in it falls short.
        sigma = np.sqrt(posterior.covariance[index, index]) * binding.parameter.spread
        reach = SIGMAS_95 * sigma / binding.parameter.to_spread(value, 1)
        if missing:
            reach += abs(missing.values[name].item() - value)
        yield name, _fitted(binding, value, interval, float(reach), inert)


def of_misfit(misfit: float, missing: MissingTerm | None, diverges: bool) -> Finding:
    if diverges:
        return Finding(
            "diverges",
            "The rig magnifies the least error, so even a right model drifts from a whole run, "
            "and these values cannot be trusted. Record shorter runs. If the rig moves smoothly, "
            "a log of every joint's position lets it be fitted in short windows.",
        )
    text = (
        f"A mechanism is missing from the model: an error of {misfit:.1f} times the noise is left "
        "that is not noise. The values make up for it, so their intervals are widened."
    )
    if missing:
        tried = (f"{path} (about {x:.2g} {unit})" for path, (x, unit) in missing.fields.items())
        effect = "leaves only noise" if missing.explains else "removes much of it"
        text += f" Also fitting {' and '.join(tried)} {effect}."
    return Finding("missing_mechanism", text)


def of_gaps(runs: Sequence[Experiment], can_restart: bool) -> Iterator[Finding]:
    counts = Counter(run.name for run in runs for _ in gap_rows(run))
    if counts:
        logs = ", ".join(f"{count} in {Path(name).name}" for name, count in counts.items())
        effect = (
            "The simulation starts anew after the longest ones"
            if can_restart
            else "The simulation holds the last command through them, which can bend the values"
        )
        yield Finding(
            "gaps", f"There are gaps in which the commands are unknown: {logs}. {effect}."
        )


def of_parameters(rig: Rig, parameters: Mapping[str, FittedField]) -> Iterator[Finding]:
    named = ", ".join
    if inert := named(name for name, p in parameters.items() if p.inert):
        text = "Changes nothing in these logs, and keeps the model's value"
        yield Finding("inert", f"{text}: {inert}.")
    if poor := named(name for name, p in parameters.items() if not (p.identified or p.inert)):
        yield Finding("poorly_determined", f"Poorly determined by these logs: {poor}.")
    if bound := named(name for name, p in parameters.items() if p.at_bound):
        yield Finding("at_bound", f"At a bound, so the best value may lie beyond it: {bound}.")
    step_s = rig.model.opt.timestep
    for binding in rig.bindings:
        name, fitted = binding.parameter.name, parameters[binding.parameter.name]
        if binding.clamp_note and fitted.low < 2 * binding.parameter.low:
            yield Finding("clamped", f"{name}: {binding.clamp_note}")
        delay_s = fitted.value * binding.gains[0] if binding.is_delay else 0
        if fitted.low > binding.parameter.low and 0.1 * step_s < delay_s < 0.9 * step_s:
            text = "MuJoCo has no delay between 0 and one step, so the model has the nearer of them"
            yield Finding("rounded", f"{name}: {text}. A shorter timestep would keep it.")


def of_experiment(problem: MjcfProblem, parameters: Mapping[str, FittedField]) -> Iterator[Finding]:
    tables = [run.motion.readings for run in problem.runs]
    swings = np.concatenate([table - _means(table) for table in tables])
    ratio = float(np.nanmax(np.sqrt((_means(swings**2) / problem.noise**2 - 1).clip(min=0))))
    poor = any(not (each.identified or each.inert) for each in parameters.values())
    if poor and problem.objective.aligned and ratio < DIAGNOSTICS.weak_ratio:
        yield Finding(
            "weak_excitation",
            f"The motion is too small: its RMS is at most {ratio:.1f} times the noise, and at such "
            "an amplitude friction can hide the rest. Record a larger one.",
        )
    model = problem.rig.model
    owners = np.repeat(names(model, "actuator"), model.actuator_ctrlnum)
    for log, commands in {run.name: run.motion.commands for run in problem.runs}.items():
        if silent := [name or "(unnamed)" for name in owners[np.isnan(commands).all(axis=0)]]:
            text = f"has no commands for {', '.join(silent)}, so those idle in the starting pose"
            yield Finding("no_commands", f"{Path(log).name} {text}.")


def of_simulation(fitted: Rig, segments: Segments) -> Iterator[Finding]:
    """Watch the fitted model's actuators and energy at each step."""
    model, step_s = fitted.model, fitted.model.opt.timestep
    count = len(model.actuator_acc0)
    watched = {"energy": 2, "actuator_force": count, "actuator_velocity": count}
    signals = [Signal("", array, index) for array, size in watched.items() for index in range(size)]
    simulator, forces, energies_j = Simulator(fitted, signals), [], []
    for part in within_steps(segments, DIAGNOSTICS.watched_steps):
        steps = replace(part, motion=replace(part.motion, time_s=part.motion.steps_s(step_s)))
        table = simulator.predict({}, steps)[..., 0]
        energy_j, force, speed = np.split(table, [2, 2 + count], axis=1)
        forces.append(force)
        energies_j.append(_gained_and_flowing_j(energy_j, (force * speed).sum(axis=1) * step_s))
    yield from _saturation(fitted, np.concatenate(forces))
    # A short window may see so little flow that the integrator's own drift would stand out.
    gained_j, flowing_j = np.max(energies_j, axis=0)
    if gained_j > DIAGNOSTICS.gained_share * flowing_j + 1e-9:
        yield Finding(
            "gains_energy",
            f"The fitted model gains {gained_j:.2g} J from nowhere, as a contact does that is too "
            "stiff for the timestep. Shorten the timestep, and fit again.",
        )


def _usual_terms(rig: Rig) -> Iterator[Binding]:
    """Yield a binding that adds to each usual term, on the fields that are not fitted already."""
    model = rig.model
    fitted = {field.own_cell for binding in rig.bindings for field in binding.fields}
    of_free_joint = model.jnt_type[model.dof_jntid] == mujoco.mjtJoint.mjJNT_FREE.value
    for path, start, most in DIAGNOSTICS.usual_terms:
        on_joints = path.startswith("joint")
        fields = find_fields(rig.spec, model, path, whole=False) if on_joints or model.nu else []
        fields = [field for field in fields if field.own_cell not in fitted]
        if on_joints:
            fields = [field for field in fields if not of_free_joint[field.cells[0].index]]
        if fields:
            gains = [model.dof_M0[field.cells[0].index] if on_joints else 1.0 for field in fields]
            offsets = [field.value for field in fields]
            least = -float(np.min(np.divide(offsets, gains)))
            parameter = Parameter(path, "", start, least, most, UNKNOWNS.spread)
            yield Binding(parameter, fields, gains, offsets)


def _fitted(
    binding: Binding, value: float, interval: Interval, reach: float, inert: bool
) -> FittedField:
    least, most = binding.parameter.low, binding.parameter.high
    low = max(min(interval.low.item(), value - reach), least)
    high = min(max(interval.high.item(), value + reach), most)
    start = np.asarray(binding.parameter.median).item()
    room, first_room = min(value - least, most - value), min(start - least, most - start)
    at_prior = bool(interval.at_prior.item()) and room > first_room / DIAGNOSTICS.driven_ratio
    bound = least if value - least < most - value else most
    near = min(
        DIAGNOSTICS.bound_reaches * reach,
        DIAGNOSTICS.bound_of_range * (most - least),
        DIAGNOSTICS.bound_of_value * abs(bound) if bound else np.inf,
    )
    if at_bound := bool(room < near and not at_prior):
        low, high = min(low, bound), max(high, bound)
    if inert:
        value = binding.stock
        low, high = min(least, value), max(most, value)
    widest = max(DIAGNOSTICS.poor_of_value * abs(value), DIAGNOSTICS.poor_of_range * (most - least))
    return FittedField(
        value=value,
        low=low,
        high=high,
        unit=binding.parameter.unit,
        identified=bool(interval.identified.item() and high - low <= widest),
        at_prior=at_prior,
        at_bound=at_bound,
        inert=inert,
        fields=tuple(field.path for field in binding.fields),
    )


def _absorbed(problem: Problem, estimate: Estimate) -> Floats:
    """Return the covariance that the estimate would have if all residuals were one sample."""
    errors = np.concatenate(problem.residuals(estimate.values))
    size = float(rms(errors.ravel())) + problem.resolution / 2
    precision, _ = problem.normal_equations(estimate, size)
    identity = np.eye(len(precision))
    return np.linalg.inv((precision - identity) / np.isfinite(errors).sum() + identity)


def _is_inert(solution: Solution, parameter: Parameter) -> bool:
    """Try it across its bounds, since a limit that is not reached has no slope either."""
    trials = repeated(solution.estimate.values, 3)
    trials[parameter.name][1:, 0] = np.linspace(parameter.low, parameter.high, 100)[[1, -2]]
    least_squares = solution.problem.least_squares(solution.segments)
    changes = least_squares.each(trials, lambda _, predicted: np.ptp(predicted, axis=-1).max())
    return bool(max(changes) < DIAGNOSTICS.inert_change)


def _saturation(fitted: Rig, forces: Floats) -> Iterator[Finding]:
    model = fitted.model
    owners = np.repeat(np.arange(model.nactuator), model.actuator_outnum)
    low, high = model.actuator_forcerange[owners].T * (1 - 1e-6)
    shares = ((forces <= low) | (forces >= high)).mean(axis=0) * model.actuator_forcelimited[owners]
    if saturated := [
        f"{model.actuator(owner).name} {share:.0%}"
        for owner, share in zip(owners, shares, strict=True)
        if share > DIAGNOSTICS.saturated_share
    ]:
        yield Finding(
            "saturation",
            f"Actuators saturate at their force limit ({', '.join(saturated)} of the time), where "
            "gains have no effect and the fit rests on that limit being right. Record a smaller or "
            "slower motion, or fit forcerange too.",
        )


def _gained_and_flowing_j(energy_j: Floats, work_j: Floats) -> tuple[float, float]:
    """Return how far the energy rises by more than the actuators add, and how much of it flows."""
    balance_j = energy_j.sum(axis=1) - energy_j[0].sum() - np.cumsum(work_j)
    flowing_j = np.ptp(energy_j, axis=0).max() + np.abs(work_j).sum()
    return float(balance_j.max()), float(flowing_j)


def _means(table: Floats) -> Floats:
    return np.asarray(np.nansum(table, axis=0) / np.isfinite(table).sum(axis=0).clip(min=1))
