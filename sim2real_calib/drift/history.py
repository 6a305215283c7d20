"""Keeps an arm's best calibration current, by comparing models on motion that neither has seen."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from sim2real_calib.arm.sts3215 import RAD_PER_TICK
from sim2real_calib.arrays import Floats
from sim2real_calib.drift.evidence import Baseline
from sim2real_calib.errors import InputError
from sim2real_calib.files import PathLike
from sim2real_calib.fit.problem import contacts_in
from sim2real_calib.fit.score import replay_fitted
from sim2real_calib.logs.recording import Motion, Recording, arm_motion, digest
from sim2real_calib.logs.screening import screen
from sim2real_calib.logs.windows import Span, Window, cut, duration_s, most_informative
from sim2real_calib.manifest import MANIFEST_NAME
from sim2real_calib.results.folder import StoredFit, check_free
from sim2real_calib.results.history import CURRENT_NAME, Event, HistoryFolder


@dataclass(frozen=True)
class PromotionConfig:
    """When a new calibration replaces the present one. Tuned by judgement."""

    most_compared_s: float = 200.0
    # Its full model's error must be under this share of the present one's,
    full_ratio: float = 0.95
    drop_in_ratio: float = 1.1  # and its drop-in's under this.
    run_rows: int = 30  # So many rows, in which the readings change
    run_changes: int = 5  # so many times, do not recur by chance, even on the same commands.


PROMOTION = PromotionConfig()


@dataclass(frozen=True)
class ModelComparison:
    """RMS errors over all joints, each of the present calibration and then of the new one."""

    duration_s: float
    full_deg: Floats
    drop_in_deg: Floats

    @property
    def new_is_better(self) -> bool:
        """The full model decides, since the drop-in's own error can hide a small change."""
        better = self.full_deg[1] < PROMOTION.full_ratio * self.full_deg[0]
        return bool(better and self.drop_in_deg[1] < PROMOTION.drop_in_ratio * self.drop_in_deg[0])

    def __str__(self) -> str:
        full, drop_in = (
            "{:.2f}° to {:.2f}°".format(*each) for each in (self.full_deg, self.drop_in_deg)
        )
        return (
            f"On {self.duration_s:.0f} s of held-out motion, the RMS error goes from {full} "
            f"(the drop-in's from {drop_in})."
        )


class History(HistoryFolder):
    """An arm's calibrations, which a new one joins and may take over."""

    def check_can_take(self, folder: Path) -> None:
        """Refuse now what ``offer`` would refuse after a run. The folder need not exist yet."""
        self._check_place(folder.resolve())
        self._check_current_is_known(folder.resolve())

    def offer(self, folder: PathLike, held_out: Sequence[Recording]) -> Event:
        """Add a calibration, and make it current if it is the first or beats the present one.

        A folder from elsewhere is copied. ``held_out`` is as for ``compare_models``.
        """
        offered = Baseline.load(Path(folder))
        folder = offered.folder
        self._check_place(folder)
        with self._locked():
            self._check_current_is_known(folder)
            present = self.current
            if present and not held_out:
                raise InputError(
                    f"{folder} holds no bag to judge it on. With --on, give the bag that it was "
                    "fitted to, whose held-out part is used, or any log that it was not fitted to."
                )
            result = compare_models(StoredFit.load(present), offered, held_out) if present else None
            if folder.parent != self.root.resolve():
                folder = self._copy_in(folder)
            if result and not result.new_is_better:
                return self._record("refused", folder, str(result))
            return self._record("promoted", folder, str(result or ""))

    def roll_back(self, name: str | None = None) -> Event:
        """Make this calibration current, or else the one that the present one replaced."""
        self.find(name or CURRENT_NAME)  # Refuse before the lock creates any file.
        with self._locked():
            folder = self.find(name or self._previous_name())
            Baseline.load(folder)  # A damaged one must not become current.
            return self._record("restored", folder, "")

    def _check_place(self, folder: Path) -> None:
        if (self.root / MANIFEST_NAME).exists():
            raise InputError(
                f"{self.root} is a calibration, and a history is a folder of those. "
                f"Begin one with `sim2real-calib history NEW_FOLDER --add {self.root}`."
            )
        check_free(self.root)
        if self.root.resolve().is_relative_to(folder):
            raise InputError(f"the history {self.root} cannot lie within the calibration {folder}")

    def _check_current_is_known(self, folder: Path) -> None:
        if any(each.resolve() != folder for each in self.folders()):
            self.find(CURRENT_NAME)  # Without one, a new calibration would go in unjudged.


