import mujoco
import numpy as np
import pytest

from scenarios.formats import in_units, on_ticks, write_data_set
from sim2real_calib.cli.main import main
from sim2real_calib.estimation.parameters import Space
from sim2real_calib.logs.read import read_log
from sim2real_calib.logs.recording import Motion
from sim2real_calib.logs.screening import screen
from sim2real_calib.manifest import load_servo_manifest
from sim2real_calib.model.base import BaseModel
from sim2real_calib.model.calibration import Calibration
from sim2real_calib.model.full import Servos
from sim2real_calib.model.priors import SERVO_PARAMETERS
from sim2real_calib.model.surrogate import STEP_S


def run(*arguments):
    return main([str(argument) for argument in arguments])


def test_real_teleoperation_is_inspected_fitted_and_replayed(shared, tmp_path, capsys):
    log = shared / "recordings/lerobot/teleop_v3"
    assert run("inspect", log) == 0
    assert "49.6 s in 4 episodes" in capsys.readouterr().out
    assert run("fit", log, "--out", tmp_path) == 0
    errors = load_servo_manifest(tmp_path).held_out.error_deg
    assert max(errors["full"]["arm"], errors["drop_in"]["arm"]) < errors["stock"]["arm"] / 3
    assert run("replay", tmp_path, log, "--episodes", "1,3", "--out", tmp_path / "p.csv") == 0
    assert set(np.genfromtxt(tmp_path / "p.csv", delimiter=",", names=True)["episode"]) == {1, 3}


@pytest.mark.parametrize(
    ("name", "cause"), [("action_equals_state_v3", "copies"), ("constant_v3", "nothing can be")]
)
def test_real_data_sets_that_cannot_be_fitted(shared, tmp_path, capsys, name, cause):
    assert run("fit", shared / "recordings/lerobot" / name, "--out", tmp_path) == 2
    assert cause in capsys.readouterr().err


@pytest.mark.parametrize("fps", [34, 25])
def test_a_loop_that_ran_slower_than_its_stamps_is_named(tmp_path, fps):
    steps = np.random.default_rng(0).uniform(-0.3, 0.3, (40, 6)).repeat(15, axis=0)
    log = write_data_set(tmp_path / "a", [in_units(on_ticks(teleoperate(steps), 4), "degrees")])
    assert run("fit", log, "--fps", fps, "--out", tmp_path) == 0
    notes = " ".join(load_servo_manifest(tmp_path).logs[0].notes)
    assert ("slower than its stamps" in notes) == (fps > 25)


def steps_of_30_degrees():
    return np.outer(np.arange(400) // 75 % 2, np.radians([30, 0, 30, 0, 0, 0]))


def teleoperate(actions, cap_rad=np.inf):
    """Run LeRobot's loop at 25 Hz, with this max_relative_target."""
    model = BaseModel.load().model
    model.opt.timestep, model.opt.integrator = STEP_S, mujoco.mjtIntegrator.mjINT_EULER
    model.opt.disableflags |= mujoco.mjtDisableBit.mjDSBL_CONSTRAINT
    model.opt.disableflags |= mujoco.mjtDisableBit.mjDSBL_ACTUATION
    data = mujoco.MjData(model)
    servos = Servos(model, data, Calibration(np.ones(6), Space(SERVO_PARAMETERS).medians))
    time_s, states = np.arange(len(actions)) / 25, []
    for action in actions:
        states.append(data.qpos.copy())
        data.ctrl = data.qpos + (action - data.qpos).clip(-cap_rad, cap_rad)
        for _ in range(round(0.04 / STEP_S)):
            servos.step()
    return Motion(time_s, actions, time_s, np.array(states))


def set_aside(tmp_path, motion):
    (recording,), _ = screen([read_log(write_data_set(tmp_path / "a", [motion]))], 1)
    return recording


def test_capped_actions_are_left_out(tmp_path):
    recording = set_aside(tmp_path, teleoperate(steps_of_30_degrees(), np.radians(5)))
    assert "max_relative_target" in recording.notes[-1]
    assert not any(each.start_s < 3.3 < each.end_s for each in recording.segments)
    assert any(each.start_s < 2 < each.end_s for each in recording.segments)


def test_free_steps_are_kept_but_not_what_is_carried(tmp_path):
    motion = teleoperate(steps_of_30_degrees())
    motion.commands[100:200, -1], motion.readings[100:200, -1] = 0.1, 0.4
    recording = set_aside(tmp_path, motion)
    assert "max_relative_target" not in " ".join(recording.notes)
    edges_s = [edge for each in recording.segments for edge in (each.start_s, each.end_s)]
    assert edges_s == pytest.approx([0, 3.7, 8.5, 16], abs=0.1)
