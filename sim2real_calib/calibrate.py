"""Fits a robot's servos: from its logs to a calibration folder."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from sim2real_calib.arm.robot import Robot
from sim2real_calib.arm.so101 import SO101
from sim2real_calib.errors import InputError
from sim2real_calib.estimation.optimiser import Progress
from sim2real_calib.estimation.parameters import Space
from sim2real_calib.files import PathLike, optional_path
from sim2real_calib.fit.alignment import Alignment
from sim2real_calib.fit.pipeline import fit_recordings, with_residual
from sim2real_calib.fit.prior import check_alignment
from sim2real_calib.logs.options import INFER, ReadOptions
from sim2real_calib.logs.read import read_log
from sim2real_calib.logs.recording import Recording
from sim2real_calib.manifest import MANIFEST_NAME
from sim2real_calib.model.base import BaseModel, check_writable
from sim2real_calib.model.calibration import Calibration
from sim2real_calib.model.drop_in import build_spec
from sim2real_calib.model.priors import (
    Assumptions,
    drop_in_priors,
    parse_assumption,
    read_assumptions,
    servo_priors,
)
from sim2real_calib.results.arm_fit import write_folder
from sim2real_calib.results.fit_result import FitResult, Logs, as_recordings
from sim2real_calib.results.folder import ALIGNMENT_NAME, StoredFit, check_free

# What a calibration leaves as it was in the model, apart from adding the payload.
_LINK_FIELDS = ("body_pos", "jnt_pos", "jnt_axis", "body_mass")


@dataclass(frozen=True)
class Inputs:
    """What a fit starts from.

    Attributes:
        base: The rigid-body model.
        earlier_logs: The motion of the calibration that is continued, if any.
        alignment: The known poses that were given, or else that calibration's.
        assumptions: The priors that were given, or else that calibration's.
    """

    base: BaseModel
    earlier_logs: Sequence[Recording]
    alignment: Alignment | None
    assumptions: Assumptions


def calibrate(
    logs: Logs,
    out: PathLike,
    *,
    validate: Logs = (),
    model: PathLike | None = None,
    prior: PathLike | None = None,
    alignment: PathLike | None = None,
    assume: PathLike | None = None,
    robot: Robot = SO101,
    residual: bool = False,
    options: ReadOptions = INFER,
    seed: int = 0,
    progress: Progress = lambda _: None,
) -> FitResult:
    """Fit the servos, and write the model, calibration.json and report.html to ``out``.

    Args:
        logs: Bags, CSV files, SAGE folders, LeRobot data sets or ``Recording``s of one arm.
        out: A folder that holds no calibration yet. Nothing is written if the fit fails.
        validate: Logs to score on and never fit. Without any, part of ``logs`` is held out.
        model: The MJCF to start from, in place of the robot's own.
        prior: An earlier calibration of the same arm, whose motion, alignment and priors are kept.
        alignment: The file that ``align`` wrote.
        assume: A YAML file of your own priors.
        robot: What the logs are of.
        residual: Also learn a correction for the error that the full model leaves.
        options: What the logs leave open, such as which of two arms is meant.
        seed: Fixes the result, on any number of threads.
        progress: Is told of each stage as it begins.

    Raises:
        InputError: A file cannot be used, or the logs cannot be fitted.
    """
    inputs = check_inputs(
        out, model=model, prior=prior, alignment=alignment, assume=assume, robot=robot
    )
    progress("Reading the logs")
    read = partial(read_log, options=options)
    fit = fit_recordings(
        [*inputs.earlier_logs, *as_recordings(logs, read)],
        as_recordings(validate, read),
        base=inputs.base,
        alignment=inputs.alignment,
        assumptions=inputs.assumptions,
        seed=seed,
        progress=progress,
    )
    if residual:
        progress("Learning the residual")
        fit = with_residual(fit)
    progress("Writing the model and the report")
    write_folder(fit, Path(out))
    return FitResult.load(out)


def check_inputs(
    out: PathLike,
    *,
    model: PathLike | None = None,
    prior: PathLike | None = None,
    alignment: PathLike | None = None,
    assume: PathLike | None = None,
    robot: Robot = SO101,
) -> Inputs:
    """Make every refusal of ``calibrate`` that needs no new log, and return what was read.

    It leaves nothing behind and is quick, so call it before the arm moves.

    Raises:
        InputError: A file cannot be used, or the files do not go together.
    """
    check_free(Path(out), robot.mjcf_path.name)
    model, prior, alignment, assume = map(optional_path, (model, prior, alignment, assume))
    base = BaseModel.load(model, robot)
    if base.path.name == robot.mjcf_path.name and (base.path.parent / MANIFEST_NAME).exists():
        raise InputError(
            f"{base.path} is already calibrated. Give the model that it was made from."
        )
    assumptions = read_assumptions(assume, robot) if assume else {}
    earlier_logs: Sequence[Recording] = ()
    if prior:
        earlier = StoredFit.load(prior)
        check_same_model(earlier, base)
        earlier_logs = earlier.recordings
        assumptions = assumptions or _stored_assumptions(earlier)
        if not alignment and (prior / ALIGNMENT_NAME).exists():
            alignment = prior / ALIGNMENT_NAME
    poses = Alignment.load(alignment, robot) if alignment else None
    # A later --prior would take a file of this name for the one that was used.
    found = Path(out) / ALIGNMENT_NAME
    if found.exists() and not (alignment and found.samefile(alignment)):
        raise InputError(f"{found} is in the way. Use it with --alignment, or move it.")
    if poses:
        check_alignment(poses, earlier_logs)
    if model or robot != SO101:
        _check_publishable(base)
    return Inputs(base, earlier_logs, poses, assumptions)


def check_same_model(earlier: StoredFit, base: BaseModel) -> None:
    """Refuse to continue or replace a calibration with a fit of another MJCF."""
    folder, name = earlier.folder, earlier.manifest.base_model
    if earlier.base.robot.joint_names != base.robot.joint_names:
        raise InputError(
            f"{folder} is of the robot {earlier.base.robot.name}, with other joints. "
            "Give that robot's description as robot=."
        )
    if name != base.name:
        if name:
            raise InputError(f"{folder} was made from {name}. Give that file as the model.")
        owner = "robot" if earlier.manifest.robot else "package"
        raise InputError(
            f"{folder} was made from the {owner}'s model, not from {base.name}. Give no model."
        )
    if base.path.resolve() != SO101.mjcf_path.resolve() and not _same_links(earlier, base):
        raise InputError(
            f"{folder} was made from another {base.path.name}, whose links differ from those of "
            f"{base.path}. Give that file as the model, or fit all the logs afresh."
        )


def _same_links(earlier: StoredFit, base: BaseModel) -> bool:
    """Compare the two models' links, to within the digits that MJCF keeps."""
    then, now = (
        {field: getattr(each.model, field).copy() for field in _LINK_FIELDS}
        for each in (earlier.base, base)
    )
    now["body_mass"][base.tool_body] += earlier.calibration.values["payload"].item()
    return all(
        then[field].shape == now[field].shape and np.allclose(then[field], now[field], 1e-4, 1e-6)
        for field in _LINK_FIELDS
    )


def _stored_assumptions(earlier: StoredFit) -> Assumptions:
    """Return the priors that a calibration was fitted with."""
    robot, entries = earlier.calibration.robot, earlier.manifest.assumptions
    try:
        return dict(parse_assumption(robot, key, entry) for key, entry in entries.items())
    except InputError as error:
        raise InputError(
            f"{earlier.folder / MANIFEST_NAME} does not say what was assumed ({error}). "
            "Give --assume."
        ) from error


def _check_publishable(base: BaseModel) -> None:
    """Write the drop-in with usual values, which shows whatever would fail after the fit."""
    servos = Space(servo_priors(base.robot).values()).medians
    usual = Space(drop_in_priors(servos, base.robot)).medians
    drop_in = Calibration(np.ones(base.model.njnt), usual, base.robot)
    check_writable(build_spec(base, drop_in, base.model.jnt_range), base.path)
