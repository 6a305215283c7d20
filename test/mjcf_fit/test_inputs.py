"""Ordinary logs with their flaws, what is held out, what is refused, and all that is reported."""

import json
from pathlib import Path

import numpy as np
import pytest

from sim2real_calib.cli.main import main
from sim2real_calib.errors import InputError
from sim2real_calib.identify import Objective, Unknown, identify
from sim2real_calib.logs.csv_log import write_csv
from sim2real_calib.mjcf_fit import pipeline as rig_fit
from sim2real_calib.mjcf_fit.prediction import StoredRig
from sim2real_calib.results.fit_result import FitResult

MODEL = Path(__file__).parents[2] / "examples/pendulum.xml"
STOCK = MODEL.read_text()
HEAVY = STOCK.replace('mass="1"', 'mass="1.3"')
DELAYED = HEAVY.replace("<motor", '<motor delay="0.02" nsample="20" interp="linear"')
TILT = '"pole"', '"pole" euler="0 30 0"'
MASS = {"mass": Unknown("body/pole/mass", 0.2, 5)}


def saved(path, log):
    write_csv(path, log["time"], {name: log[name] for name in log if name != "time"})
    return path


def rows(log, kept):
    return {name: column[kept] for name, column in log.items()}


def texts(result):
    return {finding.kind: finding.text for finding in result.findings}


def without(log, start_s, length_s):
    return rows(log, (log["time"] < start_s) | (log["time"] > start_s + length_s))


DAMAGE = {
    "short gap": lambda log, random: without(log, random.uniform(0.3, 3), 0.15),
    "long gap": lambda log, random: without(log, random.uniform(0.3, 2), 1.5),
    "gap before the last rows": lambda log, _: without(log, 3, 0.98),
    "jitter": lambda log, random: log | {"time": log["time"] + random.uniform(0, 3e-4, 500)},
    "repeated stamps": lambda log, random: rows(
        log, np.sort([*range(500), *random.choice(500, 30)])
    ),
    "blank readings": lambda log, random: (
        log | {"hinge_pos": np.where(random.random(500) < 0.3, np.nan, log["hinge_pos"])}
    ),
    "late readings": lambda log, _: (
        log | {"hinge_pos": np.where(log["time"] < 0.6, np.nan, log["hinge_pos"])}
    ),
    "wall clock": lambda log, _: log | {"time": log["time"] + 1.7e9},
}


@pytest.mark.parametrize("validated", [False, True])
@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_log_gives_the_right_value(tmp_path, record, capsys, damage, validated):
    random = np.random.default_rng(validated)
    log, other = (
        saved(tmp_path / f"{seed}.csv", DAMAGE[damage](record(HEAVY, 4, seed, peak=3), random))
        for seed in range(2)
    )
    (tmp_path / "p.yaml").write_text("mass: {field: body/pole/mass, min: 0.2, max: 5}")
    words = "fit", log, "--model", MODEL, "--parameters", tmp_path / "p.yaml", "--out", tmp_path
    assert main([*map(str, words), "--residual", *validated * ["--validate", str(other)]]) == 0
    manifest = json.loads((tmp_path / "calibration.json").read_text())
    assert manifest["parameters"]["mass"]["value"] == pytest.approx(1.3, rel=0.002)
    assert manifest["held_out"]["rms"]["hinge_pos"]["fitted"] < 2e-3
    assert [each["kind"] for each in manifest["findings"]] == ["gaps"] * ("gap" in damage)
    assert ("1 in 0.csv" in capsys.readouterr().out) == ("gap" in damage)


def test_a_pause_in_which_no_command_changes_is_no_gap(fit, record):
    log = record(HEAVY.replace(*TILT), 4, peak=0)
    model = STOCK.replace(*TILT)
    assert "gaps" not in texts(fit(model, without(log, 1, 0.5), parameters=MASS))


def test_a_gap_that_cannot_be_cut_out_is_named(fit, record):
    log = without(record(HEAVY, 2, peak=3), 1, 0.1)
    log["hinge_vel"] = np.gradient(log.pop("hinge_pos"), log["time"])
    assert "can bend the values" in texts(fit(STOCK, log, parameters=MASS))["gaps"]


