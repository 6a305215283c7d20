import errno
import json

import numpy as np
import pytest

from scenarios import rigs
from sim2real_calib.cli.main import main

MODEL = rigs.EXAMPLES / "pendulum.xml"
HOSTILE = "</script><img src=x>"


def run(*words):
    return main([str(word) for word in words])


@pytest.fixture(scope="module")
def work(tmp_path_factory):
    """Holds a fit that lacks its delay, which leaves a residual something to learn."""
    work = tmp_path_factory.mktemp("rig")
    for seed in range(3):
        log = rigs.pendulum(seed, friction=0.01)
        log.save(work / f"{seed}.csv", log.measured(5e-4, seed))
    (work / "p.yaml").write_text(
        f"mass: {{field: body/pole/mass, min: 0.2, max: 5}}\n"
        f"'{HOSTILE}': {{field: joint/hinge/damping, min: 0, max: 1}}"
    )
    fit = "fit", work / "0.csv", "--validate", work / "1.csv", "--model", MODEL, "--cost-curves"
    for name, flags in {"plain": (), "learned": ("--residual",)}.items():
        assert run(*fit, "--parameters", work / "p.yaml", *flags, "--out", work / name) == 0
    return work


def test_the_folder_holds_the_parameters_and_a_report(work):
    manifest = json.loads((work / "plain/calibration.json").read_text())
    assert manifest["parameters"]["mass"]["value"] == pytest.approx(1.3, rel=0.02)
    assert "actuator/*/delay" in manifest["findings"][0]["text"]
    report = (work / "plain/report.html").read_text()
    assert "The cost along each parameter" in report
    assert HOSTILE not in report


def test_a_residual_helps_on_another_run_and_bends_no_parameter(work):
    truth, errors, manifests = rigs.pendulum(2, friction=0.01).positions[:, 0], [], []
    for name in ("plain", "learned"):
        out = work / f"{name}.csv"
        assert run("replay", work / name, work / "2.csv", "--out", out) == 0
        errors.append(np.std(np.genfromtxt(out, delimiter=",", names=True)["hinge_pos"] - truth))
        manifests.append(json.loads((work / name / "calibration.json").read_text()))
    assert errors[1] < errors[0] < 0.02
    assert manifests[0]["parameters"] == manifests[1]["parameters"]


def test_commands_alone_are_replayed_but_not_fitted(work, capsys):
    (log := work / "sent.csv").write_text("time,hinge_cmd\n0,1\n0.1,1\n0.2,1")
    assert run("replay", work / "plain", log, "--out", work / "swing.csv") == 0
    assert np.genfromtxt(work / "swing.csv", delimiter=",", names=True)["hinge_pos"][-1] > 0.04
    fit = "--model", MODEL, "--parameters", work / "p.yaml", "--out", work / "new"
    assert run("fit", work / "0.csv", "--validate", log, *fit) == 2
    assert "such as hinge_pos" in capsys.readouterr().err


def test_a_second_replay_replaces_the_first(work, tmp_path):
    out, texts = tmp_path / "pred.csv", []
    for log in ("1.csv", "2.csv"):
        assert run("replay", work / "plain", work / log, "--out", out) == 0
        texts.append(out.read_text())
    assert texts[0] != texts[1]


@pytest.mark.parametrize("column", ["hinge_pos", "shoulder_pan_pos"])
@pytest.mark.parametrize("was_a_prediction", [False, True])
def test_a_recording_with_a_predictions_columns_is_kept(work, tmp_path, column, was_a_prediction):
    replay = "replay", work / "plain", work / "2.csv", "--out", (out := tmp_path / "swing.csv")
    if was_a_prediction:
        assert run(*replay) == 0
    out.write_text(recording := f"time,{column}\n0,0.5\n0.01,0.49\n")
    assert run(*replay) == 2
    assert out.read_text() == recording


@pytest.mark.parametrize("earlier", [False, True])
def test_a_write_that_fails_leaves_the_old_file_or_none(work, tmp_path, monkeypatch, earlier):
    def fill_the_disk(file, *_):
        file.write("0.0,0.1\n0.002,")
        raise OSError(errno.ENOSPC, "No space left on device")

    replay = "replay", work / "plain", work / "2.csv", "--out", tmp_path / "pred.csv"
    if earlier:
        assert run(*replay) == 0
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    monkeypatch.setattr(np, "savetxt", fill_the_disk)
    assert run(*replay) == 2
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("replay plain 2.csv --out 1.csv", "may be a recording"),
        ("replay plain 2.csv --band --out new.csv", "no --band"),
        ("export plain --to randomisation", "fitted with --parameters"),
        ("fit 0.csv --parameters p.yaml --out plain", "never overwritten"),
        ("fit 0.csv --parameters p.yaml --out new", "'pole' is not the name of a body"),
        ("fit 0.csv --parameters p.yaml --prior plain --out new", "does not go with"),
        ("fit 0.csv --loss mmd --out new", "needs --parameters"),
        (f"fit no.csv --parameters p.yaml --model {MODEL} --out new", "cannot read no.csv"),
    ],
)
def test_bad_input_is_refused(work, monkeypatch, capsys, words, message):
    monkeypatch.chdir(work)
    assert run(*words.split()) == 2
    assert message in capsys.readouterr().err
    assert not (work / "new").exists()
