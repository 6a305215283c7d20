import json
import runpy
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path, PurePath
from types import SimpleNamespace
from xml.etree import ElementTree

import msgspec
import mujoco
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

from examples.reach_env import ReachEnv
from examples.reach_env import main as run_example
from sim2real_calib.arm.so101 import JOINTS, SO101
from sim2real_calib.arm.virtual.mechanics import build_model
from sim2real_calib.cli.main import main
from sim2real_calib.drift.history import History
from sim2real_calib.errors import InputError
from sim2real_calib.export import write
from sim2real_calib.export.mixture import MIXTURE, _missed_covariance, _other_runs
from sim2real_calib.export.position_actuator import ACTUATOR, Source, fit_delayed, position_spec
from sim2real_calib.export.urdf import Urdf
from sim2real_calib.export.write import ExportJob, in_words
from sim2real_calib.manifest import RobotEntry
from sim2real_calib.model.priors import stall_torque_nm
from sim2real_calib.model.reset import start_at_rest
from sim2real_calib.randomisation import Randomisation, band

STEP_S = 0.005
JOINT = '<joint name="{}" type="revolute"><limit lower="-1" upper="1" effort="10"/></joint>'
URDF = (
    '<robot name="a &lt;b&gt; &amp; &quot;c&quot;"><!-- Mine. -->'
    '<link name="base"><mesh filename="parts/a.stl"/><mesh filename="package://x/b.stl"/></link>'
    + "".join(map(JOINT.format, JOINTS))
    + "</robot>"
)


def run(folder, target, out, *more):
    return main([str(each) for each in ("export", folder, "--to", target, "--out", out, *more)])


def stated(folder):
    return json.loads((folder / "export.json").read_text())


@pytest.fixture(scope="module")
def source(calibrated):
    with ThreadPoolExecutor(1) as pool:
        yield Source.load(calibrated, pool)


@pytest.fixture(scope="module")
def randomised(calibrated, tmp_path_factory):
    out = tmp_path_factory.mktemp("export") / "randomisation"
    assert run(calibrated, "randomisation", out, "--timestep", 0.004) == 0
    return out


@pytest.fixture(scope="module")
def delayed(source):
    return fit_delayed(source, STEP_S)


@pytest.fixture
def export_delayed(calibrated, delayed, tmp_path, monkeypatch):
    """Export with the one refit that these targets share."""
    monkeypatch.setattr(write, "fit_delayed", lambda *_: delayed)
    out = tmp_path / "out"
    return lambda target, *more: (run(calibrated, target, out, "--timestep", STEP_S, *more), out)


@pytest.fixture
def no_refit(export_delayed, monkeypatch):  # noqa: ARG001 - This patch must come after that one.
    for name in ("fit_delayed", "fit_filtered"):
        monkeypatch.setattr(write, name, lambda *_: pytest.fail("the refit began"))


def test_the_portable_model_has_nothing_that_mjx_or_mujoco_3_3_would_drop(randomised):
    model = mujoco.MjModel.from_xml_path(str(randomised / "so101.xml"))
    assert (model.nq, model.nu) == (6, 6)
    assert not model.dof_dampingpoly.any()
    known = {"name", "class", "joint", "ctrlrange", "forcelimited", "forcerange"}
    known |= {"dyntype", "dynprm", "biastype", "gainprm", "biasprm"}
    for actuator in ElementTree.parse(randomised / "so101.xml").find("actuator"):
        assert actuator.attrib.keys() <= known
        assert actuator.get("dyntype") == "filterexact"


def test_the_stated_error_is_that_of_the_file_and_far_below_stock(randomised, source, calibrated):
    model = mujoco.MjModel.from_xml_path(str(randomised / "so101.xml"))
    held_out = stated(randomised)["held_out"]
    assert source.errors_deg(model) == pytest.approx(held_out["error_deg"], rel=0.01)
    manifest = json.loads((calibrated / "calibration.json").read_text())
    assert held_out["error_deg"]["arm"] < manifest["held_out"]["error_deg"]["stock"]["arm"] / 2
    assert 0.8 < held_out["band"]["coverage"] < 0.99


