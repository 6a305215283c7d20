"""Grades motion by what a fit could learn from it, and says what it lacks."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Self

import numpy as np

from sim2real_calib.arm.robot import Robot
from sim2real_calib.arm.so101 import SO101
from sim2real_calib.arm.sts3215 import RAD_PER_TICK
from sim2real_calib.arrays import Bools, Floats
from sim2real_calib.errors import InputError
from sim2real_calib.estimation.optimiser import ENSEMBLE
from sim2real_calib.estimation.parameters import Space, Values
from sim2real_calib.logs.recording import Motion, Recording, arm_motion, split_episodes
from sim2real_calib.logs.screening import latest_described
from sim2real_calib.logs.windows import LEAD_IN_S, Window, most_informative, plan_spans
from sim2real_calib.model.base import BaseModel
from sim2real_calib.model.loads import Mounting
from sim2real_calib.model.priors import FULL, full_priors, servo_priors, with_true_commands
from sim2real_calib.model.surrogate import Candidates, Surrogate

# Forecasts what a motion can tell of each parameter, without fitting it.
#
# This is the Fisher information of the full model, under an assumed error: noise, and a smooth
# function of pose and direction that the model lacks. Repeating a motion cannot average that out.

_AIMS = {"offset": np.radians(0.75), "payload": 0.002, "delay": 0.001, "backlash": 0.002}
_RELATIVE_AIMS = {
    "stiffness": 0.05,
    "damping": 0.05,
    "friction": 0.1,
    "armature": 0.15,
    "torque_limit": 0.15,
}
"""The standard deviations to aim for, in the parameters that matter most to a simulation."""

_BLOCK_S = 0.1
_SAMPLES_PER_BLOCK = 3
_NOISE_RAD, _TIMING_NOISE_S = 0.003, 0.003
_ROUGHNESS_WEIGHT = 30.0
_DISCREPANCY_RAD = 0.001
_OWN_LENGTH_RAD, _OTHER_LENGTH_RAD, _DIRECTION_LENGTH = 0.8, 2.0, 1.5
_MOVING_RAD_S = 0.1
_WAVES = 16  # The discrepancy is a sum of this many, with unknown amplitudes and phases.


@cache
def _base(robot: Robot) -> BaseModel:
    return BaseModel.load(None, robot)


class Rehearsal:
    """A motion that is ready to be replayed. Its first ``lead_in_s`` do not count."""

    def __init__(
        self, motion: Motion, values: Values, lead_in_s: float = 0.0, robot: Robot = SO101
    ) -> None:
        time_s = motion.steps_s(_BLOCK_S / _SAMPLES_PER_BLOCK)
        even = replace(motion, time_s=time_s, readings=motion.readings_at(time_s))
        mounting = Mounting(np.ones(len(robot.joints)), values["offset"], values["payload"].item())
        self._surrogate = Surrogate(_base(robot), mounting, even)
        self._first_block = round(lead_in_s / _BLOCK_S)
        self.logged = np.flatnonzero(~np.isnan(motion.readings).all(axis=0)).tolist()

    def block_means(self, candidates: Candidates) -> Floats:
        """Return the angles by joint, block and candidate, without the chatter in the gears."""
        angles_rad = self._surrogate.predict(candidates)
        count = len(angles_rad) // _SAMPLES_PER_BLOCK
        blocks_rad = angles_rad[: count * _SAMPLES_PER_BLOCK].reshape(
            count, _SAMPLES_PER_BLOCK, *angles_rad.shape[1:]
        )
        return np.asarray(blocks_rad[self._first_block :].mean(axis=1).swapaxes(0, 1))


@dataclass(frozen=True)
class Evidence:
    """What some motion shows. That of several motions adds up.

    Attributes:
        products: By joint, the weighted products of the probes' differences and the waves.
        roughness: The weighted sum of the variance that a smooth model would not have.
    """

    products: Floats
    roughness: float

    def __add__(self, other: Self) -> Self:
        return type(self)(self.products + other.products, self.roughness + other.roughness)


class Forecast:
    """The full model, linearised across a distribution of its parameters.

    Args:
        space: From ``space_about``.
        covariance: Of its points. Slopes are taken along its axes, where they are clearest.
    """

    def __init__(self, space: Space, covariance: Floats) -> None:
        self.space = space
        self._probes = ENSEMBLE.probes(np.zeros(space.size), np.linalg.inv(covariance))
        self._candidates = Candidates(space.values(self._probes.points), "full")
        self._unit_axes, values = _unit_axes(space), space.medians
        self._aims = _AIMS | {name: share * values[name] for name, share in _RELATIVE_AIMS.items()}

    def evidence(self, rehearsals: Sequence[Rehearsal]) -> Evidence:
        width = self.space.size + 2 * _WAVES
        products, total_roughness = np.zeros((self._candidates.table.shape[1], width, width)), 0.0
        for rehearsal in rehearsals:
            angles_rad = rehearsal.block_means(self._candidates)
            path_rad = angles_rad.mean(axis=2).T
            if len(path_rad) < 2:
                continue
            speeds_rad_s = np.gradient(path_rad, _BLOCK_S, axis=0)
            for joint in rehearsal.logged:
                differences, roughness = self._probes.compare(angles_rad[joint], path_rad[:, joint])
                speed_rad_s = speeds_rad_s[:, joint]
                noise = _NOISE_RAD**2 + (_TIMING_NOISE_S * speed_rad_s) ** 2
                weights = 1 / (noise + _ROUGHNESS_WEIGHT * roughness)
                columns = np.hstack([differences[:, :-1], _waves(path_rad, speed_rad_s, joint)])
                columns *= np.sqrt(weights)[:, None]
                products[joint] += columns.T @ columns
                total_roughness += float(roughness @ weights)
        return Evidence(products, total_roughness)

    def narrowed(self, covariance: Floats, evidence: Evidence) -> Floats:
        """Return what this evidence would leave of a covariance."""
        size, products = self.space.size, evidence.products
        overlaps, waves = products[:, size:, :size], products[:, size:, size:]
        mimicked = overlaps.swapaxes(1, 2) @ np.linalg.solve(
            waves + np.eye(waves.shape[1]), overlaps
        )
        distinct = (products[:, :size, :size] - mimicked).sum(axis=0)
        information = self._probes.curvature(distinct, evidence.roughness, floor=0)
        return np.linalg.solve(np.eye(size) + covariance @ information, covariance)

    def deviations(self, covariance: Floats) -> Values:
        """Return each parameter's standard deviation, in its unit. It is zero where fixed."""
        return {name: self._deviation(name, covariance) for name in self._unit_axes}

    def shortfalls(self, covariance: Floats) -> Values:
        """Return the main parameters' standard deviations, as multiples of those aimed for."""
        return {name: self._deviation(name, covariance) / aim for name, aim in self._aims.items()}

    def _deviation(self, name: str, covariance: Floats) -> Floats:
        axes = self._unit_axes[name]
        return np.asarray(np.sqrt(((axes @ covariance) * axes).sum(axis=1)))


