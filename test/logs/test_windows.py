import numpy as np
import pytest

from sim2real_calib.errors import InputError
from sim2real_calib.logs.read import read_log
from sim2real_calib.logs.recording import Motion, Recording, arm_motion
from sim2real_calib.logs.windows import cut, duration_s, most_informative


def counted_s(windows):
    return np.concatenate([w.motion.time_s[~np.isnan(w.counted()[:, 0])] for w in windows])


def test_a_plans_held_out_and_transit_segments_are_never_fitted(virtual_bag):
    recording = read_log(virtual_bag)
    fitted_s = counted_s(
        [w for w in cut([recording], [arm_motion(recording)], 1) if not w.held_out]
    )
    for segment in recording.segments:
        inside = (segment.start_s + 0.01 < fitted_s) & (fitted_s < segment.end_s - 0.01)
        assert inside.any() == (segment.role in ("fit", "repeat"))


def test_each_reading_counts_once_and_a_seventh_is_held_out(virtual_motion):
    windows = cut([Recording("log", {})], [virtual_motion], 1)
    time_s = virtual_motion.time_s
    assert np.array_equal(counted_s(windows), time_s[time_s >= time_s[0] + 1])
    assert 0.1 < duration_s([w for w in windows if w.held_out]) / duration_s(windows) < 0.2


def test_motion_is_chosen_over_standing_still():
    time_s = np.arange(0, 300, 0.02)
    angles_rad = np.outer(np.sin(3 * time_s) * (np.abs(time_s - 200) < 20), np.ones(6))
    windows = cut([Recording("log", {})], [Motion(time_s, angles_rad, time_s, angles_rad)], 1)
    assert all(170 < window.start_s < 220 for window in most_informative(windows, 25))


@pytest.mark.parametrize("scored_only", [False, True])
def test_a_long_log_that_gaps_break_up_is_refused_for_its_gaps(motion, scored_only):
    time_s = np.arange(0, 100, 0.01)
    time_s = time_s[time_s % 1.45 < 1.33]
    angles_rad = np.outer(np.sin(time_s), np.ones(6))
    motions = [motion] * scored_only + [Motion(time_s, angles_rad, time_s, angles_rad)]
    with pytest.raises(InputError, match=r"Gaps in the readings: 68\..* must last 1\.5 s"):
        cut([Recording("log", {})] * len(motions), motions, 1)