@pytest.mark.parametrize(
    ("lag", "lags_s"),
    [("delay", {"delay": 0.02}), ("goal_lag", {"goal_lag": 0.02, "delay": 0.004})],
)
def test_the_surrogate_predicts_what_mujoco_does(source, delayed, lag, lags_s):
    values = delayed | {name: np.full(6, value) for name, value in lags_s.items()}
    values |= {"goal_scale": np.linspace(0.97, 1.03, 6), "goal_bias": np.linspace(0.02, -0.02, 6)}
    exact = source.replays(position_spec(source, values, 0.004, lag).compile())
    predicted = source.problem.least_squares(source.held_out, "drop_in").predictions(values)
    gaps = [(a.predicted_rad["model"] - b)[100:] for a, b in zip(exact, predicted, strict=True)]
    assert np.degrees(np.sqrt(np.mean(np.concatenate(gaps) ** 2))) < 0.1


def test_the_arm_lifts_its_load_at_full_reach_and_keeps_its_grip(source, delayed):
    model = position_spec(source, delayed, STEP_S, "delay").compile()
    model.opt.disableflags |= mujoco.mjtDisableBit.mjDSBL_CONTACT
    data, tip = mujoco.MjData(model), model.site("gripperframe")
    data.qpos, data.ctrl = (0, 1.5, -1.5, 0, 0, 0), (0, 0, -1.5, 0, 0, 0)
    for _ in range(1000):
        mujoco.mj_forward(model, data)
        data.qfrc_applied, weight_n = 0, 0.9 * ACTUATOR.lifted_kg * model.opt.gravity
        point_m, body = data.site_xpos[tip.id], tip.bodyid.item()
        mujoco.mj_applyFT(model, data, weight_n, np.zeros(3), point_m, body, data.qfrc_applied)
        mujoco.mj_step(model, data)
    assert abs(data.qpos[1]) < 0.15
    assert delayed["torque_limit"][-1] == pytest.approx(stall_torque_nm(source.full)[-1])


@pytest.mark.parametrize(
    ("target", "config", "delay"),
    [
        ("mjlab", "mjlab.actuator.BuiltinPositionActuatorCfg", "delay_max_lag"),
        ("isaaclab", "isaaclab.actuators.DelayedPDActuatorCfg", "max_delay"),
    ],
)
def test_settings_hold_the_refit(export_delayed, delayed, monkeypatch, target, config, delay):
    status, out = export_delayed(target)
    module, _, name = config.rpartition(".")
    monkeypatch.setitem(sys.modules, module, SimpleNamespace(**{name: dict}))
    settings = runpy.run_path(str(out / "so101_actuators.py"))
    groups = settings["ACTUATORS"]
    groups = list(groups.values() if target == "isaaclab" else groups)
    assert status == 0
    assert [STEP_S * group[delay] for group in groups] == pytest.approx(delayed["delay"])
    assert [group["damping"] for group in groups] == pytest.approx(delayed["speed_gain"], abs=1e-6)
    assert not stated(out)["held_out"]["measured_in_target"]
    assert ", not in " in settings["__doc__"]
    if target == "mjlab":
        assert settings["get_spec"]().compile().nu == 0


def test_a_urdf_keeps_the_users_text_and_meshes(export_delayed, delayed, tmp_path):
    (tmp_path / "parts").mkdir()
    (tmp_path / "parts/a.stl").write_text("mesh")
    (tmp_path / "arm.urdf").write_text(URDF)
    status, out = export_delayed("urdf", "--urdf", tmp_path / "arm.urdf")
    robot = ElementTree.parse(out / "so101.urdf").getroot()
    assert (status, robot.get("name")) == (0, 'a <b> & "c"')
    assert "<!-- Mine. -->" in (out / "so101.urdf").read_text()
    copied, packaged = (mesh.get("filename") for mesh in robot.iter("mesh"))
    assert ((out / copied).read_text(), packaged) == ("mesh", "package://x/b.stl")
    frictions = [float(each.get("friction")) for each in robot.iter("dynamics")]
    assert frictions == pytest.approx(delayed["friction"], rel=1e-5)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("<robot", "not a URDF"),
        (URDF.replace("elbow_flex", "elbow"), "lacks the revolute joints elbow_flex"),
        (URDF.replace('lower="-1"', 'lower="-3.3"'), "old zero"),
        (URDF.replace('lower="-1"', 'lower="${low}"'), "no number"),
        (URDF.replace("<limit", '<axis xyz="0 0 0"/><limit'), "<axis xyz> of shoulder_pan"),
        (URDF.replace("<limit", '<origin rpy="0 0"/><limit'), "<origin rpy> of shoulder_pan"),
        (URDF.replace("package://x", "file:///no/such"), "cannot be read"),
        (None, "cannot read the URDF"),
    ],
)
@pytest.mark.usefixtures("no_refit")
def test_a_bad_urdf_is_refused(export_delayed, tmp_path, capsys, text, cause):
    if text:
        (tmp_path / "arm.urdf").write_text(text)
    status, out = export_delayed("urdf", "--urdf", tmp_path / "arm.urdf")
    assert (status, out.exists()) == (2, False)
    assert cause in capsys.readouterr().err


