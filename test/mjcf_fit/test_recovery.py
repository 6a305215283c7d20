"""Planted values come back, and what the data cannot tell is said."""

from dataclasses import replace

import mujoco
import numpy as np
import pytest

from scenarios import rigs
from sim2real_calib.errors import InputError
from sim2real_calib.identify import Unknown, identify
from sim2real_calib.mjcf_fit.model import read_unknowns
from sim2real_calib.mjcf_fit.objective import noise_levels

PENDULUM = (rigs.EXAMPLES / "pendulum.xml").read_text()
UNKNOWNS = read_unknowns(rigs.EXAMPLES / "pendulum.yaml")


def kinds(result):
    return [finding.kind for finding in result.findings]


def values(result):
    return {name: each.value for name, each in result.parameters.items()}


def columns(log, rows=slice(None)):
    positions = log.measured(5e-4, 0)[rows, 0]
    return {"time": log.time_s[rows], "hinge_cmd": log.commands[rows, 0], "hinge_pos": positions}


def test_the_pendulum_is_recovered_and_published_for_plain_mujoco(fit):
    other = rigs.pendulum(2)
    result = fit("pendulum", rigs.pendulum(1), validate=[other])
    assert values(result) == pytest.approx(rigs.PENDULUM, rel=0.005)
    for name, each in result.parameters.items():
        assert each.identified
        assert each.low < rigs.PENDULUM[name] < each.high
    assert not result.findings
    assert other.error(fit.out / "pendulum.xml") < 1e-4


def test_a_missing_delay_is_named_and_leaves_no_tight_interval(fit):
    result = fit("pendulum", rigs.pendulum(1), without=["delay"])
    assert kinds(result)[0] == "missing_mechanism"
    assert "actuator/*/delay (about 0.01 s) leaves only noise" in result.findings[0].text
    for name, each in result.parameters.items():
        assert each.low < rigs.PENDULUM[name] < each.high
        assert each.high - each.low > 0.05 * each.value


@pytest.mark.parametrize("start", rigs.BALL_STARTS)
def test_the_ball_reaches_the_noise_from_any_start(fit, start):
    unknowns = read_unknowns(rigs.EXAMPLES / "ball.yaml").items()
    started = {name: replace(u, start=x) for (name, u), x in zip(unknowns, start, strict=True)}
    result = fit("ball", log := rigs.ball(), parameters=started)
    assert log.error(fit.out / "ball.xml") < 3e-4
    for name, each in result.parameters.items():
        assert each.low < rigs.BALL[name] < each.high
    assert not result.findings


@pytest.mark.parametrize(
    ("amplitude_rad", "diagnosis", "most_rad"),
    [(0.1, None, 5e-4), (0.02, "weak_excitation", 4.3e-3), (0.4, "saturation", 5e-4)],
)
def test_the_arm_is_recovered_and_bad_amplitudes_are_diagnosed(
    tmp_path, amplitude_rad, diagnosis, most_rad
):
    log = rigs.arm(amplitude_rad, 0)
    path = log.save(tmp_path / "arm.csv", log.measured(2e-3, 0))
    result = identify([path], tmp_path, parameters=rigs.EXAMPLES / "so101.yaml")
    assert rigs.arm(0.1, 9).error(tmp_path / "so101.xml") < most_rad
    assert {*kinds(result)} - {"poorly_determined"} == {diagnosis} - {None}
    assert result.parameters["friction"].identified == (amplitude_rad == 0.4)


def test_a_run_may_start_in_motion(fit):
    result = fit("pendulum", columns(rigs.pendulum(1), np.s_[1500:]))
    assert values(result) == pytest.approx(rigs.PENDULUM, rel=0.02)


def test_a_start_that_was_read_is_not_taken_for_exact(fit):
    spec, log = mujoco.MjSpec.from_string(PENDULUM), rigs.pendulum(1, 4)
    rigs.set_pendulum(spec, rigs.PENDULUM)
    model = spec.compile()
    model.qpos0[0] = 0.3  # MjData starts here, and the angle's zero moves with it.
    model.body_quat[1] = np.cos(0.15), 0, np.sin(0.15), 0
    read = columns(rigs.simulate(model, log.time_s, log.commands))
    read["hinge_pos"][0] = 0.3007
    result = fit("pendulum", read, without=["delay"])
    for name, each in result.parameters.items():
        assert each.low < rigs.PENDULUM[name] < each.high


def test_the_published_delay_is_right_under_rk4(fit):
    log = rigs.pendulum(1, 4)
    fit(PENDULUM.replace("<option", '<option integrator="RK4"'), log, parameters=UNKNOWNS)
    assert log.error(fit.out / "rig.xml") < 3e-4


