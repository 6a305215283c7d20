"""The launch files' arguments, as far as they can be tested without `launch`."""

import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from sim2real_calib.nodes import arguments
from sim2real_calib.nodes.arguments import LIMITS, limits
from sim2real_calib.nodes.group import config_folder

ROOT = Path(__file__).parents[2]


def test_each_limit_of_the_bridge_is_an_argument_of_its_type():
    defaults = yaml.safe_load((config_folder() / "bridge.yaml").read_text())
    defaults = defaults["/**"]["ros__parameters"]
    others = {"port", "arm_id", "lerobot_calibration", "virtual_arm", "start", "rviz_calibration"}
    given = dict.fromkeys(LIMITS, "1") | {"keep_in_m": "-1 1 -1 1 1", "pan_known": "True"}
    assert {name: type(value) for name, value in limits(given).items()} == {
        name: type(value) for name, value in defaults.items() if name not in {*others, "rate_hz"}
    }


def test_an_empty_limit_is_left_to_the_config():
    assert limits(dict.fromkeys(LIMITS, "") | {"payload_kg": "0"}) == {"payload_kg": 0.0}


@pytest.mark.parametrize("form", ["{} {} {} {} {}", "{},{},{},{},{}", "[{}, {}, {}, {}, {}]"])
def test_a_box_is_read_as_people_type_it(form):
    box = form.format(-0.3, ".5", -0.4, 0.4, 1)
    assert limits({"keep_in_m": box}) == {"keep_in_m": "-0.3 0.5 -0.4 0.4 1.0"}


def test_a_pan_zero_applies_unless_it_is_disowned():
    assert limits({"pan_zero_rad": "0.2"})["pan_known"] is True
    assert limits({"pan_zero_rad": "0.2", "pan_known": "false"})["pan_known"] is False


@pytest.mark.parametrize(
    ("name", "text"),
    [("payload_kg", "120g"), ("payload_kg", "nan"), ("keep_in_m", "[]"), ("pan_known", "maybe")],
)
def test_a_limit_that_cannot_be_read_is_refused(name, text):
    with pytest.raises(RuntimeError, match=f"{name} must be"):
        limits({name: text})


def test_an_unknown_argument_is_refused_with_advice():
    arguments.refuse_unknown(["payload_kg", "launch-prefix"], LIMITS)
    with pytest.raises(RuntimeError, match=r"no argument payload\. Did you mean payload_kg"):
        arguments.refuse_unknown(["payload"], LIMITS)
    with pytest.raises(RuntimeError, match=r"no argument xyz\. It has table_height_m"):
        arguments.refuse_unknown(["xyz"], LIMITS)


@pytest.mark.parametrize(
    ("words", "directly"),
    [
        ("sim2real_calib calibrate.launch.py out:=a", True),
        ("-d launch/calibrate.launch.py", True),
        ("my_robot calibrate.launch.py", False),
        ("robot.launch.xml", False),
    ],
)
def test_a_parent_launch_is_told_from_a_direct_one(monkeypatch, words, directly):
    monkeypatch.chdir(ROOT)
    file = ROOT / "launch" / "calibrate.launch.py"
    assert arguments.is_launched_directly(file, ["ros2", "launch", *words.split()]) == directly


def test_a_parents_argument_is_suspected_only_while_the_limit_is_empty():
    given = dict.fromkeys(LIMITS, "") | {"table_height": "0.1", "use_rviz": "true"}
    (warning,) = arguments.suspected_limits(given)
    assert "Did you mean table_height_m?" in warning
    assert not arguments.suspected_limits(given | {"table_height_m": "0.1"})


def test_an_earlier_includes_limit_is_refused_until_it_is_given_again():
    given = dict.fromkeys(LIMITS, "") | {"table_height_m": arguments.Used("-0.2")}
    with pytest.raises(RuntimeError, match="would inherit table_height_m from"):
        arguments.refuse_inherited(given, LIMITS)
    arguments.refuse_inherited(given | {"table_height_m": "-0.2"}, LIMITS)


def test_launches_within_one_second_get_a_folder_each(tmp_path, monkeypatch):
    monkeypatch.setattr(arguments.time, "strftime", lambda _: "noon")
    names = [arguments.claim_folder(tmp_path / "new", "run_").name for _ in range(3)]
    assert names == ["run_noon", "run_noon_1", "run_noon_2"]


def test_only_a_folder_that_was_used_outlasts_the_launch(tmp_path):
    script = (
        "import pathlib, sys; from sim2real_calib.nodes.arguments import claim_folder;"
        "parent = pathlib.Path(sys.argv[1]);"
        "claim_folder(parent); (claim_folder(parent) / 'bag').mkdir()"
    )
    subprocess.run([sys.executable, "-S", "-c", script, tmp_path], cwd=ROOT, check=True)
    (kept,) = tmp_path.iterdir()
    assert (kept / "bag").exists()
