"""Moved to fit/prior.py and model/drop_in.py."""

from sim2real_calib.fit.prior import (
    conventional_offsets_rad,
    known_half_ranges_rad,
    unseen_reach_rad,
)
from sim2real_calib.model.drop_in import joint_limits_rad, safe_limits_rad, stops_measured

__all__ = [
    "conventional_offsets_rad",
    "joint_limits_rad",
    "known_half_ranges_rad",
    "safe_limits_rad",
    "stops_measured",
    "unseen_reach_rad",
]