def test_a_still_encoder_is_no_finer_than_the_others():
    moving = np.round(100 * np.sin(np.arange(500) / 30)) * 0.0015
    levels = noise_levels([np.column_stack([moving, 0 * moving])], ["qpos", "qpos"])
    assert levels[1] == levels[0] > 5e-4


def test_a_parameter_that_changes_nothing_keeps_the_models_value(fit):
    idle = {"grip": Unknown("geom/bob/friction/0", 0.1, 0.5)}
    result = fit("pendulum", rigs.pendulum(1, 3), parameters=UNKNOWNS | idle)
    assert kinds(result) == ["inert"]
    assert result.parameters["grip"].value == result.published.model.geom("bob").friction[0] == 1


def test_a_delay_of_zero_is_at_its_bound_and_not_published(fit):
    result = fit("pendulum", rigs.pendulum(1, 4, delay=0))
    assert (result.parameters["delay"].at_bound, result.parameters["delay"].low) == (True, 0)
    assert result.published.model.actuator_delay[0] == 0


def test_a_prior_decides_what_the_data_leave_open(fit):
    """Only the ratio of the motor's gain to the loads shows, so a weighed mass sets the gain."""
    weighed = replace(UNKNOWNS["mass"], prior=(2.6, 0.001))
    unknowns = UNKNOWNS | {"mass": weighed, "gain": Unknown("actuator/hinge/gear", 0.2, 5)}
    result = fit("pendulum", rigs.pendulum(1, 4), parameters=unknowns)
    assert values(result)["gain"] == pytest.approx(2, rel=0.01)


def test_sensors_are_not_a_step_late(fit):
    sensors = '<sensor><velocimeter name="Speed" site="tip"/></sensor></mujoco>'
    spec = mujoco.MjSpec.from_string(xml := PENDULUM.replace("</mujoco>", sensors))
    rigs.set_pendulum(spec, rigs.PENDULUM)
    data, log, speeds = mujoco.MjData(model := spec.compile()), rigs.pendulum(1, 4), []
    for data.ctrl[:] in log.commands:
        mujoco.mj_step(model, data)
        speeds.append(data.sensordata[0])  # It is of the state before the step.
    result = fit(
        xml,
        {"time": log.time_s, "hinge_cmd": log.commands[:, 0], "speed_x": speeds},
        parameters=UNKNOWNS,
    )
    assert values(result)["delay"] < 1e-4
    assert values(result)["mass"] == pytest.approx(1.3, rel=1e-3)


def test_a_chaotic_rig_is_fitted_in_windows(fit):
    xml = """<mujoco><option timestep="0.004"/><worldbody>
      <body name="a" euler="0 8 0"><joint name="a" axis="0 1 0" damping="1e-4"/>
        <geom pos="0 0 0.3" size="0.03" mass="1" contype="0"/>
        <body name="b" pos="0 0 0.3" euler="0 8 0"><joint name="b" axis="0 1 0" damping="1e-4"/>
          <geom pos="0 0 0.3" size="0.03" mass="{}" contype="0"/>
    </body></body></worldbody></mujoco>"""
    # The least error in the damping makes whole runs diverge.
    model = mujoco.MjModel.from_xml_string(xml.format(0.7).replace("1e-4", "3e-4"))
    time_s = np.arange(0, 12, 0.008)
    log = rigs.simulate(model, time_s, np.zeros((len(time_s), 0)))
    result = fit(xml.format(0.4), log, parameters={"mass": Unknown("body/b/mass", 0.1, 3)})
    assert result.solution.windowed
    assert values(result)["mass"] == pytest.approx(0.7, rel=0.005)


def test_a_contact_that_adds_energy_is_reported(fit):
    spec = mujoco.MjSpec.from_file(str(rigs.EXAMPLES / "ball.xml"))
    rigs.set_ball(spec, {"time_constant": 0.004, "damping_ratio": 0.15})
    time_s = np.arange(0, 1, 0.002)
    log = rigs.simulate(spec.compile(), time_s, np.zeros((len(time_s), 0)))
    assert log.positions.max() > 0.6
    gravity = {"gravity": Unknown("option/gravity/2", -11, -9)}
    assert "gains_energy" in kinds(fit(spec.to_xml(), log, parameters=gravity))


def test_a_log_past_the_limit_is_refused(fit):
    time_s = np.arange(0, 2100, 0.2)
    with pytest.raises(InputError, match="limit is 1,000,000"):
        fit("pendulum", {"time": time_s, "hinge_pos": 0 * time_s})
