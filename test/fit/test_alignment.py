import json

import mujoco
import numpy as np
import pytest

from sim2real_calib.arm.robot import Joint, Robot
from sim2real_calib.arm.so101 import JOINTS, MJCF_PATH
from sim2real_calib.arm.virtual.hidden import HiddenArm
from sim2real_calib.errors import InputError
from sim2real_calib.fit.alignment import POSES_RAD, Alignment

SET_RAD = np.nan_to_num(POSES_RAD, nan=1.2)


def random_arms(pose_errors_deg):
    """Yield 100 arms with reversed joints, each with its alignment from whole ticks."""
    for seed in range(100):
        rng = np.random.default_rng(seed)
        signs = {joint: {"sign": int(rng.choice([-1, 1]))} for joint in JOINTS}
        hidden = HiddenArm.from_seed(seed, np.radians(15)).changed(joints=signs)
        model_rad = SET_RAD + np.radians(pose_errors_deg(rng))
        reported_rad = hidden.column("sign") * (model_rad - hidden.column("offset_rad"))
        calibration = hidden.calibration()
        yield (
            hidden,
            Alignment.from_readings(calibration.to_rad(calibration.to_ticks(reported_rad))),
        )


def test_poses_within_a_degree_give_every_sign_and_offset():
    for hidden, alignment in random_arms(lambda rng: rng.uniform(-1, 1, SET_RAD.shape)):
        assert alignment.signs == pytest.approx(hidden.column("sign"))
        assert alignment.offsets_rad == pytest.approx(
            hidden.column("offset_rad"), abs=np.radians(1.5)
        )


def test_intervals_hold_for_a_biased_eye_that_sets_links_against_the_table():
    def errors_deg(rng):
        links_deg = rng.uniform(-1, 1, SET_RAD.shape)
        links_deg[:, 1:4] = np.diff(links_deg[:, 1:4], prepend=0)
        return links_deg + rng.uniform(-1, 1, 6)

    held = [
        abs(alignment.offsets_rad - hidden.column("offset_rad")) < 1.96 * alignment.sigmas_rad
        for hidden, alignment in random_arms(errors_deg)
    ]
    assert 0.9 <= np.mean(held) <= 0.99


def test_disagreement_widens_only_that_joints_interval():
    readings_rad = SET_RAD.copy()
    readings_rad[2, 0] += np.radians(5)
    rough, exact = (Alignment.from_readings(r).sigmas_rad for r in (readings_rad, SET_RAD))
    assert rough[0] > 2 * exact[0]
    assert rough[1:] == pytest.approx(exact[1:])


def test_the_roll_may_pass_its_seam():
    readings_rad = SET_RAD.copy()
    readings_rad[:, 4] = np.angle(np.exp(1j * (2.5 - SET_RAD[:, 4])))
    alignment = Alignment.from_readings(readings_rad)
    assert (alignment.signs[4], alignment.offsets_rad[4]) == pytest.approx((-1, 2.5))


@pytest.mark.parametrize(
    ("joints", "poses_rad"),
    [
        ((Joint("hinge", gravity_loaded=True),), ((0,), (1.5,))),
        ((Joint("claw", jaws_rad=(0, 1)), Joint("hinge")), ((None, 0), (0, 1.5), (0, -1.5))),
    ],
    ids=["no gripper", "gripper first"],
)
def test_another_robot_is_aligned_in_its_own_poses(joints, poses_rad, tmp_path):
    robot = Robot("Rig", joints, MJCF_PATH, "tip", alignment_poses_rad=poses_rad)
    readings_rad = 0.2 - np.nan_to_num(np.array(poses_rad, dtype=float), nan=1.0)
    (tmp_path / "a.json").write_text(Alignment.from_readings(readings_rad, robot=robot).to_json())
    alignment = Alignment.load(tmp_path / "a.json", robot)
    assert alignment.signs == pytest.approx(-1)
    assert alignment.offsets_rad == pytest.approx(0.2)


def test_a_robot_without_poses_cannot_be_aligned():
    with pytest.raises(InputError, match="needs two alignment poses"):
        Alignment.from_readings([], robot=Robot("Rig", (Joint("hinge"),), MJCF_PATH, "tip"))


@pytest.mark.parametrize("pose", range(3))
@pytest.mark.parametrize("joint", range(6))
def test_any_one_joint_out_of_place_is_named(pose, joint):
    readings_rad = SET_RAD.copy()
    readings_rad[pose, joint] += -1.2 if np.isnan(POSES_RAD[pose, joint]) else np.radians(10)
    with pytest.raises(InputError, match=JOINTS[joint]):
        Alignment.from_readings(readings_rad)


@pytest.mark.parametrize("pose_rad", SET_RAD)
def test_a_pose_is_square_and_touches_nothing(pose_rad):
    model = mujoco.MjModel.from_xml_path(str(MJCF_PATH))
    model.geom_margin = 0.004
    data = mujoco.MjData(model)
    data.qpos = pose_rad
    mujoco.mj_forward(model, data)
    assert abs(data.xmat[:-1]).round() == pytest.approx(abs(data.xmat[:-1]), abs=1e-3)
    assert data.ncon == 0
    assert (abs(pose_rad) < model.jnt_range[:, 1] - np.radians(4)).all()
    assert data.geom_xpos[model.geom_bodyid > 2, 2].min() > 0.1


def test_the_makers_fingertips_meet_at_the_shut_angle(shared):
    model = mujoco.MjModel.from_xml_path(str(shared / "models/so101/so101_new_calib.xml"))
    data = mujoco.MjData(model)
    data.qpos = POSES_RAD[0]
    mujoco.mj_kinematics(model, data)

    def tip_heights_m(name):
        mesh = model.mesh(name)
        geom = list(model.geom_dataid).index(mesh.id)
        vertices_m = model.mesh_vert[mesh.vertadr[0] :][: mesh.vertnum[0]]
        x_m, _, z_m = (vertices_m @ data.geom_xmat[geom].reshape(3, 3).T + data.geom_xpos[geom]).T
        return z_m[x_m > x_m.max() - 0.01]

    fixed_m = tip_heights_m("wrist_roll_follower_so101_v1").max()
    assert tip_heights_m("moving_jaw_so101_v1").min() == pytest.approx(fixed_m, abs=2e-4)


@pytest.mark.parametrize("calibration", [None, HiddenArm.from_seed(0).calibration()])
def test_the_file_makes_the_round_trip(tmp_path, calibration):
    saved = Alignment.from_readings(0.1 - SET_RAD, calibration)
    (tmp_path / "a.json").write_text(saved.to_json())
    loaded = Alignment.load(tmp_path / "a.json")
    assert loaded.calibration == calibration
    assert (loaded.readings_rad == saved.readings_rad).all()


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"format": 2}, "Upgrade"),
        ({"readings_rad": []}, "each of 3 poses"),
        ({"readings_rad": [{}]}, "lacks 'shoulder_pan'"),
        ({"readings_rad": 5}, "cannot use"),
        ({"lerobot_calibration": {}}, "not the calibration of an SO-101"),
    ],
)
def test_a_damaged_file_is_refused(tmp_path, change, cause):
    document = json.loads(Alignment.from_readings(SET_RAD).to_json())
    (tmp_path / "a.json").write_text(json.dumps(document | change))
    with pytest.raises(InputError, match=cause):
        Alignment.load(tmp_path / "a.json")