def space_about(values: Values, robot: Robot = SO101) -> Space:
    """Return the full model's space, with the usual priors moved to these values."""
    priors = {
        prior.name: replace(prior, median=values[prior.name])
        for prior in servo_priors(robot).values()
    }
    return Space(with_true_commands(priors, rounded=False).values())


def _unit_axes(space: Space) -> Values:
    """Return how each parameter's value changes with the point, at the origin."""
    axes = {}
    for name, value in space.medians.items():
        low, high = space.parameters[name].low, space.parameters[name].high
        axes[name] = ((value - low) * (high - value) / (high - low))[:, None] * space.axes[name]
    return axes


@cache
def _wave_numbers(inputs: int) -> Floats:
    return np.random.default_rng(0).standard_normal((inputs, _WAVES))


def _waves(path_rad: Floats, speed_rad_s: Floats, joint: int) -> Floats:
    count = path_rad.shape[1]
    lengths_rad = np.where(np.arange(count) == joint, _OWN_LENGTH_RAD, _OTHER_LENGTH_RAD)
    direction = np.tanh(speed_rad_s / _MOVING_RAD_S) / _DIRECTION_LENGTH
    phases = np.column_stack([path_rad / lengths_rad, direction]) @ _wave_numbers(count + 1)
    amplitude_rad = _DISCREPANCY_RAD / np.sqrt(_WAVES)
    return np.asarray(amplitude_rad * np.hstack([np.cos(phases), np.sin(phases)]))


_STEP_S = 0.05
_WINDOW_S = 10.0
_SAMPLE_S = 80.0
_PILOT_S = 15.0

_LEAST_DEAD_BANDS = 5.0
_MOST_SATURATED = 0.2
_MOST_CORRELATION = 0.95
_MOST_SHORTFALL = 2.5
_CURES = {
    "Sweep lift, elbow and wrist slowly through upright and level poses, both ways": (
        "offset",
        "payload",
    ),
    "Move fast with the arm stretched out, so that its weight and inertia set the scale": (
        "stiffness",
        "damping",
    ),
    "Add chirps or multisines that reach 3 Hz": ("delay", "armature"),
    "Add slow reversals": ("friction", "backlash"),
    "Add steps of 0.4 rad": ("torque_limit",),
}


