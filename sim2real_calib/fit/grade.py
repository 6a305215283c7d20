"""Grades motion by what a fit could learn from it, and says what it lacks.

The forecast needs no fit. It is the Fisher information of the full model under an assumed error:
noise, and a smooth function of pose and direction that the model lacks. Repeating a motion cannot
average that function out.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Self

import msgspec
import numpy as np

from sim2real_calib.arm.robot import Robot
from sim2real_calib.arm.so101 import SO101
from sim2real_calib.arm.sts3215 import RAD_PER_TICK
from sim2real_calib.arrays import Bools, Floats, block_means, fourier_features
from sim2real_calib.errors import InputError
from sim2real_calib.estimation.optimiser import ENSEMBLE
from sim2real_calib.estimation.parameters import Space, Values
from sim2real_calib.logs.recording import Motion, Recording, arm_motion, split_episodes
from sim2real_calib.logs.screening import latest_described
from sim2real_calib.logs.windows import WINDOWS, Window, most_informative, plan_spans
from sim2real_calib.model.base import BaseModel, Mounting
from sim2real_calib.model.priors import full_priors, servo_priors, with_true_commands
from sim2real_calib.model.surrogate import Candidates, Surrogate


@dataclass(frozen=True)
class GradeConfig:
    """Tuned by judgement. The errors are assumed before a fit; the posterior measures its own."""

    # The standard deviations to aim for, in each parameter's unit or as a share of its value.
    aims: tuple[tuple[str, float], ...] = (
        ("offset", np.radians(0.75)),
        ("payload", 0.002),
        ("delay", 0.001),
        ("backlash", 0.002),
    )
    relative_aims: tuple[tuple[str, float], ...] = (
        ("stiffness", 0.05),
        ("damping", 0.05),
        ("friction", 0.1),
        ("armature", 0.15),
        ("torque_limit", 0.15),
    )
    block_s: float = 0.1  # The forecast uses means over this time,
    samples_per_block: int = 3
    window_s: float = 10.0
    sample_s: float = 80.0  # from this much of the most informative motion,
    pilot_s: float = 15.0  # after a first pass over this much.
    noise_rad: float = 0.003
    timing_noise_s: float = 0.003
    nonsmooth_as_noise: float = 30.0  # How many times a sample's nonsmooth variance counts.
    discrepancy_rad: float = 0.001  # The size of the function that the model lacks,
    waves: int = 16  # which is a sum of this many waves of unknown amplitude and phase.
    own_angle_scale_rad: float = 0.8  # It varies over this much of the joint's own angle,
    other_angle_scale_rad: float = 2.0  # of another joint's,
    direction_scale: float = 1.5  # and of the direction, which runs from -1 to 1
    turning_rad_s: float = 0.1  # over about this speed.
    step_s: float = 0.05  # Speeds and saturation are judged at this period.
    # There is advice beyond each of these.
    least_dead_bands: float = 5.0
    most_saturated_share: float = 0.2
    most_correlation: float = 0.95
    most_shortfall: float = 2.5


GRADE = GradeConfig()

_REMEDIES = {
    ("offset", "payload"): (
        "Sweep the joints that carry weight slowly through upright and level poses, both ways"
    ),
    ("stiffness", "damping"): (
        "Move fast with the arm stretched out, so that its weight and inertia set the scale"
    ),
    ("delay", "armature"): "Add chirps or multisines that reach 3 Hz",
    ("friction", "backlash"): "Add slow reversals",
    ("torque_limit",): "Add steps of 0.4 rad",
}


@dataclass(frozen=True)
class Information:
    """What a motion would tell of one parameter, by joint or for the whole arm."""

    # The standard deviation that it resolves. A fit's also allows for what the model simplifies.
    deviation: Floats
    unit: str
    bits: Floats  # How often the motion halves the prior's.


@dataclass(frozen=True)
class Grade:
    """How well some motion excites an arm. Arrays have an entry for each joint."""

    duration_s: float  # Of all the motion.
    # The condition numbers of the logged joints' covariance of "commands", "angles" and "speeds".
    # Each is 1 if all move as much, and independently.
    conditioning: Mapping[str, float]
    information: Mapping[str, Information]  # By parameter, from GRADE.sample_s of the motion.
    saturated_share: Floats  # The time for which the goal is so far off that it asks full torque.
    dead_bands: Floats  # The commands' amplitude, over the error that friction and play can hide.
    advice: tuple[str, ...]  # A sentence for each thing that is missing.

    def to_document(self) -> dict[str, object]:
        document = msgspec.to_builtins(self, enc_hook=lambda array: array.tolist())
        return {**document, "advice": list(self.advice)}


def grade(motions: Sequence[Motion], values: Values | None = None, robot: Robot = SO101) -> Grade:
    """Grade the motion of an arm with these values of the full model, by default the usual ones.

    The joints are taken to count as the model's do. Flip any others with ``Motion.mapped``.
    """
    values = values or Space(servo_priors(robot).values()).medians
    windows = [
        window for log, motion in enumerate(motions) for window in _windows(robot, log, motion)
    ]
    if not windows:
        raise InputError(
            f"there is nothing to grade: a log must last over {WINDOWS.lead_in_s:.0f} s"
        )
    logged = np.any([~np.isnan(motion.readings).all(axis=0) for motion in motions], axis=0)
    commands_rad, angles_rad, speeds_rad_s = map(
        np.concatenate, zip(*map(_resampled, windows), strict=True)
    )
    covariances = {
        "commands": _covariance(commands_rad[:, logged], RAD_PER_TICK),
        "angles": _covariance(angles_rad[:, logged], RAD_PER_TICK),
        "speeds": _covariance(speeds_rad_s[:, logged], RAD_PER_TICK / GRADE.step_s),
    }
    goals_rad = values["goal_scale"] * commands_rad + values["goal_bias"]
    saturated = values["stiffness"] * np.abs(goals_rad - angles_rad) > values["torque_limit"]
    saturated_share = logged * saturated.mean(axis=0)
    amplitudes_rad = np.max([np.ptp(motion.commands, axis=0) for motion in motions], axis=0) / 2
    stuck_rad = values["friction"] / values["stiffness"]
    dead_bands = amplitudes_rad / (values["dead_zone"] + stuck_rad + values["backlash"] / 2)
    information, shortfalls = _forecast(windows, values)
    moved = logged & (dead_bands >= GRADE.least_dead_bands)
    return Grade(
        duration_s=sum(motion.duration_s for motion in motions),
        conditioning={name: float(np.linalg.cond(each)) for name, each in covariances.items()},
        information=information,
        saturated_share=saturated_share,
        dead_bands=dead_bands,
        advice=(
            *_advise_on_size(robot, logged, dead_bands, saturated_share),
            *_advise_on_independence(robot, logged, covariances["speeds"]),
            *_advise_on_parameters(robot, moved, shortfalls),
        ),
    )


def grade_recordings(recordings: Sequence[Recording]) -> Grade:
    """Grade what a fit would use of these logs, for servos with the settings that they record."""
    motions = []
    for recording in recordings:
        motion = arm_motion(recording)
        for (start_s, end_s), held_out in plan_spans(recording):
            part = motion.between(start_s - WINDOWS.lead_in_s, end_s)
            if len(part.time_s) and not held_out:
                motions += split_episodes(recording, part)
    described = latest_described(recordings)
    priors = full_priors(described.registers, described.supply_v, described.robot)
    return grade(motions, Space(priors.values()).medians, described.robot)


class LinearisedMotion:
    """A motion with the compiled model linearised about it. Its ``lead_in_s`` do not count."""

    def __init__(
        self, motion: Motion, values: Values, lead_in_s: float = 0.0, robot: Robot = SO101
    ) -> None:
        time_s = motion.steps_s(GRADE.block_s / GRADE.samples_per_block)
        even = replace(motion, time_s=time_s, readings=motion.readings_at(time_s))
        mounting = Mounting(np.ones(len(robot.joints)), values["offset"], values["payload"].item())
        self._surrogate = Surrogate(_base(robot), mounting, even)
        self._first_block = round(lead_in_s / GRADE.block_s)
        self.logged = np.flatnonzero(~np.isnan(motion.readings).all(axis=0)).tolist()

    def block_means(self, candidates: Candidates) -> Floats:
        """Return the angles by joint, block and candidate, without the chatter in the gears."""
        means_rad = block_means(self._surrogate.predict(candidates), GRADE.samples_per_block)
        return np.asarray(means_rad[self._first_block :].swapaxes(0, 1))


@dataclass(frozen=True)
class FisherSums:
    """The sums over samples from which the Fisher information follows. They add across motions."""

    products: Floats  # By joint, the weighted products of the probes' differences and the waves.
    roughness: float  # The weighted sum of the variance that a smooth model would not have.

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
        relative = {name: share * values[name] for name, share in GRADE.relative_aims}
        self._aims = dict(GRADE.aims) | relative

    def sums(self, motions: Sequence[LinearisedMotion]) -> FisherSums:
        width = self.space.size + 2 * GRADE.waves
        products, total_roughness = np.zeros((self._candidates.table.shape[1], width, width)), 0.0
        for motion in motions:
            angles_rad = motion.block_means(self._candidates)
            path_rad = angles_rad.mean(axis=2).T
            if len(path_rad) < 2:
                continue
            speeds_rad_s = np.gradient(path_rad, GRADE.block_s, axis=0)
            for joint in motion.logged:
                differences, roughness = self._probes.compare(angles_rad[joint], path_rad[:, joint])
                speed_rad_s = speeds_rad_s[:, joint]
                noise = GRADE.noise_rad**2 + (GRADE.timing_noise_s * speed_rad_s) ** 2
                weights = 1 / (noise + GRADE.nonsmooth_as_noise * roughness)
                columns = np.hstack([differences[:, :-1], _waves(path_rad, speed_rad_s, joint)])
                columns *= np.sqrt(weights)[:, None]
                products[joint] += columns.T @ columns
                total_roughness += float(roughness @ weights)
        return FisherSums(products, total_roughness)

    def narrowed(self, covariance: Floats, sums: FisherSums) -> Floats:
        """Return what the motion behind these sums would leave of a covariance."""
        size, products = self.space.size, sums.products
        overlaps, waves = products[:, size:, :size], products[:, size:, size:]
        # The Schur complement removes what the waves, whose prior is a unit normal, can mimic.
        precision = waves + np.eye(waves.shape[1])
        mimicked = overlaps.swapaxes(1, 2) @ np.linalg.solve(precision, overlaps)
        distinct = (products[:, :size, :size] - mimicked).sum(axis=0)
        information = self._probes.curvature(distinct, sums.roughness, floor=0)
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
    usual = servo_priors(robot)
    priors = {name: replace(prior, median=values[name]) for name, prior in usual.items()}
    return Space(with_true_commands(priors, rounded=False).values())


@cache
def _base(robot: Robot) -> BaseModel:
    return BaseModel.load(None, robot)


def _unit_axes(space: Space) -> Values:
    """Return how each parameter's value changes with the point, at the origin."""
    axes = {}
    for name, value in space.medians.items():
        low, high = space.parameters[name].low, space.parameters[name].high
        axes[name] = ((value - low) * (high - value) / (high - low))[:, None] * space.axes[name]
    return axes


