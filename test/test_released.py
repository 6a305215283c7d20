"""All that the release of format 1 stored still opens, whole."""

import json
import shutil
import tarfile

import mujoco
import numpy as np
import pytest

from sim2real_calib.arm.so101 import JOINTS
from sim2real_calib.cli.main import main
from sim2real_calib.fit.alignment import Alignment
from sim2real_calib.logs.read import read_log
from sim2real_calib.model.calibration import Calibration
from sim2real_calib.model.full import Servos
from sim2real_calib.randomisation import Randomisation

ENTRY = "20270104_172334"


@pytest.fixture(autouse=True)
def released(shared, tmp_path, monkeypatch):
    """Work in a fresh copy of the samples."""
    with tarfile.open(shared / "released/format-1.tar.gz") as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    return tmp_path


def run(command):
    return main(command.split())


def table(path):
    return np.genfromtxt(path, delimiter=",", names=True)


def manifest(folder):
    return json.loads((folder / "calibration.json").read_bytes())


def test_the_bag_has_every_sample_and_the_arms_settings(released):
    recording = read_log(released / "arm/bag")
    assert set(recording.channels) >= {f"{j}_{kind}" for j in JOINTS for kind in ("cmd", "pos")}
    np.testing.assert_allclose(
        recording.channels["elbow_flex_pos"].time_s, table("replay.csv")["time"], atol=1e-6
    )
    (stored,) = manifest(released / "arm")["logs"]
    assert (recording.registers, recording.supply_v) == (stored["registers"], stored["supply_v"])
    assert {each.role for each in recording.segments} == {"transit", "fit", "repeat", "held_out"}


@pytest.mark.parametrize("folder", ["arm", "history"])
def test_the_calibration_predicts_what_it_did(folder):
    assert run(f"replay {folder} arm/bag --band --out again.csv") == 0
    before, now = table("replay.csv"), table("again.csv")
    for joint in JOINTS:
        # Another processor rounds differently, which shifts the chatter in the gears' play.
        error_rad = now[f"{joint}_pos"] - before[f"{joint}_pos"]
        assert np.sqrt(np.mean(error_rad**2)) < 3e-4
        assert (now[f"{joint}_low"] < now[f"{joint}_high"]).all()


def test_a_calibration_from_before_the_residual_opens(released):
    earlier = manifest(released / "arm")
    del earlier["residual"]
    (released / "arm/calibration.json").write_text(json.dumps(earlier))
    assert Calibration.load("arm").signs.tolist() == [1] * len(JOINTS)


def test_the_calibration_drives_its_model(released):
    calibration, joints = Calibration.load("arm"), manifest(released / "arm")["joints"]
    assert calibration.offsets_rad.tolist() == [joints[joint]["offset"] for joint in JOINTS]
    model = mujoco.MjModel.from_xml_path("arm/so101.xml")
    data = mujoco.MjData(model)
    servos = Servos(model, data, calibration)
    data.ctrl = 0.3
    while data.time < 1:
        servos.step()
    np.testing.assert_allclose(data.qpos, 0.3, atol=0.1)


def test_the_calibration_can_be_checked_and_exported():
    assert run("check history arm/bag") == 0
    assert run("export history --to portable --out portable") == 0
    assert mujoco.MjModel.from_xml_path("portable/so101.xml").nq == len(JOINTS)


def test_the_calibration_can_be_continued(released):
    assert run("replay arm arm/bag --out predicted.csv") == 0
    predicted, channels = table("predicted.csv")[1000:3000], read_log("arm/bag").channels
    columns = {"time": predicted["time"]}
    for joint in JOINTS:
        sent = channels[f"{joint}_cmd"]
        columns[f"{joint}_cmd"] = np.interp(predicted["time"], sent.time_s, sent.values)
        columns[f"{joint}_pos"] = predicted[f"{joint}_pos"]
    rows = np.column_stack([*columns.values()])
    np.savetxt("later.csv", rows, delimiter=",", header=",".join(columns), comments="")

    assert run("fit later.csv --prior arm --out both") == 0
    (before,), (earlier, _) = (manifest(released / name)["logs"] for name in ("arm", "both"))
    assert earlier["usable_s"] == pytest.approx(before["usable_s"], abs=0.5)
    assert earlier["registers"] == before["registers"]


def test_the_history_lists_and_rolls_back(released, capsys):
    shutil.copytree(f"history/{ENTRY}", "history/20270105_000000")
    journal = (released / "history/journal.jsonl").read_text()
    assert run("history history") == 0
    assert ENTRY in capsys.readouterr().out
    assert run("history history --roll-back 20270105_000000") == 0
    assert run("history history --roll-back") == 0
    assert (released / "history/current").resolve().name == ENTRY
    assert (released / "history/journal.jsonl").read_text().startswith(journal)


def test_the_alignment_gives_the_same_offsets(released):
    alignment = Alignment.load(released / "alignment.json")
    assert alignment.signs.tolist() == [1, 1, 1, 1, 1, 1]
    np.testing.assert_allclose(
        alignment.offsets_rad,
        [0.057596, 0.050615, -0.066323, 0.066323, -0.02618, 0.797615],
        atol=1e-6,
    )
    np.testing.assert_allclose(
        alignment.sigmas_rad,
        [0.011221, 0.011221, 0.013254, 0.013254, 0.011221, 0.019474],
        atol=1e-6,
    )


def test_the_export_draws_the_same_arms():
    model = Randomisation.load("arm/export/randomisation").draw(np.random.default_rng(0))
    np.testing.assert_allclose(
        model.dof_damping, [0.216179, 0.360383, 0.120613, 0.30044, 0.170404, 1.03203], rtol=1e-4
    )


def test_the_rigs_fit_predicts_its_log(released):
    assert run("replay rig pendulum.csv --out predicted.csv") == 0
    error_rad = table("predicted.csv")["hinge_pos"] - table("pendulum.csv")["hinge_pos"]
    noise_rad = manifest(released / "rig")["columns"]["hinge_pos"]["noise"]
    assert error_rad.std() < 1.05 * noise_rad
