from types import SimpleNamespace

import numpy as np
import pytest

from sim2real_calib.arm.so101 import SO101
from sim2real_calib.fit.score import Replay, likely_cause, spectra, tip_error_mm
from sim2real_calib.logs.recording import Motion
from sim2real_calib.logs.windows import Window
from sim2real_calib.manifest import load_servo_manifest
from sim2real_calib.model.base import BaseModel
from sim2real_calib.model.calibration import Calibration

TIME_S = np.arange(0, 30, 0.01)


def replay(commands_rad, readings_rad, predicted_rad):
    window = Window(SO101, 0, Motion(TIME_S, commands_rad, TIME_S, readings_rad), 0.0, True)
    return Replay(window, readings_rad, {"full": predicted_rad})


def test_a_known_gain_and_lag_show_in_the_frequency_response():
    def tone(size_rad, lag_s):
        return np.outer(size_rad * np.sin(2 * np.pi * 2 * (TIME_S - lag_s)), np.ones(6))

    frequencies_hz, errors, responses = spectra(
        [replay(tone(0.2, 0), tone(0.1, 0.05), tone(0.2, 0.05))]
    )
    at_tone = frequencies_hz.tolist().index(2)
    assert responses["measured"][at_tone] == pytest.approx(0.5 * np.exp(-0.2j * np.pi), abs=0.01)
    assert np.isnan(responses["measured"][frequencies_hz > 5]).all()
    assert np.sum(errors["full"] ** 2, axis=0) * frequencies_hz[0] == pytest.approx(
        0.1**2 / 2, rel=0.02
    )


def test_an_error_in_pan_moves_the_tip_by_its_reach():
    zeros = np.zeros((len(TIME_S), 6))
    panned = replay(zeros, zeros, zeros + 0.01 * np.eye(6)[0])
    calibration = Calibration(np.ones(6), {"offset": np.zeros(6)})
    # At its zero the tip is 0.353 m from the pan's axis.
    assert tip_error_mm(BaseModel.load(), calibration, [panned], "full") == pytest.approx(
        3.53, abs=0.02
    )


@pytest.mark.parametrize(
    ("errors_rad", "repeat_rad", "at_bound", "flawed", "cause"),
    [
        ((0.004, 0.004), 0.003, False, False, "none"),
        ((0.004, 0.004), 0.0, True, False, "bound"),
        ((0.002, 0.006), 0.0, False, False, "experiment"),
        ((0.004, 0.004), 0.0, False, True, "data"),
        ((0.004, 0.004), 0.0, False, False, "structure"),
    ],
)
def test_each_cause_of_error_is_named(errors_rad, repeat_rad, at_bound, flawed, cause):
    names = ("delay", "stiffness", "damping", "friction", "armature", "torque_limit")
    intervals = dict.fromkeys(names, SimpleNamespace(at_bound=[at_bound]))
    assert likely_cause(0, errors_rad, repeat_rad, intervals, flawed)[0] == cause


def test_a_plans_repeat_gives_the_arms_repeatability(calibrated):
    manifest = load_servo_manifest(calibrated)
    assert 0 < manifest.repeatability_deg["arm"] < 0.1
    assert "steps, fitted" in [segment.name for segment in manifest.segments]