def centred(_, signals):
    return {"swing": signals["hinge_pos"] - signals["hinge_pos"].mean()}


@pytest.mark.parametrize("objective", [Objective(), Objective(features=centred)])
def test_the_held_out_end_changes_no_value_that_it_scores(fit, record, monkeypatch, objective):
    solve, solved = rig_fit.solve, []

    def watched(*arguments):
        solved.append(solve(*arguments))
        return solved[-1]

    monkeypatch.setattr(rig_fit, "solve", watched)
    log = record(DELAYED, 4, peak=3)
    noise = np.random.default_rng(0).normal(0.05, 0.01, 500) * (log["time"] > 3.45)
    plain, spoilt = (
        fit(STOCK, each, parameters=MASS, objective=objective)
        for each in (log, log | {"hinge_pos": log["hinge_pos"] + noise})
    )
    assert (plain.held_out[0].outputs == spoilt.held_out[0].outputs).all()
    (one, missing), (other, other_missing) = solved
    assert one.estimate.values["mass"] == other.estimate.values["mass"]
    assert missing.values["mass"] == other_missing.values["mass"]
    assert missing.fields == other_missing.fields


def test_a_validation_log_changes_no_value(fit, record):
    log = record(DELAYED, 2, peak=3)
    one, other = (
        fit(STOCK, log, parameters=MASS, validate=[record(xml, 2, 1, peak=3)])
        for xml in (DELAYED, STOCK)
    )
    assert one.parameters == other.parameters


class Place:
    """A path-like that is neither a string nor a Path."""

    def __init__(self, path):
        self.path = str(path)

    def __fspath__(self):
        return self.path


@pytest.mark.parametrize("kind", [str, Place])
def test_any_path_like_serves_and_no_folder_is_published(tmp_path, record, kind):
    log, other = (saved(tmp_path / f"{seed}.csv", record(HEAVY, 2, seed)) for seed in range(2))
    (tmp_path / "p.yaml").write_text("mass: {field: body/pole/mass, min: 0.2, max: 5}")
    identify(
        [kind(log)],
        kind(out := tmp_path / "out"),
        model=kind(MODEL),
        parameters=kind(tmp_path / "p.yaml"),
        validate=kind(other),
        objective=Objective(weights={str(log): 2}),
    )
    stored = StoredRig.load(kind(out))
    assert stored.predict(stored.read(kind(other)))[1]["hinge_pos"].shape == (250,)
    for path in out.iterdir():
        assert tmp_path.name.encode() not in path.read_bytes()
        assert str(MODEL.parent).encode() not in path.read_bytes()
    assert [log["name"] for log in json.loads((out / "calibration.json").read_text())["logs"]] == [
        "0.csv",
        "1.csv",
    ]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"logs": []}, "one or more paths"),
        ({"seed": -1}, "must not be negative"),
        ({"validate": ["copy.csv"]}, "copy.csv is fitted too"),
        ({"validate": ["short.csv"]}, "fewer than 10 readings"),
        ({"logs": ["short.csv"]}, "fewer than 10 readings"),
        ({"validate": ["speeds.csv"]}, "measures nothing"),
        ({"logs": ["sparse.csv"]}, "hinge_vel has too few values"),
        ({"logs": ["foreign.csv"]}, "not a column of this model"),
        ({"logs": ["apart.csv"], "objective": Objective("mmd")}, "every column has a value"),
        ({"residual": True, "objective": Objective("mmd")}, "ignores time"),
        ({"objective": Objective(weights={"hinge": 2})}, "a weight must name"),
        ({"logs": ["speeds.csv"], "objective": Objective(tool_tip="tip")}, "joint positions"),
        (
            {"model": "fixed.xml", "parameters": {"m": Unknown("body/pole/mass", 0.2, 1)}},
            "compiler overrides|MuJoCo refuses",
        ),
        ({"parameters": {"kp": Unknown("actuator/hinge/kp", 0, 2)}}, "has no kp"),
        ({"parameters": {}}, "1 to 200 parameters"),
        ({"parameters": {"file": MASS["mass"]}}, "cannot hold a parameter named file"),
        ({"parameters": {"k": Unknown("joint/hinge/stiffness", 0, 2, True)}}, "zero or absent"),
    ],
)
def test_a_refusal_comes_before_the_fit(tmp_path, monkeypatch, record, changes, message):
    monkeypatch.chdir(tmp_path)
    log = record(HEAVY, 1)
    odd, read = np.arange(len(log["time"])) % 2, log["hinge_pos"]
    logs = {
        "good": log,
        "copy": log,
        "short": rows(log, slice(5)),
        "speeds": {"time": log["time"], "hinge_vel": read},
        "sparse": log | {"hinge_vel": np.where(log["time"] < 0.02, read, np.nan)},
        "foreign": log | {"elbow_pos": read},
        "apart": log
        | {"hinge_pos": np.where(odd, read, np.nan), "hinge_vel": np.where(odd, np.nan, read)},
    }
    for name, columns in logs.items():
        saved(Path(f"{name}.csv"), columns)
    Path("fixed.xml").write_text(STOCK.replace("<option", '<compiler boundmass="2"/><option'))
    stages, usual = [], {"logs": ["good.csv"], "model": MODEL, "parameters": MASS, "out": "out"}
    with pytest.raises(InputError, match=message):
        identify(**usual | changes, progress=stages.append)
    assert "Fitting" not in stages
    assert not Path("out").exists()