def _waves(path_rad: Floats, speed_rad_s: Floats, joint: int) -> Floats:
    """Return random Fourier features of pose and direction, as a basis of the model's error."""
    scales_rad = np.full(path_rad.shape[1], GRADE.other_angle_scale_rad)
    scales_rad[joint] = GRADE.own_angle_scale_rad
    direction = np.tanh(speed_rad_s / GRADE.turning_rad_s) / GRADE.direction_scale
    features = fourier_features(np.column_stack([path_rad / scales_rad, direction]), GRADE.waves)
    return np.asarray(GRADE.discrepancy_rad / np.sqrt(GRADE.waves) * features)


def _windows(robot: Robot, log: int, motion: Motion) -> Iterator[Window]:
    lead_in_s = WINDOWS.lead_in_s
    for start_s in np.arange(motion.time_s[0] + lead_in_s, motion.time_s[-1], GRADE.window_s):
        part = motion.between(start_s - lead_in_s, start_s + GRADE.window_s)
        if len(part.time_s) and part.duration_s > lead_in_s + GRADE.step_s:
            yield Window(robot, log, part, float(part.time_s[0]) + lead_in_s, held_out=False)


def _resampled(window: Window) -> tuple[Floats, Floats, Floats]:
    """Return the commands, angles and speeds at even times, so that any rate grades alike."""
    time_s = np.arange(window.start_s - GRADE.step_s, window.end_s, GRADE.step_s)
    angles_rad = window.motion.readings_at(time_s)
    speeds_rad_s = np.diff(angles_rad, axis=0) / GRADE.step_s
    return window.motion.commands_at(time_s[1:]), angles_rad[1:], speeds_rad_s