@dataclass(frozen=True)
class Information:
    """What a motion would tell of one parameter, by joint or for the whole arm.

    Attributes:
        deviation: The standard deviation that it resolves, in the parameter's unit. A fit's
            intervals also allow for what the model simplifies.
        bits: How often the motion halves that of the prior.
    """

    deviation: Floats
    bits: Floats


@dataclass(frozen=True)
class Grade:
    """How well some motion excites an arm. Arrays have an entry for each joint.

    Attributes:
        duration_s: Of all the motion.
        conditioning: The condition numbers of the logged joints' covariance of ``commands``,
            ``angles`` and ``speeds``. Each is 1 if all move as much, and independently.
        information: By parameter, from the most informative ``_SAMPLE_S`` of the motion.
        saturated_share: The time for which the goal is so far off that it asks for full torque.
        dead_bands: The commands' amplitude, over the error that friction and play can hide.
        advice: A sentence for each thing that is missing.
    """

    duration_s: float
    conditioning: Mapping[str, float]
    information: Mapping[str, Information]
    saturated_share: Floats
    dead_bands: Floats
    advice: tuple[str, ...]

    def to_document(self) -> dict[str, object]:
        units = {parameter.name: parameter.unit for parameter in FULL}
        return {
            "duration_s": self.duration_s,
            "conditioning": dict(self.conditioning),
            "information": {
                name: {
                    "deviation": each.deviation.tolist(),
                    "unit": units[name],
                    "bits": each.bits.tolist(),
                }
                for name, each in self.information.items()
            },
            "saturated_share": self.saturated_share.tolist(),
            "dead_bands": self.dead_bands.tolist(),
            "advice": list(self.advice),
        }


def grade(motions: Sequence[Motion], values: Values | None = None, robot: Robot = SO101) -> Grade:
    """Grade the motion of an arm with these values of the full model, by default the usual ones.

    The joints are taken to count as the model's do. Flip any others with ``Motion.mapped``.
    """
    values = values or Space(servo_priors(robot).values()).medians
    windows = [
        window for log, motion in enumerate(motions) for window in _windows(robot, log, motion)
    ]
    if not windows:
        raise InputError(f"there is nothing to grade: a log must last over {LEAD_IN_S:.0f} s")
    logged = np.any([~np.isnan(motion.readings).all(axis=0) for motion in motions], axis=0)
    commands_rad, angles_rad, speeds_rad_s = map(
        np.concatenate, zip(*map(_resampled, windows), strict=True)
    )
    covariances = {
        "commands": _covariance(commands_rad[:, logged], RAD_PER_TICK),
        "angles": _covariance(angles_rad[:, logged], RAD_PER_TICK),
        "speeds": _covariance(speeds_rad_s[:, logged], RAD_PER_TICK / _STEP_S),
    }
    goals_rad = values["goal_scale"] * commands_rad + values["goal_bias"]
    saturated = values["stiffness"] * np.abs(goals_rad - angles_rad) > values["torque_limit"]
    saturated_share = logged * saturated.mean(axis=0)
    amplitudes_rad = np.max([np.ptp(motion.commands, axis=0) for motion in motions], axis=0) / 2
    stuck_rad = values["friction"] / values["stiffness"]
    dead_bands = amplitudes_rad / (values["dead_zone"] + stuck_rad + values["backlash"] / 2)
    information, shortfalls = _forecast(windows, values)
    return Grade(
        duration_s=sum(motion.duration_s for motion in motions),
        conditioning={name: float(np.linalg.cond(each)) for name, each in covariances.items()},
        information=information,
        saturated_share=saturated_share,
        dead_bands=dead_bands,
        advice=(
            *_advise_on_size(robot, logged, dead_bands, saturated_share),
            *_advise_on_independence(robot, logged, covariances["speeds"]),
            *_advise_on_parameters(robot, logged & (dead_bands >= _LEAST_DEAD_BANDS), shortfalls),
        ),
    )


def grade_recordings(recordings: Sequence[Recording]) -> Grade:
    """Grade what a fit would use of these logs, for servos with the settings that they record."""
    motions = []
    for recording in recordings:
        motion = arm_motion(recording)
        for (start_s, end_s), held_out in plan_spans(recording):
            part = motion.between(start_s - LEAD_IN_S, end_s)
            if len(part.time_s) and not held_out:
                motions += split_episodes(recording, part)
    described = latest_described(recordings)
    priors = full_priors(described.registers, described.supply_v, described.robot)
    return grade(motions, Space(priors.values()).medians, described.robot)


