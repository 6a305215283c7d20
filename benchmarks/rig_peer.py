"""mujoco.sysid on the rigs' problems, with the same bounds, starts, samples and threads."""

import time
from collections.abc import Mapping
from functools import partial
from pathlib import Path

import mujoco
import numpy as np
from mujoco import sysid

from benchmarks.peer import THREADS, optimise
from scenarios.rigs import Apply, Log
from sim2real_calib.arrays import Floats


def fit_rig_peer(
    model: Path,
    apply: Apply,
    ranges: Mapping[str, tuple[float, float, float]],
    log: Log,
    positions: Floats,
) -> tuple[dict[str, float], float, float]:
    """Take each parameter's start and bounds. Return the values, the RMS error and the seconds."""
    start_s, spec = time.perf_counter(), mujoco.MjSpec.from_file(str(model))
    for joint in log.joints:
        kinds = {"type": mujoco.mjtSensor.mjSENS_JOINTPOS, "objtype": mujoco.mjtObj.mjOBJ_JOINT}
        spec.add_sensor(name=joint, objname=joint, **kinds)
    compiled, parameters = spec.compile(), sysid.ParameterDict()
    for name, limits in ranges.items():
        parameters.add(sysid.Parameter(name, *limits))
    step_s = compiled.opt.timestep
    grid_s = np.arange(0, log.time_s[-1] + 2 * step_s, step_s)
    held = log.commands[np.searchsorted(log.time_s, grid_s + 1e-9, side="right") - 1]
    sequence = sysid.ModelSequences(
        model.stem,
        spec,
        "log",
        sysid.create_initial_state(compiled, compiled.qpos0),
        sysid.TimeSeries(grid_s, held),
        sysid.TimeSeries.from_names(log.time_s, positions, compiled),
    )

    def build(candidate: sysid.ParameterDict, spec: mujoco.MjSpec) -> mujoco.MjModel:
        apply(spec := spec.copy(), _values(candidate))
        return spec.compile()

    residual = sysid.build_residual_fn(
        models_sequences=[sequence],
        build_model=build,
        modify_residual=partial(_error, step_s),
        resample_true=False,
        n_threads=THREADS,
    )
    cost, _ = optimise(parameters, residual)
    return _values(parameters), np.sqrt(2 * cost / positions.size), time.perf_counter() - start_s


def _values(parameters: sysid.ParameterDict) -> dict[str, float]:
    return {name: parameter.value.item() for name, parameter in parameters.items()}


def _error(
    step_s: float,
    parameters: sysid.ParameterDict,
    predicted: sysid.TimeSeries,
    measured: sysid.TimeSeries,
    *_unused: object,
    **_unused_by_name: object,
) -> tuple[Floats, sysid.TimeSeries, sysid.TimeSeries]:
    """Delay the sensors, less the step by which a rollout stamps them late."""
    delay_s = _values(parameters).get("delay", 0) - step_s
    delayed = sysid.apply_resample_and_delay(predicted, measured.times, default_delay=delay_s)
    return (delayed.data - measured.data).ravel(), delayed, measured
