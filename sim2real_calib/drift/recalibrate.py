"""Keeps a calibration true for the calibration node: watches an arm, checks it, and refits it."""

import json
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import numpy as np

from sim2real_calib.arm.so101 import JOINTS
from sim2real_calib.calibrate import calibrate, check_same_model
from sim2real_calib.drift.check import DriftCheck, DriftFinding, FindingKind, Verdict, check_drift
from sim2real_calib.drift.evidence import Baseline
from sim2real_calib.drift.history import History
from sim2real_calib.errors import CalibError, InputError
from sim2real_calib.estimation.optimiser import Progress
from sim2real_calib.files import replacing
from sim2real_calib.fit.alignment import Alignment
from sim2real_calib.fit.pipeline import fit_recordings
from sim2real_calib.logs.conventions import choose_arm
from sim2real_calib.logs.read import read_log
from sim2real_calib.logs.recording import Channel, Recording, Registers, to_channels
from sim2real_calib.logs.rosbag.foreign import JointMessage
from sim2real_calib.logs.rosbag.topics import NS_PER_S
from sim2real_calib.model.base import BaseModel
from sim2real_calib.model.priors import Assumptions
from sim2real_calib.results.arm_fit import write_folder
from sim2real_calib.results.folder import ALIGNMENT_NAME
from sim2real_calib.results.history import CURRENT_NAME

CHECK_NAME = "check.json"
_KEPT_UNLESS: dict[str, set[FindingKind]] = {
    "offset": {"horn"},
    "stiffness": {"voltage", "gains"},
    "torque_limit": {"voltage", "settings"},
    "friction": {"friction"},
    **{name: set() for name in ("damping", "armature", "backlash")},
}
"""A refit takes these parameters as priors, unless a change of one of these kinds was found."""


@dataclass(frozen=True)
class WatchConfig:
    """How an arm in use is watched and refitted. Tuned by judgement."""

    log_range_s: tuple[float, float] = (10, 300)  # The motion that one check may be given.
    lasting_checks: int = 3  # A change counts once this many logs in a row have shown it.
    most_refitted_logs: int = 12
    most_samples: int = 100_000  # Of each topic, which bounds the memory if one falls silent.
    clock_reset_ns: int = NS_PER_S  # A stamp this far in the past means the clock was set back.
    payload_sigma_kg: float = 0.005  # How well a check knows a new payload.


WATCH = WatchConfig()

_baseline = lru_cache(maxsize=1)(Baseline.load)
_joint_names = lru_cache(maxsize=8)(choose_arm)


class Watch:
    """Cuts an arm's messages into logs to check, and reports only a change that lasts."""

    def __init__(self, log_s: float) -> None:
        least_s, most_s = WATCH.log_range_s
        if not least_s <= log_s <= most_s:
            raise InputError(f"a check needs from {least_s} to {most_s} s of motion, not {log_s:g}")
        self.registers: Registers = {}  # The servos' settings, if a bridge has published them.
        self.supplies_v = deque[float](maxlen=WATCH.most_samples)  # Those of the present log.
        self._log_ns = round(log_s * NS_PER_S)
        self._samples = {
            kind: deque[tuple[int, Mapping[str, float]]](maxlen=WATCH.most_samples)
            for kind in ("cmd", "pos")
        }
        self._count = 0
        self.forget()

    def forget(self) -> None:
        """Drop the checks so far, as another calibration is now current."""
        self.latest: DriftCheck | None = None
        self._streak, self._next_refit = 0, WATCH.lasting_checks + 1
        self._lasting: Sequence[DriftFinding] = ()
        self._logs = deque[Recording](maxlen=WATCH.most_refitted_logs)

    def add(self, kind: str, message: JointMessage, arrival_ns: int) -> None:
        """Take a ``cmd`` or a ``pos``. An array without names is in the order of the servos."""
        names = message.names or JOINTS
        by_name = dict(zip(names, message.positions, strict=False))
        joints = {j: by_name.get(name, np.nan) for j, name in _joint_names(names, None).items()}
        stamp_ns, samples = message.stamp_ns or arrival_ns, self._samples[kind]
        if samples and stamp_ns < samples[-1][0] - WATCH.clock_reset_ns:
            samples.clear()
        samples.append((stamp_ns, joints))

    def take(self) -> Recording | None:
        """Return the motion since the last log, once there is enough of it."""
        commands, readings = self._samples.values()
        if not (commands and readings) or readings[-1][0] - readings[0][0] < self._log_ns:
            return None
        channels: dict[str, Channel] = {}
        for kind, samples in self._samples.items():
            time_s = np.array([stamp_ns - readings[0][0] for stamp_ns, _ in samples]) / NS_PER_S
            table = np.array([[each.get(joint, np.nan) for joint in JOINTS] for _, each in samples])
            channels |= to_channels(time_s, [f"{joint}_{kind}" for joint in JOINTS], table.T)
        self._count += 1
        supply_v = float(np.median(self.supplies_v)) if self.supplies_v else None
        held = commands[-1]
        for stream in (commands, readings, self.supplies_v):
            stream.clear()
        commands.append(held)
        return Recording(f"watched motion {self._count}", channels, (), self.registers, supply_v)

    def score(self, log: Recording, check: DriftCheck) -> Sequence[Recording]:
        """Count a log's check, and return the logs to refit from when that is due."""
        self.latest = check
        if check.verdict is Verdict.CANNOT_TELL:
            return ()
        before = {(finding.kind, finding.joint) for finding in self._lasting}
        if not (again := [each for each in check.findings if (each.kind, each.joint) in before]):
            # The change may have come partway through this log, so it is never fitted.
            self._streak, self._lasting = int(bool(check.findings)), check.findings
            self._next_refit = WATCH.lasting_checks + 1
            self._logs.clear()
            return ()
        self._streak, self._lasting = self._streak + 1, again
        self._logs.append(log)
        if due := self._streak >= self._next_refit:
            self._next_refit *= 2  # If this refit is no better, wait for twice as much motion.
        new_zeros = any(finding.kind == "lerobot_calibration" for finding in check.findings)
        logs = [each for each in self._logs if each.registers == log.registers]
        return logs if due and len(logs) > 1 and not new_zeros else ()

    @property
    def drift(self) -> Sequence[DriftFinding]:
        return self._lasting if self._streak >= WATCH.lasting_checks else ()

    @property
    def status(self) -> str:
        if self.drift:
            return " ".join(["The arm has changed.", *(finding.text for finding in self.drift)])
        if self._streak:
            return "The motion differs from the model. Waiting to see whether that lasts."
        if self.latest and self.latest.verdict is Verdict.UNCHANGED:
            return self.latest.headline
        notes = self.latest.notes if self.latest else ()
        return " ".join(["Waiting for motion that can tell.", *notes])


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
        check = check_drift(_baseline(present), logs, progress=progress)
        alignment = _valid_alignment(present, check.findings)
        if not alignment:
            notes.append("A joint's zero has moved, so the known poses were dropped. Run `align`.")
    fit = calibrate([bag], out, model=model, prior=prior, alignment=alignment, progress=progress)
    if history:
        progress("Offering it to the history")
        notes.append(str(history.offer(out, logs)))
    return "\n".join([fit.summary(), *notes])


