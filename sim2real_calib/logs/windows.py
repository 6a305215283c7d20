"""Cuts recordings into stretches that can be replayed independently, and sets some aside."""

import math
from bisect import bisect
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Literal

import numpy as np

from sim2real_calib.arm.robot import Robot
from sim2real_calib.arrays import Floats
from sim2real_calib.errors import InputError
from sim2real_calib.logs.recording import Motion, Recording, split_episodes

type Span = tuple[float, float]

LEAD_IN_S = 1.0
"""A replay starts from rest, so it needs this long to forget how it began."""

MAX_FIT_S = 1200.0
_MAX_HELD_OUT_S = 200.0
_WINDOW_S = (1.5, 10.0)
_HELD_OUT_EVERY = 7
_LEAST_EPISODES = 3
_MIN_FIT_S = 2.0
_GAP_S = 0.1
_GAP_PERIODS = 3.5
_SPEED_BINS_RAD_S = (-2, -1, -0.4, -0.1, -0.02, 0.02, 0.1, 0.4, 1, 2)
_ANGLE_BINS_RAD = np.arange(-1.6, 1.7, 0.4)


@dataclass(frozen=True)
class Exclusion:
    """A stretch of a log that is neither fitted nor scored.

    Attributes:
        log: The log's index.
        start_s: On the log's clock.
        end_s: Likewise.
        kind: A stall is a contact that holds one joint still, far from its goal.
        joint: The joint that was pushed furthest from the model, if any.
        peak_rad: How far.
        grasp: Whether only the gripper is left out: what it squeezes does not push the arm.
    """

    log: int
    start_s: float
    end_s: float
    kind: Literal["contact", "stall", "dropped samples"]
    joint: str | None = None
    peak_rad: float = 0.0
    grasp: bool = False


@dataclass(frozen=True, eq=False)
class Window:
    """A stretch of the log with index ``log``, whose readings count from ``start_s`` on."""

    robot: Robot
    log: int
    motion: Motion
    start_s: float
    held_out: bool

    @property
    def end_s(self) -> float:
        return float(self.motion.time_s[-1])

    @property
    def period_s(self) -> float:
        return self.motion.duration_s / (len(self.motion.time_s) - 1)

    def counted(self, exclusions: Sequence[Exclusion] = ()) -> Floats:
        """Return the readings, with NaN in the lead-in and in the stretches that are left out."""
        time_s, readings = self.motion.time_s, self.motion.readings.copy()
        readings[time_s < self.start_s] = np.nan
        for each in exclusions:
            if each.log == self.log:
                rows = slice(*np.searchsorted(time_s, (each.start_s, each.end_s)))
                readings[rows, self.robot.is_gripper if each.grasp else slice(None)] = np.nan
        return readings


def gaps(motion: Motion) -> list[Span]:
    """Return the spans in which samples were dropped."""
    if not len(intervals_s := np.diff(motion.time_s)):
        return []
    limit_s = max(_GAP_S, _GAP_PERIODS * float(np.median(intervals_s)))
    return [tuple(motion.time_s[i : i + 2]) for i in np.flatnonzero(intervals_s > limit_s)]


def dropped_samples(recordings: Sequence[Recording], motions: Sequence[Motion]) -> list[Exclusion]:
    """Return the gaps that lie within motion that would have been used."""
    return [
        Exclusion(log, start_s, end_s, "dropped samples")
        for log, (recording, motion) in enumerate(zip(recordings, motions, strict=True))
        for part in split_episodes(recording, motion)
        for start_s, end_s in gaps(part)
        if any(
            first_s < start_s and end_s < last_s for (first_s, last_s), _ in plan_spans(recording)
        )
    ]


