import itertools

import mujoco
import numpy as np
import pytest

from scenarios import rigs
from sim2real_calib.identify import identify
from sim2real_calib.logs.csv_log import write_csv
from sim2real_calib.mjcf_fit.model import read_unknowns
from sim2real_calib.mjcf_fit.pipeline import fit_rig


@pytest.fixture
def record():
    """Drives a model's actuators in plain MuJoCo, and returns a log's columns with noise."""

    def run(xml, duration_s, seed=0, peak=1.0, period_s=0.008, noise=1e-3):
        model, random = mujoco.MjModel.from_xml_string(xml), np.random.default_rng(seed)
        data, time_s = mujoco.MjData(model), np.arange(0, duration_s, period_s)
        angles = 2 * np.pi * time_s[:, None, None] * [0.3, 0.7, 1.3, 2.1]
        commands = peak / 3 * np.sin(angles + random.uniform(0, 7, (model.nu, 4))).sum(axis=2)
        positions = random.normal(0, noise, (len(time_s), model.nq))
        for row, data.ctrl[:] in enumerate(commands.round(7)):
            positions[row] += data.qpos
            mujoco.mj_step(model, data, round(period_s / model.opt.timestep))
        sent = {f"{model.actuator(i).name}_cmd": each for i, each in enumerate(commands.T)}
        read = {f"{model.joint(i).name}_pos": each for i, each in enumerate(positions.T)}
        return {"time": time_s, **sent, **read}

    return run


@pytest.fixture
def fit(tmp_path, monkeypatch):
    """Fits an example, or a model given as text, to logs given as `rigs.Log`s or as columns.

    It returns the fit with its internals, and leaves the path of its folder in `fit.out`.
    """
    numbers, fits = itertools.count(), []

    def remembered(*arguments):
        fits.append(fit_rig(*arguments))
        return fits[-1]

    monkeypatch.setitem(identify.__globals__, "fit_rig", remembered)

    def saved(log):
        path = tmp_path / f"log{next(numbers)}.csv"
        if isinstance(log, rigs.Log):
            return log.save(path, log.measured(5e-4, 0))
        write_csv(path, log["time"], {k: np.asarray(v) for k, v in log.items() if k != "time"})
        return path

    def run(model, *logs, parameters=None, without=(), validate=(), **options):
        path = rigs.EXAMPLES / f"{model}.xml"
        if model.startswith("<"):
            (path := tmp_path / "rig.xml").write_text(model)
        parameters = parameters or read_unknowns(path.with_suffix(".yaml"))
        run.out = tmp_path / f"out{next(numbers)}"
        identify(
            [*map(saved, logs)],
            run.out,
            model=path,
            parameters={name: each for name, each in parameters.items() if name not in without},
            validate=[*map(saved, validate)],
            **options,
        )
        return fits[-1]

    return run
