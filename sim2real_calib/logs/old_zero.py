"""Recognises logs whose zero is the arm stretched out, and moves it to mid-range."""

import math
from dataclasses import replace

import numpy as np

from sim2real_calib.logs.recording import Channel, Recording

_BEYOND_RAD = 2.2
"""Neither lift nor elbow gets this far from mid-range, but both do from the old zero."""
_OVERSHOOT_RAD = 0.5


def to_mid_range(recording: Recording, known_old: bool = False) -> Recording:
    """Convert a log in radians, if it is ``known_old`` or goes where only the old zero allows."""
    lift, elbow = (recording.channels[f"{j}_pos"].values for j in ("shoulder_lift", "elbow_flex"))
    # From the old zero, LeRobot counted the lift up as it rose, and the makers' model down.
    direction = 1 if known_old or np.median(lift) > 0 else -1
    raised = direction * lift
    one_sided = min(raised.min(), elbow.min()) > -_OVERSHOOT_RAD
    if not (known_old or (one_sided and max(raised.max(), elbow.max()) > _BEYOND_RAD)):
        return recording
    maps = {"shoulder_lift": (-direction, math.pi / 2), "elbow_flex": (1, -math.pi / 2)}
    channels = dict(recording.channels)
    for name, channel in recording.channels.items():
        if joint_map := maps.get(name.rpartition("_")[0]):
            channels[name] = Channel(channel.time_s, joint_map[0] * channel.values + joint_map[1])
    note = (
        "It uses the old zero, with the arm stretched out. The model does not: its lift is "
        f"90° {'-' if direction > 0 else '+'} the log's, and its elbow the log's - 90°."
    )
    return replace(recording, channels=channels, notes=(*recording.notes, note))