def _windows(robot: Robot, log: int, motion: Motion) -> Iterator[Window]:
    for start_s in np.arange(motion.time_s[0] + LEAD_IN_S, motion.time_s[-1], _WINDOW_S).tolist():
        part = motion.between(start_s - LEAD_IN_S, start_s + _WINDOW_S)
        if len(part.time_s) and part.duration_s > LEAD_IN_S + _STEP_S:
            yield Window(robot, log, part, float(part.time_s[0]) + LEAD_IN_S, held_out=False)


def _resampled(window: Window) -> tuple[Floats, Floats, Floats]:
    """Return the commands, angles and speeds at even times, so that any rate grades alike."""
    time_s = np.arange(window.start_s - _STEP_S, window.end_s, _STEP_S)
    angles_rad = window.motion.readings_at(time_s)
    speeds_rad_s = np.diff(angles_rad, axis=0) / _STEP_S
    return window.motion.commands_at(time_s[1:]), angles_rad[1:], speeds_rad_s


def _covariance(rows: Floats, resolution: float) -> Floats:
    """The rounding's own variance keeps it regular when a joint stands still."""
    rounding = resolution**2 / 12 * np.eye(rows.shape[1])
    return np.asarray(np.cov(rows, rowvar=False, bias=True) + rounding)


def _forecast(windows: Sequence[Window], values: Values) -> tuple[dict[str, Information], Values]:
    robot = windows[0].robot
    space = space_about(values, robot)
    sample = most_informative(windows, _SAMPLE_S)
    rehearsals = {window: Rehearsal(window.motion, values, LEAD_IN_S, robot) for window in sample}
    covariance = prior = np.eye(space.size)
    # A short first pass finds the axes along which the second can take clear slopes.
    for chosen in (most_informative(sample, _PILOT_S), sample):
        forecast = Forecast(space, covariance)
        covariance = forecast.narrowed(prior, forecast.evidence([rehearsals[w] for w in chosen]))
    before, after = forecast.deviations(prior), forecast.deviations(covariance)
    information = {}
    for name, deviation in after.items():
        if (free := deviation > 0).any():
            gain = np.divide(before[name], deviation, out=np.ones_like(deviation), where=free)
            information[name] = Information(deviation, np.log2(gain))
    return information, forecast.shortfalls(covariance)


def _advise_on_size(
    robot: Robot, logged: Bools, dead_bands: Floats, saturated_share: Floats
) -> Iterator[str]:
    if not logged.all():
        yield f"There are no readings of {_names(robot, ~logged)}."
    if (small := logged & (dead_bands < _LEAST_DEAD_BANDS)).any():
        yield (
            f"Move {_names(robot, small)} further: friction and play hide a command that is not "
            f"{_LEAST_DEAD_BANDS:.0f} times their dead band."
        )
    if (saturated := saturated_share > _MOST_SATURATED).any():
        yield (
            f"Move {_names(robot, saturated)} more gently, and clear of obstacles: a servo at its "
            "limit, "
            f"here up to {saturated_share.max():.0%} of the time, shows nothing of its control law."
        )


def _advise_on_independence(robot: Robot, logged: Bools, speed_covariance: Floats) -> Iterator[str]:
    spreads = np.sqrt(np.diag(speed_covariance))
    correlations = speed_covariance / np.outer(spreads, spreads) - np.eye(len(spreads))
    locked = logged.copy()
    locked[logged] = (np.abs(correlations) > _MOST_CORRELATION).any(axis=0)
    if locked.any():
        names = _names(robot, locked)
        yield f"Give {names} separate frequencies: each moves in step with another joint."


def _advise_on_parameters(robot: Robot, moved: Bools, shortfalls: Values) -> Iterator[str]:
    for cure, names in _CURES.items():
        vague = []
        for name in names:
            lacking = shortfalls[name] > _MOST_SHORTFALL
            if len(lacking) < len(robot.joints):
                vague += [f"the {name}"] * bool(lacking.any())
            # A joint that hardly moves has had its advice, but others' motion can show its offset.
            elif (lacking := lacking & (moved | (name == "offset"))).any():
                vague.append(f"the {name.replace('_', ' ')} of {_names(robot, lacking)}")
        if vague:
            yield f"{cure}: this motion says little of {', or of '.join(vague)}."


def _names(robot: Robot, joints: Bools) -> str:
    if joints.all():
        return "all joints"
    *others, last = robot.names_of(joints)
    return f"{', '.join(others)} and {last}" if others else str(last)
