"""What ``import sim2real_calib`` offers, and the one result that both fits return."""

import subprocess
import sys
from pathlib import Path

import mujoco
import numpy as np
import pytest

import sim2real_calib
from sim2real_calib import FitResult, InputError, Joint, Recording, Robot, Unknown, fit_mjcf

ROOT = Path(__file__).resolve().parents[1]
PENDULUM = ROOT / "examples/pendulum.xml"
MODULES_FIRST = (
    "from sim2real_calib.calibrate import calibrate; from sim2real_calib.identify import identify"
)
NAMES_FIRST = "from sim2real_calib import fit_servos, fit_mjcf"


def python(*statements):
    return subprocess.check_output([sys.executable, "-c", "; ".join(statements)], text=True)


def test_importing_the_package_and_listing_it_load_nothing():
    modules = python("import sys, sim2real_calib", "dir(sim2real_calib)", "print(*sys.modules)")
    assert not {"numpy", "sim2real_calib.errors"} & {*modules.split()}


def test_each_name_exists_and_is_typed_and_documented():
    source = Path(sim2real_calib.__file__).read_text(encoding="utf-8")
    typed = source.partition("if TYPE_CHECKING:")[2]
    manual = (ROOT / "docs/python.md").read_text(encoding="utf-8")
    assert dir(sim2real_calib) == sorted(sim2real_calib.__all__)
    for name in sim2real_calib.__all__:
        assert getattr(sim2real_calib, name).__doc__
        assert name in typed
        assert f"`{name}" in manual
    assert not hasattr(sim2real_calib, "fit_everything")


@pytest.mark.parametrize("order", [(MODULES_FIRST, NAMES_FIRST), (NAMES_FIRST, MODULES_FIRST)])
def test_the_fits_are_the_same_in_any_order_of_imports(order):
    same = "print(fit_servos is calibrate is s.calibrate.calibrate, fit_mjcf is identify)"
    assert python("import sim2real_calib as s", *order, same) == "True True\n"


@pytest.fixture(scope="module")
def swing():
    """A log, made from arrays, of the example pendulum with its mass raised to 1.3 kg."""
    model = mujoco.MjModel.from_xml_path(str(PENDULUM))
    model.body("pole").mass = 1.3
    data, rows = mujoco.MjData(model), []
    mujoco.mj_setConst(model, data)
    while data.time < 3:
        data.ctrl = np.sin(5 * data.time)
        rows.append([data.time, *data.ctrl, *data.qpos])
        mujoco.mj_step(model, data)
    table, robot = np.array(rows), Robot("pendulum", (Joint("hinge"),), PENDULUM, "")
    table[:, 2] += np.random.default_rng(0).normal(0, 1e-4, len(table))
    return Recording.from_arrays(table[:, 0], table[:, 1:2], table[:, 2:], robot=robot)


@pytest.fixture(scope="module")
def fields(swing, tmp_path_factory):
    mass = Unknown("body/pole/mass", min=0.2, max=5)
    out = tmp_path_factory.mktemp("fields")
    return fit_mjcf(swing, out, model=PENDULUM, parameters={"mass": mass})


@pytest.fixture(params=["servos", "fields"])
def result_and_log(request):
    if request.param == "fields":
        return request.getfixturevalue("fields"), request.getfixturevalue("swing")
    motion = request.getfixturevalue("virtual_motion")
    motion = motion.between(motion.time_s[-1] - 6, np.inf)
    log = Recording.from_arrays(motion.time_s, motion.commands_at(motion.time_s), motion.readings)
    return FitResult.load(request.getfixturevalue("calibrated")), log


def test_a_fit_of_arrays_finds_the_mass(fields, swing):
    assert fields.parameters["mass"].value == pytest.approx(1.3, rel=0.01)
    published = mujoco.MjModel.from_xml_path(str(fields.model_path))
    assert published.body("pole").mass == pytest.approx(1.3, rel=0.01)
    with pytest.raises(InputError, match="no --band"):
        fields.predict(swing, band=True)


def test_either_result_scores_summarises_and_predicts(result_and_log):
    result, log = result_and_log
    assert all(each.low <= each.value <= each.high for each in result.parameters.values())
    summary = " ".join(result.summary().split())
    assert all(finding.text in summary for finding in result.findings)
    assert str(result.model_path) in summary

    _, columns = result.predict(log)
    assert columns.keys() == result.scores["fitted"].keys()
    for name, predicted in columns.items():
        error = np.sqrt(np.nanmean((predicted - log.channels[name].values) ** 2))
        assert max(error, result.scores["fitted"][name]) < result.scores["stock"][name] / 2


def test_a_saved_result_loads_and_predicts_alike_and_overwrites_nothing(result_and_log, tmp_path):
    result, log = result_and_log
    copy = result.save(tmp_path / "copy")
    assert copy == FitResult.load(tmp_path / "copy")
    assert not (copy.folder / "bag").exists()
    np.testing.assert_equal(copy.predict(log), result.predict(log))
    with pytest.raises(InputError, match="never overwritten"):
        result.save(tmp_path / "copy")

    (tmp_path / "alignment.json").write_text("the user's")
    (copy.folder / "alignment.json").write_text("the fit's")
    with pytest.raises(InputError, match=r"already holds alignment\.json"):
        copy.save(tmp_path)
