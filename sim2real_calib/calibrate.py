"""From logs to a calibration folder."""

import os
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
from threadpoolctl import threadpool_limits

from sim2real_calib.errors import InputError
from sim2real_calib.export.folder import write_folder
from sim2real_calib.export.mjcf import check_writable
from sim2real_calib.export.publish import check_free
from sim2real_calib.export.result import Result
from sim2real_calib.fit.alignment import Alignment
from sim2real_calib.fit.arm import fit_arm
from sim2real_calib.fit.contacts import merge
from sim2real_calib.fit.frame import joint_limits_rad, known_half_ranges_rad
from sim2real_calib.fit.frame_rate import check_rates
from sim2real_calib.fit.inputs import Inputs
from sim2real_calib.fit.knowledge import gather
from sim2real_calib.fit.optimise import Progress
from sim2real_calib.fit.replays import Replay
from sim2real_calib.fit.residual import Predicted, learn
from sim2real_calib.fit.score import replay_models
from sim2real_calib.fit.screen import screen
from sim2real_calib.fit.windows import cut, dropped_samples, thin
from sim2real_calib.logs.options import INFER, ReadOptions
from sim2real_calib.logs.read import read_log
from sim2real_calib.logs.recording import Recording
from sim2real_calib.model.assumptions import Assumptions
from sim2real_calib.model.base import BaseModel
from sim2real_calib.model.calibration import Calibration
from sim2real_calib.model.drop_in import build_spec
from sim2real_calib.model.parameters import Space
from sim2real_calib.model.priors import FULL, drop_in_priors
from sim2real_calib.model.surrogate import needs_compiling
from sim2real_calib.paths import PathLike, optional_path, path_list


def calibrate(
    logs: PathLike | Iterable[PathLike],
    out: PathLike,
    *,
    validate: PathLike | Iterable[PathLike] = (),
    model: PathLike | None = None,
    prior: PathLike | None = None,
    alignment: PathLike | None = None,
    assume: PathLike | None = None,
    residual: bool = False,
    options: ReadOptions = INFER,
    seed: int = 0,
    progress: Progress = lambda _: None,
) -> None:
    """Fit an SO-101's logs, and write so101.xml, calibration.json and report.html to ``out``.

    Args:
        logs: Bags, CSV files, SAGE folders or LeRobot data sets of one arm.
        out: A folder that holds no calibration yet. Nothing is written if the fit fails.
        validate: Logs to score on and never fit. Without any, part of ``logs`` is held out.
        model: The MJCF to start from, in place of the package's.
        prior: An earlier calibration of the same arm, whose motion, alignment and priors are kept.
        alignment: The file that ``align`` wrote.
        assume: A YAML file of your own priors.
        residual: Also learn a correction for the error that the full model leaves.
        options: What the logs leave open, such as which of two arms is meant.
        seed: Fixes the result, on any number of threads.
        progress: Is told of each stage as it begins.

    Raises:
        InputError: A file cannot be used, or the logs cannot be fitted.
    """
    inputs = check_inputs(out, model=model, prior=prior, alignment=alignment, assume=assume)
    progress("Reading the logs")
    result = fit_recordings(
        [*inputs.earlier_logs, *(read_log(path, options) for path in path_list(logs))],
        [read_log(path, options) for path in path_list(validate)],
        base=inputs.base,
        alignment=inputs.alignment,
        assumptions=inputs.assumptions,
        seed=seed,
        progress=progress,
    )
    if residual:
        progress("Learning the residual")
        result = with_residual(result)
    progress("Writing the model and the report")
    write_folder(result, Path(out))


def check_inputs(
    out: PathLike,
    *,
    model: PathLike | None = None,
    prior: PathLike | None = None,
    alignment: PathLike | None = None,
    assume: PathLike | None = None,
) -> Inputs:
    """Make every refusal of ``calibrate`` that needs no new log, and return what was read.

    It leaves nothing behind and is quick, so call it before the arm moves.

    Raises:
        InputError: A file cannot be used, or the files do not go together.
    """
    check_free(Path(out))
    inputs = Inputs.load(Path(out), *map(optional_path, (model, prior, alignment, assume)))
    if model:
        _check_publishable(inputs.base)
    return inputs


def _check_publishable(base: BaseModel) -> None:
    """Write the drop-in with usual values, which shows whatever would fail after the fit."""
    usual = Space(drop_in_priors(Space(FULL).medians)).medians
    drop_in = Calibration(np.ones(base.model.njnt), usual)
    check_writable(build_spec(base, drop_in, base.model.jnt_range), base.path)


def with_residual(result: Result) -> Result:
    """Learn from the fitted windows, each as replayed under its log's own acceleration limit."""

    def predicted(replay: Replay) -> Predicted:
        predicted_rad = replay.predicted_rad["full"].astype(float)
        return Predicted(replay.window.motion, predicted_rad, replay.readings_rad)

    fitted = [predicted(each) for each in result.fit.replays if not each.window.held_out]
    return replace(result, learned=learn(fitted, [*map(predicted, result.replays)]))


def fit_recordings(
    logs: Sequence[Recording],
    validate: Sequence[Recording] = (),
    *,
    base: BaseModel,
    alignment: Alignment | None = None,
    assumptions: Assumptions | None = None,
    seed: int = 0,
    progress: Progress = lambda _: None,
    threads: int | None = None,
) -> Result:
    """Do all that ``calibrate`` does between reading and writing."""
    if not logs:
        raise InputError("there are no logs to fit")
    recordings, motions = screen([*logs, *validate], len(logs))
    all_windows = cut(recordings, motions, len(logs))
    windows = thin(all_windows, len(logs))
    known = gather(base, logs, motions, alignment, assumptions or {})
    if needs_compiling():
        progress("The next stages compile the servo model, on this first run only")

    # The windows already fill the cores, and BLAS's threads would change the order of its sums.
    with threadpool_limits(1), ThreadPoolExecutor(threads or os.cpu_count()) as pool:
        fit = fit_arm(known, windows, pool, seed, progress)
        progress("Scoring in MuJoCo")
        limits_rad = joint_limits_rad(base, fit.calibration, motions, known_half_ranges_rad(logs))
        spec = build_spec(base, replace(fit.calibration, values=fit.drop_in), limits_rad)
        replays = replay_models(base.model, spec.compile(), fit, windows, pool)

    fit = replace(fit, exclusions=merge([*fit.exclusions, *dropped_samples(recordings, motions)]))
    published_rad_s2 = fit.calibration.values["acceleration"].item()
    recordings = check_rates(recordings, published_rad_s2, fit.accelerations)
    return Result(known, recordings, len(logs), all_windows, windows, seed, fit, spec, replays)