def compare_models(
    present: StoredFit, new: StoredFit, logs: Sequence[Recording]
) -> ModelComparison:
    """Score on the held-out segments of logs that have any, and on all of the other logs.

    Raises:
        InputError: Either calibration was fitted to any of that motion.
    """
    if new.base.robot.joint_names != present.base.robot.joint_names:
        raise InputError(f"{new.folder} and {present.folder} are of robots with other joints")
    logs = [replace(log, robot=new.base.robot) for log in logs]
    for fit in new, present:
        _refuse_fitted(fit, logs)
    windows = most_informative(_held_out(new, logs), PROMOTION.most_compared_s)
    errors_rad, free = zip(*(_errors(each, windows) for each in (present, new)), strict=True)
    # What only one of the two takes for a contact is that model's error.
    counted = np.any(free, axis=0)
    if not counted.any():
        raise InputError("the models cannot be compared: no held-out motion is free of contact")
    rms_deg = np.degrees(np.sqrt(np.mean(np.array(errors_rad)[:, :, counted] ** 2, axis=-1)))
    return ModelComparison(duration_s(windows), *rms_deg.T)


def _refuse_fitted(fit: StoredFit, logs: Sequence[Recording]) -> None:
    given = {entry.samples_sha256 for entry in fit.manifest.logs}
    stored = set[int]().union(*(_run_hashes(arm_motion(each)) for each in fit.recordings))
    for log in logs:
        spans_s = _held_out_spans_s(log)
        # A fit spares the held-out segments of a bag that it is given, but not those of its prior.
        if spans_s and digest(log) in given:
            continue
        motion = arm_motion(log)
        scored = [motion.between(*span) for span in spans_s] or [motion]
        if sum(len(stored & _run_hashes(part)) for part in scored) > PROMOTION.run_rows:
            raise InputError(
                f"{log.name} repeats the readings that {fit.folder.name} was fitted to, directly "
                "or through --prior. Judge on a log that neither calibration was fitted to."
            )


def _run_hashes(motion: Motion) -> set[int]:
    """Hash each run of rows in which the arm moves. Stamps are left out, as formats change them."""
    angles_rad = np.hstack([motion.commands_at(motion.time_s), np.nan_to_num(motion.readings)])
    half_ticks = np.round(2 * angles_rad / RAD_PER_TICK).astype(np.int32)
    changes = np.cumsum(np.diff(half_ticks[:, motion.commands.shape[1] :], axis=0).any(axis=1))
    rows = PROMOTION.run_rows
    starts = np.flatnonzero(changes[rows:] - changes[:-rows] >= PROMOTION.run_changes) + 1
    return {hash(half_ticks[row : row + rows].tobytes()) for row in starts}


def _held_out_spans_s(log: Recording) -> list[Span]:
    return [(each.start_s, each.end_s) for each in log.segments if each.role == "held_out"]


def _held_out(new: StoredFit, logs: Sequence[Recording]) -> list[Window]:
    planned = [log for log in logs if _held_out_spans_s(log)]
    others = [log for log in logs if not _held_out_spans_s(log)]
    # Beside the new fit's own motion, a log with other servo settings is refused.
    own = new.recordings
    recordings, motions = screen([*own, *others], len(own))
    windows = [window for window in cut(recordings, motions, len(own)) if window.log >= len(own)]
    for log in planned:
        windows += [window for window in cut(*screen([log], 1), 1) if window.held_out]
    return [replace(window, log=index) for index, window in enumerate(windows)]


def _errors(fit: StoredFit, windows: Sequence[Window]) -> tuple[Floats, Floats]:
    """Return the errors by model, reading and joint, and which readings are free of contact."""
    stiffness = fit.calibration.values["stiffness"]
    errors_rad, free = [], []
    for window in windows:
        angles_rad = replay_fitted(fit.base.model, fit.calibration, window.motion)
        contacts = list(contacts_in(window, angles_rad["full"], RAD_PER_TICK, stiffness))
        errors_rad.append([angles_rad[m] - window.motion.readings for m in ("full", "drop_in")])
        free.append(np.isfinite(window.counted(contacts)))
    return np.concatenate(errors_rad, axis=1), np.concatenate(free)
