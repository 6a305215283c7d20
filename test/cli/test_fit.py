from dataclasses import replace

import numpy as np
import pytest

from sim2real_calib.arm.so101 import JOINTS, MJCF_PATH
from sim2real_calib.cli.main import main


def refusal(capsys, *arguments):
    assert main([str(argument) for argument in arguments]) == 2
    (message,) = capsys.readouterr().err.splitlines()
    return message


def test_fit_scores_a_log_without_a_gripper_on_another(virtual_motion, save_log, tmp_path, capsys):
    fitted = save_log(virtual_motion.between(0, 60), "a.csv", JOINTS[:5])
    scored = save_log(virtual_motion.between(60, 71), "b.csv", JOINTS[:5])
    assert main(["fit", str(fitted), "--validate", str(scored), "--out", str(tmp_path / "o")]) == 0
    assert "RMS error on 10 s" in capsys.readouterr().out
    assert {"calibration.json", "report.html", "so101.xml"} <= {
        p.name for p in (tmp_path / "o").iterdir()
    }


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda m: replace(m, readings=np.degrees(m.readings)), "radians"),
        (lambda m: replace(m, readings=m.commands_at(m.time_s)), "copies"),
        (lambda m: replace(m, readings=0 * m.readings), "do not follow"),
        (
            lambda m: replace(m, readings=m.readings * (-1, -1, -1, 1, 1, 1)),
            "do not follow",
        ),
        (
            lambda m: replace(m, time_s=1e3 * m.time_s, command_time_s=1e3 * m.command_time_s),
            "seconds",
        ),
        (lambda m: m.between(0, m.time_s[0] + 2), "unbroken motion"),
    ],
)
def test_a_log_that_cannot_be_fitted_is_refused(
    virtual_motion, save_log, tmp_path, capsys, spoil, cause
):
    assert cause in refusal(capsys, "fit", save_log(spoil(virtual_motion)), "--out", tmp_path / "o")
    assert not (tmp_path / "o").exists()


def test_unusable_paths_are_refused(calibrated, virtual_motion, save_log, tmp_path, capsys):
    log, out = save_log(virtual_motion), tmp_path / "out"
    (old := tmp_path / "old.xml").write_text(
        MJCF_PATH.read_text().replace("-1.745329 1.745329", "-3.316 0.175")
    )
    assert "No such file" in refusal(capsys, "fit", tmp_path / "none.csv", "--out", out)
    assert "never overwritten" in refusal(capsys, "fit", log, "--out", calibrated)
    assert "not a folder" in refusal(capsys, "fit", log, "--out", log / "out")
    assert "old zero" in refusal(capsys, "fit", log, "--model", old, "--out", out)
    assert "MuJoCo cannot load" in refusal(capsys, "fit", log, "--model", log, "--out", out)
    assert "repeats the readings" in refusal(capsys, "fit", log, "--validate", log, "--out", out)
    assert "not a prediction" in refusal(capsys, "replay", calibrated, log, "--out", log)


def test_replay_needs_only_the_commands_and_the_first_position(
    calibrated, virtual_motion, save_log, tmp_path
):
    motion = virtual_motion.between(virtual_motion.time_s[-1] - 10, np.inf)
    blind = replace(motion, readings=np.tile(motion.readings[0], (len(motion.time_s), 1)))
    tables = []
    for log in (motion, blind):
        assert (
            main(["replay", str(calibrated), str(save_log(log)), "--out", str(tmp_path / "p.csv")])
            == 0
        )
        tables.append(np.loadtxt(tmp_path / "p.csv", delimiter=",", skiprows=1))
    assert np.array_equal(*tables)
    assert np.array_equal(tables[0][:, 0], motion.time_s)
    assert np.degrees(np.sqrt(np.mean((tables[0][:, 1:] - motion.readings)[100:] ** 2))) < 0.12
