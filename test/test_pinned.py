"""Seeded fits of a few logs keep their results.

Sticking friction amplifies rounding, so a fit repeats exactly only with the same processor and
libraries. Elsewhere it must land inside the pinned intervals. After a change that is meant to move
the results, run this file with PIN=1 and review the difference in pinned.json.
"""

import json
import os
import tarfile
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pytest
from llvmlite.binding import get_host_cpu_name
from threadpoolctl import threadpool_info

from sim2real_calib.cli.main import main

PINNED = Path(__file__).with_name("pinned.json")
FITS = {
    "arm_a": "arm_a/fit/wave_motion.csv arm_a/fit/friction_gravity.csv",
    "arm_b": "arm_b/circle.csv",
    "data_set": "lerobot/teleop_v3",
    "bag": "arm/bag",
    "pendulum": "pendulum.csv --model pendulum.xml --parameters pendulum.yaml",
}


def arithmetic():
    kernels = {each["architecture"] for each in threadpool_info() if "architecture" in each}
    libraries = [f"{name} {version(name)}" for name in ("mujoco", "numba", "numpy")]
    return ", ".join([os.environ.get("NUMBA_CPU_NAME", get_host_cpu_name()), *kernels, *libraries])


def results(manifest):
    entries = dict(manifest["parameters"])
    for joint, own in manifest["joints"].items():
        entries |= {f"{joint}.{name}": entry for name, entry in own["parameters"].items()}
    held_out = manifest["held_out"]
    errors = {model: each["arm"] for model, each in held_out.get("error_deg", {}).items()}
    return {
        "errors": errors or held_out["rms"]["hinge_pos"],
        "values": {
            name: "{low} {value} {high}".format(**entry)
            for name, entry in entries.items()
            if entry["identified"]
        },
    }


@pytest.mark.parametrize("name", FITS)
def test_a_seeded_fit_gives_the_pinned_result(name, shared, tmp_path, monkeypatch):
    with tarfile.open(shared / "released/format-1.tar.gz") as archive:
        archive.extractall(tmp_path, filter="data")
    for source in ("arm_a", "arm_b", "lerobot"):
        (tmp_path / source).symlink_to(shared / "recordings" / source)
    monkeypatch.chdir(tmp_path)
    assert main(["fit", *FITS[name].split(), "--out", "out"]) == 0
    found = results(json.loads(Path("out/calibration.json").read_bytes()))
    pinned = json.loads(PINNED.read_bytes())
    if os.environ.get("PIN"):
        pinned |= {"arithmetic": arithmetic(), name: found}
        PINNED.write_text(json.dumps(pinned, indent=1) + "\n")

    if pinned["arithmetic"] == arithmetic():
        assert found["values"] == pinned[name]["values"]
        assert found["errors"] == pytest.approx(pinned[name]["errors"], rel=1e-9)
    assert found["errors"] == pytest.approx(pinned[name]["errors"], rel=0.25)
    both = found["values"].keys() & pinned[name]["values"].keys()
    low, _, high = np.loadtxt([pinned[name]["values"][key] for key in both]).T
    _, values, _ = np.loadtxt([found["values"][key] for key in both]).T
    assert np.mean((low <= values) & (values <= high)) > 0.8
