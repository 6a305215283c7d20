"""Reads and checks all that a fit is given, other than its new logs."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from sim2real_calib.errors import InputError
from sim2real_calib.fit.alignment import Alignment
from sim2real_calib.fit.knowledge import check_alignment
from sim2real_calib.fit.stored import ALIGNMENT_NAME, load_motion
from sim2real_calib.logs.recording import Recording
from sim2real_calib.model.assumptions import Assumptions, read_assumptions, stored_assumptions
from sim2real_calib.model.base import BaseModel
from sim2real_calib.model.calibration import MANIFEST_NAME, MJCF_NAME, Calibration, read_manifest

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
    ) -> Self:
        base = BaseModel.load(model)
        if model and model.name == MJCF_NAME and (model.parent / MANIFEST_NAME).exists():
            raise InputError(
                f"{model} is already calibrated. Give the model that it was made from."
            )
        assumptions = read_assumptions(assume) if assume else {}
        earlier_logs = []
        if prior:
            check_same_model(prior, base)
            earlier_logs = load_motion(prior)
            assumptions = assumptions or stored_assumptions(prior)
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
    if name and not _same_links(BaseModel.load(folder / MJCF_NAME), calibration, base):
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
