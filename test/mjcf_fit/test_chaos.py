"""A chaotic rig is judged by its model, not by how fast whole runs drift apart."""

import pytest

from sim2real_calib.identify import Unknown

XML = """<mujoco><option timestep="0.004"/><worldbody>
  <body name="a" euler="0 8 0">
    <joint name="a" axis="0 1 0" damping="{damping_a}" frictionloss="{friction_a}"/>
    <geom pos="0 0 0.3" size="0.03" mass="{mass_a}" contype="0"/>
    <body name="b" pos="0 0 0.3" euler="0 8 0">
      <joint name="b" axis="0 1 0" damping="{damping_b}" frictionloss="{friction_b}"/>
      <geom pos="0 0 0.3" size="0.03" mass="{mass_b}" contype="0"/>
</body></body></worldbody><actuator><motor name="a" joint="a"/></actuator></mujoco>"""
UNKNOWNS = {
    f"{name}_{link}": Unknown(field.format(link), least, most)
    for name, field, least, most in [
        ("mass", "body/{}/mass", 0.1, 3),
        ("damping", "joint/{}/damping", 0, 0.05),
        ("friction", "joint/{}/frictionloss", 0, 0.05),
    ]
    for link in "ab"
}
TRUTH = dict(zip(UNKNOWNS, [1.2, 0.7, 0.004, 0.002, 0.005, 0.003], strict=True))
GUESS = XML.format(**dict(zip(UNKNOWNS, [1, 0.5, 0.01, 0.005, 0.01, 0.01], strict=True)))


def kinds(result):
    return [finding.kind for finding in result.findings]


def missed(result):
    return [name for name, p in result.parameters.items() if not p.low < TRUTH[name] < p.high]


@pytest.mark.parametrize("seed", [0, 1])
def test_the_exact_model_lacks_nothing_and_its_intervals_hold(fit, record, seed):
    result = fit(GUESS, record(XML.format(**TRUTH), 10, seed), parameters=UNKNOWNS)
    assert {*kinds(result)} <= {"poorly_determined"}
    assert not missed(result)
    assert result.parameters["mass_b"].high - result.parameters["mass_b"].low < 0.02
    assert result.solution.segments[-1].motion.time_s[-1] > 9.9  # The end is fitted too.


def test_a_mechanism_that_it_really_lacks_is_named(fit, record):
    log = record(XML.format(**TRUTH).replace("<joint", '<joint armature="0.01"'), 6)
    finding = fit(GUESS, log, parameters=UNKNOWNS).findings[0]
    assert finding.kind == "missing_mechanism"
    assert "joint/*/armature" in finding.text


def test_without_every_position_it_says_that_the_runs_diverge(fit, record):
    del (log := record(XML.format(**TRUTH), 10, 1))["b_pos"]
    result = fit(GUESS, log, parameters=UNKNOWNS)
    assert kinds(result) == ["diverges", "poorly_determined"]
    assert not missed(result)


def test_the_readings_that_are_scored_do_not_place_their_window(fit, record):
    log, other = (record(XML.format(**TRUTH), 6, seed) for seed in (0, 1))
    before = fit(GUESS, log, parameters=UNKNOWNS, validate=[other], residual=True).held_out[0]
    other["b_pos"][(other["time"] > 0.3) & (other["time"] < 0.5)] += 0.01
    after = fit(GUESS, log, parameters=UNKNOWNS, validate=[other]).held_out[0]
    assert (before.outputs == after.outputs).all()
    assert before.start_s > 0.2


def test_a_bouncing_ball_stays_one_run(fit, record):
    xml = """<mujoco><option timestep="0.002" gravity="0 0 {}"/>
      <default><geom solref="0.015 0.25"/></default><worldbody><geom type="plane" size="1 1 1"/>
      <body pos="0 0 0.5"><joint name="height" type="slide"/><geom size="0.03"/></body>
    </worldbody></mujoco>"""
    log = record(xml.format(-9.81), 2, period_s=0.002, noise=5e-4)
    result = fit(xml.format(-9.5), log, parameters={"g": Unknown("option/gravity/2", -11, -9)})
    assert not result.findings
    assert result.parameters["g"].value == pytest.approx(-9.81, rel=0.005)
