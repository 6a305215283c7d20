import json
import shutil
import tarfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pytest

from sim2real_calib.arm.sts3215 import RAD_PER_TICK
from sim2real_calib.calibrate import calibrate
from sim2real_calib.cli.main import main
from sim2real_calib.drift.history import History
from sim2real_calib.errors import InputError
from sim2real_calib.excitation.simulate import record_virtual
from sim2real_calib.logs.read import read_log
from sim2real_calib.logs.recording import Motion
from sim2real_calib.model.calibration import Calibration
from sim2real_calib.results.history import in_use


@pytest.fixture
def stale(calibrated, tmp_path):
    """The same arm's calibration, but 20 ms too slow."""
    folder = shutil.copytree(calibrated, tmp_path / "stale")
    manifest = json.loads((folder / "calibration.json").read_text())
    for joint in manifest["joints"].values():
        for key in ("value", "low", "high"):
            joint["parameters"]["delay"][key] += 0.02
    (folder / "calibration.json").write_text(json.dumps(manifest))
    return folder


def test_only_a_better_model_becomes_current(calibrated, stale, tmp_path, capsys):
    history = History(tmp_path / "arm")

    def run(*arguments, status=0):
        assert main(["history", str(history.root), *map(str, arguments)]) == status
        return "".join(capsys.readouterr())

    assert "--add" in run(status=2)
    assert main(["history", str(stale), "--add", str(calibrated)]) == 2
    assert "is a calibration, and a history" in capsys.readouterr().err
    run("--add", stale)
    first = history.current
    assert "replaced no calibration" in run("--roll-back", status=2)
    assert "is now current" in run("--add", calibrated)
    second = history.current
    assert "stays current" in run("--add", stale)
    assert history.current == second != first
    assert len(history.folders()) == 3
    assert f"* {second.name} " in run()
    assert "shoulder_pan.delay" in run("--compare", first.name, "current")

    run("--roll-back")
    assert history.current == first
    assert "has no calibration '..'" in run("--roll-back", "..", status=2)
    run("--roll-back", second.name)
    moved = history.root.rename(tmp_path / "moved")
    assert (moved / "current" / "so101.xml").read_text() == (calibrated / "so101.xml").read_text()


def test_fitted_motion_cannot_promote(calibrated, stale, virtual_bag, tmp_path):
    history = History(tmp_path / "arm")
    history.offer(stale, [])
    with pytest.raises(InputError, match="With --on"):
        history.offer(calibrated, [])
    with pytest.raises(InputError, match="repeats the readings"):
        history.offer(calibrated, [replace(read_log(virtual_bag), segments=())])
    assert len(history.folders()) == 1


def test_no_model_is_judged_on_what_it_took_from_its_prior(
    calibrated, stale, hidden_arm, tmp_path, capsys
):
    probe, continued, root = (tmp_path / name for name in ("probe", "continued", "arm"))
    record_virtual(hidden_arm, probe, "probe")
    calibrate([probe], continued, prior=calibrated)
    history = History(root)
    first = history.offer(stale, []).name
    assert main(["history", str(root), "--add", str(continued), "--on", str(stale / "bag")]) == 2
    assert "that continued was fitted to" in capsys.readouterr().err
    assert len(history.folders()) == 1

    # Nor may the present one defend itself on such motion.
    shutil.copytree(continued, root / "second")
    history.roll_back("second")
    assert main(["history", str(root), "--add", str(calibrated)]) == 2
    assert "that second was fitted to" in capsys.readouterr().err
    assert main(["history", str(root), "--compare", "second", first]) == 0
    printed = capsys.readouterr().out
    assert "shoulder_pan.delay" in printed
    assert "RMS error" not in printed


def test_a_log_is_refused_for_a_small_fitted_part(calibrated, stale, virtual_motion, save_log):
    fitted = virtual_motion.between(*virtual_motion.time_s[[1000, 1400]])
    commands = fitted.commands_at(fitted.time_s)
    # The same four seconds on another clock, and then nine times as much other motion.
    shifts_rad = np.repeat(RAD_PER_TICK * np.arange(10), len(commands))[:, None]
    time_s = np.arange(len(shifts_rad)) / 100
    sent, read = (np.tile(each, (10, 1)) + shifts_rad for each in (commands, fitted.readings))
    history = History(stale.with_name("arm"))
    history.offer(stale, [])
    with pytest.raises(InputError, match="was fitted to"):
        history.offer(calibrated, [read_log(save_log(Motion(time_s, sent, time_s, read)))])


@pytest.fixture
def two(calibrated, stale, tmp_path):
    """A history in which "new" has replaced "old", and "unused" was never current."""
    root = tmp_path / "arm"
    for name, folder in ("old", stale), ("new", calibrated), ("unused", stale):
        shutil.copytree(folder, root / name)
    (root / "current").symlink_to("new")
    lines = [
        {"time": "", "action": action, "name": name, "before": before, "reason": "0.2°"}
        for action, name, before in (("promoted", "old", None), ("promoted", "new", "old"))
    ]
    text = "".join(json.dumps(line, ensure_ascii=False) + "\n" for line in lines)
    (root / "journal.jsonl").write_text(text, encoding="utf-8")
    return root


def as_folder(root):
    (root / "current").unlink()
    shutil.copytree(root / "new", root / "current")


def as_file(root, text="new"):
    (root / "current").unlink()
    (root / "current").write_text(text)


def as_empty_file(root):
    as_file(root, "")


def left_out(root):
    (root / "current").unlink()


def torn(root):
    journal = root / "journal.jsonl"
    journal.write_bytes(journal.read_bytes()[:-4])  # Within the two bytes of the degree sign.


def torn_and_as_file(root):
    torn(root)
    as_file(root)


