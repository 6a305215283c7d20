"""Says why a rig's fit may be poor: the model, the experiment, or MuJoCo's own limits."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from sim2real_calib.arrays import Floats
from sim2real_calib.rig.descend import beginnings
from sim2real_calib.rig.fields import names
from sim2real_calib.rig.gaps import gap_rows
from sim2real_calib.rig.model import DELAYS, Rig
from sim2real_calib.rig.signals import Run, Signal
from sim2real_calib.rig.simulator import Simulator
from sim2real_calib.rig.stretch import Stretch
from sim2real_calib.rig.study import Study
from sim2real_calib.rig.suspects import Suspicion
from sim2real_calib.rig.uncertainty import Fitted

_WEAK = 10.0
_SATURATED_SHARE = 0.15
_STEPS = 50_000
_GAINED_SHARE = 0.1


@dataclass(frozen=True)
class Finding:
    """Something to know before trusting a fit. docs/any-model.md lists the kinds."""

    kind: str
    text: str


def of_misfit(misfit: float, suspicion: Suspicion | None, diverges: bool) -> Finding:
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


def of_experiment(study: Study, parameters: Mapping[str, Fitted]) -> Iterator[Finding]:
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


def of_simulation(fitted: Rig, stretches: Sequence[Stretch]) -> Iterator[Finding]:
    """Watch the fitted model's actuators and energy at each step."""
    model, step_s = fitted.model, fitted.model.opt.timestep
    count = len(model.actuator_acc0)
    watched = {"energy": 2, "actuator_force": count, "actuator_velocity": count}
    signals = [Signal("", array, index) for array, size in watched.items() for index in range(size)]
    simulator, forces, energies_j = Simulator(fitted, signals), [], []
    for part in beginnings(stretches, _STEPS * step_s / len(stretches)):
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
