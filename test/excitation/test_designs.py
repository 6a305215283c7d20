import numpy as np
import pytest

from sim2real_calib.excitation import plan
from sim2real_calib.excitation.designs import DESIGNS, Script, chirps_together
from sim2real_calib.excitation.plan import STEP_S, Peaks

HOME_RAD, SIGNS = np.array([0, -0.45, -0.15, 0.1, 0, 0]), np.ones(6)
PEAKS = Peaks(0.3, 1.5, 18.0)
TONES_HZ = np.array([0.4, 0.9, 2.1])


def shares(signal_rad):
    return [np.abs(np.diff(signal_rad, n)).max() / STEP_S**n / peak for n, peak in enumerate(PEAKS)]


def test_smooth_signals_meet_one_peak_and_pass_none():
    random = np.random.default_rng(0)
    for signal_rad in (
        plan.chirp(PEAKS, 3, (0.5, 3)),
        plan.multisine(PEAKS, 3, TONES_HZ, random),
    ):
        assert max(shares(signal_rad)) == pytest.approx(1)
        assert signal_rad[[0, -1]] == pytest.approx([0, 0])


def test_chosen_phases_carry_more_power_than_random_ones(monkeypatch):
    def mean_speed():
        random = np.random.default_rng(0)
        return np.diff([plan.multisine(PEAKS, 3, TONES_HZ, random) for _ in range(20)]).std()

    chosen = mean_speed()
    monkeypatch.setattr(plan, "_PHASE_DRAWS", 1)
    assert chosen > 1.1 * mean_speed()


def test_joints_that_move_together_are_not_in_step():
    for motion_rad in (Script(HOME_RAD, SIGNS).multisines(20), chirps_together()):
        correlations = np.corrcoef(np.diff(motion_rad, axis=0).T) - np.eye(6)
        assert np.abs(correlations).max() < 0.7  # On one frequency it would be near 1.


def test_a_reversed_joint_makes_the_same_motion():
    signs = np.array([1, -1, 1, -1, -1, 1])
    usual, flipped = DESIGNS["full"](HOME_RAD, SIGNS), DESIGNS["full"](signs * HOME_RAD, signs)
    for one, other in zip(usual, flipped, strict=True):
        assert np.allclose(one.angles_rad, signs * other.angles_rad)
