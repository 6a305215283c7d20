from dataclasses import replace

import mujoco
import numpy as np
import pytest

from sim2real_calib.arm.so101 import SO101
from sim2real_calib.arm.virtual.arm import VirtualArm
from sim2real_calib.arm.virtual.hidden import HiddenArm
from sim2real_calib.excitation.simulate import SimulatedRun
from sim2real_calib.safety.description import Workspace
from sim2real_calib.safety.statics import Statics


def test_gravity_agrees_with_mujoco():
    virtual = VirtualArm(HiddenArm.from_seed(0).changed(payload_kg=0.07))
    arm = SimulatedRun(virtual, "short").bridge.arm
    statics = Statics(replace(arm, workspace=Workspace(payload_kg=0.07)))
    for pitches_rad in np.random.default_rng(0).uniform(-1.5, 1.5, (10, 3)):
        pose_rad = np.array([0.3, *pitches_rad, 0, 0])
        virtual.place(pose_rad)
        mujoco.mj_forward(virtual.model, virtual.data)
        expected_nm = -virtual.data.qfrc_bias[SO101.gravity_loaded]
        assert statics.gravity_nm(pose_rad)[0, SO101.gravity_loaded] == pytest.approx(
            expected_nm, abs=1e-4
        )
