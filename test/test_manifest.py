"""calibration.json: its loader, and the keys that the first release did not write."""

import json
import subprocess
import sys
import tarfile

import pytest

from sim2real_calib.errors import InputError
from sim2real_calib.manifest import (
    MjcfManifest,
    ServoManifest,
    encode_manifest,
    load_manifest,
    load_servo_manifest,
)


@pytest.fixture
def released(shared):
    """Return a function that gives a released folder's document."""
    with tarfile.open(shared / "released/format-1.tar.gz") as archive:
        texts = {
            each.name.split("/")[-2]: archive.extractfile(each).read()
            for each in archive
            if each.name.endswith("/calibration.json")
        }
    return lambda name: json.loads(texts[name])


def stored(document, folder):
    (folder / "calibration.json").write_text(json.dumps(document))
    return folder


def holds(whole, part):
    if isinstance(part, dict):
        return all(holds(whole[key], value) for key, value in part.items())
    if isinstance(part, list):
        return all(holds(*pair) for pair in zip(whole, part, strict=True))
    return whole == part and type(whole) is type(part)


@pytest.mark.parametrize(("name", "kind"), [("arm", ServoManifest), ("rig", MjcfManifest)])
def test_a_released_manifest_gets_its_kind_and_loses_nothing(released, tmp_path, name, kind):
    manifest = load_manifest(stored(released(name), tmp_path))
    assert isinstance(manifest, kind)
    written = json.loads(encode_manifest(manifest))
    assert holds(written, released(name))
    assert load_manifest(stored(written | {"a_later_key": 1}, tmp_path)) == manifest


def test_a_released_log_gets_its_assumptions_from_its_notes(released, tmp_path):
    document = released("arm")
    notes = [
        "A usual range is assumed for what hardly moves: wrist_roll, gripper.",
        "Without --lerobot-calibration, zero is taken to be tick 2048.",
    ]
    (log,) = document["logs"]
    stated = {"assumed_ranges": [], "zero_at_half_turn": False}
    document["logs"] = [log | {"notes": notes}, log, log | {"notes": notes} | stated]
    logs = load_servo_manifest(stored(document, tmp_path)).logs
    assert [(log.assumed_ranges, log.zero_at_half_turn) for log in logs] == [
        (("wrist_roll", "gripper"), True),
        ((), False),
        ((), False),
    ]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"format": 2}', "Upgrade"),
        ('{"format": 1}', "lacks 'joints'"),
        ('{"format": 1, "joints": 3}', r"Expected 'object', got 'int' - at '\$.joints'"),
        ("{", "not a calibration"),
        ("[]", "not a calibration"),
    ],
)
def test_an_unusable_manifest_is_named(tmp_path, text, cause):
    with pytest.raises(InputError, match="cannot read the calibration"):
        load_manifest(tmp_path)
    (tmp_path / "calibration.json").write_text(text)
    with pytest.raises(InputError, match=cause):
        load_manifest(tmp_path)


def test_a_fit_of_fields_has_no_servos(released, tmp_path):
    with pytest.raises(InputError, match="fitted with --parameters"):
        load_servo_manifest(stored(released("rig"), tmp_path))


def test_importing_it_needs_nothing_heavy():
    code = "import sys, sim2real_calib.manifest; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"mujoco", "numba"} & {*modules}
