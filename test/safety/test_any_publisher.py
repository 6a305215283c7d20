"""Whatever is published, the goals keep to the envelope and the arm touches nothing."""

from dataclasses import replace

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from scenarios.matrix import run_until
from scenarios.witness import draw
from sim2real_calib.arm.so101 import JOINTS
from sim2real_calib.logs.rosbag.topics import JointSample

SPOILERS = [
    lambda sample: replace(sample, stamp_ns=1),
    lambda sample: replace(sample, stamp_ns=2**62),
    lambda sample: replace(sample, joints=JOINTS[::-1]),
    lambda sample: replace(sample, joints=JOINTS[:1] * 6),
    lambda sample: replace(sample, position_rad=sample.position_rad[:2]),
    lambda sample: replace(sample, position_rad=sample.position_rad * np.nan),
    lambda sample: replace(sample, position_rad=sample.position_rad * 1e300),
]
BURSTS = st.tuples(
    st.tuples(*[st.floats(-1.7, 1.7)] * 6),  # Where it heads,
    st.sampled_from([0.01, 0.04, 0.9]),  # in steps this long,
    st.integers(20, 150),  # for this many cycles,
    st.sampled_from([None] * 20 + SPOILERS),  # and what is wrong with its last message.
)


@settings(derandomize=True, deadline=None, database=None, max_examples=30)
@given(st.integers(0, 99), st.sampled_from([0.02, 0.5]), st.lists(BURSTS, min_size=2, max_size=6))
def test_no_sequence_of_messages_gets_an_unsafe_goal_past_the_guard(seed, moment, bursts):
    run, arm, cycles = run_until(moment, draw(seed))
    pose_rad = arm.calibration.to_rad(arm.goals_ticks[-1])
    for target_rad, step_rad, count, spoil in bursts:
        for remaining in reversed(range(count)):
            pose_rad = pose_rad + np.clip(target_rad - pose_rad, -step_rad, step_rad)
            sample = JointSample(run.now_ns() + 200_000_000, pose_rad)
            run.bridge.command(spoil(sample) if spoil and not remaining else sample)
            run.bridge.cycle()
            run.bus.sleep(0.01)
    run.bridge.run.park()
    for _ in cycles:
        pass
    assert not arm.left_envelope(run.bridge.arm)
    assert not arm.collisions_s
    assert all(arm.powered) or arm.at_rest
