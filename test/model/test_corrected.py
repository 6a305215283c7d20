"""A folder's learned residual, in a replay and in a user's own loop."""

import json
import shutil
from dataclasses import replace

import mujoco
import numpy as np
import pytest

from sim2real_calib.logs.read import read_log
from sim2real_calib.logs.recording import arm_motion, interpolate
from sim2real_calib.model.calibration import Calibration
from sim2real_calib.model.full import CorrectedServos
from sim2real_calib.model.replay import predict
from sim2real_calib.model.residual import Predicted, learn
from sim2real_calib.model.surrogate import STEP_S


def predicted(folder, recording):
    return np.column_stack([*predict(folder, recording)[1].values()])


def test_a_replay_and_a_loop_both_apply_it(calibrated, virtual_motion, save_log, tmp_path):
    folder = shutil.copytree(calibrated, tmp_path / "arm", ignore=shutil.ignore_patterns("bag"))
    manifest = json.loads((folder / "calibration.json").read_text())
    manifest["joints"]["shoulder_pan"] |= {"sign": -1, "offset": 0.2}
    (folder / "calibration.json").write_text(json.dumps(manifest))
    recording = read_log(save_log(virtual_motion.between(virtual_motion.time_s[-1] - 6, np.inf)))
    motion, plain = arm_motion(recording), predicted(folder, recording)
    planted = 0.02 * np.cos(2 * plain)
    stretch = Predicted(motion, plain, plain + planted)
    learn([stretch], [stretch]).residual.save(folder)
    assert np.abs(predicted(folder, recording) - plain - planted).mean() < 0.002

    model = mujoco.MjModel.from_xml_path(str(folder / "so101.xml"))
    model.opt.timestep = STEP_S
    data, calibration = mujoco.MjData(model), Calibration.load(folder)
    servos = CorrectedServos(model, data, folder)
    mapped = replace(motion, readings=plain).mapped(calibration.frames.arm_to_model)
    steps_s, runs = mapped.steps_s(STEP_S)[:500], []
    for _ in range(2):
        mujoco.mj_resetData(model, data)
        data.qpos, shifts = mapped.readings[0], []
        assert servos.angles_rad() == pytest.approx(data.qpos)
        for data.ctrl in mapped.commands_at(steps_s):
            servos.step()
            shifts.append(calibration.signs * (servos.angles_rad() - data.qpos))
        runs.append(np.array(shifts))
    assert np.array_equal(*runs)
    assert np.abs(runs[0] - interpolate(steps_s + STEP_S, motion.time_s, planted)).mean() < 0.002
