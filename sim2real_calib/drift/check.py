"""Tells whether an arm has changed since its calibration. docs/recalibration.md has the method."""

import math
import textwrap
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from enum import IntEnum
from typing import Literal

import numpy as np
from threadpoolctl import threadpool_limits

from sim2real_calib.arm.lerobot_calibration import ArmCalibration
from sim2real_calib.arrays import Floats
from sim2real_calib.drift.evidence import (
    EVIDENCE,
    Baseline,
    ChangeEvidence,
    ChangeHypothesis,
    Comparison,
    Kind,
    baseline_scatter,
)
from sim2real_calib.estimation.optimiser import Progress
from sim2real_calib.estimation.parameters import Values
from sim2real_calib.logs.recording import Motion, Recording, Registers, arm_motion, interpolate
from sim2real_calib.logs.screening import frame_registers, other_frames, screen
from sim2real_calib.logs.windows import cut, duration_s, most_informative

type FindingKind = Kind | Literal["settings", "lerobot_calibration"]
type ByHypothesis = Mapping[ChangeHypothesis, float]


@dataclass(frozen=True)
class CheckConfig:
    """What a check compares and reports. Tuned by judgement, on the same runs as ``EVIDENCE``."""

    least_log_s: float = 6.0  # A log counts if it is this long,
    moving_rad: float = 0.05  # and if a joint is sent this far and follows.
    most_compared_s: float = 900.0
    least_free_share: float = 0.3  # With less of the motion free of contact, it cannot tell.
    # Nor can it if the logs would hide a gross change of one of these.
    vital_kinds: tuple[Kind, ...] = ("payload", "voltage", "delay")
    misfit_sigmas: float = 3.0  # Nor if a joint's error exceeds this for half of the time.
    most_changes: int = 4
    minor_share: float = 0.1  # What explains less beside a large change may be that one's misfit.
    rival_share: float = 0.93  # A runner-up that explains this share is named too.
    supply_share: float = 0.08  # A logged voltage that differs by more is a change.
    command_step_s: float = 0.2  # Two logs' commands, sampled this often, are alike
    alike_share: float = 0.1  # if their quantiles agree within this share of their spread.
    command_quantiles: tuple[float, ...] = tuple(np.linspace(0.02, 0.98, 25))
    lags_s: tuple[float, ...] = tuple(np.arange(-0.2, 0.2, 0.005))  # The lags that are tried.
    unlimited_rad_s2: float = 300.0  # A higher acceleration limit is reported as none.


CHECK = CheckConfig()

_WORDING: dict[Kind, tuple[str, str]] = {
    "payload": ("payload", "The arm moves as if its payload had changed by {size}."),
    "voltage": ("supply", "The servos push as if their supply had changed by {size}."),
    "gains": ("P gain", "The servos push as if their P gain had changed by {size}."),
    "delay": ("delay", "The delay from command to motion has changed by {size}."),
    "lag": (
        "acceleration limit",
        "The arm lags as if its acceleration limit had changed by {size}.",
    ),
    "friction": ("friction", "The friction of {joint} has changed by about {size}."),
    "horn": ("horn angle", "Gravity pulls as if the horn of {joint} had turned by {size}."),
}
"""Each kind's title, and the sentence that reports it."""
_REGISTERS: dict[FindingKind, tuple[str, ...]] = {
    "gains": ("P_Coefficient", "D_Coefficient", "I_Coefficient"),
    "lag": ("Acceleration",),
    "settings": (
        *("Torque_Limit", "Minimum_Startup_Force", "DTs"),
        *("CW_Dead_Zone", "CCW_Dead_Zone", "Maximum_Velocity_Limit"),
    ),
}


class Verdict(IntEnum):
    """The values are the exit statuses of ``check``."""

    UNCHANGED = 0
    CHANGED = 3
    CANNOT_TELL = 4


@dataclass(frozen=True)
class DriftFinding:
    """One change, of one joint or of none. It has an ``amount`` if the motion showed it."""

    kind: FindingKind
    joint: str | None
    text: str
    amount: float | None = None


