import numpy as np
import pytest

from sim2real_calib.logs.rosbag.topics import JointSample


@pytest.mark.parametrize("arrays", [1, 3])
def test_the_fast_encoding_gives_the_librarys_bytes(arrays):
    sample = JointSample(1_700_000_000_987_654_321, *np.random.default_rng(0).random((arrays, 6)))
    assert sample.encode() == sample.serialize()
