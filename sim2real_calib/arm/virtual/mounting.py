"""Where an SO-101's stops are, how owners calibrate it, and how they leave it.

Angles are in the model's frame. The spreads follow 25 owners' public calibration files, and the
first frames of public data sets.
"""

import math
from typing import Any

import numpy as np

from sim2real_calib.arm.so101 import JOINTS, TICKS_PER_TURN

STOPS_DEG = {
    "shoulder_pan": (-115.0, 123.25),
    "shoulder_lift": (-105.25, 101.75),
    "elbow_flex": (-101.75, 90.75),
    "wrist_flex": (-103.25, 101.75),
    "wrist_roll": (-165.75, 171.25),
    "gripper": (-10.0, 114.4),
}
"""Where the makers' meshes first touch. The roll has the owners' travel about the stock range's
middle, and the gripper shuts at the stock limit."""

_LOWEST_DEG = 66  # Beyond this wrist angle, some rolls put the gripper into the shoulder.
_MIDDLE_TICKS = TICKS_PER_TURN // 2 - 1

type Mounting = dict[str, Any]


def draw_mountings(rng: np.random.Generator) -> dict[str, Mounting]:
    """Return each joint's ``offset_rad``, ``range_rad``, ``middle_ticks`` and ``rest_rad``."""
    pan_short_deg = 0 if rng.random() < 1 / 3 else min(rng.exponential(30), 100)
    wrist_short_deg = rng.uniform(10, 30) if rng.random() < 0.05 else rng.normal(0, 4.5)
    lift_travel_deg = rng.uniform(218, 224) if rng.random() < 0.2 else rng.normal(207.5, 3.3)
    # The folded arm lies on these two stops, which give a little.
    lift_deg = STOPS_DEG["shoulder_lift"][0] - rng.uniform(0, 1)
    elbow_deg = STOPS_DEG["elbow_flex"][1] + rng.uniform(0, 1.5)
    shut_deg = STOPS_DEG["gripper"][0]
    mountings = (
        _swept(rng, "shoulder_pan", pan_short_deg, rest_deg=rng.uniform(-20, 20)),
        _mounting(lift_deg + lift_travel_deg / 2, None, lift_deg),
        _mounting(elbow_deg - rng.uniform(193, 198) / 2, None, elbow_deg),
        _swept(rng, "wrist_flex", wrist_short_deg, rest_deg=min(rng.uniform(55, 70), _LOWEST_DEG)),
        _roll(rng),
        _mounting(shut_deg + rng.normal(131, 3) / 2, None, shut_deg + rng.uniform(2, 8)),
    )
    # Ticks count from the pose that was held for homing. Most owners keep the gripper shut for it.
    homing_errors_ticks = [*rng.normal(0, [100, 60, 70, 70, 15]), rng.choice([100, 700, 730])]
    return {
        name: mounting | {"middle_ticks": _MIDDLE_TICKS + round(error_ticks)}
        for name, mounting, error_ticks in zip(JOINTS, mountings, homing_errors_ticks, strict=True)
    }


def _roll(rng: np.random.Generator) -> Mounting:
    low_deg, high_deg = STOPS_DEG["wrist_roll"]
    near_stop_deg = rng.choice([low_deg + rng.uniform(0, 25), high_deg - rng.uniform(0, 25)])
    rest_deg = float(near_stop_deg) if rng.random() < 1 / 6 else rng.uniform(-100, 100)
    if rng.random() < 0.25:
        return _swept(rng, "wrist_roll", rng.uniform(-4, 4), rest_deg)
    # A rest pose at the encoder's seam is refused, so no drawn arm has one.
    homed_deg = np.clip(rng.normal(0, 45), rest_deg - 170, rest_deg + 170)
    return _mounting(homed_deg, math.tau, rest_deg)


def _swept(rng: np.random.Generator, name: str, short_deg: float, rest_deg: float) -> Mounting:
    """Return the mounting after a sweep that falls short of the two stops by this much in all."""
    low_deg, high_deg = STOPS_DEG[name]
    middle_deg = (low_deg + high_deg + rng.uniform(-1, 1) * short_deg) / 2
    return _mounting(middle_deg, math.radians(high_deg - low_deg - short_deg), rest_deg)


def _mounting(offset_deg: float, range_rad: float | None, rest_deg: float) -> Mounting:
    return {
        "offset_rad": math.radians(offset_deg),
        "range_rad": range_rad,
        "rest_rad": math.radians(rest_deg),
    }
