"""From logs to a calibration folder."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import mujoco
from threadpoolctl import threadpool_limits

from sim2real_calib.export.folder import check_free, write_folder
from sim2real_calib.export.result import Result
from sim2real_calib.fit.arm import fit_arm
from sim2real_calib.fit.contacts import merge
from sim2real_calib.fit.frame import conventional_offsets_rad, joint_limits_rad
from sim2real_calib.fit.full import Progress
from sim2real_calib.fit.score import replay_models
from sim2real_calib.fit.screen import screen
from sim2real_calib.fit.windows import Exclusion, cut, gaps, thin
from sim2real_calib.logs.motion import arm_motion
from sim2real_calib.logs.read import read_log
from sim2real_calib.logs.recording import Recording
from sim2real_calib.model.base import BaseModel
from sim2real_calib.model.drop_in import build_spec
from sim2real_calib.model.priors import full_priors
from sim2real_calib.model.surrogate import needs_compiling


def calibrate(
    logs: Sequence[Path],
    out: Path,
    *,
    validate: Sequence[Path] = (),
    model: Path | None = None,
    seed: int = 0,
    progress: Progress = lambda _: None,
) -> None:
    """Fit an SO-101's logs, and write so101.xml, calibration.json and report.html to ``out``.

    Args:
        logs: Bags or CSV files of one arm.
        out: A folder that holds no calibration yet. Nothing is written if the fit fails.
        validate: Logs to score on and never fit. Without any, part of ``logs`` is held out.
        model: The MJCF to start from, in place of the package's.
        seed: Fixes the result, on any number of threads.
        progress: Is told of each stage as it begins.

    Raises:
        InputError: A file cannot be used, or the logs cannot be fitted.
    """
    check_free(out)
    base = BaseModel.load(model)
    progress("Reading the logs")
    recordings = [read_log(path) for path in logs], [read_log(path) for path in validate]
    result = fit_recordings(*recordings, base=base, seed=seed, progress=progress)
    progress("Writing the model and the report")
    write_folder(result, out)


def fit_recordings(
    logs: Sequence[Recording],
    validate: Sequence[Recording] = (),
    *,
    base: BaseModel,
    seed: int = 0,
    progress: Progress = lambda _: None,
    threads: int | None = None,
) -> Result:
    """Do all that ``calibrate`` does between reading and writing."""
    recordings = [*logs, *validate]
    motions = [arm_motion(recording) for recording in recordings]
    screen(recordings, motions, len(logs))
    all_windows = cut(recordings, motions, len(logs))
    windows = thin(all_windows, len(logs))
    described = next((log for log in reversed(logs) if log.registers), logs[-1])
    priors = full_priors(described.registers, described.supply_v)
    offsets_rad = conventional_offsets_rad(base, motions, described.registers)
    priors["offset"] = replace(priors["offset"], median=offsets_rad)
    if needs_compiling():
        progress("Compiling the servo model, on this first run only")

    # The windows already fill the cores, and BLAS's threads would change the order of its sums.
    with threadpool_limits(1), ThreadPoolExecutor(threads or os.cpu_count()) as pool:
        fit = fit_arm(base, priors, windows, pool, seed, progress)
        progress("Scoring in MuJoCo")
        limits_rad = joint_limits_rad(base, fit.calibration, motions, described.registers)
        spec = build_spec(base, replace(fit.calibration, values=fit.drop_in), limits_rad)
        drop_in = spec.compile()
        drop_in.opt.disableflags |= mujoco.mjtDisableBit.mjDSBL_CONTACT
        held_out = [window for window in windows if window.held_out]
        scored = [window for window in held_out if window.log not in fit.accelerations] or held_out
        replays = replay_models(base.model, drop_in, fit, scored, pool)

    dropped = [
        Exclusion(log, start_s, end_s, "dropped samples")
        for log, motion in enumerate(motions)
        for start_s, end_s in gaps(motion)
    ]
    fit = replace(fit, exclusions=merge([*fit.exclusions, *dropped]))
    return Result(base, recordings, len(logs), all_windows, windows, seed, fit, spec, replays)