def test_too_many_readings_for_the_parameters_are_refused(fit, record, monkeypatch):
    monkeypatch.setattr(rig_fit, "PIPELINE", rig_fit.PipelineConfig(most_predictions=100))
    with pytest.raises(InputError, match="125 readings times 1 parameters"):
        fit(STOCK, record(HEAVY, 1), parameters=MASS)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Unknown([], 0, 1), "names no field"),
        (lambda: Unknown("body/pole/mass", 0, 1, start=2), "start must lie"),
        (lambda: Unknown("body/pole/mass", 0, 1, prior=(0.5, 0)), "a sigma above 0"),
        (lambda: Objective(tool_tip="tip", features=centred), "not both"),
        (lambda: Objective(weights={"hinge_pos": -1}), "0 or more"),
    ],
)
def test_a_contradiction_is_refused_as_it_is_stated(make, message):
    with pytest.raises(InputError, match=message):
        make()


def test_a_replay_refuses_a_damaged_folder_and_a_log_that_blows_up(fit, record, tmp_path):
    fit(STOCK, log := record(HEAVY, 1), parameters=MASS)
    stored = StoredRig.load(fit.out)
    violent = saved(tmp_path / "violent.csv", log | {"hinge_cmd": log["hinge_cmd"] + 1e12})
    with pytest.raises(InputError, match="blows up"):
        stored.predict(stored.read(violent))
    manifest = fit.out / "calibration.json"
    manifest.write_text(manifest.read_text().replace('"columns"', '"rows"'))
    with pytest.raises(InputError, match="not a whole calibration"):
        StoredRig.load(fit.out)


def page(fit):
    return " ".join((fit.out / "report.html").read_text().split())


def test_the_report_marks_bounds_priors_and_tangles(fit, record):
    """A gear and a mass show only as their ratio, and the delay is beyond its bound."""
    idle = ["option/wind/0", "option/wind/1", "option/wind/2", "geom/bob/friction/0"]
    idle += [f"site/tip/pos/{axis}" for axis in range(3)]
    unknowns = MASS | {
        "gear": Unknown("actuator/hinge/gear", 0.2, 5),
        "delay": Unknown("actuator/hinge/delay", 0, 0.0195),
        "idle": Unknown(idle, 0.1, 0.5),
    }
    found = texts(fit(STOCK, record(DELAYED, 3, peak=3), parameters=unknowns))
    assert "delay" in found["at_bound"]
    assert "idle" in found["inert"]
    for text in ("cannot tell apart</h3>", " ‡ <small>", " † <small>", ", …</td>"):
        assert text in page(fit)


