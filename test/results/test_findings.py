"""Every note of the summary and every section of the report, from one short fit that is altered."""

import copy
import html
import json
from dataclasses import replace
from functools import reduce
from operator import getitem

import pytest

from sim2real_calib.arm.so101 import JOINTS
from sim2real_calib.fit.alignment import POSES_RAD, Alignment
from sim2real_calib.fit.pipeline import fit_recordings
from sim2real_calib.logs.read import read_log
from sim2real_calib.logs.windows import Exclusion
from sim2real_calib.model.base import BaseModel
from sim2real_calib.results.arm_fit import render_report, write_folder
from sim2real_calib.results.fit_result import FitResult
from sim2real_calib.results.folder import StoredFit


def stretch(kind, duration_s):
    return {"start_s": 1.0, "end_s": 1 + duration_s, "kind": kind, "joint": None, "peak_deg": 0.0}


def each_joint(key, value):
    return {f"joints/{joint}/{key}": value for joint in JOINTS}


def residual(kept):
    return {"residual": {"elbow_flex": {"kept": kept, "rms_before": 0.004, "rms_after": 0.003}}}


PAN = "joints/shoulder_pan"
CAUSE = {"cause": "experiment", "reason": "Unlike."}
SCALED = {"value": 1.05, "low": 1.04, "high": 1.06, "identified": True}
FINDINGS = {
    "explains elbow_flex poorly": {"held_out/error_deg/full/elbow_flex": 2.0},
    "Do not train on this model": {"held_out/error_deg/full/arm": 2.0},
    "Plain MJCF cannot follow": {"held_out/error_deg/drop_in/arm": 2.0},
    "delay is 80 ms": {f"{PAN}/drop_in/delay/value": 0.08},
    "Record richer motion": {"remaining_error": dict.fromkeys(JOINTS, CAUSE)},
    "and run `check`": each_joint("parameters/offset/identified", True),
    "offset of shoulder_pan, shoulder_lift": each_joint("parameters/offset/identified", False),
    "Reversed against the model: shoulder_pan": {f"{PAN}/sign": -1},
    "shoulder_pan ×1.050": {f"{PAN}/parameters/goal_scale/{k}": v for k, v in SCALED.items()},
    "error of elbow_flex by 25%": residual(kept=True),
    "so it was dropped": residual(kept=False),
    "bag (none)": {"logs/0/other_acceleration_rad_s2": 900.0},
    "bag (12 rad/s²)": {"logs/0/other_acceleration_rad_s2": 12.0},
    "0.5 s (contact), listed in the report.": {"logs/0/left_out": [stretch("contact", 0.5)]},
    "If the arm touched nothing": {"logs/0/left_out": [stretch("stall", 50)]},
    "most informative 20 of 50 minutes": {"logs/0/fitted_s": 1200.0, "logs/0/usable_s": 3000.0},
    "bag: It <stopped>.": {"logs/0/notes": ["It <stopped>."]},
}
SECTIONS = {
    "No motion was repeated": {"repeatability_deg": None},
    "<td>0.07</td><td></td>": {"repeatability_deg": {"arm": 0.07, "wrist_roll": 0.07}},
    "lists 5 more": {"logs/0/left_out": [stretch("contact", 0.1)] * 35},
    "; assumed: payload": {"assumed": ["payload"]},
    "Base model: own.xml": {"base_model": "own.xml"},
    "odds 7.39 to 1": {f"{PAN}/sign_log_odds": 2.0},
    " ‡\n": {f"{PAN}/parameters/friction/at_bound": True},
    "The motion lacks nothing": {"excitation/advice": []},
    "bag</summary>": {"logs/0/supply_v": None},
}


@pytest.fixture(scope="module")
def result(virtual_bag):
    recording = read_log(virtual_bag)
    fitted = [segment for segment in recording.segments if segment.role == "fit"]
    short = tuple(segment for segment in fitted if segment.start_s < fitted[0].start_s + 20)
    return fit_recordings([replace(recording, segments=short)], base=BaseModel.load())


@pytest.fixture(scope="module")
def manifest(calibrated):
    return json.loads((calibrated / "calibration.json").read_bytes())


def altered(manifest, changes):
    manifest = copy.deepcopy(manifest)
    for path, value in changes.items():
        *parents, last = (int(key) if key.isdigit() else key for key in path.split("/"))
        reduce(getitem, parents, manifest)[last] = value
    return manifest


def loaded(manifest, folder):
    (folder / "calibration.json").write_text(json.dumps(manifest))
    return FitResult.load(folder)


def summary(manifest, folder):
    return " ".join(loaded(manifest, folder).summary().split())


@pytest.mark.parametrize("text", FINDINGS)
def test_a_finding_shows_in_the_summary_and_in_the_report(manifest, result, tmp_path, text):
    assert text not in summary(manifest, tmp_path)
    changed = altered(manifest, FINDINGS[text])
    assert text in summary(changed, tmp_path)
    assert text in html.unescape(render_report("arm", loaded(changed, tmp_path).manifest, result))


@pytest.mark.parametrize("text", SECTIONS)
def test_a_section_shows_in_the_report(manifest, result, tmp_path, text):
    changed = loaded(altered(manifest, SECTIONS[text]), tmp_path)
    assert text in render_report("arm", changed.manifest, result)


def test_long_gaps_cast_no_doubt_on_the_model(manifest, tmp_path):
    changed = altered(manifest, {"logs/0/left_out": [stretch("dropped samples", 50)]})
    assert "50.0 s (dropped samples)" in summary(changed, tmp_path)
    assert "touched nothing" not in summary(changed, tmp_path)


def test_a_long_list_of_logs_is_cut_short(manifest, tmp_path):
    other = manifest["logs"][0] | {"other_acceleration_rad_s2": 12.0}
    assert "and 2 more" in summary(manifest | {"logs": [other] * 7}, tmp_path)


def test_poses_and_contacts_are_stored_with_the_result(result, tmp_path):
    readings_rad = POSES_RAD.copy()
    readings_rad[1, -1] = 1.2
    prior = replace(result.prior, alignment=Alignment.from_readings(readings_rad))
    contact = Exclusion(0, 20.0, 21.0, "contact", "elbow_flex", 0.1)
    write_folder(replace(result, prior=prior, exclusions=[contact]), tmp_path)
    assert Alignment.load(tmp_path / "alignment.json").readings_rad == pytest.approx(readings_rad)
    assert StoredFit.load(tmp_path).exclusions == [replace(contact, peak_rad=0.0)]


def test_what_a_reader_assumed_is_stored_as_fields_and_comes_back(result, tmp_path):
    log = replace(result.recordings[0], assumed_ranges=("gripper",), zero_at_half_turn=True)
    write_folder(replace(result, recordings=[log]), tmp_path)
    (stored,) = StoredFit.load(tmp_path).recordings
    assert (stored.assumed_ranges, stored.zero_at_half_turn) == (("gripper",), True)
