"""Rebuilds the goals that ros2_control's trajectory controller made of its trajectories."""

from collections.abc import Iterator, Sequence

import numpy as np

from sim2real_calib.arrays import Floats
from sim2real_calib.logs.joint_messages import JointMessage
from sim2real_calib.logs.recording import Channel


def follow(
    name: str, trajectories: Sequence[JointMessage], got_s: Floats, start_s: Floats, state: Channel
) -> Channel:
    """Return one joint's goals. Each trajectory replaces the last, from where the joint is.

    Args:
        name: The joint's name in the messages.
        trajectories: The messages.
        got_s: When each arrived.
        start_s: The time from which its points count.
        state: The joint's readings, whose stamps stand for the controller's cycle.
    """
    ends_s = np.append(got_s[1:], np.inf)

    def pieces() -> Iterator[Floats]:
        for message, got, start, end in zip(trajectories, got_s, start_s, ends_s, strict=True):
            if name not in message.names or not message.points:
                continue
            index = message.names.index(name)
            knots = [
                (
                    start + p.after_ns / 1e9,
                    p.positions[index],
                    p.speeds[index] if p.speeds else np.nan,
                )
                for p in message.points
            ]
            if not (ahead := [knot for knot in knots if knot[0] > got]):
                yield np.array([[got], [knots[-1][1]]])
                continue
            first, last = np.searchsorted(state.time_s, (got, min(end, ahead[-1][0])))
            time_s = state.time_s[first:last]
            if ahead[-1][0] < end:
                time_s = np.append(time_s, ahead[-1][0])
            now = (got, state.values[max(first - 1, 0)], _speed(state, first - 1))
            # A first point that is due at once says where the motion starts.
            origin = knots[-len(ahead) - 1] if len(ahead) < len(knots) else now
            yield np.array([time_s, _spline(np.array([origin, *ahead]), time_s)])

    time_s, goals = np.concatenate([np.empty((2, 0)), *pieces()], axis=1)
    return Channel.of_samples(time_s, goals)


def _speed(state: Channel, row: int) -> float:
    rows = slice(max(row - 2, 0), max(row + 1, 2))
    return float((state.values[rows][-1] - state.values[rows][0]) / np.ptp(state.time_s[rows]))


def _spline(knots: Floats, time_s: Floats) -> Floats:
    """Join rows of time, position and speed with cubics or, if they lack speeds, with lines."""
    knot_s, positions, speeds = knots.T
    if np.isnan(speeds).any() or (np.diff(knot_s) <= 0).any():
        return np.asarray(np.interp(time_s, knot_s, positions))
    left = np.searchsorted(knot_s, time_s).clip(1, len(knot_s) - 1) - 1
    length_s, rise = np.diff(knot_s)[left], np.diff(positions)[left]
    share = (time_s - knot_s[left]) / length_s
    early, late = speeds[left] * length_s - rise, speeds[left + 1] * length_s - rise
    bend = share * (1 - share) * ((1 - share) * early - share * late)
    return np.asarray(positions[left] + share * rise + bend)