def test_the_report_of_a_distribution_scores_nothing(fit, record):
    del (log := record(HEAVY.replace(*TILT), 1, peak=0))["hinge_cmd"]
    model = STOCK.replace(*TILT)
    gravity = {"gravity": Unknown("option/gravity/2", -11, -9)}
    result = fit(model, log, parameters=gravity, objective=Objective("mmd", {"hinge_pos": 2}))
    assert "has no commands for hinge" in texts(result)["no_commands"]
    for text in ("no error in time is scored", "timing was ignored", "hinge_pos × 2"):
        assert text in page(fit)
    assert "RMS error" not in FitResult.load(fit.out).summary()


def test_a_column_that_was_not_scored_has_no_error(fit, record):
    log, other = (record(HEAVY, 2, seed, noise=1e-6) for seed in range(2))
    log["hinge_vel"] = np.append(0, np.diff(log["hinge_pos"]) / 0.008)
    fit(STOCK, log, parameters=MASS, validate=[other], objective=Objective(tool_tip="tip"))
    for text in ("the column that fits worst", "Only scored", "of the site tip"):
        assert text in page(fit)
    assert "hinge_vel" not in FitResult.load(fit.out).summary()


def test_a_misfit_that_no_usual_term_explains_names_none(fit, record):
    sprung = HEAVY.replace("<joint", '<joint stiffness="2" springref="20"')
    text = texts(fit(STOCK, record(sprung, 2), parameters=MASS))["missing_mechanism"]
    assert text.endswith("intervals are widened.")


def test_a_delay_under_one_step_is_said_to_be_rounded(fit, record):
    log = record(HEAVY, 4, peak=3, period_s=0.002, noise=1e-5)
    log["hinge_cmd"][:-1] = np.interp(log["time"][:-1] + 0.001, log["time"], log["hinge_cmd"])
    unknowns = MASS | {"delay": Unknown("actuator/hinge/delay", 0, 0.03)}
    assert (
        "no delay between 0 and one step" in texts(fit(STOCK, log, parameters=unknowns))["rounded"]
    )


def test_a_time_constant_near_two_steps_is_said_to_be_clamped(fit, record):
    unknowns = MASS | {"stop": Unknown("joint/hinge/solreflimit/0", 0, 0.05)}
    assert "under two steps" in texts(fit(STOCK, record(HEAVY, 1), parameters=unknowns))["clamped"]


def test_a_model_that_always_blows_up_is_refused(fit, record):
    log = record(HEAVY, 1)
    with pytest.raises(InputError, match="blows up wherever"):
        fit(STOCK.replace("<joint", '<joint stiffness="1e9"'), log, parameters=MASS)


@pytest.mark.parametrize("meshdir", ["", "meshes", "../parts"])
def test_a_model_with_meshes_in_any_folder_is_published(tmp_path, record, meshdir):
    (model := tmp_path / "rig/rig.xml").parent.mkdir()
    (folder := model.parent / meshdir).mkdir(exist_ok=True)
    (folder / "tip.obj").write_text(
        "v 0 0 0\nv 0.01 0 0\nv 0 0.01 0\nv 0 0 0.01\nf 1 3 2\nf 1 2 4\nf 1 4 3\nf 2 3 4\n"
    )
    assets = f'<compiler meshdir="{meshdir}"/><asset><mesh file="tip.obj"/></asset><option'
    geom = '<geom type="mesh" mesh="tip" mass="0"/><site'
    model.write_text(STOCK.replace("<option", assets).replace("<site", geom))
    log = saved(tmp_path / "log.csv", record(HEAVY, 1))
    identify([log], tmp_path / "out", model=model, parameters=MASS)
    (folder / "tip.obj").unlink()
    assert StoredRig.load((tmp_path / "out").rename(tmp_path / "moved")).rig.model.nmesh == 1


def test_a_model_that_cannot_be_copied_is_refused_before_the_fit(fit, record, monkeypatch):
    def refuse(*_):
        raise ValueError("no such mesh")

    monkeypatch.setattr("sim2real_calib.model.base.write_mjcf", refuse)
    stages = []
    with pytest.raises(InputError, match="cannot write a copy"):
        fit(STOCK, record(HEAVY, 1), parameters=MASS, progress=stages.append)
    assert "Fitting" not in stages
