"""Grades motion by what a fit could learn from it, and says what it lacks."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from sim2real_calib.arm.so101 import JOINTS, RAD_PER_TICK
from sim2real_calib.arrays import Bools, Floats
from sim2real_calib.errors import InputError
from sim2real_calib.fit.information import Forecast, Rehearsal, space_about
from sim2real_calib.fit.settings import latest_described
from sim2real_calib.fit.windows import LEAD_IN_S, Window, most_informative, plan_spans
from sim2real_calib.logs.motion import Motion, arm_motion, split_episodes
from sim2real_calib.logs.recording import Recording
from sim2real_calib.model.parameters import Space, Values
from sim2real_calib.model.priors import FULL, full_priors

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


def grade(motions: Sequence[Motion], values: Values | None = None) -> Grade:
    """Grade the motion of an arm with these values of the full model, by default the usual ones.

    The joints are taken to count as the model's do. Flip any others with ``Motion.mapped``.
    """
    values = values or Space(FULL).medians
    windows = [window for log, motion in enumerate(motions) for window in _windows(log, motion)]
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
            *_advise_on_size(logged, dead_bands, saturated_share),
            *_advise_on_independence(logged, covariances["speeds"]),
            *_advise_on_parameters(logged & (dead_bands >= _LEAST_DEAD_BANDS), shortfalls),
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
    return grade(
        motions, Space(full_priors(described.registers, described.supply_v).values()).medians
    )


def _windows(log: int, motion: Motion) -> Iterator[Window]:
    for start_s in np.arange(motion.time_s[0] + LEAD_IN_S, motion.time_s[-1], _WINDOW_S).tolist():
        part = motion.between(start_s - LEAD_IN_S, start_s + _WINDOW_S)
        if len(part.time_s) and part.duration_s > LEAD_IN_S + _STEP_S:
            yield Window(log, part, float(part.time_s[0]) + LEAD_IN_S, held_out=False)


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
    space = space_about(values)
    sample = most_informative(windows, _SAMPLE_S)
    rehearsals = {window: Rehearsal(window.motion, values, LEAD_IN_S) for window in sample}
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


def _advise_on_size(logged: Bools, dead_bands: Floats, saturated_share: Floats) -> Iterator[str]:
    if not logged.all():
        yield f"There are no readings of {_names(~logged)}."
    if (small := logged & (dead_bands < _LEAST_DEAD_BANDS)).any():
        yield (
            f"Move {_names(small)} further: friction and play hide a command that is not "
            f"{_LEAST_DEAD_BANDS:.0f} times their dead band."
        )
    if (saturated := saturated_share > _MOST_SATURATED).any():
        yield (
            f"Move {_names(saturated)} more gently, and clear of obstacles: a servo at its limit, "
            f"here up to {saturated_share.max():.0%} of the time, shows nothing of its control law."
        )


def _advise_on_independence(logged: Bools, speed_covariance: Floats) -> Iterator[str]:
    spreads = np.sqrt(np.diag(speed_covariance))
    correlations = speed_covariance / np.outer(spreads, spreads) - np.eye(len(spreads))
    locked = logged.copy()
    locked[logged] = (np.abs(correlations) > _MOST_CORRELATION).any(axis=0)
    if locked.any():
        yield f"Give {_names(locked)} separate frequencies: each moves in step with another joint."


def _advise_on_parameters(moved: Bools, shortfalls: Values) -> Iterator[str]:
    for cure, names in _CURES.items():
        vague = []
        for name in names:
            lacking = shortfalls[name] > _MOST_SHORTFALL
            if len(lacking) < len(JOINTS):
                vague += [f"the {name}"] * bool(lacking.any())
            # A joint that hardly moves has had its advice, but others' motion can show its offset.
            elif (lacking := lacking & (moved | (name == "offset"))).any():
                vague.append(f"the {name.replace('_', ' ')} of {_names(lacking)}")
        if vague:
            yield f"{cure}: this motion says little of {', or of '.join(vague)}."


def _names(joints: Bools) -> str:
    if joints.all():
        return "all joints"
    *others, last = np.array(JOINTS)[joints]
    return f"{', '.join(others)} and {last}" if others else str(last)
