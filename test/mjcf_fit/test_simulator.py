import os

import mujoco
import numpy as np
import pytest

from sim2real_calib.logs.recording import Channel, Recording
from sim2real_calib.mjcf_fit.model import Rig, Unknown
from sim2real_calib.mjcf_fit.signals import InitialStates, outputs_of, runs_of
from sim2real_calib.mjcf_fit.simulator import LOST, Simulator, quietly

BOX = """<mujoco><size memory="{}"/><worldbody><geom type="plane" size="1 1 1"/>
  <body pos="0 0 0.3"><freejoint name="box"/><geom type="box" size=".1 .1 .1" condim="6"/></body>
</worldbody></mujoco>"""


@pytest.fixture(scope="module")
def cramped():
    """A box with the memory to fall, but so little that MuJoCo raises an error as it lands."""
    for size in range(8000, 16000, 100):
        spec = mujoco.MjSpec.from_string(BOX.format(size))
        try:
            with quietly():
                mujoco.mj_step(model := spec.compile(), mujoco.MjData(model), 150)
        except mujoco.FatalError:
            return Rig(spec, model).bound({"gravity": Unknown("option/gravity/2", -12, 0)})
    pytest.fail("MuJoCo raised no error at any size")


@pytest.mark.parametrize("cores", [1, 2, 8])
def test_a_simulation_that_fails_loses_only_itself_on_any_machine(cramped, monkeypatch, cores):
    monkeypatch.setattr(os, "cpu_count", lambda: cores)
    time_s, gravity = np.arange(0, 0.3, 0.01), -np.array([1, 9.81, 2, 3, 1.5, 2.5, 11, 0.5, 3.5])
    log = Recording("log", {"box_pos_z": Channel(time_s, 0 * time_s)})
    outputs = outputs_of(model := cramped.model, [log])
    segment = InitialStates(model, outputs, np.ones(1)).as_modelled(*runs_of(model, log, outputs))
    with quietly():
        last_m = Simulator(cramped, outputs).predict({"gravity": gravity[:, None]}, segment)[-1, 0]
    expected_m = np.where(gravity < -9, LOST, 0.3 + gravity * time_s[-1] ** 2 / 2)
    assert last_m == pytest.approx(expected_m, abs=2e-3)
