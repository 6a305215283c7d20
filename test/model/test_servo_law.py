"""The servo law against a published bench test, and the same text under each array library."""

import ast
import inspect
import sys

import mujoco
import numpy as np
import pytest

from sim2real_calib.arm.sts3215 import RAD_PER_TICK
from sim2real_calib.estimation.parameters import Space
from sim2real_calib.model import servo_law
from sim2real_calib.model.calibration import Calibration
from sim2real_calib.model.full import Servos
from sim2real_calib.model.priors import (
    LEROBOT_ACCELERATION_RAD_S2,
    NO_PROFILE_RAD_S2,
    SERVO_PARAMETERS,
)

STEP_S = 0.001
STALL_NM = 1.178 * 7.4 / 2.479  # BAM's torque constant and resistance, at 7.4 V.
DUTY_PER_RAD = 32 / 4000 / RAD_PER_TICK  # The firmware's P = 32.
BENCH_SERVO = Space(SERVO_PARAMETERS).medians | {
    "stiffness": STALL_NM * DUTY_PER_RAD,
    "torque_limit": 0.97 * STALL_NM,
    "startup": 0.016 / DUTY_PER_RAD,
    "damping": 1.178**2 / 2.479 + 0.06,
    "armature": 0.0261,
    "derivative_time": 0.0,
    "friction": 0.11,
    "backlash": 0.008,
    "goal_scale": 1.0,
    "goal_bias": 0.0,
}


def step_by_90_degrees(acceleration_rad_s2):
    """Return an unloaded servo's angle and duty, for each millisecond."""
    servo = servo_law.configure(BENCH_SERVO | {"acceleration": acceleration_rad_s2}, STEP_S)
    angle_rad = speed_rad_s = np.zeros(1)
    state, rows = servo_law.at_rest(np, servo, angle_rad, angle_rad, 0 * angle_rad), [(0, 0)]
    for _ in range(150):
        before = state
        state, torque_nm = servo_law.step(
            np, servo, state, np.pi / 2, angle_rad, speed_rad_s, STEP_S
        )
        _, drive_nm = servo_law.control(np, servo, before, state.target_rad - angle_rad, STEP_S)
        speed_rad_s = speed_rad_s + torque_nm / servo_law.SHAFT_INERTIA_KGM2 * STEP_S
        angle_rad = angle_rad + speed_rad_s * STEP_S
        rows.append((angle_rad.item(), drive_nm.item() / STALL_NM))
    return np.transpose(rows)


# The bench figures are from so101-bam-pendulum, by chrisking1981. None of the values above were
# fitted to them.
def test_the_duty_rises_as_on_the_bench():
    _, duty = step_by_90_degrees(LEROBOT_ACCELERATION_RAD_S2)
    assert duty[[14, 28, 41, 55]] == pytest.approx([0.032, 0.096, 0.184, 0.312], abs=0.015)


def test_a_step_starts_as_on_the_bench():
    def first_tick_and_five_degrees_ms(acceleration_rad_s2):
        angle_rad, _ = step_by_90_degrees(acceleration_rad_s2)
        return np.argmax(angle_rad[:, None] > [RAD_PER_TICK, np.radians(5)], axis=0)

    profiled_ms = first_tick_and_five_degrees_ms(LEROBOT_ACCELERATION_RAD_S2)
    unprofiled_ms = first_tick_and_five_degrees_ms(NO_PROFILE_RAD_S2)
    # The bench servo's friction and play are not known. They shift both cases alike.
    assert profiled_ms == pytest.approx([50, 105], abs=12)
    assert profiled_ms - unprofiled_ms == pytest.approx([50 - 17, 105 - 59], abs=5)


@pytest.mark.parametrize("library", ["numpy", "jax.numpy", "torch"])
def test_each_array_library_gives_the_compiled_laws_torques(library, calibrated):
    xp = pytest.importorskip(library)
    model = mujoco.MjModel.from_xml_path(str(calibrated / "so101.xml"))
    data, stored, step_s = mujoco.MjData(model), Calibration.load(calibrated), model.opt.timestep
    no_delay = {"delay": np.full(6, -servo_law.LEAD_STEPS * step_s)}
    calibration = Calibration(stored.signs, stored.values | no_delay)
    servos = Servos(model, data, calibration)

    def array(values):
        return xp.asarray(np.array(values, np.float32))

    values = calibration.values | {"goal_bias": calibration.goal_bias_rad}
    servo = servo_law.configure({name: array(value) for name, value in values.items()}, step_s)
    mujoco.mj_forward(model, data)
    state = servo_law.at_rest(xp, servo, array(data.ctrl), array(data.qpos), array(data.qfrc_bias))
    for count in range(150):
        data.ctrl = 0.5 * np.sin(count * np.arange(1, 7) / 100)
        link = array(data.ctrl), array(data.qpos), array(data.qvel)
        state, torque_nm = servo_law.step(xp, servo, state, *link, step_s)
        servos.step()
        assert np.asarray(torque_nm) == pytest.approx(data.qfrc_applied, abs=2e-3)
    assert np.abs(data.qpos).min() > 0.02


def test_the_laws_file_stands_alone_on_python_3_10():
    tree = ast.parse(inspect.getsource(servo_law), feature_version=(3, 10))
    imports = [node for node in ast.walk(tree) if isinstance(node, ast.Import | ast.ImportFrom)]
    names = [getattr(node, "module", node.names[0].name) for node in imports]
    assert {name.partition(".")[0] for name in names} <= sys.stdlib_module_names
