"""The joint limits that are published, against the virtual arms' true stops."""

import numpy as np
import pytest

from sim2real_calib.arm.so101 import JOINTS, SO101
from sim2real_calib.arm.virtual.hidden import HiddenArm
from sim2real_calib.arm.virtual.mechanics import build_model
from sim2real_calib.fit.prior import unseen_reach_rad
from sim2real_calib.logs.recording import Motion
from sim2real_calib.model.base import BaseModel
from sim2real_calib.model.calibration import Calibration
from sim2real_calib.model.limits import joint_limits_rad, safe_limits_rad

ARMS = [HiddenArm.from_seed(seed) for seed in range(20)]
ARMS.append(ARMS[0].changed(joints={"shoulder_pan": {"sign": -1}, "elbow_flex": {"sign": -1}}))
UNKNOWN_RAD = np.full(6, np.nan)


def at_rest(arm):
    reported_rad = arm.column("sign") * (arm.rest_model_rad - arm.column("offset_rad"))
    rows_rad = np.tile(reported_rad, (2, 1))
    return [Motion(np.arange(2.0), rows_rad, np.arange(2.0), rows_rad)]


def overshoot_deg(arm, reported_rad):
    """Return how far each joint's limits lie beyond its stops."""
    truth = build_model(arm)
    stops_rad = np.array([truth.joint(joint).range for joint in JOINTS])
    reached_rad = np.sort(arm.to_model_rad(reported_rad.T).T)
    return np.degrees((reached_rad - stops_rad) * (-1, 1)).max(axis=1)


def misfitted(arm, error_rad):
    return Calibration(arm.column("sign"), {"offset": arm.column("offset_rad") + error_rad})


def test_a_simulation_is_limited_to_the_swept_range_whatever_the_offsets():
    base = BaseModel.load()
    for arm in ARMS:
        fitted, half_rad = misfitted(arm, 0.1), arm.calibration().half_range_rad
        limits_rad = joint_limits_rad(base, fitted, at_rest(arm), half_rad)
        reported_rad = (fitted.signs * (limits_rad.T - fitted.offsets_rad)).T
        swept = half_rad < 3.1
        assert np.abs(reported_rad).T[:, swept] == pytest.approx(
            np.tile(half_rad[swept], (2, 1)), abs=0.002
        )
        assert overshoot_deg(arm, reported_rad)[swept].max() < 0.1


@pytest.mark.parametrize("ranges_known", [True, False])
@pytest.mark.parametrize("error_share", [-1, 0, 1])
def test_a_planner_stays_within_the_stops_for_any_offset_in_its_interval(ranges_known, error_share):
    for arm in ARMS:
        half_rad = arm.calibration().half_range_rad if ranges_known else UNKNOWN_RAD
        reach_rad = np.maximum(unseen_reach_rad(SO101, half_rad), 0.1)
        fitted = misfitted(arm, error_share * np.append(reach_rad[:5], 0))
        intervals_rad = fitted.offsets_rad[:, None] + np.outer(reach_rad, (-1, 1))
        limits_rad = safe_limits_rad(fitted, intervals_rad, at_rest(arm), half_rad)
        assert overshoot_deg(arm, limits_rad).max() < 1e-6
        assert np.degrees(np.diff(limits_rad)[[0, 1, 2, 3, 5]]).min() > 100


def test_an_alignment_gives_an_unswept_roll_its_travel():
    arm = next(arm for arm in ARMS if arm.calibration().half_range_rad[4] > 3.1)
    fitted = misfitted(arm, 0)
    intervals_rad = fitted.offsets_rad[:, None] + [-0.03, 0.03]
    half_rad = arm.calibration().half_range_rad
    limits_rad = safe_limits_rad(fitted, intervals_rad, at_rest(arm), half_rad)
    assert overshoot_deg(arm, limits_rad)[4] < 0
    assert np.ptp(limits_rad[4]) > np.pi


def test_without_ranges_a_simulation_has_the_makers_travel_about_the_reported_zero():
    base, offsets_rad = BaseModel.load(), np.radians([0, -16, 10, 0, 0, 0])
    still = [Motion(np.arange(2.0), np.zeros((2, 6)), np.arange(2.0), np.zeros((2, 6)))]
    fitted = Calibration(np.ones(6), {"offset": offsets_rad})
    limits_rad = joint_limits_rad(base, fitted, still, UNKNOWN_RAD)
    expected_deg = np.array([(-119.5, 87.5), (-86.25, 106.25)])
    assert np.degrees(limits_rad[1:3]) == pytest.approx(expected_deg)
    assert limits_rad[4:] == pytest.approx(base.model.jnt_range[4:])

    # This gripper's zero may be near shut or in mid-range, so a planner must suit both.
    safe_rad = safe_limits_rad(fitted, np.outer(offsets_rad, (1, 1)), still, UNKNOWN_RAD)
    assert np.degrees(safe_rad[5]) == pytest.approx([-10, 54.5])
