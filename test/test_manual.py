"""Every Python example in the README and docs/ runs as it is printed."""

import re
import shutil
from pathlib import Path
from types import SimpleNamespace

import mujoco
import numpy as np
import pytest

from sim2real_calib.arm.so101 import JOINTS
from sim2real_calib.cli.main import main

ROOT = Path(__file__).resolve().parents[1]
EXAMPLES = {
    page.name: examples
    for page in sorted([ROOT / "README.md", *ROOT.glob("docs/*.md")])
    if (examples := re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL))
}


@pytest.fixture
def readers_files(calibrated, virtual_motion, save_log, tmp_path, monkeypatch):
    """Return a function that makes the files which a page's examples read."""
    monkeypatch.chdir(tmp_path)

    def make(code):
        shutil.copytree(ROOT / "examples", "examples")
        shutil.copytree(calibrated / "bag", "calibration/bag")
        save_log(virtual_motion.between(0, 40), "run.csv")
        save_log(virtual_motion.between(40, 50), "other_run.csv")
        if "run.csv" not in code:  # Those examples write this folder themselves.
            shutil.copytree(calibrated, "my_arm", ignore=shutil.ignore_patterns("export"))
        if "export/randomisation" in code:
            assert main(["export", "my_arm", "--to", "randomisation"]) == 0
        if "logs/pendulum.csv" in code:
            log_pendulum(Path("logs/pendulum.csv"))

    return make


def log_pendulum(path):
    model = mujoco.MjModel.from_xml_path("examples/pendulum.xml")
    data, rows = mujoco.MjData(model), []
    while data.time < 3:
        data.ctrl = np.sin(5 * data.time)
        rows.append([data.time, *data.ctrl, *data.qpos])
        mujoco.mj_step(model, data)
    path.parent.mkdir()
    np.savetxt(path, rows, delimiter=",", header="time,hinge_cmd,hinge_pos", comments="")


@pytest.fixture
def readers_objects(hidden_arm, tmp_path):
    """What the examples leave to the reader: a robot, a policy, an episode and a simulation."""
    (tmp_path / "follower.json").write_text(hidden_arm.calibration().to_json())
    model = mujoco.MjModel.from_xml_path(str(ROOT / "examples/pendulum.xml"))
    return {
        "robot": SimpleNamespace(
            calibration_fpath=tmp_path / "follower.json",
            config=SimpleNamespace(use_degrees=True),
            get_observation=lambda: {f"{joint}.pos": 10.0 for joint in JOINTS},
            send_action=lambda action: np.testing.assert_allclose([*action.values()], 10.0),
        ),
        "policy": lambda qpos: qpos,
        "episode": lambda model: model.dof_damping,
        "mujoco": mujoco,
        "model": model,
        "data": mujoco.MjData(model),
        "commands": np.ones((10, 1)),
        "rows": [],
    }


@pytest.mark.parametrize("page", EXAMPLES)
def test_a_pages_examples_run_in_order(page, readers_files, readers_objects):
    readers_files("".join(EXAMPLES[page]))
    for example in EXAMPLES[page]:
        if "mjx" in example:  # It is too large for the development environment.
            readers_objects["jax"] = pytest.importorskip("jax")
            readers_objects["mjx"] = pytest.importorskip("mujoco.mjx")
        exec(compile(example, page, "exec"), readers_objects)
