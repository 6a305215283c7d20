"""Tells whether an arm has changed since its calibration. docs/recalibration.md has the method."""

import math
import textwrap
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from enum import IntEnum
from functools import lru_cache
from itertools import chain, groupby

import numpy as np
from threadpoolctl import threadpool_limits

from sim2real_calib.arm.lerobot_calibration import ArmCalibration
from sim2real_calib.arm.so101 import JOINTS
from sim2real_calib.arrays import Floats
from sim2real_calib.drift.evidence import (
    BIN_S,
    SUSPECTS,
    TITLES,
    Baseline,
    ChangeHypothesis,
    Comparison,
    Evidence,
    Kind,
)
from sim2real_calib.estimation.optimiser import Progress
from sim2real_calib.estimation.parameters import Values
from sim2real_calib.fit.full_model import LimitCosts, try_limits
from sim2real_calib.logs.recording import Motion, Recording, Registers, arm_motion, interpolate
from sim2real_calib.logs.screening import frame_registers, other_frames, screen
from sim2real_calib.logs.windows import Exclusion, Window, cut, duration_s, most_informative

# What a check of an arm against its calibration concludes.

_VITAL: tuple[Kind, ...] = ("payload", "voltage", "delay")
"""Logs that would hide a gross change of one of these cannot vouch for an arm."""


class Verdict(IntEnum):
    """The values are the exit statuses of ``check``."""

    UNCHANGED = 0
    CHANGED = 3
    CANNOT_TELL = 4


@dataclass(frozen=True)
class Finding:
    """One change.

    Attributes:
        kind: A ``suspects.Kind``, or ``settings`` or ``lerobot_calibration``.
        joint: The one joint that it concerns, if any.
        text: The same in a sentence.
        amount: As for ``Suspect.least``, if the motion showed it.
    """

    kind: str
    joint: str | None
    text: str
    amount: float | None = None


@dataclass(frozen=True)
class Check:
    """The comparison of some logs with a calibration.

    Attributes:
        findings: What has changed.
        notes: What else a user should know.
        visible: For each suspect, the least amount that these logs would have shown.
        compared_s: How much motion counted.
        error_deg: The calibration's RMS error on it, over all joints but the gripper.
        trusted: False if the model misses the motion in a way that no finding accounts for.
    """

    findings: Sequence[Finding] = ()
    notes: Sequence[str] = ()
    visible: Mapping[ChangeHypothesis, float] = field(default_factory=dict)
    compared_s: float = 0.0
    error_deg: float = math.nan
    trusted: bool = True

    @property
    def verdict(self) -> Verdict:
        if self.findings:
            return Verdict.CHANGED
        return Verdict.CANNOT_TELL if self._blind() or not self.trusted else Verdict.UNCHANGED

    @property
    def headline(self) -> str:
        return {
            Verdict.UNCHANGED: "The arm has not changed.",
            Verdict.CHANGED: "The arm has changed.",
            Verdict.CANNOT_TELL: "These logs cannot tell whether the arm has changed.",
        }[self.verdict]

    def summary(self) -> str:
        lines = [self.headline, *(f"- {finding.text}" for finding in self.findings)]
        if self.compared_s:
            lines.append(
                f"The model's RMS error on {self.compared_s:.0f} s of motion is "
                f"{self.error_deg:.2f}°."
            )
        lines += [f"Note: {note}" for note in self.notes]
        if self.compared_s and self.trusted and not self.findings:
            lines += self._reach()
        return "\n".join(textwrap.fill(line, 96, subsequent_indent="  ") for line in lines)

    def _hidden(self, suspect: ChangeHypothesis) -> bool:
        return self.visible.get(suspect, math.inf) > suspect.gross

    def _blind(self) -> bool:
        return any(self._hidden(each) for each in SUSPECTS if each.kind in _VITAL)

    def _reach(self) -> Iterator[str]:
        shown, hidden = [], []
        for kind, title in TITLES.items():
            own = [each for each in SUSPECTS if each.kind == kind]
            unseen = [each for each in own if self._hidden(each)]
            amounts = sorted(self.visible[each] for each in own if each not in unseen)
            if amounts:
                sizes = dict.fromkeys(own[0].size(x, False) for x in (amounts[0], amounts[-1]))
                shown.append(f"{title} {' to '.join(sizes)}")
            if joints := ", ".join(each.joint for each in unseen if each.joint and amounts):
                hidden.append(f"{title} of {joints}")
            elif not amounts:
                hidden.append(title)
        if shown:
            yield f"The least changes that these logs would show: {'; '.join(shown)}."
        if hidden:
            yield f"They say nothing of: {'; '.join(hidden)}."


# Changes that a log states outright: the servos' registers, the supply and LeRobot's file.

