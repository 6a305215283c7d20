import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sim2real_calib.safety.guard import GUARD, Envelope, Guard

ENVELOPE = Envelope(np.array([-1.0, -0.2]), np.array([1.5, 0.3]))
FULL_SPEED = [True, True]
ANGLES = st.floats(-2, 2) | st.floats()  # The second includes huge values, infinities and NaN.


@settings(derandomize=True, deadline=None, database=None)
@given(
    st.lists(st.tuples(ANGLES, ANGLES, st.integers(1, 60)), min_size=1, max_size=12),
    st.sampled_from([0.02, 0.01, 0.005]),
)
def test_no_targets_get_a_goal_past_the_envelope(holds, period_s):
    guard = Guard(ENVELOPE, np.zeros(2), period_s)
    goals = [
        guard.advance(np.array(target), FULL_SPEED)
        for *target, cycles in holds
        for _ in range(cycles)
    ]
    goals = np.array([np.zeros(2), np.zeros(2), *goals])
    assert (goals >= ENVELOPE.low_rad).all()
    assert (goals <= ENVELOPE.high_rad).all()
    assert np.abs(np.diff(goals, 1, 0)).max() <= GUARD.max_speed_rad_s * period_s + 1e-9
    assert np.abs(np.diff(goals, 2, 0)).max() <= GUARD.max_acceleration_rad_s2 * period_s**2 + 1e-9


def test_a_step_is_reached_promptly_and_without_overshoot():
    guard, target = Guard(ENVELOPE, np.zeros(2), 0.01), np.array([1.0, -0.1])
    goals = np.array(
        [guard.advance(target, FULL_SPEED) for _ in range(33)]
    )  # 0.25 s cruising, 0.07 s ramps.
    assert (np.abs(goals) <= np.abs(target) + 1e-12).all()
    assert goals[-1] == pytest.approx(target)


def test_a_joint_stays_slow_unless_it_may_go_at_full_speed():
    guard = Guard(Envelope(-np.ones(2), np.ones(2)), np.zeros(2), 0.01)
    goals = [guard.advance(np.ones(2), [False, True]) for _ in range(20)]
    assert np.diff(goals, axis=0).max(axis=0) == pytest.approx([0.01, 0.04])


def test_gentle_motion_passes_unchanged():
    guard = Guard(ENVELOPE, np.zeros(2), 0.01)
    targets = np.outer(1 - np.cos(np.arange(300) * 0.01), [0.2, 0.1])
    assert np.array([guard.advance(target, FULL_SPEED) for target in targets]) == pytest.approx(
        targets
    )
