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


@dataclass(frozen=True)
class WindowConfig:
    """How logs are cut, and how much of them is used. Tuned by judgement."""

    lead_in_s: float = 1.0  # A replay starts from rest, and needs this long to forget that.
    length_s: Span = (1.5, 10.0)  # A window's usual length grows with the logs', within these.
    min_length_s: float = 0.5
    held_out_every: int = 7  # One window or episode in so many is held out,
    min_episodes: int = 3  # and whole episodes only if there are this many.
    min_fit_s: float = 2.0
    max_fit_s: float = 1200.0
    max_held_out_s: float = 200.0
    before_stop_s: float = 1.5  # Left out before a run's stop, in case it met an obstacle.
    gap_s: float = 0.1  # A gap in the readings is longer than this,
    gap_periods: float = 3.5  # and than this many of their usual intervals.
    # Windows are compared by their time in these bins, sampled at this step.
    speed_bins_rad_s: tuple[float, ...] = (-2, -1, -0.4, -0.1, -0.02, 0.02, 0.1, 0.4, 1, 2)
    angle_bins_rad: tuple[float, ...] = tuple(np.arange(-1.6, 1.7, 0.4).tolist())
    bin_step_s: float = 0.1
    moving_rad_s: float = 0.02  # An angle counts only while its joint is faster than this.
    prior_visit_s: float = 0.2  # Each bin starts with this, which bounds an empty one's worth.


WINDOWS = WindowConfig()


@dataclass(frozen=True)
class Exclusion:
    """A stretch of a log that is neither fitted nor scored."""

    log: int  # The log's index. The times are on its clock.
    start_s: float
    end_s: float
    kind: Literal["contact", "stall", "dropped samples"]  # A stall holds a joint far from its goal.
    joint: str | None = None  # The joint that was pushed furthest from the model,
    peak_rad: float = 0.0  # and how far.
    grasp: bool = False  # Only the gripper is left out: what it squeezes does not push the arm.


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


