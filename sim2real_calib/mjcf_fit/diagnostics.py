"""Says why a rig's fit may be poor: the model, the experiment, or MuJoCo's own limits."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import mujoco
import numpy as np

from sim2real_calib.arrays import Floats, rms
from sim2real_calib.errors import InputError
from sim2real_calib.estimation.optimiser import Estimate, Problem
from sim2real_calib.estimation.parameters import Parameter, Values
from sim2real_calib.estimation.posterior import SIGMAS_95, Interval, Posterior
from sim2real_calib.mjcf_fit.fields import find_fields, names
from sim2real_calib.mjcf_fit.model import DELAYS, SPREAD, Binding, Rig, own_cell
from sim2real_calib.mjcf_fit.objective import MISSING
from sim2real_calib.mjcf_fit.problem import MjcfProblem
from sim2real_calib.mjcf_fit.signals import Run, ShootingSegment, Signal, gap_rows
from sim2real_calib.mjcf_fit.simulator import Simulator
from sim2real_calib.mjcf_fit.solver import Solution, beginnings, descend

# Looks for the mechanism that a model lacks, by fitting again with the usual ones set free.

_SUSPECTS = {
    "actuator/*/delay": (0.005, 0.2),
    "joint/*/damping": (0.05, 100.0),
    "joint/*/frictionloss": (0.05, 100.0),
    "joint/*/armature": (0.02, 3.0),
}
"""What is added at first and at most: seconds, or for a joint multiples of its inertia."""
_STEPS = 10_000
_HELPS = 0.7
_GUILTY_SHARE = 0.3


@dataclass(frozen=True)
class MissingTerm:
    """What a more generous fit found.

    Attributes:
        fields: The paths that it needed, each with their mean value and unit.
        values: Where it put the user's own parameters.
        explains: It left nothing but noise.
    """

    fields: Mapping[str, tuple[float, str]]
    values: Values
    explains: bool


def suspect(study: MjcfProblem, solution: Solution) -> MissingTerm | None:
    """Return None if no suspect is left to try, or if they do not clearly help."""
    rig, own = study.rig, len(study.rig.bindings)
    added = [*_bindings(rig)]
    try:
        generous = MjcfProblem(
            replace(rig, bindings=[*rig.bindings, *added]),
            study.outputs,
            study.runs,
            study.objective,
        )
    except InputError:  # The compiler overrides one of them.
        return None
    if not added:
        return None
    parts = beginnings(
        solution.stretches, _STEPS * study.simulator.step_s / len(solution.stretches)
    )
    space = generous.space(parts)
    start = np.insert(solution.estimate.point, [own] * len(added), 0)
    found = descend(generous, parts, Estimate.guess(space, start)).estimate
    before, after = study.misfit(parts, solution.estimate), generous.misfit(parts, found)
    if not after < _HELPS * before:
        return None

    # Each is judged by the cost of taking it away again.
    values, names = found.values, [binding.parameter.name for binding in added]
    without = {name: np.tile(value, (len(added) + 1, 1)) for name, value in values.items()}
    for row, name in enumerate(names):
        without[name][row] = 0
    *costs, least = generous.problem(parts).costs(without, noise=1).sum(axis=0)
    harms = np.subtract(costs, least)
    guilty = {
        name: (np.mean(b.offsets) + np.mean(b.gains) * values[name].item(), b.fields[0].unit)
        for name, b, harm in zip(names, added, harms, strict=True)
        if harm >= _GUILTY_SHARE * harms.max()
    }
    return MissingTerm(guilty, values, explains=after < MISSING)


def _bindings(rig: Rig) -> Iterator[Binding]:
    model = rig.model
    owned = {own_cell(field) for binding in rig.bindings for field in binding.fields}
    simple = model.jnt_type[model.dof_jntid] != mujoco.mjtJoint.mjJNT_FREE.value
    for path, (start, most) in _SUSPECTS.items():
        on_joints = path.startswith("joint")
        fields = [
            field
            for field in (
                find_fields(rig.spec, model, path, False) if on_joints or model.nu else ()
            )
            if own_cell(field) not in owned and (not on_joints or simple[field.cells[0].index])
        ]
        if fields:
            gains = [model.dof_M0[field.cells[0].index] if on_joints else 1.0 for field in fields]
            offsets = [field.value for field in fields]
            least = -float(np.min(np.divide(offsets, gains)))
            yield Binding(Parameter(path, "", start, least, most, SPREAD), fields, gains, offsets)


# What the data determine of a rig's parameters, and what they do not.

_BLOCKS, _LONGEST_BLOCK_S = 100, 0.1
_POOR_OF_VALUE, _POOR_OF_RANGE = 0.5, 0.02
"""An interval that is wider than both these shares determines its parameter poorly."""
_NEAR_OF_RANGE, _NEAR_OF_BOUND = 0.02, 0.2
_DRIVEN = 5.0
"""Only the data bring a value this many times nearer to a bound than it started."""
_NOTHING = 1e-4


@dataclass(frozen=True)
class Fitted:
    """One parameter, as calibration.json has it.

    Attributes:
        value: The estimate.
        low: The lower end of its 95% interval.
        high: The upper end.
        unit: That of its first field, or 1 for a scale.
        identified: The data determined it well.
        at_prior: They hardly narrowed it at all.
        at_bound: It presses against ``min`` or ``max``.
        inert: It changes nothing that was compared, so the model keeps its own value.
        fields: The paths that it sets.
    """

    value: float
    low: float
    high: float
    unit: str
    identified: bool
    at_prior: bool
    at_bound: bool
    inert: bool
    fields: tuple[str, ...]


def posterior_of(study: MjcfProblem, solution: Solution, doubted: bool) -> Posterior:
    """Return the parameters' posterior, whatever the runs' starts were.

    Where the fit is ``doubted``, as wrong or chaotic, or the residuals are not readings, no error
    is trusted to average out: the parameters may have absorbed as much of it as is left.
    """
    problem, estimate = study.problem(solution.stretches), solution.estimate
    motion = max((stretch.motion for stretch in solution.stretches), key=lambda m: m.duration_s)
    block_rows = len(motion.time_s) * min(1 / _BLOCKS, _LONGEST_BLOCK_S / motion.duration_s)
    by_reading = study.objective.aligned and not study.objective.features
    whole = Posterior.about(estimate, problem, block_rows if by_reading else 1)
    covariance, size = whole.covariance, len(study.rig.bindings)
    if doubted or not by_reading:
        variances, axes = np.linalg.eigh(covariance + _absorbed(problem, estimate))
        covariance = (axes * variances.clip(1e-14, 1)) @ axes.T
    own = covariance[:size, :size]
    information = np.linalg.inv(own) - np.eye(size)
    return Posterior(study.rig.space, estimate.point[:size], own, information, misfit=1)


def no_posterior(study: MjcfProblem, solution: Solution) -> Posterior:
    """Return the prior's own width about the estimate, for a cost whose curvature means nothing."""
    size = len(study.rig.bindings)
    point, information = solution.estimate.point[:size], np.zeros((size, size))
    return Posterior(study.rig.space, point, np.eye(size), information, misfit=1)