def _covariance(rows: Floats, resolution: float) -> Floats:
    """Add the variance of rounding, which keeps the matrix regular when a joint stands still."""
    rounding = resolution**2 / 12 * np.eye(rows.shape[1])
    return np.asarray(np.cov(rows, rowvar=False, bias=True) + rounding)


def _forecast(windows: Sequence[Window], values: Values) -> tuple[dict[str, Information], Values]:
    robot = windows[0].robot
    space = space_about(values, robot)
    sample = most_informative(windows, GRADE.sample_s)
    motions = {w: LinearisedMotion(w.motion, values, WINDOWS.lead_in_s, robot) for w in sample}
    covariance = prior = np.eye(space.size)
    # A short first pass finds the axes along which the second can take clear slopes.
    for chosen in (most_informative(sample, GRADE.pilot_s), sample):
        forecast = Forecast(space, covariance)
        covariance = forecast.narrowed(prior, forecast.sums([motions[w] for w in chosen]))
    before, after = forecast.deviations(prior), forecast.deviations(covariance)
    information = {}
    for name, deviation in after.items():
        if (free := deviation > 0).any():
            gain = np.divide(before[name], deviation, out=np.ones_like(deviation), where=free)
            information[name] = Information(deviation, space.parameters[name].unit, np.log2(gain))
    return information, forecast.shortfalls(covariance)