_SUPPLY_SHARE = 0.08
_KINDS = {
    **dict.fromkeys(("P_Coefficient", "D_Coefficient", "I_Coefficient"), "gains"),
    "Acceleration": "lag",
    **dict.fromkeys(("Torque_Limit", "Minimum_Startup_Force", "DTs"), "settings"),
    **dict.fromkeys(("CW_Dead_Zone", "CCW_Dead_Zone", "Maximum_Velocity_Limit"), "settings"),
}


def changed_settings(then: Recording, now: Recording) -> Iterator[Finding]:
    if then.supply_v and now.supply_v and abs(now.supply_v / then.supply_v - 1) > _SUPPLY_SHARE:
        text = f"The supply went from {then.supply_v:.1f} to {now.supply_v:.1f} V."
        yield Finding("voltage", None, text)
    if not now.registers:
        return
    yield from _changed_frame(then.registers, now.registers)
    for name, kind in _KINDS.items():
        moves = defaultdict[tuple[int, int], list[str]](list)
        for joint in JOINTS:
            moves[then.registers[joint][name], now.registers[joint][name]].append(joint)
        for (old, new), joints in moves.items():
            if old != new:
                yield _about(kind, joints, f"{name} went from {old} to {new} in {{}}.")


def changed_file(then: Recording, file: ArmCalibration) -> Iterator[Finding]:
    """Compare a LeRobot calibration file with the one that the servos held."""
    return _changed_frame(then.registers, frame_registers(file))


def _changed_frame(then: Registers, now: Registers) -> Iterator[Finding]:
    if joints := other_frames(then, now):
        text = "LeRobot's calibration of {} is another one, so the offsets no longer hold."
        yield _about("lerobot_calibration", joints, text)


def _about(kind: str, joints: list[str], text: str) -> Finding:
    where = "every joint" if len(joints) == len(JOINTS) else ", ".join(joints)
    return Finding(kind, joints[0] if len(joints) == 1 else None, text.format(where))


# Tells a changed acceleration limit from one that only differs between the arm's programs.
#
# The limit is a register in RAM, so a calibration's own logs may have had several. A new log may
# have any of those, unless it repeats the commands of one of them: then it must have that log's.

_UNLIMITED_RAD_S2 = 300
_LAGS_S = np.arange(-0.2, 0.2, 0.005)


def choose_limits(baseline: Baseline, comparison: Comparison, values: Values) -> None:
    """Replay each log from now on with the limit that suits it, of those the calibration saw."""
    profiles = _profiles(baseline, comparison, values)
    comparison.bench = comparison.bench.with_acceleration_limits(
        {
            log: float(profiles.limits_rad_s2[cost.argmin()])
            for log, cost in profiles.costs.items()
            if cost.argmin()
        }
    )


def judge_limits(
    baseline: Baseline,
    comparison: Comparison,
    values: Values,
    logs: Sequence[Recording],
    motions: Sequence[Motion],
) -> tuple[list[Finding], list[str]]:
    """Return the logs that lag otherwise than their twins as findings, and a note on the rest."""
    profiles, published = _profiles(baseline, comparison, values), baseline.limits_rad_s2[0]
    findings, others = [], profiles.exceptions()
    for log in profiles.costs:
        twins = baseline.twins(motions[log])
        then = {twin: baseline.accelerations.get(twin, published) for twin in twins}
        now = [profiles.exceptions(limit).get(log) for limit in then.values()]
        if now and all(now) and (limit := now[0]):
            name, before = baseline.recordings[twins[0]].name, then[twins[0]]
            lag_s = _lag_s(comparison, values, log, np.array([before, limit]))
            text = (
                f"In {logs[log].name} the arm lags {1000 * abs(lag_s):.0f} ms "
                f"{'more' if lag_s > 0 else 'less'} than it did on like commands in {name}. It "
                f"moves as with {_spoken(limit)}, but had {_spoken(before)}."
            )
            findings.append(Finding("lag", None, text, float(np.log(before / limit))))
            others.pop(log, None)
    note = (
        f"The model has {_spoken(published)}. Like some of the calibration's own logs, these were "
        f"driven with another, and are judged by that: {', '.join(logs[i].name for i in others)}."
    )
    return findings, [note] if others else []


def _profiles(baseline: Baseline, comparison: Comparison, values: Values) -> LimitCosts:
    bench, windows = comparison.bench, comparison.windows
    noise_rad = bench.excluding(()).least_squares(windows).noise(values)
    return try_limits(bench, windows, values, baseline.limits_rad_s2, noise_rad)


