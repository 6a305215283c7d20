"""An error of one step between commands, states and stamps would pass for a delay."""

import mujoco
import numpy as np
import pytest

from sim2real_calib.logs.recording import Motion
from sim2real_calib.model.base import BaseModel
from sim2real_calib.model.calibration import Calibration
from sim2real_calib.model.full import Servos
from sim2real_calib.model.replay import replay_full, replay_mjcf


def log_of(step, data):
    """Read and then command every 20 ms, as a driver does."""
    commands = 0.3 * np.outer(np.sin(0.1 * np.arange(60)), [1, -1, -1, 1, 1, 1])
    time_s, readings = 0.02 * np.arange(60), []
    for now_s, command in zip(time_s, commands, strict=True):
        readings.append(data.qpos.copy())
        data.ctrl = command
        while data.time < now_s + 0.02 - 1e-9:
            step()
    return Motion(100 + time_s, commands, 100 + time_s, np.array(readings))


def test_replaying_an_mjcf_gives_back_its_own_log():
    model = BaseModel.load().model
    data = mujoco.MjData(model)
    log = log_of(lambda: mujoco.mj_step(model, data), data)
    assert replay_mjcf(model, log) == pytest.approx(log.readings, abs=1e-5)


@pytest.mark.parametrize("step_s", [0.001, 0.004])
def test_the_full_model_lags_alike_at_any_timestep(calibrated, step_s):
    model, calibration = (
        BaseModel.load(calibrated / "so101.xml").model,
        Calibration.load(calibrated),
    )
    model.opt.timestep = step_s
    data = mujoco.MjData(model)
    log = log_of(Servos(model, data, calibration).step, data)

    def error_rad(shift_s):
        late = Motion(log.command_time_s + shift_s, log.commands, log.time_s, log.readings)
        return np.std(replay_full(model, calibration, late) - log.readings)

    assert error_rad(0) < min(error_rad(-0.004), error_rad(0.004))