def test_bad_arguments_are_refused(calibrated, randomised, tmp_path, capsys):
    shutil.copy(calibrated / "calibration.json", tmp_path)
    for arguments, cause in (
        ((calibrated, "portable", randomised), "never overwritten"),
        ((calibrated, "urdf", tmp_path / "out"), "--urdf FILE"),
        ((calibrated, "mjlab", tmp_path / "out", "--timestep", 5), "the physics step"),
        ((tmp_path, "portable", tmp_path / "out"), "motion.npz"),
    ):
        assert run(*arguments) == 2
        assert cause in capsys.readouterr().err


def test_urdf_limits_lie_within_the_stops_as_the_arm_reports_them(
    export_delayed, hidden_arm, tmp_path, capsys
):
    (tmp_path / "arm.urdf").write_text(URDF)
    _, out = export_delayed("urdf", "--urdf", tmp_path / "arm.urdf")
    limits = ElementTree.parse(out / "so101.urdf").iter("limit")
    limits_rad = np.array([(each.get("lower"), each.get("upper")) for each in limits], float)
    reached_rad = np.sort(hidden_arm.to_model_rad(limits_rad.T).T)
    truth = build_model(hidden_arm)
    stops_rad = np.array([truth.joint(joint).range for joint in JOINTS])
    assert (reached_rad[:, 0] > stops_rad[:, 0]).all()
    assert (reached_rad[:, 1] < stops_rad[:, 1]).all()
    half_rad = hidden_arm.calibration().half_range_rad
    assert limits_rad[:4, 1] == pytest.approx(half_rad[:4], abs=np.radians(1))
    assert [each["offset"] for each in stated(out)["joints"].values()] == [0] * 6

    assert export_delayed("urdf", "--urdf", out / "so101.urdf", "--out", tmp_path / "again")[0] == 2
    assert "already calibrated" in capsys.readouterr().err


def test_a_urdf_at_reported_angles_has_the_models_pose(source, delayed, shared, tmp_path):
    stock = shared / "models/so101/so101_new_calib.urdf"
    signs, offsets_rad = np.array([1, -1, 1, -1, 1, -1]), np.array([0.2, -0.1, 0.3, 0.1, -1, 0.9])
    values = source.calibration.values | {"offset": offsets_rad}
    source = replace(source, calibration=replace(source.calibration, signs=signs, values=values))
    Urdf.load(stock).calibrated(source, delayed).write(tmp_path / "so101.urdf")

    def pose(path, angles_rad):
        spec = mujoco.MjSpec.from_file(str(path))
        spec.strippath = False
        model = spec.compile()
        data = mujoco.MjData(model)
        data.qpos = angles_rad
        mujoco.mj_kinematics(model, data)
        return np.hstack([data.xpos, data.xmat])

    reported_rad = np.linspace(-0.8, 0.7, 6)
    expected = pose(stock, signs * reported_rad + offsets_rad)
    assert pose(tmp_path / "so101.urdf", reported_rad) == pytest.approx(expected, abs=1e-5)

    # Its actuators must also aim at the same goals as the model's.
    delayed = delayed | {"goal_scale": np.full(6, 0.9), "goal_bias": np.full(6, 0.05)}
    joints = ExportJob(source, "urdf", STEP_S, tmp_path).statement(delayed)["joints"].values()
    goals_rad = 0.9 * reported_rad + [each["actuator"]["goal_bias"] for each in joints]
    expected_rad = 0.9 * (signs * reported_rad + offsets_rad) + 0.05
    assert signs * goals_rad + offsets_rad == pytest.approx(expected_rad)


def test_a_joint_that_mimics_the_gripper_still_follows_it(export_delayed, source, tmp_path):
    finger = '<joint name="finger" type="prismatic"><mimic joint="gripper" multiplier="2"/></joint>'
    (tmp_path / "arm.urdf").write_text(URDF.replace("</robot>", f"{finger}</robot>"))
    _, out = export_delayed("urdf", "--urdf", tmp_path / "arm.urdf")
    mimic = ElementTree.parse(out / "so101.urdf").find("joint/mimic")
    assert float(mimic.get("offset")) == pytest.approx(2 * source.calibration.offsets_rad[-1])