def check_bag(folder: Path, bag: Path, out: Path, progress: Progress) -> DriftCheck:
    """Check a probe against a calibration, and leave the verdict in ``out``."""
    check = check_drift(_baseline(folder), [read_log(bag)], progress=progress)
    document = {"verdict": check.verdict.name.lower(), "summary": check.summary()}
    with replacing(out / CHECK_NAME) as file:
        json.dump(document, file, indent=1)
    return check


def check_motion(folder: Path, log: Recording, _: Progress) -> DriftCheck:
    try:
        return check_drift(_baseline(folder), [log])
    except InputError as error:  # An arm in ordinary use may be limp, or led by hand.
        return DriftCheck(notes=[str(error)])


def refit(
    history: History,
    logs: Sequence[Recording],
    findings: Sequence[DriftFinding],
    model: Path | None,
    progress: Progress,
) -> str:
    """Fit all logs but the last, and offer the result to the history, which judges it on that."""
    present, base = _baseline(history.find(CURRENT_NAME)), BaseModel.load(model)
    check_same_model(present, base)
    alignment = _valid_alignment(present.folder, findings)
    result = fit_recordings(
        logs[:-1],
        logs[-1:],
        base=base,
        alignment=Alignment.load(alignment, present.base.robot) if alignment else None,
        assumptions=_priors_of_unchanged(present, findings, aligned=bool(alignment)),
        progress=progress,
        threads=1,  # The arm's driver needs the rest of the machine.
    )
    if (result.calibration.signs != present.calibration.signs).any():
        raise CalibError("this motion does not show the joints' signs. Run a full calibration.")
    write_folder(result, folder := history.new_folder())
    return str(history.offer(folder, logs[-1:]))


def _valid_alignment(folder: Path, findings: Sequence[DriftFinding]) -> Path | None:
    moved = any(finding.kind in ("horn", "lerobot_calibration") for finding in findings)
    path = folder / ALIGNMENT_NAME
    return path if path.exists() and not moved else None


def _priors_of_unchanged(
    baseline: Baseline, findings: Sequence[DriftFinding], aligned: bool
) -> Assumptions:
    """Ordinary motion tells less than a plan, so what has not changed keeps what was known."""
    manifest = baseline.manifest
    added_kg = sum(finding.amount or 0 for finding in findings if finding.kind == "payload")
    payload_kg = max(manifest.parameters["payload"].value + added_kg, 0)
    assumptions = {("", "payload"): (payload_kg, WATCH.payload_sigma_kg)}
    for joint in baseline.base.robot.joints:
        kinds = {finding.kind for finding in findings if finding.joint in (joint.name, None)}
        for name, causes in _KEPT_UNLESS.items():
            entry = manifest.joints[joint.name].parameters[name]
            if not (kinds & causes or (name == "offset" and aligned)):
                unseen = name == "offset" and not joint.gravity_loaded
                sigma = 0.0 if unseen else (entry.high - entry.low) / 4  # Of a 95% interval.
                assumptions[joint.name, name] = (entry.value, sigma)
    return assumptions
