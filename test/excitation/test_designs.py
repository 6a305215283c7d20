from dataclasses import replace

import numpy as np
import pytest

from sim2real_calib.arm.virtual.arm import VirtualArm
from sim2real_calib.excitation import designs
from sim2real_calib.excitation.designs import DESIGNS, MOTION, Peaks, Script, chirps_together
from sim2real_calib.excitation.plan import STEP_S
from sim2real_calib.excitation.simulate import SimulatedRun

PEAKS = Peaks(0.3, 1.5, 18.0)
TONES_HZ = np.array([0.4, 0.9, 2.1])


@pytest.fixture(scope="module")
def arm(hidden_arm):
    return SimulatedRun(VirtualArm(hidden_arm), "short").bridge.arm


def shares(signal_rad):
    return [np.abs(np.diff(signal_rad, n)).max() / STEP_S**n / peak for n, peak in enumerate(PEAKS)]


def test_smooth_signals_meet_one_peak_and_pass_none():
    random = np.random.default_rng(0)
    for signal_rad in (
        designs.chirp(PEAKS, 3, (0.5, 3)),
        designs.multisine(PEAKS, 3, TONES_HZ, random),
    ):
        assert max(shares(signal_rad)) == pytest.approx(1)
        assert signal_rad[[0, -1]] == pytest.approx([0, 0])


def test_chosen_phases_carry_more_power_than_random_ones(monkeypatch):
    def mean_speed():
        random = np.random.default_rng(0)
        return np.diff([designs.multisine(PEAKS, 3, TONES_HZ, random) for _ in range(20)]).std()

    chosen = mean_speed()
    monkeypatch.setattr(designs, "MOTION", replace(MOTION, phase_draws=1))
    assert chosen > 1.1 * mean_speed()


def test_joints_that_move_together_are_not_in_step(arm):
    for motion_rad in (Script(arm).multisines(20), chirps_together()):
        correlations = np.corrcoef(np.diff(motion_rad, axis=0).T) - np.eye(6)
        assert np.abs(correlations).max() < 0.7  # On one frequency it would be near 1.


def test_a_reversed_joint_makes_the_same_motion(arm):
    signs = np.array([1, -1, 1, -1, -1, 1])
    usual = DESIGNS["full"](arm)
    flipped = DESIGNS["full"](replace(arm, signs=signs, rest_rad=signs * arm.rest_rad))
    for one, other in zip(usual, flipped, strict=True):
        assert np.allclose(one.angles_rad, signs * other.angles_rad)