def cut(recordings: Sequence[Recording], motions: Sequence[Motion], fitted: int) -> list[Window]:
    """Return the windows of all logs. Those from index ``fitted`` on are only for scoring.

    Where neither that nor a plan holds any motion out, every seventh episode or window is.
    """
    total_s, every = sum(motion.duration_s for motion in motions[:fitted]), WINDOWS.held_out_every
    length_s = float(np.clip(total_s / (2 * every), *WINDOWS.length_s))
    windows = [
        Window(recording.robot, log, part, start_s, held_out or log >= fitted)
        for log, (recording, motion) in enumerate(zip(recordings, motions, strict=True))
        for span, held_out in _unbroken_spans(recording, motion)
        for start_s, part in _cut_span(motion, span, length_s)
    ]
    for log in range(fitted, len(recordings)):
        if not any(window.log == log for window in windows):
            advice = _advice([recordings[log]], [motions[log]])
            raise InputError(f"{recordings[log].name} is too short to score a model on. {advice}")
    if windows and not any(window.held_out for window in windows):
        groups = _groups(recordings, windows)
        for group in groups[min(every, len(groups)) // 2 :: every]:
            for index in group:
                windows[index] = replace(windows[index], held_out=True)
    if (usable_s := duration_s([w for w in windows if not w.held_out])) < WINDOWS.min_fit_s:
        advice = _advice(recordings[:fitted], motions[:fitted])
        raise InputError(
            f"the logs leave {usable_s:.1f} s of unbroken motion to fit, and "
            f"{WINDOWS.min_fit_s:g} s is the least. {advice}"
        )
    return windows


def thin(windows: Sequence[Window], fitted: int) -> list[Window]:
    """Keep what is worth the time of long logs, and all of those that are only for scoring."""
    kept = set(most_informative([w for w in windows if not w.held_out], WINDOWS.max_fit_s))
    held_out = [window for window in windows if window.held_out and window.log < fitted]
    kept.update(held_out[:: max(1, math.ceil(duration_s(held_out) / WINDOWS.max_held_out_s))])
    return [window for window in windows if window in kept or window.log >= fitted]


def most_informative(windows: Sequence[Window], budget_s: float) -> list[Window]:
    """Choose windows, one at a time, for the speeds and poses that the choice so far lacks."""
    if duration_s(windows) <= budget_s:
        return list(windows)
    visits = np.array([_visits_s(window) for window in windows])
    seen, chosen, spent_s = np.full(visits.shape[1], WINDOWS.prior_visit_s), list[int](), 0.0
    while spent_s < budget_s:
        gains = np.log1p(visits / seen).sum(axis=1)
        gains[chosen] = -1
        chosen.append(best := int(gains.argmax()))
        seen += visits[best]
        spent_s += duration_s([windows[best]])
    return [windows[index] for index in sorted(chosen)]


def duration_s(windows: Sequence[Window]) -> float:
    return sum(window.end_s - window.start_s for window in windows)


def plan_spans(recording: Recording) -> list[tuple[Span, bool]]:
    """Return the plan's runs of segments that are fitted or held out, or else the whole log."""
    if not recording.segments:
        return [((-math.inf, math.inf), False)]
    spans: list[tuple[Span, bool]] = []
    for segment in recording.segments:
        if segment.role != "transit":
            start_s, held_out = segment.start_s, segment.role == "held_out"
            if spans and spans[-1][1] == held_out and start_s - spans[-1][0][1] < WINDOWS.gap_s:
                start_s = spans.pop()[0][0]
            spans.append(((start_s, segment.end_s), held_out))
    return spans


def gaps(motion: Motion) -> list[Span]:
    """Return the spans in which samples were dropped."""
    if not len(intervals_s := np.diff(motion.time_s)):
        return []
    limit_s = max(WINDOWS.gap_s, WINDOWS.gap_periods * float(np.median(intervals_s)))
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


def _unbroken_spans(recording: Recording, motion: Motion) -> Iterator[tuple[Span, bool]]:
    """Cut the spans at gaps, after each of which a replay needs its lead-in."""
    edges_s = np.concatenate([motion.time_s[:1], *gaps(motion), motion.time_s[-1:]])
    firsts_s, lasts_s = edges_s[::2] + WINDOWS.lead_in_s, edges_s[1::2] + 1e-6
    for (start_s, end_s), held_out in plan_spans(recording):
        for run in np.flatnonzero((firsts_s < end_s) & (start_s < lasts_s)):
            yield (max(start_s, firsts_s[run]), min(end_s, lasts_s[run])), held_out


def _cut_span(motion: Motion, span: Span, length_s: float) -> Iterator[tuple[float, Motion]]:
    """Yield equal parts of the span: where each starts, and its motion with the lead-in."""
    if (span_s := span[1] - span[0]) >= WINDOWS.min_length_s:
        for start_s, end_s in pairwise(
            np.linspace(*span, math.ceil(span_s / length_s) + 1).tolist()
        ):
            yield start_s, motion.between(start_s - WINDOWS.lead_in_s - 1e-6, end_s)


def _groups(recordings: Sequence[Recording], windows: Sequence[Window]) -> list[list[int]]:
    """Return the indices of the windows that are held out together: an episode's, or just one."""
    starts_s = [list(recording.episodes.values()) for recording in recordings]
    groups = defaultdict(list)
    for index, window in enumerate(windows):
        own_s = starts_s[window.log]
        groups[window.log, bisect(own_s, window.start_s) if own_s else index].append(index)
    if len(groups) < WINDOWS.min_episodes:
        return [[index] for index in range(len(windows))]
    return list(groups.values())


def _advice(recordings: Sequence[Recording], motions: Sequence[Motion]) -> str:
    """Say why these logs have so little unbroken motion."""
    if not (dropped := dropped_samples(recordings, motions)):
        return "A useful log is a minute long or more."
    return (
        f"Gaps in the readings: {len(dropped)}. To be used, a stretch without one must last "
        f"{WINDOWS.lead_in_s + WINDOWS.min_length_s:g} s."
    )


def _visits_s(window: Window) -> Floats:
    """Return the time that each joint spends at each speed, and moving through each angle."""
    step_s = WINDOWS.bin_step_s
    angles_rad = window.motion.readings_at(window.motion.steps_s(step_s))
    speeds_rad_s = np.diff(angles_rad, axis=0) / step_s
    at_speed = np.digitize(speeds_rad_s, WINDOWS.speed_bins_rad_s)
    at_angle = np.digitize(angles_rad[1:], WINDOWS.angle_bins_rad)
    at_angle[np.abs(speeds_rad_s) <= WINDOWS.moving_rad_s] = -1
    bins = np.arange(len(WINDOWS.speed_bins_rad_s) + 1)
    return np.ravel(step_s * (np.hstack([at_speed, at_angle])[..., None] == bins).sum(axis=0))
