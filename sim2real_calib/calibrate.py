"""From logs to a calibration folder."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from sim2real_calib.arm.robot import Robot
from sim2real_calib.arm.so101 import SO101
from sim2real_calib.errors import InputError
from sim2real_calib.estimation.optimiser import Progress
from sim2real_calib.estimation.parameters import Space
from sim2real_calib.files import PathLike, optional_path, path_list
from sim2real_calib.fit.alignment import Alignment
from sim2real_calib.fit.pipeline import fit_recordings, with_residual
from sim2real_calib.fit.prior import check_alignment
from sim2real_calib.logs.options import INFER, ReadOptions
from sim2real_calib.logs.read import read_log
from sim2real_calib.logs.recording import Recording
from sim2real_calib.model.base import BaseModel, check_writable
from sim2real_calib.model.calibration import MANIFEST_NAME, Calibration, read_manifest
from sim2real_calib.model.drop_in import build_spec
from sim2real_calib.model.priors import (
    Assumptions,
    drop_in_priors,
    parse_assumption,
    read_assumptions,
    servo_priors,
)
from sim2real_calib.results.arm_fit import write_folder
from sim2real_calib.results.folder import ALIGNMENT_NAME, check_free, load_motion

# Reads and checks all that a fit is given, other than its new logs.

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

    @classmethod
    def load(
        cls,
        out: Path,
        model: Path | None,
        prior: Path | None,
        alignment: Path | None,
        assume: Path | None,
        robot: Robot,
    ) -> Self:
        base = BaseModel.load(model, robot)
        if model and model.name == robot.mjcf_path.name and (model.parent / MANIFEST_NAME).exists():
            raise InputError(
                f"{model} is already calibrated. Give the model that it was made from."
            )
        assumptions = read_assumptions(assume, robot) if assume else {}
        earlier_logs = []
        if prior:
            check_same_model(prior, base)
            earlier_logs = load_motion(prior)
            assumptions = assumptions or stored_assumptions(prior, robot)
            if not alignment and (prior / ALIGNMENT_NAME).exists():
                alignment = prior / ALIGNMENT_NAME
        poses = Alignment.load(alignment) if alignment else None
        # A later --prior would take a file of this name for the one that was used.
        found = out / ALIGNMENT_NAME
        if found.exists() and not (alignment and found.samefile(alignment)):
            raise InputError(f"{found} is in the way. Use it with --alignment, or move it.")
        if poses:
            check_alignment(poses, earlier_logs)
        return cls(base, earlier_logs, poses, assumptions)


def check_same_model(folder: Path, base: BaseModel) -> None:
    """Refuse to continue or replace a calibration with a fit of another MJCF."""
    calibration, name = Calibration.load(folder), read_manifest(folder).get("base_model")
    if name != base.name:
        if name:
            raise InputError(f"{folder} was made from {name}. Give that file as the model.")
        raise InputError(
            f"{folder} was made from the package's model, not from {base.name}. Give no model."
        )
    if name and not _same_links(
        BaseModel.load(folder / base.robot.mjcf_path.name, base.robot), calibration, base
    ):
        raise InputError(
            f"{folder} was made from another {name}, whose links differ from those of {base.path}. "
            "Give that file as the model, or fit all the logs afresh."
        )


def _same_links(calibrated: BaseModel, calibration: Calibration, base: BaseModel) -> bool:
    """Compare what a calibration leaves as it was, to within the digits that MJCF keeps."""
    then, now = (
        {field: getattr(each.model, field).copy() for field in _LINK_FIELDS}
        for each in (calibrated, base)
    )
    now["body_mass"][base.tool_body] += calibration.values["payload"].item()
    return all(
        then[field].shape == now[field].shape and np.allclose(then[field], now[field], 1e-4, 1e-6)
        for field in _LINK_FIELDS
    )


def calibrate(
    logs: PathLike | Iterable[PathLike],
    out: PathLike,
    *,
    validate: PathLike | Iterable[PathLike] = (),
    model: PathLike | None = None,
    prior: PathLike | None = None,
    alignment: PathLike | None = None,
    assume: PathLike | None = None,
    robot: Robot = SO101,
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
    robot: Robot = SO101,
) -> Inputs:
    """Make every refusal of ``calibrate`` that needs no new log, and return what was read.

    It leaves nothing behind and is quick, so call it before the arm moves.

    Raises:
        InputError: A file cannot be used, or the files do not go together.
    """
    check_free(Path(out), robot.mjcf_path.name)
    model, prior, alignment, assume = map(optional_path, (model, prior, alignment, assume))
    inputs = Inputs.load(Path(out), model, prior, alignment, assume, robot)
    if model:
        _check_publishable(inputs.base)
    return inputs


def _check_publishable(base: BaseModel) -> None:
    """Write the drop-in with usual values, which shows whatever would fail after the fit."""
    usual = Space(
        drop_in_priors(Space(servo_priors(base.robot).values()).medians, base.robot)
    ).medians
    drop_in = Calibration(np.ones(base.model.njnt), usual, base.robot)
    check_writable(build_spec(base, drop_in, base.model.jnt_range), base.path)


def stored_assumptions(folder: Path, robot: Robot = SO101) -> Assumptions:
    """Return the priors that a calibration was fitted with."""
    manifest = read_manifest(folder)
    try:
        entries = manifest.get("assumptions") or dict(_from_results(manifest))
        return dict(parse_assumption(robot, key, entry) for key, entry in entries.items())
    except (InputError, AttributeError, KeyError, TypeError) as error:
        raise InputError(
            f"{folder / MANIFEST_NAME} does not say what was assumed ({error}). Give --assume."
        ) from error


def _from_results(manifest: Mapping[str, Any]) -> Iterator[tuple[str, dict[str, float]]]:
    """Stand in for priors of which only the names were stored, with what was fitted under them.

    The sigma is twice the result's, since the motion behind it is about to be counted again.
    """
    for key in manifest.get("assumed", ()):
        joint, _, name = key.rpartition(".")
        if name in manifest["parameters"]:
            results = {name: manifest["parameters"][name]}
        else:
            joints = [joint] if joint else manifest["joints"]
            results = {f"{j}.{name}": manifest["joints"][j]["parameters"][name] for j in joints}
        for own_key, result in results.items():
            yield own_key, {"value": result["value"], "sigma": (result["high"] - result["low"]) / 2}
