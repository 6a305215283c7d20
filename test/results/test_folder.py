import json
import shutil

import mujoco
import numpy as np
import pytest

from sim2real_calib.arm.so101 import JOINTS, MJCF_PATH
from sim2real_calib.calibrate import calibrate
from sim2real_calib.errors import CalibError
from sim2real_calib.logs.read import read_log
from sim2real_calib.logs.recording import Recording
from sim2real_calib.manifest import load_manifest
from sim2real_calib.model.calibration import LATER_PARAMETERS, Calibration, load_samples
from sim2real_calib.model.replay import predict

FLAGS = ("identified", "at_prior", "at_bound")


@pytest.fixture
def short_log(virtual_motion, save_log):
    return lambda name="log.csv": save_log(virtual_motion.between(0, 25), name)


def test_the_manifest_has_the_documented_shape(calibrated):
    manifest = json.loads((calibrated / "calibration.json").read_text())
    assert (manifest["format"], manifest["kind"], *manifest["joints"]) == (1, "servos", *JOINTS)
    for owner in (manifest, *manifest["joints"].values()):
        for entry in owner["parameters"].values():
            assert entry.keys() == {"value", "low", "high", "unit", *FLAGS}
    known = [j["parameters"]["offset"]["identified"] for j in manifest["joints"].values()]
    assert known == [False, True, True, True, False, False]


def test_the_manifests_intervals_hold_most_of_the_stored_samples(calibrated):
    manifest, samples = load_manifest(calibrated), load_samples(calibrated)
    for index, joint in enumerate(manifest.joints.values()):
        for name in ("stiffness", "damping", "friction", "armature", "backlash"):
            entry, drawn = joint.parameters[name], samples[name][:, index]
            assert np.mean((entry.low < drawn) & (drawn < entry.high)) > 0.85
            assert drawn.min() < entry.value < drawn.max()


def test_a_folder_names_its_logs_but_not_where_they_were(calibrated, virtual_bag):
    texts = [(calibrated / n).read_text() for n in ("report.html", "calibration.json", "so101.xml")]
    for text in (*texts, str(np.load(calibrated / "motion.npz")["logs"])):
        assert calibrated.parent.name not in text
    assert load_manifest(calibrated).logs[0].name == f"{virtual_bag.parent.name}/bag"


def test_paths_may_be_strings_and_logs_may_share_a_name(virtual_motion, save_log, tmp_path):
    (tmp_path / "later").mkdir()
    start_s = virtual_motion.time_s[0]
    fitted = save_log(virtual_motion.between(0, start_s + 15))
    scored = save_log(virtual_motion.between(start_s + 15, start_s + 20), "later/log.csv")
    calibrate(str(fitted), str(out := tmp_path / "out"), validate=str(scored), model=str(MJCF_PATH))
    assert [log.name for log in load_manifest(out).logs] == ["log.csv", "log.csv (2)"]
    assert read_log(str(fitted)).name == str(fitted)


def test_a_users_model_keeps_its_meshes_cameras_and_names(shared, tmp_path, short_log):
    own = shutil.copytree(shared / "models/so101", tmp_path / "own")
    path = own / "so101_new_calib.xml"
    (own / "assets").rename(own / "meshes")
    text = path.read_text().replace('meshdir="assets"', 'meshdir="meshes"')
    path.write_text(text.replace("<worldbody>", '<worldbody><camera name="a&amp;b"/>'))
    before = mujoco.MjModel.from_xml_path(str(own / "scene.xml"))
    calibrate([short_log()], tmp_path / "out", model=own / "scene.xml")
    shutil.rmtree(own)

    moved = (tmp_path / "out").rename(tmp_path / "moved")
    after = mujoco.MjModel.from_xml_path(str(moved / "so101.xml"))
    assert after.names == before.names
    assert (after.nq, after.nu, after.ncam) == (6, 6, 1)
    assert np.array_equal(after.mesh_vert, before.mesh_vert)
    assert after.dof_frictionloss.min() > before.dof_frictionloss.max()


def test_hostile_names_stay_text_in_the_report(tmp_path, short_log):
    out = tmp_path / "<svg onload=alert(2)>"
    calibrate([short_log("<img src=x onerror=alert(1)>.csv")], out)
    page = (out / "report.html").read_text()
    assert "<img" not in page
    assert "<svg" not in page
    assert "&lt;img src=x" in page
    assert "&lt;svg onload" in page


def test_a_full_disk_leaves_no_half_written_output(tmp_path, short_log, monkeypatch):
    def fail(_spec, path):
        path.write_text("<muj")
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("sim2real_calib.results.folder.write_mjcf", fail)
    with pytest.raises(CalibError, match="No space"):
        calibrate([short_log()], tmp_path / "out")
    assert not list((tmp_path / "out").iterdir())


def test_a_folder_from_before_a_parameter_gets_its_neutral_value(calibrated, tmp_path, monkeypatch):
    folder = shutil.copytree(calibrated, tmp_path / "older")
    document, samples = json.loads((folder / "calibration.json").read_bytes()), load_samples(folder)
    del document["parameters"]["breakaway"], samples["breakaway"], samples["backlash"]
    for joint in document["joints"].values():
        del joint["parameters"]["backlash"]
    (folder / "calibration.json").write_text(json.dumps(document))
    np.savez(folder / "posterior.npz", **samples)
    monkeypatch.setitem(LATER_PARAMETERS, "breakaway", 0)
    monkeypatch.setitem(LATER_PARAMETERS, "backlash", 0)

    values, samples = Calibration.load(folder).values, load_samples(folder)
    assert (values["breakaway"].tolist(), values["backlash"].tolist()) == ([0], [0] * 6)
    assert np.array_equal(samples["backlash"], np.zeros_like(samples["offset"]))
    time_s = np.arange(200) / 100
    angles_rad = np.outer(np.sin(time_s), np.full(6, 0.2))
    _, columns = predict(folder, Recording.from_arrays(time_s, angles_rad, angles_rad), band=True)
    assert (columns["elbow_flex_low"] < columns["elbow_flex_high"]).all()
