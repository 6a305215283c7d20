import itertools
import json
import shutil
from dataclasses import replace

import numpy as np
import pytest

from sim2real_calib.arm.virtual.arm import VirtualArm
from sim2real_calib.arm.virtual.hidden import HiddenArm
from sim2real_calib.errors import InputError
from sim2real_calib.excitation import optimal_design
from sim2real_calib.excitation.designs import DESIGNS
from sim2real_calib.excitation.optimal_design import refined_design
from sim2real_calib.excitation.plan import fit_plan
from sim2real_calib.excitation.simulate import SimulatedRun
from sim2real_calib.model.calibration import Calibration
from sim2real_calib.safety.preflight import RefusalError


@pytest.fixture(scope="module")
def arm(hidden_arm):
    return SimulatedRun(VirtualArm(hidden_arm), "short").bridge.arm


@pytest.fixture
def folder(calibrated, tmp_path):
    for name in ("calibration.json", "posterior.npz"):
        shutil.copy(calibrated / name, tmp_path)
    return tmp_path


def doubt_only(folder, name, joint, spread):
    """Leave a posterior in which one value alone is uncertain."""
    samples = {key: np.tile(row, (2, 1)) for key, row in Calibration.load(folder).values.items()}
    samples[name][:, joint] += (-spread, spread)
    np.savez(folder / "posterior.npz", **samples)


def test_a_refined_plan_is_safe_whole_and_no_longer_than_the_default(calibrated, arm):
    plan = fit_plan(refined_design(calibrated), arm)
    assert plan.scale == 1
    assert 80 < plan.duration_s <= fit_plan(DESIGNS["full"], arm).duration_s
    assert {piece.role for piece in plan.pieces} == {"transit", "fit", "repeat", "held_out"}
    for before, after in itertools.pairwise(plan.pieces):
        assert after.angles_rad[0] == pytest.approx(before.angles_rad[-1], abs=1e-9)


def test_the_plan_goes_after_what_is_uncertain(folder, arm, monkeypatch):
    def names(*doubt):
        doubt_only(folder, *doubt)
        return [piece.name for piece in fit_plan(refined_design(folder), arm).pieces]

    monkeypatch.setattr(optimal_design, "REFINE", replace(optimal_design.REFINE, budget_s=12.0))
    for_offset, for_limit = names("offset", 3, 0.1), names("torque_limit", 5, 0.8)
    assert "steps of gripper: home" in for_limit
    assert not any(name.startswith("steps") for name in for_offset)
    assert sum("move" in name for name in for_offset) > sum("move" in name for name in for_limit)


def test_a_joint_found_reversed_must_be_declared(folder, arm):
    manifest = json.loads((folder / "calibration.json").read_text())
    manifest["joints"]["wrist_flex"]["sign"] = -1
    (folder / "calibration.json").write_text(json.dumps(manifest))
    with pytest.raises(RefusalError, match="found wrist_flex reversed"):
        fit_plan(refined_design(folder), arm)


@pytest.mark.parametrize(
    ("change", "register"),
    [
        (lambda same: same.changed(p_gain=same.p_gain + 8), "P_Coefficient"),
        (lambda _: HiddenArm.from_seed(5), "Min_Position_Limit"),
    ],
    ids=["another gain", "another arm"],
)
def test_an_arm_that_the_fit_would_refuse_is_not_moved(calibrated, hidden_arm, change, register):
    with pytest.raises(RefusalError, match=f"shoulder_pan has another {register}"):
        SimulatedRun(VirtualArm(change(hidden_arm)), refined_design(calibrated))


def test_a_folder_without_a_whole_posterior_is_refused(folder):
    np.savez(folder / "posterior.npz", offset=np.zeros((2, 6)))
    with pytest.raises(InputError, match="does not hold the model's samples"):
        refined_design(folder)
    (folder / "posterior.npz").unlink()
    with pytest.raises(InputError, match="cannot read"):
        refined_design(folder)