@pytest.mark.usefixtures("export_delayed")
def test_any_path_like_is_taken_and_no_absolute_path_is_written(calibrated, randomised, tmp_path):
    (mesh := tmp_path / "a.stl").write_text("mesh")
    text = URDF.replace("parts/a.stl", str(mesh)).replace("package://x/b.stl", f"file://{mesh}")
    (tmp_path / "arm.urdf").write_text(text)
    write.export(str(calibrated), "urdf", str(tmp_path / "urdf"), urdf=str(tmp_path / "arm.urdf"))
    write.export(PurePath(calibrated), "mjlab", PurePath(tmp_path / "mjlab"))
    files = [*tmp_path.glob("*/*.*"), *randomised.glob("*.*")]
    assert len(files) == 8
    assert not [file for file in files if str(tmp_path.parent) in file.read_text("utf-8")]


@pytest.mark.usefixtures("no_refit")
@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        ("no posterior", "posterior.npz"),
        ("empty posterior", "no samples of offset, payload"),
        ("no interval", "it lacks 'low'"),
        ("another robot", "only an SO-101"),
        ("all contact", "too little motion in free space"),
    ],
)
def test_a_damaged_folder_is_refused_before_the_refit(calibrated, tmp_path, damage, cause):
    folder = shutil.copytree(calibrated, tmp_path / "arm", ignore=shutil.ignore_patterns("bag"))
    manifest = json.loads((folder / "calibration.json").read_text())
    if damage == "no posterior":
        (folder / "posterior.npz").unlink()
    elif damage == "empty posterior":
        np.savez(folder / "posterior.npz")
    elif damage == "no interval":
        del manifest["joints"]["gripper"]["parameters"]["offset"]["low"]
    elif damage == "another robot":
        manifest["robot"] = msgspec.to_builtins(RobotEntry.of(replace(SO101, name="Other")))
    else:
        contact = {"start_s": 0, "end_s": 1e4, "kind": "contact", "joint": "elbow_flex"}
        manifest["logs"][0]["left_out"] = [contact]
    (folder / "calibration.json").write_text(json.dumps(manifest))
    with pytest.raises(InputError, match=cause):
        write.export(folder, "randomisation", tmp_path / "out")


def test_an_unknown_target_is_refused(calibrated, tmp_path):
    with pytest.raises(InputError, match="Choose from portable"):
        write.export(calibrated, "gazebo", tmp_path / "out")


@pytest.mark.parametrize("notable", [True, False])
def test_the_notes_are_given_only_when_they_apply(source, delayed, tmp_path, notable):
    statement = ExportJob(source, "urdf", STEP_S, tmp_path).statement(delayed)
    statement["payload_kg"] = 0.05 * notable
    for joint in statement["joints"].values():
        joint["stops_measured"] = not notable
        joint["stall_torque_nm"] = joint["actuator"]["torque_limit"] * (1 + notable)
    words = " ".join(in_words(statement))
    notes = ("Add 50 g", "50% of its real strength", "do not give the stops of shoulder_pan")
    assert [note in words for note in notes] == [notable] * 3


def test_logs_with_another_acceleration_limit_are_a_run_of_their_own(source):
    source = replace(source, problem=source.problem.with_acceleration_limits({0: 500.0}))
    ((name, run),) = _other_runs(source)
    assert (name, run.full["acceleration"].item()) == ("a higher acceleration limit", 500)


def test_a_randomisation_that_cannot_be_read_is_refused(tmp_path):
    with pytest.raises(InputError, match="--to randomisation"):
        Randomisation.load(PurePath(tmp_path))
    (tmp_path / "randomisation.json").write_text('{"format": 99}')
    with pytest.raises(InputError, match="newer"):
        Randomisation.load(tmp_path)


def test_a_drawn_arm_starts_at_rest_in_any_pose(randomised):
    model = Randomisation.load(randomised).draw(np.random.default_rng(0))
    data, pose_rad = mujoco.MjData(model), np.array([1, -0.6, 0.5, 0.8, -1, 1])
    data.qpos = pose_rad
    start_at_rest(model, data)
    for _ in range(100):
        mujoco.mj_step(model, data)
        assert data.qpos == pytest.approx(pose_rad, abs=1e-4)