def cut(recordings: Sequence[Recording], motions: Sequence[Motion], fitted: int) -> list[Window]:
    """Return the windows of all logs. Those from index ``fitted`` on are only for scoring.

    Where neither that nor a plan holds any motion out, every seventh episode or window is.
    """
    total_s = sum(motion.duration_s for motion in motions[:fitted])
    length_s = float(np.clip(total_s / (2 * _HELD_OUT_EVERY), *_WINDOW_S))
    windows = [
        window
        for log, (recording, motion) in enumerate(zip(recordings, motions, strict=True))
        for span, held_out in _unbroken_spans(recording, motion)
        for window in _cut_span(
            recording.robot, log, motion, span, held_out or log >= fitted, length_s
        )
    ]
    for log in range(fitted, len(recordings)):
        if not any(window.log == log for window in windows):
            advice = _advice([recordings[log]], [motions[log]])
            raise InputError(f"{recordings[log].name} is too short to score a model on. {advice}")
    if windows and not any(window.held_out for window in windows):
        groups = _groups(recordings, windows)
        for group in groups[min(_HELD_OUT_EVERY, len(groups)) // 2 :: _HELD_OUT_EVERY]:
            for index in group:
                windows[index] = replace(windows[index], held_out=True)
    if (usable_s := duration_s([w for w in windows if not w.held_out])) < _MIN_FIT_S:
        raise InputError(
            f"the logs leave {usable_s:.1f} s of unbroken motion to fit, and {_MIN_FIT_S:.0f} s "
            f"is the least. {_advice(recordings[:fitted], motions[:fitted])}"
        )
    return windows


def thin(windows: Sequence[Window], fitted: int) -> list[Window]:
    """Keep what is worth the time of long logs, and all of those that are only for scoring."""
    kept = set(most_informative([w for w in windows if not w.held_out], MAX_FIT_S))
    held_out = [window for window in windows if window.held_out and window.log < fitted]
    kept.update(held_out[:: max(1, math.ceil(duration_s(held_out) / _MAX_HELD_OUT_S))])
    return [window for window in windows if window in kept or window.log >= fitted]


def duration_s(windows: Sequence[Window]) -> float:
    return sum(window.end_s - window.start_s for window in windows)


def most_informative(windows: Sequence[Window], budget_s: float) -> list[Window]:
    """Choose windows, one at a time, for the speeds and poses that the choice so far lacks."""
    if duration_s(windows) <= budget_s:
        return list(windows)
    visits = np.array([_visits_s(window) for window in windows])
    seen, chosen, spent_s = np.full(visits.shape[1], 0.2), list[int](), 0.0
    while spent_s < budget_s:
        gains = np.log1p(visits / seen).sum(axis=1)
        gains[chosen] = -1
        chosen.append(best := int(gains.argmax()))
        seen += visits[best]
        spent_s += duration_s([windows[best]])
    return [windows[index] for index in sorted(chosen)]


def _visits_s(window: Window, step_s: float = 0.1) -> Floats:
    """Return the time that each joint spends at each speed, and moving through each angle."""
    angles = window.motion.readings_at(window.motion.steps_s(step_s))
    speeds = np.diff(angles, axis=0) / step_s
    at_speed = np.digitize(speeds, _SPEED_BINS_RAD_S)
    at_angle = np.where(np.abs(speeds) > 0.02, np.digitize(angles[1:], _ANGLE_BINS_RAD), -1)
    bins = np.arange(len(_SPEED_BINS_RAD_S) + 1)
    return np.ravel(step_s * (np.hstack([at_speed, at_angle])[..., None] == bins).sum(axis=0))


def plan_spans(recording: Recording) -> list[tuple[Span, bool]]:
    """Return the plan's runs of segments that are fitted or held out, or else the whole log."""
    if not recording.segments:
        return [((-math.inf, math.inf), False)]
    spans: list[tuple[Span, bool]] = []
    for segment in recording.segments:
        if segment.role != "transit":
            start_s, held_out = segment.start_s, segment.role == "held_out"
            if spans and spans[-1][1] == held_out and start_s - spans[-1][0][1] < _GAP_S:
                start_s = spans.pop()[0][0]
            spans.append(((start_s, segment.end_s), held_out))
    return spans


def _unbroken_spans(recording: Recording, motion: Motion) -> Iterator[tuple[Span, bool]]:
    """Cut the spans at gaps, after each of which a replay needs its lead-in."""
    edges_s = np.concatenate([motion.time_s[:1], *gaps(motion), motion.time_s[-1:]])
    firsts_s, lasts_s = edges_s[::2] + LEAD_IN_S, edges_s[1::2] + 1e-6
    for (start_s, end_s), held_out in plan_spans(recording):
        for run in np.flatnonzero((firsts_s < end_s) & (start_s < lasts_s)):
            yield (max(start_s, firsts_s[run]), min(end_s, lasts_s[run])), held_out


def _cut_span(
    robot: Robot, log: int, motion: Motion, span: Span, held_out: bool, length_s: float
) -> Iterator[Window]:
    start_s, end_s = span
    if end_s - start_s >= _WINDOW_S[0] / 3:
        count = math.ceil((end_s - start_s) / length_s)
        for begin_s, stop_s in pairwise(np.linspace(start_s, end_s, count + 1).tolist()):
            yield Window(
                robot, log, motion.between(begin_s - LEAD_IN_S - 1e-6, stop_s), begin_s, held_out
            )


def _advice(recordings: Sequence[Recording], motions: Sequence[Motion]) -> str:
    """Say why these logs have so little unbroken motion."""
    if not (dropped := dropped_samples(recordings, motions)):
        return "A useful log is a minute long or more."
    return (
        f"Gaps in the readings: {len(dropped)}. To be used, a stretch without one must last "
        f"{LEAD_IN_S + _WINDOW_S[0] / 3:g} s."
    )


def _groups(recordings: Sequence[Recording], windows: Sequence[Window]) -> list[list[int]]:
    """Return the indices of the windows that are held out together: an episode's, or just one."""
    starts_s = [list(recording.episodes.values()) for recording in recordings]
    groups = defaultdict(list)
    for index, window in enumerate(windows):
        own_s = starts_s[window.log]
        groups[window.log, bisect(own_s, window.start_s) if own_s else index].append(index)
    if len(groups) < _LEAST_EPISODES:
        return [[index] for index in range(len(windows))]
    return list(groups.values())