def _lag_s(comparison: Comparison, values: Values, log: int, limits_rad_s2: Floats) -> float:
    """Return the shift in time that best turns the first limit's replay into the second's."""
    windows = [window for window in comparison.windows if window.log == log]
    problem = comparison.bench.with_acceleration_limits({}).least_squares(windows)
    pairs = problem.each(values | {"acceleration": limits_rad_s2[:, None]}, lambda _, each: each)
    misfits = np.zeros(len(_LAGS_S))
    for window, pair in zip(windows, pairs, strict=True):
        time_s, (before, after) = window.motion.time_s, np.moveaxis(pair[:, :-1], -1, 0)
        misfits += [np.sum((interpolate(time_s - s, time_s, before) - after) ** 2) for s in _LAGS_S]
    return float(_LAGS_S[misfits.argmin()])


def _spoken(limit_rad_s2: float) -> str:
    if limit_rad_s2 > _UNLIMITED_RAD_S2:
        return "no acceleration limit"
    return f"an acceleration limit of {limit_rad_s2:.0f} rad/s²"


# How much an arm seems to change from one stretch of its calibration's own motion to the next.
#
# A real gearbox's friction varies with the angle and the hour, and the model's own error imitates
# other changes on other motion. Whatever did so during the calibration will do so again.

type Wander = Mapping[ChangeHypothesis, float]
"""A standard deviation of each suspect's amount."""

_MAX_S = 480.0
_STRETCH_S = 25.0


@lru_cache(maxsize=1)
def wander(baseline: Baseline) -> Wander:
    """Return the scatter of each kind's amounts, beyond what their own sigmas account for."""

    def weigh(stretch: list[Window]) -> list[Evidence]:
        with ThreadPoolExecutor(1) as own:  # A stretch has too few windows to share them out.
            comparison = Comparison(baseline, stretch, own)
            choose_limits(baseline, comparison, baseline.values)
            comparison.leave_out_contacts(baseline.values)
            return [comparison.weigh(baseline.values, suspect) for suspect in SUSPECTS]

    with ThreadPoolExecutor(2) as pool:
        weighed = list(chain.from_iterable(pool.map(weigh, _stretches(baseline))))

    def scatter(suspect: ChangeHypothesis) -> float:
        own = [(each.amount, each.sigma) for each in weighed if each.suspect.kind == suspect.kind]
        squares, variances = np.square(own).T
        weights = 1 / (variances + suspect.least**2)
        return float(np.sqrt(max(np.average(squares - variances, weights=weights**2), 0)))

    return {suspect: scatter(suspect) for suspect in SUSPECTS}


def _stretches(baseline: Baseline) -> list[list[Window]]:
    logs = baseline.recordings
    windows = most_informative(cut(logs, [arm_motion(log) for log in logs], len(logs)), _MAX_S)
    stretches = []
    for _, group in groupby(windows, key=lambda window: window.log):
        own = list(group)
        count = int(np.clip(round(duration_s(own) / _STRETCH_S), 1, len(own)))
        stretches += [[own[i] for i in part] for part in np.array_split(range(len(own)), count)]
    return stretches


_MAX_COMPARED_S = 900.0
_LEAST_S = 6.0
_MOVING_RAD = 0.05
_ROUNDS = 4
_RIVAL_SHARE = 0.93
_MINOR_SHARE = 0.1
"""A large change is never modelled exactly. What explains less than this beside it may be that."""
_MOSTLY = 0.7
_MISFIT = 3.0


def check_arm(
    baseline: Baseline,
    logs: Sequence[Recording],
    lerobot_file: ArmCalibration | None = None,
    progress: Progress = lambda _: None,
) -> Check:
    """Compare logs of one state of an arm, and its LeRobot file if given, with its calibration."""
    stated = []
    if then := baseline.described:
        stated += [finding for log in logs for finding in changed_settings(then, log)]
        stated += changed_file(then, lerobot_file) if lerobot_file else []
    stated = list(dict.fromkeys(stated))
    if not (moving := [log for log in logs if _moves(log)]):
        return Check(stated, ["The arm hardly moves in them, or for only a few seconds."])
    moving, motions = screen(moving, len(moving))
    windows = most_informative(cut(moving, motions, len(moving)), _MAX_COMPARED_S)
    # Motion hardly tells supply from gain. Where a log states one, the other is cleared.
    kinds, alike = {finding.kind for finding in stated}, {"voltage", "gains"}
    cleared = alike - kinds if kinds & alike else set()
    with threadpool_limits(1), ThreadPoolExecutor(2) as pool:
        progress("Measuring how much the arm varied during its calibration")
        suspects = {s: sigma for s, sigma in wander(baseline).items() if s.kind not in cleared}
        progress("Comparing the motion with the model")
        check = _compare(baseline, moving, motions, windows, suspects, pool)
    return replace(check, findings=[*stated, *check.findings])


def _moves(log: Recording) -> bool:
    motion = arm_motion(log)
    spans_rad = np.ptp([motion.commands_at(motion.time_s), motion.readings_at(motion.time_s)], 1)
    free_s = sum(s.end_s - s.start_s for s in log.segments if s.role != "transit")
    long = (free_s if log.segments else motion.duration_s) >= _LEAST_S
    return long and bool((spans_rad > _MOVING_RAD).all(axis=0).any())