@dataclass(frozen=True)
class DriftCheck:
    """The result of comparing some logs with a calibration."""

    findings: Sequence[DriftFinding] = ()
    notes: Sequence[str] = ()
    visible: ByHypothesis = field(default_factory=dict)  # The least amounts that would have shown.
    compared_s: float = 0.0  # How much motion counted.
    error_deg: float = math.nan  # The calibration's RMS error on it, without the gripper.
    trusted: bool = True  # False if the model misses the motion in a way that no finding explains.

    @property
    def verdict(self) -> Verdict:
        if self.findings:
            return Verdict.CHANGED
        blind = not self.visible or any(each.kind in CHECK.vital_kinds for each in self._hidden)
        return Verdict.CANNOT_TELL if blind or not self.trusted else Verdict.UNCHANGED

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
            motion = f"{self.compared_s:.0f} s of motion"
            lines.append(f"The model's RMS error on {motion} is {self.error_deg:.2f}°.")
        lines += [f"Note: {note}" for note in self.notes]
        if self.compared_s and self.trusted and not self.findings:
            lines += self._sensitivity()
        return "\n".join(textwrap.fill(line, 96, subsequent_indent="  ") for line in lines)

    @property
    def _hidden(self) -> list[ChangeHypothesis]:
        return [each for each, amount in self.visible.items() if amount > each.gross]

    def _sensitivity(self) -> Iterator[str]:
        shown, hidden = [], []
        for kind, (title, _) in _WORDING.items():
            unseen = [each for each in self._hidden if each.kind == kind]
            seen = [
                x for each, x in self.visible.items() if each.kind == kind and each not in unseen
            ]
            if not seen:
                hidden.append(title)
                continue
            sizes = dict.fromkeys(_size(kind, x, signed=False) for x in (min(seen), max(seen)))
            shown.append(f"{title} {' to '.join(sizes)}")
            if joints := ", ".join(each.joint for each in unseen if each.joint):
                hidden.append(f"{title} of {joints}")
        if shown:
            yield f"The least changes that these logs would show: {'; '.join(shown)}."
        if hidden:
            yield f"They say nothing of: {'; '.join(hidden)}."


def check_drift(
    baseline: Baseline,
    logs: Sequence[Recording],
    lerobot_file: ArmCalibration | None = None,
    progress: Progress = lambda _: None,
) -> DriftCheck:
    """Compare logs of one state of an arm, and its LeRobot file if given, with its calibration."""
    logs, stated = [replace(log, robot=baseline.base.robot) for log in logs], []
    if then := baseline.described:
        stated += [finding for log in logs for finding in _changed_settings(then, log)]
        stated += _changed_frame(then, frame_registers(lerobot_file)) if lerobot_file else []
    stated = list(dict.fromkeys(stated))
    if not (moving := [log for log in logs if _moves(log)]):
        return DriftCheck(stated, ["The arm hardly moves in them, or for only a few seconds."])
    moving, motions = screen(moving, len(moving))
    windows = most_informative(cut(moving, motions, len(moving)), CHECK.most_compared_s)
    # Motion hardly tells supply from gain. Where a log states one, the other is ruled out.
    kinds, alike = {finding.kind for finding in stated}, {"voltage", "gains"}
    ruled_out = alike - kinds if kinds & alike else set()
    with threadpool_limits(1), ThreadPoolExecutor(2) as pool:
        progress("Measuring how much the arm varied during its calibration")
        scatter = {h: x for h, x in baseline_scatter(baseline).items() if h.kind not in ruled_out}
        progress("Comparing the motion with the model")
        check = _check_motion(Comparison.of(baseline, windows, pool), scatter, moving, motions)
    return replace(check, findings=[*stated, *check.findings])


def _changed_settings(then: Recording, now: Recording) -> Iterator[DriftFinding]:
    """Yield the changes that a log states outright, in its supply and its registers."""
    before_v, after_v = then.supply_v, now.supply_v
    if before_v and after_v and abs(after_v / before_v - 1) > CHECK.supply_share:
        text = f"The supply went from {before_v:.1f} to {after_v:.1f} V."
        yield DriftFinding("voltage", None, text)
    if not now.registers:
        return
    yield from _changed_frame(then, now.registers)
    for kind, names in _REGISTERS.items():
        for name in names:
            moves = defaultdict[tuple[int, int], list[str]](list)
            for joint in then.robot.joint_names:
                moves[then.registers[joint][name], now.registers[joint][name]].append(joint)
            for (old, new), joints in moves.items():
                if old != new:
                    yield _stated(then, kind, joints, f"{name} went from {old} to {new} in {{}}.")


def _changed_frame(then: Recording, now: Registers) -> Iterator[DriftFinding]:
    if joints := other_frames(then.registers, now):
        text = "LeRobot's calibration of {} is another one, so the offsets no longer hold."
        yield _stated(then, "lerobot_calibration", joints, text)


def _stated(log: Recording, kind: FindingKind, joints: list[str], text: str) -> DriftFinding:
    where = "every joint" if len(joints) == len(log.robot.joints) else ", ".join(joints)
    return DriftFinding(kind, joints[0] if len(joints) == 1 else None, text.format(where))


