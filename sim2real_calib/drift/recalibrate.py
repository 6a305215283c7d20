"""The calibration node's jobs: check an arm, fit it again, and offer the result to its history."""

import json
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path

from sim2real_calib.calibrate import calibrate, check_same_model
from sim2real_calib.drift.check import Check, DriftFinding, FindingKind, check_arm
from sim2real_calib.drift.evidence import Baseline
from sim2real_calib.drift.history import History
from sim2real_calib.errors import CalibError, InputError
from sim2real_calib.estimation.optimiser import Progress
from sim2real_calib.files import replacing
from sim2real_calib.fit.alignment import Alignment
from sim2real_calib.fit.pipeline import fit_recordings
from sim2real_calib.logs.read import read_log
from sim2real_calib.logs.recording import Recording
from sim2real_calib.manifest import load_servo_manifest
from sim2real_calib.model.base import BaseModel
from sim2real_calib.model.calibration import Calibration
from sim2real_calib.model.priors import Assumptions
from sim2real_calib.results.arm_fit import write_folder
from sim2real_calib.results.folder import ALIGNMENT_NAME
from sim2real_calib.results.history import CURRENT_NAME

CHECK_NAME = "check.json"

_PAYLOAD_SIGMA_KG = 0.005
"""How well a check knows a new payload. Tuned by judgement."""
_KEPT_UNLESS: dict[str, set[FindingKind]] = {
    "offset": {"horn"},
    "stiffness": {"voltage", "gains"},
    "torque_limit": {"voltage", "settings"},
    "friction": {"friction"},
    **{name: set() for name in ("damping", "armature", "backlash")},
}
"""A refit takes these parameters as priors, unless a change of one of these kinds was found."""

_baseline = lru_cache(maxsize=1)(Baseline.load)


def check_model(folder: Path, model: Path | None) -> None:
    """Refuse to replace a calibration with one of another MJCF."""
    check_same_model(folder, BaseModel.load(model))


def fit_bag(
    bag: Path,
    out: Path,
    model: Path | None,
    prior: Path | None,
    history: History | None,
    progress: Progress,
) -> str:
    """Calibrate, offer the result to the history if there is one, and return the summary."""
    present = history.current if history else None
    logs = [read_log(bag)] if present else []
    alignment, notes = None, []
    if present and (present / ALIGNMENT_NAME).exists():
        check = check_arm(_baseline(present), logs, progress=progress)
        alignment = _valid_alignment(present, check.findings)
        if not alignment:
            notes.append("A joint's zero has moved, so the known poses were dropped. Run `align`.")
    fit = calibrate([bag], out, model=model, prior=prior, alignment=alignment, progress=progress)
    if history:
        progress("Offering it to the history")
        notes.append(str(history.offer(out, logs)))
    return "\n".join([fit.summary(), *notes])


def check_bag(folder: Path, bag: Path, out: Path, progress: Progress) -> Check:
    """Check a probe against a calibration, and leave the verdict in ``out``."""
    check = check_arm(_baseline(folder), [read_log(bag)], progress=progress)
    document = {"verdict": check.verdict.name.lower(), "summary": check.summary()}
    with replacing(out / CHECK_NAME) as file:
        json.dump(document, file, indent=1)
    return check


def check_motion(folder: Path, log: Recording, _: Progress) -> Check:
    try:
        return check_arm(_baseline(folder), [log])
    except InputError as error:  # An arm in ordinary use may be limp, or led by hand.
        return Check(notes=[str(error)])


def refit(
    history: History,
    logs: Sequence[Recording],
    findings: Sequence[DriftFinding],
    model: Path | None,
    progress: Progress,
) -> str:
    """Fit all logs but the last, and offer the result to the history, which judges it on that."""
    present = history.find(CURRENT_NAME)
    check_model(present, model)
    calibration, alignment = Calibration.load(present), _valid_alignment(present, findings)
    result = fit_recordings(
        logs[:-1],
        logs[-1:],
        base=BaseModel.load(model),
        alignment=Alignment.load(alignment, calibration.robot) if alignment else None,
        assumptions=_priors_of_unchanged(present, findings, aligned=bool(alignment)),
        progress=progress,
        threads=1,  # The arm's driver needs the rest of the machine.
    )
    if (result.calibration.signs != calibration.signs).any():
        raise CalibError("this motion does not show the joints' signs. Run a full calibration.")
    write_folder(result, folder := history.new_folder())
    return str(history.offer(folder, logs[-1:]))


def _valid_alignment(folder: Path, findings: Sequence[DriftFinding]) -> Path | None:
    moved = any(finding.kind in ("horn", "lerobot_calibration") for finding in findings)
    path = folder / ALIGNMENT_NAME
    return path if path.exists() and not moved else None


def _priors_of_unchanged(
    folder: Path, findings: Sequence[DriftFinding], aligned: bool
) -> Assumptions:
    """Ordinary motion tells less than a plan, so what has not changed keeps what was known."""
    manifest = load_servo_manifest(folder)
    added_kg = sum(finding.amount or 0 for finding in findings if finding.kind == "payload")
    payload_kg = max(manifest.parameters["payload"].value + added_kg, 0)
    assumptions = {("", "payload"): (payload_kg, _PAYLOAD_SIGMA_KG)}
    for joint in manifest.robot_in(folder).joints:
        kinds = {finding.kind for finding in findings if finding.joint in (joint.name, None)}
        for name, causes in _KEPT_UNLESS.items():
            entry = manifest.joints[joint.name].parameters[name]
            if not (kinds & causes or (name == "offset" and aligned)):
                unseen = name == "offset" and not joint.gravity_loaded
                sigma = 0.0 if unseen else (entry.high - entry.low) / 4  # Of a 95% interval.
                assumptions[joint.name, name] = (entry.value, sigma)
    return assumptions
