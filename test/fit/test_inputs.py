import json
import shutil
from dataclasses import replace

import numpy as np
import pytest

from sim2real_calib.arm.lerobot_calibration import ArmCalibration
from sim2real_calib.arm.so101 import MJCF_PATH
from sim2real_calib.calibrate import calibrate, check_inputs
from sim2real_calib.errors import InputError
from sim2real_calib.fit.alignment import POSES_RAD, Alignment
from sim2real_calib.fit.prior import check_alignment
from sim2real_calib.logs.recording import Recording


def altered(folder, copy, **entries):
    """Copy a calibration, with these entries of its manifest changed. None removes one."""
    shutil.copytree(folder, copy, ignore=shutil.ignore_patterns("bag"))
    manifest = json.loads((copy / "calibration.json").read_text()) | entries
    kept = {key: value for key, value in manifest.items() if entries.get(key, "") is not None}
    (copy / "calibration.json").write_text(json.dumps(kept))
    return copy


def test_a_prior_goes_only_with_the_model_that_it_was_made_from(calibrated, tmp_path):
    out, own = tmp_path / "out", shutil.copy(MJCF_PATH, tmp_path / "own.xml")
    assert check_inputs(out, prior=calibrated, model=MJCF_PATH).earlier_logs
    with pytest.raises(InputError, match=r"package's model, not from own\.xml"):
        check_inputs(out, prior=calibrated, model=own)

    prior = altered(calibrated, tmp_path / "prior", base_model="own.xml")
    assert check_inputs(out, prior=prior, model=own).base.name == "own.xml"
    for other in (None, shutil.copy(own, tmp_path / "other.xml")):
        with pytest.raises(InputError, match=r"made from own\.xml"):
            check_inputs(out, prior=prior, model=other)
    own.write_text(own.read_text().replace('mass="0.1', 'mass="0.2'))
    with pytest.raises(InputError, match="links differ"):
        check_inputs(out, prior=prior, model=own)
    assert not out.exists()


def test_a_prior_passes_on_what_it_assumed_unless_others_are_given(calibrated, tmp_path):
    weighed = {"payload": {"value": 0.05, "sigma": 0.002}}
    prior = altered(calibrated, tmp_path / "prior", assumed=["payload"], assumptions=weighed)
    assert check_inputs(tmp_path / "o", prior=prior).assumptions == {("", "payload"): (0.05, 0.002)}
    (other := tmp_path / "other.yaml").write_text("stiffness: {value: 9, sigma: 1}")
    inputs = check_inputs(tmp_path / "o", prior=prior, assume=other)
    assert inputs.assumptions == {("", "stiffness"): (9, 1)}


def test_priors_that_were_stored_by_name_alone_are_taken_from_the_result(calibrated, tmp_path):
    names = ["payload", "damping", "elbow_flex.offset"]
    prior = altered(calibrated, tmp_path / "prior", assumed=names, assumptions=None)
    assumptions = check_inputs(tmp_path / "out", prior=prior).assumptions
    assert len(assumptions) == 1 + 6 + 1
    assert assumptions["", "payload"] == pytest.approx((0.05, 0.01), abs=0.01)

    broken = altered(calibrated, tmp_path / "broken", assumed=["colour"], assumptions=None)
    with pytest.raises(InputError, match="lacks 'colour'"):
        check_inputs(tmp_path / "out", prior=broken)
    broken = altered(calibrated, tmp_path / "odd", assumptions={"colour": {"value": 1, "sigma": 1}})
    with pytest.raises(InputError, match="does not say what was assumed"):
        check_inputs(tmp_path / "out", prior=broken)


def test_files_that_do_not_go_together_are_refused(calibrated, tmp_path):
    with pytest.raises(InputError, match="already calibrated"):
        check_inputs(tmp_path, model=calibrated / "so101.xml")
    with pytest.raises(InputError, match="no logs"):
        calibrate([], tmp_path)
    (tmp_path / "alignment.json").write_text("{}")
    with pytest.raises(InputError, match="in the way"):
        check_inputs(tmp_path)
    with pytest.raises(InputError, match="not an alignment"):
        check_inputs(tmp_path, alignment=tmp_path / "alignment.json")


def test_a_model_that_cannot_be_copied_is_refused_before_the_fit(tmp_path, monkeypatch):
    def fail(*_):
        raise ValueError("no such mesh")

    monkeypatch.setattr("sim2real_calib.model.base.write_mjcf", fail)
    with pytest.raises(InputError, match=r"cannot write a copy of the model .*no such mesh"):
        check_inputs(tmp_path, model=MJCF_PATH)


def test_a_priors_poses_are_kept_and_must_be_in_the_frame_of_each_log(
    calibrated, hidden_arm, tmp_path
):
    prior = altered(calibrated, tmp_path / "prior")
    readings_rad = np.nan_to_num(POSES_RAD, nan=1.2)
    poses = Alignment.from_readings(readings_rad, hidden_arm.calibration())
    (prior / "alignment.json").write_text(poses.to_json())
    assert check_inputs(tmp_path / "out", prior=prior).alignment.calibration == poses.calibration
    with pytest.raises(InputError, match="needs --lerobot-calibration too"):
        check_alignment(poses, [Recording("log", {}, zero_at_half_turn=True)])

    pan, *others = poses.calibration.joints
    moved = ArmCalibration((replace(pan, homing_offset=pan.homing_offset + 9), *others))
    (prior / "alignment.json").write_text(replace(poses, calibration=moved).to_json())
    with pytest.raises(InputError, match="another LeRobot calibration of shoulder_pan"):
        check_inputs(tmp_path / "out", prior=prior)