def _moves(log: Recording) -> bool:
    motion = arm_motion(log)
    spans_rad = np.ptp([motion.commands_at(motion.time_s), motion.readings_at(motion.time_s)], 1)
    free_s = sum(s.end_s - s.start_s for s in log.segments if s.role != "transit")
    long = (free_s if log.segments else motion.duration_s) >= CHECK.least_log_s
    return long and bool((spans_rad > CHECK.moving_rad).all(axis=0).any())


def _check_motion(
    whole: Comparison, scatter: ByHypothesis, logs: Sequence[Recording], motions: Sequence[Motion]
) -> DriftCheck:
    robot, total_s = whole.baseline.base.robot, duration_s(whole.windows)
    # A large change looks like contact, so contacts are sought beside the likeliest change.
    ranked = _rank(whole, scatter, {})
    guess = _applied(whole, {ranked[0].hypothesis: ranked[0].amount})
    comparison = whole.with_best_limits(guess).without_contacts(guess)
    problem, contacts = comparison.problem, comparison.problem.exclusions
    if contacts or problem.acceleration_limits_rad_s2 != whole.problem.acceleration_limits_rad_s2:
        ranked = _rank(comparison, scatter, {})

    granted = _grant(comparison, scatter, ranked)
    values = _applied(comparison, granted)
    lags, notes = _judge_limits(comparison, values, logs, motions)
    errors = comparison.errors(values)[..., 0]
    compared_s = EVIDENCE.bin_s * np.isfinite(errors).any(axis=1).sum()
    if contacts:
        lost_s = min(sum(each.end_s - each.start_s for each in contacts), total_s)
        notes.append(
            f"{lost_s:.0f} s were left out, in which the arm seems to touch or hold something."
        )
    if compared_s < CHECK.least_free_share * total_s:
        notes.append("That is most of the motion. If nothing was in the arm's way, recalibrate.")
        return DriftCheck(notes=notes, trusted=False)
    misses = np.sum(np.abs(errors) > CHECK.misfit_sigmas, axis=0)
    if missed := robot.names_of(misses > np.isfinite(errors).sum(axis=0) / 2):
        notes.append(
            f"The model misses the motion of {', '.join(missed)} in a way that nothing explains. "
            "If these logs are of this arm, recalibrate."
        )
    residuals = problem.least_squares(whole.windows).residuals(whole.baseline.values)
    arm_residuals_rad = np.concatenate(residuals).compress(robot.is_arm, axis=1)
    visible = {each.hypothesis: each.visible for each in ranked}
    return DriftCheck(
        findings=[*_findings(comparison, scatter, granted, ranked), *lags],
        notes=notes,
        visible={hypothesis: visible[hypothesis] for hypothesis in scatter},
        compared_s=compared_s,
        error_deg=float(np.degrees(np.sqrt(np.nanmean(arm_residuals_rad**2)))),
        trusted=not missed,
    )


def _applied(comparison: Comparison, amounts: ByHypothesis) -> Values:
    values = comparison.baseline.values
    for hypothesis, amount in amounts.items():
        values = hypothesis.applied(values, amount)
    return values


def _rank(
    comparison: Comparison, scatter: ByHypothesis, granted: ByHypothesis
) -> list[ChangeEvidence]:
    """Weigh the other hypotheses beside those granted. What explains most comes first."""
    values = _applied(comparison, granted)
    weighed = [comparison.weigh(values, h, x) for h, x in scatter.items() if h not in granted]
    return sorted(weighed, key=lambda evidence: -evidence.explained)


def _grant(
    comparison: Comparison, scatter: ByHypothesis, ranked: Sequence[ChangeEvidence]
) -> ByHypothesis:
    """While any hypothesis convinces, grant the best one, even if it is too small to report."""
    granted: dict[ChangeHypothesis, float] = {}
    while len(granted) < CHECK.most_changes and any(each.convincing for each in ranked):
        granted[ranked[0].hypothesis] = ranked[0].amount
        ranked = _rank(comparison, scatter, granted)
    return granted


def _findings(
    comparison: Comparison,
    scatter: ByHypothesis,
    granted: ByHypothesis,
    ranked: Sequence[ChangeEvidence],
) -> Iterator[DriftFinding]:
    """Yield the changes that are still needed when all the others are granted."""
    best, rival, *_ = ranked
    for hypothesis in granted:
        others = {other: amount for other, amount in granted.items() if other != hypothesis}
        evidence = comparison.weigh(_applied(comparison, others), hypothesis, scatter[hypothesis])
        leading = hypothesis == best.hypothesis
        major = leading or evidence.explained > CHECK.minor_share * best.explained
        if evidence.convincing and major:
            kind, joint, amount = hypothesis.kind, hypothesis.joint, evidence.amount
            text = _WORDING[kind][1].format(joint=joint or "every joint", size=_size(kind, amount))
            if leading and rival.explained > CHECK.rival_share * best.explained:
                other = rival.hypothesis
                title = _WORDING[other.kind][0] + (f" of {other.joint}" if other.joint else "")
                text += (
                    f" A change of {_size(other.kind, rival.amount)} in the {title} fits as well."
                )
            yield DriftFinding(kind, joint, text, amount)