def _compare(
    baseline: Baseline,
    logs: Sequence[Recording],
    motions: Sequence[Motion],
    windows: Sequence[Window],
    suspects: Wander,
    pool: Executor,
) -> Check:
    comparison = Comparison(baseline, windows, pool)
    # A large change looks like contact, so contacts are sought beside the likeliest change.
    choose_limits(baseline, comparison, baseline.values)
    first, limits = (
        _weigh_all(comparison, baseline.values, suspects),
        comparison.bench.acceleration_limits_rad_s2,
    )
    guess = first[0].suspect.applied(baseline.values, first[0].amount)
    choose_limits(baseline, comparison, guess)
    contacts = comparison.leave_out_contacts(guess)
    if contacts or limits != comparison.bench.acceleration_limits_rad_s2:
        first = _weigh_all(comparison, baseline.values, suspects)

    amounts = _explain(comparison, baseline.values, suspects, first)
    values = _applied(baseline.values, amounts)
    lags, notes = judge_limits(baseline, comparison, values, logs, motions)
    errors = np.concatenate(comparison.errors(values))[..., 0]
    compared_s = BIN_S * np.isfinite(errors).any(axis=1).sum()
    notes += _contact_notes(contacts, duration_s(windows))
    if compared_s < (1 - _MOSTLY) * duration_s(windows):
        notes.append("That is most of the motion. If nothing was in the arm's way, recalibrate.")
        return Check(notes=notes, trusted=False)
    astray = np.sum(np.abs(errors) > _MISFIT, axis=0) > np.isfinite(errors).sum(axis=0) / 2
    findings = [*_name(comparison, baseline.values, suspects, amounts, first), *lags]
    if astray.any():
        names = ", ".join(np.array(JOINTS)[astray])
        notes.append(
            f"The model misses the motion of {names} in a way that nothing explains. If these "
            "logs are of this arm, recalibrate."
        )
    residuals_rad = np.concatenate(
        comparison.bench.least_squares(windows).residuals(baseline.values)
    )
    return Check(
        findings=findings,
        notes=notes,
        visible={each.suspect: each.visible for each in first},
        compared_s=compared_s,
        error_deg=float(np.degrees(np.sqrt(np.nanmean(residuals_rad[:, :-1] ** 2)))),
        trusted=not astray.any(),
    )


def _weigh_all(comparison: Comparison, values: Values, suspects: Wander) -> list[Evidence]:
    """Return the evidence, with what explains most first."""
    weighed = [comparison.weigh(values, *each) for each in suspects.items()]
    return sorted(weighed, key=lambda evidence: -evidence.explained)


def _applied(values: Values, amounts: Mapping[ChangeHypothesis, float]) -> Values:
    for suspect, amount in amounts.items():
        values = suspect.applied(values, amount)
    return values


def _explain(
    comparison: Comparison, values: Values, suspects: Wander, ranked: Sequence[Evidence]
) -> dict[ChangeHypothesis, float]:
    """Take what explains most, even if it is too small to report, while anything convinces."""
    amounts: dict[ChangeHypothesis, float] = {}
    while len(amounts) < _ROUNDS and any(evidence.convincing for evidence in ranked):
        amounts[ranked[0].suspect] = ranked[0].amount
        others = {suspect: sigma for suspect, sigma in suspects.items() if suspect not in amounts}
        ranked = _weigh_all(comparison, _applied(values, amounts), others)
    return amounts


def _name(
    comparison: Comparison,
    values: Values,
    suspects: Wander,
    amounts: Mapping[ChangeHypothesis, float],
    first: Sequence[Evidence],
) -> Iterator[Finding]:
    """Yield the changes that are still needed when all the others are granted."""
    for suspect in amounts:
        others = {other: amount for other, amount in amounts.items() if other != suspect}
        evidence = comparison.weigh(_applied(values, others), suspect, suspects[suspect])
        leading = suspect == first[0].suspect
        if evidence.convincing and (
            leading or evidence.explained > _MINOR_SHARE * first[0].explained
        ):
            text = suspect.describe(evidence.amount)
            if leading and first[1].explained > _RIVAL_SHARE * first[0].explained:
                rival = first[1].suspect
                text += f" A change of {rival.size(first[1].amount)} in {rival.title} fits as well."
            yield Finding(suspect.kind, suspect.joint, text, evidence.amount)


def _contact_notes(contacts: Sequence[Exclusion], total_s: float) -> list[str]:
    if not contacts:
        return []
    left_s = min(sum(each.end_s - each.start_s for each in contacts), total_s)
    return [f"{left_s:.0f} s were left out, in which the arm seems to touch or hold something."]