@pytest.fixture(params=["with links", "without links"])
def links(request, monkeypatch):
    if request.param == "without links":
        refusal = OSError("A required privilege is not held by the client")
        monkeypatch.setattr("os.symlink", Mock(side_effect=refusal))


def manifest(folder):
    return (folder / "calibration.json").read_bytes()


@pytest.mark.usefixtures("two", "links")
@pytest.mark.parametrize(
    "damage", [as_folder, as_file, as_empty_file, left_out, torn, torn_and_as_file]
)
def test_a_copied_or_torn_history_lists_and_rolls_back(two, damage, capsys):
    damage(two)
    history = History(two)
    assert in_use(two) == two / "new"
    assert manifest(in_use(two / "current")) == manifest(two / "new")
    assert main(["history", str(two)]) == 0
    rows = capsys.readouterr().out.splitlines()[1:-1]
    assert rows[0].startswith("* new ")
    assert len(rows) == 3

    assert history.roll_back().name == "old"
    assert history.current == two / "old"
    assert manifest(two / "current") == manifest(two / "old")
    assert history.events()[-1].action == "restored"
    assert [folder.name for folder in history.folders()] == ["new", "old", "unused"]


@pytest.mark.parametrize("damage", [as_folder, as_file, left_out])
def test_a_copied_history_still_compares_the_models(two, stale, damage, capsys):
    damage(two)
    assert main(["history", str(two), "--add", str(stale), "--on", str(stale / "bag")]) == 0
    assert "new stays current" in capsys.readouterr().out
    assert manifest(two / "current") == manifest(two / "new")


def test_nothing_is_added_while_nothing_says_which_is_current(two, stale, capsys):
    left_out(two)
    (two / "journal.jsonl").unlink()
    assert main(["history", str(two), "--add", str(stale), "--on", str(stale / "bag")]) == 2
    assert "--roll-back NAME" in capsys.readouterr().err
    with pytest.raises(InputError, match="--roll-back NAME"):
        History(two).check_can_take(two / "next")
    assert History(two).current is None
    assert main(["history", str(two), "--roll-back", "new"]) == 0
    History(two).check_can_take(two / "next")
    assert manifest(two / "current") == manifest(two / "new")


def test_a_switch_keeps_what_was_written_into_a_copied_current(two):
    as_folder(two)
    (two / "current" / "export").mkdir()
    (two / "current" / "export" / "so101.urdf").write_text("mine")
    History(two).roll_back()
    assert (two / "new" / "export" / "so101.urdf").read_text() == "mine"


@pytest.mark.parametrize("name", [None, "current"])
def test_a_copied_current_that_differs_is_kept_as_a_calibration(two, name):
    as_folder(two)
    with (two / "current" / "so101.xml").open("a") as model:
        model.write("<!-- edited -->")
    history = History(two)
    assert history.current == two / "current"
    history.roll_back(name)
    (kept,) = set(history.folders()) - {two / each for each in ("old", "new", "unused")}
    assert "edited" in (kept / "so101.xml").read_text()
    assert history.current == (kept if name else two / "new")


def test_of_two_first_offers_at_once_only_one_goes_unjudged(calibrated, tmp_path):
    with ThreadPoolExecutor() as pool:
        offers = [pool.submit(History(str(tmp_path)).offer, str(calibrated), []) for _ in range(2)]
    (refusal,) = filter(None, (offer.exception() for offer in offers))
    assert "no bag to judge it on" in str(refusal)
    assert in_use(str(tmp_path)) == History(tmp_path).folders()[0]


def test_a_history_of_format_1_is_listed_and_added_to(shared, tmp_path, capsys):
    with tarfile.open(shared / "released" / "format-1.tar.gz") as archive:
        archive.extractall(tmp_path, filter="data")
    root = tmp_path / "history"
    assert main(["history", str(root)]) == 0
    assert "* 20270104_172334 " in capsys.readouterr().out
    assert main(["history", str(root), "--add", str(tmp_path / "arm")]) == 0
    assert "20270104_172334 stays current" in capsys.readouterr().out
    assert [event.action for event in History(root).events()] == ["promoted", "refused"]


def test_a_folder_of_another_rig_is_refused_by_every_command(calibrated, tmp_path, capsys):
    (rig := tmp_path / "rig").mkdir()
    manifest = {"format": 1, "joints": {}, "parameters": {}, "model": "pendulum.xml"}
    (rig / "calibration.json").write_text(json.dumps(manifest))
    with pytest.raises(InputError) as refusal:
        Calibration.load(rig)
    for command in (
        ("check", rig, calibrated / "bag"),
        ("export", rig, "--to", "portable"),
        ("history", tmp_path),
        ("history", tmp_path, "--add", rig),
        ("history", tmp_path, "--compare", "rig", "rig"),
        ("history", tmp_path, "--roll-back", "rig"),
    ):
        assert main([*map(str, command)]) == 2
        assert str(refusal.value) in capsys.readouterr().err


def test_a_link_whose_folder_was_renamed_is_refused_with_the_cure(two, stale, tmp_path, capsys):
    (two / "new").rename(two / "renamed")
    for command in (
        ("history", two, "--add", stale),
        ("history", two, "--compare", "old", "current"),
        ("history", two, "--roll-back", "current"),
        ("check", two, stale / "bag"),
        ("export", two / "current", "--to", "portable"),
        ("replay", two, stale / "bag", "--out", tmp_path / "replay.csv"),
    ):
        assert main([*map(str, command)]) == 2
        assert "--roll-back NAME" in capsys.readouterr().err
    assert main(["history", str(two), "--roll-back", "renamed"]) == 0
    assert in_use(two) == two / "renamed"