def _judge_limits(
    comparison: Comparison, values: Values, logs: Sequence[Recording], motions: Sequence[Motion]
) -> tuple[list[DriftFinding], list[str]]:
    """Return the logs whose acceleration limit has changed, and a note on those with another.

    The limit is a register in RAM, so a calibration's own logs may have had several. A new log may
    have any of those, unless it repeats the commands of one of them: then it must have that log's.
    """
    baseline, tried = comparison.baseline, comparison.limit_costs(values)
    published, is_arm = baseline.limits_rad_s2[0], baseline.base.robot.is_arm
    known = [_command_quantiles(arm_motion(log))[..., is_arm] for log in baseline.recordings]
    findings, others = [], tried.exceptions()
    for log in tried.costs:
        own = _command_quantiles(motions[log])[..., is_arm]
        alike = [index for index, theirs in enumerate(known) if _are_alike(own, theirs)]
        then = [baseline.accelerations.get(index, published) for index in alike]
        now = [tried.exceptions(limit).get(log) for limit in then]
        if now and all(now) and (after := now[0]):
            name, before = baseline.recordings[alike[0]].name, then[0]
            lag_s = _lag_s(comparison, values, log, np.array([before, after]))
            text = (
                f"In {logs[log].name} the arm lags {1000 * abs(lag_s):.0f} ms "
                f"{'more' if lag_s > 0 else 'less'} than it did on like commands in {name}. It "
                f"moves as with {_limit_text(after)}, but had {_limit_text(before)}."
            )
            findings.append(DriftFinding("lag", None, text, float(np.log(before / after))))
            others.pop(log, None)
    names = ", ".join(logs[index].name for index in others)
    note = (
        f"The model has {_limit_text(published)}. Like some of the calibration's own logs, these "
        f"were driven with another, and are judged by that: {names}."
    )
    return findings, [note] if others else []


def _command_quantiles(motion: Motion) -> Floats:
    """Return quantiles of the commands and of their steps, which need no common clock."""
    commands_rad = motion.commands_at(motion.steps_s(CHECK.command_step_s))
    steps_rad = np.diff(commands_rad, axis=0, prepend=commands_rad[:1])
    return np.asarray(np.quantile([commands_rad, steps_rad], CHECK.command_quantiles, axis=1))


def _are_alike(own: Floats, theirs: Floats) -> bool:
    spreads = np.abs(theirs - np.median(theirs, axis=0)).sum((0, 2))
    return bool(np.all(np.abs(own - theirs).sum((0, 2)) <= CHECK.alike_share * spreads))


def _lag_s(comparison: Comparison, values: Values, log: int, limits_rad_s2: Floats) -> float:
    """Return the shift in time that best turns the first limit's replay into the second's."""
    windows = [window for window in comparison.windows if window.log == log]
    replays = comparison.problem.with_acceleration_limits({}).least_squares(windows)
    pairs = replays.each(values | {"acceleration": limits_rad_s2[:, None]}, lambda _, each: each)
    misfits = np.zeros(len(CHECK.lags_s))
    for window, pair in zip(windows, pairs, strict=True):
        time_s = window.motion.time_s
        before, after = np.moveaxis(pair[:, window.robot.is_arm], -1, 0)
        shifted = (interpolate(time_s - lag_s, time_s, before) for lag_s in CHECK.lags_s)
        misfits += [np.sum((each - after) ** 2) for each in shifted]
    return float(CHECK.lags_s[misfits.argmin()])


def _limit_text(limit_rad_s2: float) -> str:
    if limit_rad_s2 > CHECK.unlimited_rad_s2:
        return "no acceleration limit"
    return f"an acceleration limit of {limit_rad_s2:.0f} rad/s²"


def _size(kind: Kind, amount: float, signed: bool = True) -> str:
    sign = "+" if signed else ""
    match kind:
        case "payload":
            return f"{1000 * amount:{sign}.0f} g"
        case "delay":
            return f"{1000 * amount:{sign}.0f} ms"
        case "horn":
            return f"{np.degrees(amount):{sign}.0f}°"
    # More lag is a lower acceleration limit.
    return f"{np.expm1(-amount if signed and kind == 'lag' else amount):{sign}.0%}"
