"""The check of an arm against its calibration."""

from dataclasses import replace

import numpy as np
import pytest

from sim2real_calib.arm.robot import Joint, Robot
from sim2real_calib.arm.so101 import JOINTS
from sim2real_calib.arm.sts3215 import RAD_PER_TICK
from sim2real_calib.arm.virtual.stepped import play
from sim2real_calib.calibrate import calibrate
from sim2real_calib.cli.main import main
from sim2real_calib.drift.check import CHECK, Verdict, check_drift
from sim2real_calib.drift.evidence import Baseline, baseline_scatter
from sim2real_calib.excitation.simulate import record_virtual
from sim2real_calib.logs.read import read_log
from sim2real_calib.logs.recording import Motion, arm_motion

PENDULUM = """<mujoco><worldbody><body>
  <joint name="hinge" axis="0 1 0" damping="0.6" armature="0.028" frictionloss="0.05"/>
  <geom pos="0 0 -0.15" size="0.02" mass="1.19"/><site name="weight" pos="0 0 -0.15"/>
</body></worldbody><actuator><position joint="hinge" kp="17.8"/></actuator></mujoco>"""


@pytest.fixture(scope="module")
def baseline(calibrated):
    return Baseline.load(calibrated)


@pytest.fixture(scope="module", autouse=True)
def one_scatter(baseline):
    """All these tests check the same arm, so measure it once."""
    with pytest.MonkeyPatch.context() as patch:
        measured = baseline_scatter(baseline)
        patch.setattr("sim2real_calib.drift.check.baseline_scatter", lambda _: measured)
        yield


@pytest.fixture(scope="module")
def probe(hidden_arm):
    return record_virtual(hidden_arm, plan="probe")


@pytest.fixture(scope="module")
def commands_rad(probe):
    return arm_motion(probe).between(probe.segments[1].start_s, probe.segments[-1].start_s).commands


@pytest.fixture
def played(commands_rad, save_log):
    """Return a function that makes a CSV log, which has no registers to give a change away."""

    def played(arm, commands_rad=commands_rad):
        log = play(arm, commands_rad, 100)
        return save_log(Motion(log.time_s, log.commands_rad, log.time_s, log.positions_rad))

    return played


def named(check):
    return [(finding.kind, finding.joint) for finding in check.findings]


def shifted(arm, field, change, joints=JOINTS):
    return arm.changed(joints={j: {field: getattr(arm.joints[j], field) + change} for j in joints})


def test_the_probe_vouches_for_an_unchanged_arm(baseline, probe):
    assert sum(s.end_s - s.start_s for s in probe.segments if "roll's stop" not in s.name) < 23
    assert check_drift(baseline, [probe]).verdict is Verdict.UNCHANGED


@pytest.mark.parametrize(
    ("change", "kind", "joint", "amount"),
    [
        (lambda arm: arm.changed(payload_kg=0.1), "payload", None, 0.05),
        (lambda arm: shifted(arm, "friction_nm", 0.07, JOINTS[:1]), "friction", JOINTS[0], 0.4),
        (lambda arm: arm.changed(supply_v=1.25 * arm.supply_v), "voltage", None, np.log(1.25)),
        (lambda arm: arm.changed(p_gain=2 * arm.p_gain), "gains", None, np.log(2)),
        (lambda arm: shifted(arm, "delay_s", 0.01), "delay", None, 0.01),
        (lambda arm: shifted(arm, "offset_rad", -0.2, JOINTS[2:3]), "horn", JOINTS[2], -0.2),
    ],
)
def test_motion_alone_names_a_change(baseline, hidden_arm, played, change, kind, joint, amount):
    check = check_drift(baseline, [read_log(played(change(hidden_arm)))])
    assert named(check) == [(kind, joint)]
    assert check.findings[0].amount == pytest.approx(amount, rel=0.35)


def test_a_bump_and_a_heavy_grasp_are_no_change(baseline, hidden_arm, commands_rad, save_log):
    free, laden = (
        play(arm, commands_rad, 100) for arm in (hidden_arm, hidden_arm.changed(payload_kg=0.12))
    )
    readings_rad = free.positions_rad.copy()
    readings_rad[300:380, 0] += 0.1 * np.hanning(80)
    readings_rad[700:1300] = laden.positions_rad[700:1300]
    readings_rad[700:1300, -1] += 130 * RAD_PER_TICK  # The object keeps the jaws apart.
    log = save_log(Motion(free.time_s, free.commands_rad, free.time_s, readings_rad))
    check = check_drift(baseline, [read_log(log)])
    assert not check.findings
    assert "touch or hold" in check.summary()


def test_settings_are_evidence_even_without_motion(baseline, probe, hidden_arm):
    registers = {joint: dict(own) for joint, own in probe.registers.items()}
    registers["wrist_flex"]["P_Coefficient"] += 8
    log = replace(probe, registers=registers, supply_v=5.0, segments=probe.segments[:1])
    other_file = shifted(hidden_arm, "offset_rad", 0.1, ["elbow_flex"]).calibration()
    assert named(check_drift(baseline, [log], other_file)) == [
        ("voltage", None),
        ("gains", "wrist_flex"),
        ("lerobot_calibration", "elbow_flex"),
    ]


def test_a_limit_is_judged_by_the_log_with_like_commands(baseline, hidden_arm, played):
    slow = read_log(played(hidden_arm.changed(acceleration=50)))
    assert named(check_drift(baseline, [slow])) == [("lag", None)]

    seen = replace(baseline, accelerations={1: 7.7})
    check = check_drift(seen, [slow])
    assert not check.findings
    assert "driven with another" in check.summary()

    twinned = replace(seen, recordings=[read_log(played(hidden_arm))])
    assert "ms more than" in check_drift(twinned, [slow]).findings[0].text


def test_exit_statuses(calibrated, hidden_arm, played, commands_rad, capsys):
    creeping_rad = commands_rad[0] + np.outer(np.linspace(0, 0.15, 900), np.eye(len(JOINTS))[0])
    assert main(["check", str(calibrated), str(played(hidden_arm, creeping_rad))]) == 4
    assert "They say nothing of" in capsys.readouterr().out
    assert main(["check", str(calibrated), str(played(hidden_arm.changed(payload_kg=0)))]) == 3
    assert "payload" in capsys.readouterr().out
    assert main(["check", str(calibrated / "bag"), str(played(hidden_arm))]) == 2


def test_a_single_servo_is_checked_and_compared_as_its_own_robot(
    calibrated, shared, tmp_path, capsys, monkeypatch
):
    (path := tmp_path / "pendulum.xml").write_text(PENDULUM)
    robot = Robot("Pendulum", (Joint("hinge", gravity_loaded=True),), path, "weight")
    *fitted, other = sorted((shared / "recordings/pendulum/fit").glob("*_1168g_150mm_p16.csv"))
    folder, root = calibrate(fitted, tmp_path / "out", robot=robot).folder, tmp_path / "history"

    def run(*arguments):
        return main([*map(str, arguments)]), "".join(capsys.readouterr())

    monkeypatch.setattr("sim2real_calib.drift.check.baseline_scatter", baseline_scatter)
    # These runs are a little too short for a check.
    monkeypatch.setattr("sim2real_calib.drift.check.CHECK", replace(CHECK, least_log_s=3))
    assert "The model's RMS error on" in run("check", folder, *fitted)[1]
    run("history", root, "--add", folder)
    assert "stays current" in run("history", root, "--add", folder, "--on", other)[1]
    assert "other joints" in run("history", root, "--add", calibrated)[1]