def _advise_on_size(
    robot: Robot, logged: Bools, dead_bands: Floats, saturated_share: Floats
) -> Iterator[str]:
    if not logged.all():
        yield f"There are no readings of {_names(robot, ~logged)}."
    if (small := logged & (dead_bands < GRADE.least_dead_bands)).any():
        yield (
            f"Move {_names(robot, small)} further: friction and play hide a command that is not "
            f"{GRADE.least_dead_bands:.0f} times their dead band."
        )
    if (saturated := saturated_share > GRADE.most_saturated_share).any():
        yield (
            f"Move {_names(robot, saturated)} more gently, and clear of obstacles: a servo at "
            f"its limit, here up to {saturated_share.max():.0%} of the time, shows nothing of its "
            "control law."
        )


def _advise_on_independence(robot: Robot, logged: Bools, speed_covariance: Floats) -> Iterator[str]:
    spreads = np.sqrt(np.diag(speed_covariance))
    correlations = speed_covariance / np.outer(spreads, spreads) - np.eye(len(spreads))
    locked = logged.copy()
    locked[logged] = (np.abs(correlations) > GRADE.most_correlation).any(axis=0)
    if locked.any():
        names = _names(robot, locked)
        yield f"Give {names} separate frequencies: each moves in step with another joint."


def _advise_on_parameters(robot: Robot, moved: Bools, shortfalls: Values) -> Iterator[str]:
    for names, remedy in _REMEDIES.items():
        if "offset" in names and not robot.gravity_loaded:
            continue  # Without gravity, no sweep would help.
        vague = []
        for name in names:
            lacking = shortfalls[name] > GRADE.most_shortfall
            if name == "payload":  # It is the one that belongs to no joint.
                vague += ["the payload"] if lacking.any() else []
            # A joint that hardly moves has had its advice, but others' motion can show its offset.
            elif (lacking := lacking & (moved | (name == "offset"))).any():
                vague.append(f"the {name.replace('_', ' ')} of {_names(robot, lacking)}")
        if vague:
            yield f"{remedy}: this motion says little of {', or of '.join(vague)}."


def _names(robot: Robot, joints: Bools) -> str:
    *others, last = robot.names_of(joints)
    if others and joints.all():
        return "all joints"
    return f"{', '.join(others)} and {last}" if others else last
