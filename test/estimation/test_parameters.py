import numpy as np
import pytest

from sim2real_calib.estimation.parameters import Parameter, Space
from sim2real_calib.model.priors import SERVO_PARAMETERS


def test_a_point_survives_the_round_trip_through_values():
    space = Space(SERVO_PARAMETERS)
    point = np.random.default_rng(0).standard_normal(space.size)
    assert space.point(space.values(point)) == pytest.approx(point, abs=1e-6)


def test_entries_share_the_common_spread_and_differ_by_their_own():
    space = Space([Parameter("gain", "1", 2.0, 0, 1e6, 0.4, [0.3, 0.3])])
    logs = np.log(space.values(np.random.default_rng(0).standard_normal((40_000, 2)))["gain"])
    assert np.median(logs, axis=0) == pytest.approx(np.log(2), abs=0.02)
    assert np.cov(logs.T) == pytest.approx(np.array([[0.25, 0.16], [0.16, 0.25]]), abs=0.01)


def test_a_follower_keeps_its_ratio_to_its_leader():
    space = Space(
        [Parameter("a", "1", 1, 0, 1e6, 1.0), Parameter("b", "1", 6, 0, 1e6, 0.1, None, "a")]
    )
    values = space.values(2 * space.shared_axis("a"))
    assert values["a"] == pytest.approx(np.exp(2), rel=1e-3)
    assert values["b"] / values["a"] == pytest.approx(6, rel=1e-3)


def test_no_point_leaves_the_bounds():
    space = Space(SERVO_PARAMETERS)
    values = space.values(50 * np.random.default_rng(0).standard_normal((20, space.size)))
    assert all(
        ((p.low <= values[p.name]) & (values[p.name] <= p.high)).all() for p in SERVO_PARAMETERS
    )
