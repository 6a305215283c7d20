"""The compiled stand-ins must agree with MuJoCo, or the fit would serve the wrong model."""

import mujoco
import numpy as np
import pytest

from sim2real_calib.arm.robot import JointFrames
from sim2real_calib.estimation.parameters import Space
from sim2real_calib.model.base import BaseModel, Mounting
from sim2real_calib.model.calibration import Calibration
from sim2real_calib.model.drop_in import build_spec
from sim2real_calib.model.priors import drop_in_priors
from sim2real_calib.model.replay import replay_full, replay_mjcf
from sim2real_calib.model.surrogate import Candidates, Surrogate

SIGNS = np.array([-1, 1, 1, 1, -1, 1.0])


@pytest.fixture(scope="module")
def motion(virtual_motion):
    return virtual_motion.between(virtual_motion.time_s[-1] - 10, np.inf)


@pytest.fixture(scope="module")
def full(calibrated):
    mapping = {"goal_scale": np.linspace(0.97, 1.03, 6), "goal_bias": np.linspace(0.02, -0.02, 6)}
    return Calibration.load(calibrated).values | mapping


def surrogate(values, motion):
    mounting = Mounting(SIGNS, values["offset"], values["payload"].item())
    return Surrogate(BaseModel.load(), mounting, motion)


@pytest.mark.parametrize(("kind", "tolerance_deg"), [("full", 0.07), ("drop_in", 0.1)])
def test_the_surrogate_predicts_what_mujoco_does(full, motion, kind, tolerance_deg):
    drop_in = Space(drop_in_priors(full)).medians
    limits_rad = np.tile([-3.0, 3.0], (6, 1))
    model = build_spec(BaseModel.load(), Calibration(SIGNS, drop_in), limits_rad).compile()
    model.opt.timestep = 0.004
    model.opt.disableflags |= mujoco.mjtDisableBit.mjDSBL_CONTACT
    mapped = motion.mapped(JointFrames(SIGNS, full["offset"]).arm_to_model)
    if kind == "full":
        values, exact_rad = full, replay_full(model, Calibration(SIGNS, full), mapped)
    else:
        values, exact_rad = drop_in, replay_mjcf(model, mapped)

    predicted_rad = surrogate(values, motion).predict(Candidates(values, kind))[..., 0]
    errors_deg = np.degrees(SIGNS * predicted_rad + full["offset"] - exact_rad)[100:]
    assert np.sqrt(np.mean(errors_deg**2)) < tolerance_deg


def test_a_candidate_does_not_depend_on_its_neighbours(full, motion):
    delays_s = np.linspace(0, 0.05, 19)[:, None]
    stand_in = surrogate(full, motion)
    together = stand_in.predict(Candidates(full | {"delay": delays_s}, "full"))
    alone = stand_in.predict(Candidates(full | {"delay": delays_s[17]}, "full"))
    assert np.array_equal(together[..., 17], alone[..., 0])
    assert not np.array_equal(together[..., 16], alone[..., 0])
