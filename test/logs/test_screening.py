from dataclasses import replace

import numpy as np
import pytest

from sim2real_calib.errors import InputError
from sim2real_calib.fit.alignment import POSES_RAD, Alignment
from sim2real_calib.fit.prior import arm_prior
from sim2real_calib.logs.read import read_log
from sim2real_calib.logs.recording import Channel
from sim2real_calib.logs.screening import screen
from sim2real_calib.model.base import BaseModel


@pytest.fixture
def log(virtual_motion, save_log):
    return read_log(save_log(virtual_motion))


def test_episodes_given_twice_are_found_wherever_they_lie_in_time(log):
    part = {
        name: Channel(c.time_s[3000:5000] - 7, c.values[3000:5000])
        for name, c in log.channels.items()
    }
    with pytest.raises(InputError, match="repeats the readings"):
        screen([replace(log, nominal_fps=100, channels=part), replace(log, nominal_fps=100)], 2)


def test_up_to_three_wild_readings_in_a_row_are_dropped_anywhere_in_a_log(log):
    channel = log.channels["elbow_flex_pos"]
    wild = [0, 500, 900, 901, 902, len(channel.values) - 1]
    values = channel.values.copy()
    values[wild] += 1
    spoilt = replace(
        log, channels={**log.channels, "elbow_flex_pos": replace(channel, values=values)}
    )
    _, (motion,) = screen([spoilt], 1)
    assert np.argwhere(np.isnan(motion.readings)).tolist() == [[row, 2] for row in wild]


def test_logs_and_poses_of_another_lerobot_calibration_are_refused(log, hidden_arm):
    one, other = (replace(log, half_ranges_rad={"elbow_flex": half}) for half in (1.0, 1.1))
    with pytest.raises(InputError, match="elbow_flex has another range"):
        screen([one, other], 2)
    readings_rad = POSES_RAD.copy()
    readings_rad[1, -1] = 1.5
    alignment = Alignment.from_readings(readings_rad, hidden_arm.calibration())
    with pytest.raises(InputError, match="another LeRobot calibration of elbow_flex"):
        arm_prior(BaseModel.load(), [one], screen([one], 1)[1], alignment, {})