def describe(
    study: MjcfProblem, solution: Solution, posterior: Posterior, suspicion: MissingTerm | None
) -> Iterator[tuple[str, Fitted]]:
    intervals, values = posterior.intervals(), solution.estimate.values
    for index, binding in enumerate(study.rig.bindings):
        name = binding.parameter.name
        value, interval = values[name].item(), intervals[name]
        inert = bool(interval.at_prior.item() and _is_inert(study, solution, binding))
        # Near a bound the search's coordinate is stretched, and an interval in it falls short.
        sigma = np.sqrt(posterior.covariance[index, index]) * binding.parameter.spread
        reach = SIGMAS_95 * sigma / binding.parameter.to_spread(value, 1)
        if suspicion:
            reach += abs(suspicion.values[name].item() - value)
        yield name, _fitted(binding, value, interval, float(reach), inert)


def _fitted(
    binding: Binding, value: float, interval: Interval, reach: float, inert: bool
) -> Fitted:
    least, most = binding.parameter.low, binding.parameter.high
    low = max(min(interval.low.item(), value - reach), least)
    high = min(max(interval.high.item(), value + reach), most)
    room, at_first = (
        min(x - least, most - x) for x in (value, np.asarray(binding.parameter.median).item())
    )
    at_prior = bool(interval.at_prior.item()) and room > at_first / _DRIVEN
    bound = least if value - least < most - value else most
    near = min(3 * reach, _NEAR_OF_RANGE * (most - least), _NEAR_OF_BOUND * abs(bound) or np.inf)
    if at_bound := bool(room < near and not at_prior):
        low, high = min(low, bound), max(high, bound)
    if inert:
        value = binding.stock
        low, high = min(least, value), max(most, value)
    poor = high - low > max(_POOR_OF_VALUE * abs(value), _POOR_OF_RANGE * (most - least))
    return Fitted(
        value,
        low,
        high,
        binding.parameter.unit,
        identified=bool(interval.identified.item() and not poor),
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


def _is_inert(study: MjcfProblem, solution: Solution, binding: Binding) -> bool:
    """Try it across its bounds, since a limit that is not reached has no slope either."""
    parameter, values = binding.parameter, solution.estimate.values
    trials = {name: np.tile(value, (3, 1)) for name, value in values.items()}
    trials[parameter.name][1:, 0] = np.linspace(parameter.low, parameter.high, 100)[[1, -2]]
    spreads = study.problem(solution.stretches).each(trials, lambda _, p: np.ptp(p, axis=-1).max())
    return bool(max(spreads) < _NOTHING)


_WEAK = 10.0
_SATURATED_SHARE = 0.15
_DIAGNOSIS_STEPS = 50_000
_GAINED_SHARE = 0.1


@dataclass(frozen=True)
class Finding:
    """Something to know before trusting a fit. docs/any-model.md lists the kinds."""

    kind: str
    text: str


def of_misfit(misfit: float, suspicion: MissingTerm | None, diverges: bool) -> Finding:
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
    if suspicion:
        tried = (f"{path} (about {x:.2g} {unit})" for path, (x, unit) in suspicion.fields.items())
        effect = "leaves only noise" if suspicion.explains else "removes much of it"
        text += f" Also fitting {' and '.join(tried)} {effect}."
    return Finding("missing_mechanism", text)


def of_gaps(runs: Sequence[Run], can_restart: bool) -> Iterator[Finding]:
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


def of_parameters(rig: Rig, parameters: Mapping[str, Fitted]) -> Iterator[Finding]:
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
        if binding.note and fitted.low < 2 * binding.parameter.low:
            yield Finding("clamped", f"{name}: {binding.note}")
        delay_s = fitted.value * binding.gains[0] * (binding.fields[0].cells[0].array in DELAYS)
        if fitted.low > binding.parameter.low and 0.1 * step_s < delay_s < 0.9 * step_s:
            text = "MuJoCo has no delay between 0 and one step, so the model has the nearer of them"
            yield Finding("rounded", f"{name}: {text}. A shorter timestep would keep it.")


def of_experiment(study: MjcfProblem, parameters: Mapping[str, Fitted]) -> Iterator[Finding]:
    swings = np.concatenate(
        [run.motion.readings - _means(run.motion.readings) for run in study.runs]
    )
    ratio = float(np.nanmax(np.sqrt((_means(swings**2) / study.noise**2 - 1).clip(min=0))))
    poor = any(not (each.identified or each.inert) for each in parameters.values())
    if poor and study.objective.aligned and ratio < _WEAK:
        yield Finding(
            "weak_excitation",
            f"The motion is too small: its RMS is at most {ratio:.1f} times the noise, and at such "
            "an amplitude friction can hide the rest. Record a larger one.",
        )
    model = study.rig.model
    owners = np.repeat(names(model, "actuator"), model.actuator_ctrlnum)
    for log, commands in {run.name: run.motion.commands for run in study.runs}.items():
        if silent := [name or "(unnamed)" for name in owners[np.isnan(commands).all(axis=0)]]:
            text = f"has no commands for {', '.join(silent)}, so those idle in the starting pose"
            yield Finding("no_commands", f"{Path(log).name} {text}.")


def of_simulation(fitted: Rig, stretches: Sequence[ShootingSegment]) -> Iterator[Finding]:
    """Watch the fitted model's actuators and energy at each step."""
    model, step_s = fitted.model, fitted.model.opt.timestep
    count = len(model.actuator_acc0)
    watched = {"energy": 2, "actuator_force": count, "actuator_velocity": count}
    signals = [Signal("", array, index) for array, size in watched.items() for index in range(size)]
    simulator, forces, energies_j = Simulator(fitted, signals), [], []
    for part in beginnings(stretches, _DIAGNOSIS_STEPS * step_s / len(stretches)):
        steps = replace(part, motion=replace(part.motion, time_s=part.motion.steps_s(step_s)))
        energy_j, force, speed = np.split(
            simulator.predict({}, steps)[..., 0], [2, 2 + count], axis=1
        )
        forces.append(force)
        energies_j.append(_gained_and_flowing_j(energy_j, (force * speed).sum(axis=1) * step_s))
    yield from _saturation(fitted, np.concatenate(forces))
    # A short window may see so little flow that the integrator's own drift would stand out.
    gained_j, flowing_j = np.max(energies_j, axis=0)
    if gained_j > _GAINED_SHARE * flowing_j + 1e-9:
        yield Finding(
            "gains_energy",
            f"The fitted model gains {gained_j:.2g} J from nowhere, as a contact does that is too "
            "stiff for the timestep. Shorten the timestep, and fit again.",
        )


def _saturation(fitted: Rig, forces: Floats) -> Iterator[Finding]:
    model = fitted.model
    owners = np.repeat(np.arange(model.nactuator), model.actuator_outnum)
    low, high = model.actuator_forcerange[owners].T * (1 - 1e-6)
    shares = ((forces <= low) | (forces >= high)).mean(axis=0) * model.actuator_forcelimited[owners]
    if saturated := [
        f"{model.actuator(owner).name} {share:.0%}"
        for owner, share in zip(owners, shares, strict=True)
        if share > _SATURATED_SHARE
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