def test_the_portable_model_starts_its_filters_at_a_keyframes_commands(source, delayed):
    spec = source.problem.base.spec.copy()
    spec.add_key(qpos=[0.5] * 6, ctrl=[0.5] * 6)
    source = replace(
        source, problem=replace(source.problem, base=replace(source.problem.base, spec=spec))
    )
    model = position_spec(
        source, delayed | {"goal_lag": np.full(6, 0.05)}, STEP_S, "goal_lag"
    ).compile()
    assert np.vstack([model.key_qpos, model.key_ctrl, model.key_act]).tolist() == [[0.5] * 6] * 3


def test_a_history_exports_its_current_calibration(calibrated, delayed, tmp_path, monkeypatch):
    monkeypatch.setattr(write, "fit_delayed", lambda *_: delayed)
    History(tmp_path).offer(calibrated, [])
    assert main(["export", str(tmp_path), "--to", "isaaclab", "--timestep", str(STEP_S)]) == 0
    assert stated(tmp_path / "current/export/isaaclab")["target"] == "isaaclab"


def test_a_failed_export_leaves_nothing(export_delayed, tmp_path, monkeypatch):
    def full_disk(*_, **__):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(Path, "write_text", full_disk)
    assert export_delayed("mjlab")[0] == 1
    assert not list(tmp_path.iterdir())


def test_plain_ranges_hold_nine_draws_in_ten(randomised):
    variables = json.loads((randomised / "randomisation.json").read_text())["variables"]
    draws = Randomisation.load(randomised).fields(np.random.default_rng(1), 5000)
    ranges = [each["range"] for each in variables if each["parameter"] == "friction"]
    assert pytest.approx(np.array(ranges), rel=0.1) == band(draws["dof_frictionloss"]).T


def test_no_drawn_arm_is_too_weak_to_lift_itself(randomised):
    fields = Randomisation.load(randomised).fields(np.random.default_rng(1), 5000)
    spare_nm = fields["actuator_forcerange"][..., 1] - fields["dof_frictionloss"]
    assert spare_nm[:, JOINTS.index("shoulder_lift")].min() > 1


def test_only_the_named_arm_of_a_scene_is_randomised(randomised):
    scene = mujoco.MjSpec()
    scene.option.timestep = 0.004
    for prefix in ("left/", "right/"):
        arm = mujoco.MjSpec.from_file(str(randomised / "so101.xml"))
        scene.attach(arm, prefix=prefix, frame=scene.worldbody.add_frame())
    model = scene.compile()
    arms = Randomisation.load(randomised, model, "right/")
    frictions = arms.outcomes(lambda drawn: drawn.dof_frictionloss, 3)
    assert (frictions != model.dof_frictionloss).tolist() == [[False] * 6 + [True] * 6] * 3
    with pytest.raises(InputError, match="give its prefix"):
        Randomisation.load(randomised, model).draw(np.random.default_rng(0))


def test_a_planted_spread_is_recovered_from_errors_alone():
    random = np.random.default_rng(0)
    slopes = random.standard_normal((20_000, len(MIXTURE.probes)))
    errors = 2 * slopes[:, 0] * random.standard_normal(len(slopes))
    spreads = (
        np.sqrt(np.diag(_missed_covariance(slopes, errors, 0 * errors + 1e-4))) / MIXTURE.probes
    )
    assert 1 < spreads[0] < 2  # The scale of a Student's t lies under the standard deviation.
    assert spreads[1:].max() < spreads[0] / 4


@pytest.mark.filterwarnings("ignore::UserWarning")  # It would rather have actions of ±1.
def test_the_example_is_an_environment_with_a_new_arm_each_episode(randomised):
    env = ReachEnv(randomised)
    check_env(env, skip_render_check=True)
    first = env.model.dof_frictionloss
    goal_rad = env.reset(seed=0)[0][6:]
    for _ in range(100):
        observation, *_ = env.step(goal_rad)
    assert observation[:6] == pytest.approx(goal_rad, abs=0.1)
    assert (env.model.dof_frictionloss != first).all()


def test_the_example_prints_its_band_or_names_a_missing_folder(randomised, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["reach_env.py", str(randomised)])
    run_example()
    assert "nine arms in ten miss by" in capsys.readouterr().out
    monkeypatch.setattr(sys, "argv", ["reach_env.py", str(randomised / "missing")])
    with pytest.raises(SystemExit, match="2"):
        run_example()
    assert "cannot read" in capsys.readouterr().err
