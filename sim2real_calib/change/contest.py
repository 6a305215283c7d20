"""Replays two calibrations in MuJoCo, on motion that neither was fitted to."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from sim2real_calib.arm.so101 import JOINTS, RAD_PER_TICK
from sim2real_calib.arrays import Floats
from sim2real_calib.errors import InputError
from sim2real_calib.fit.contacts import find_contacts
from sim2real_calib.fit.score import replay_fitted
from sim2real_calib.fit.screen import screen
from sim2real_calib.fit.stored import StoredFit
from sim2real_calib.fit.windows import Span, Window, cut, duration_s, most_informative
from sim2real_calib.logs.digest import digest
from sim2real_calib.logs.motion import Motion, arm_motion
from sim2real_calib.logs.recording import Recording
from sim2real_calib.model.calibration import read_manifest

_MAX_S = 200.0
_BETTER = 0.95
_NO_WORSE = 1.1
_RUN_ROWS, _RUN_CHANGES = 30, 5
"""Such a run of readings does not recur by chance, even if an arm is sent the same commands."""


@dataclass(frozen=True)
class Contest:
    """RMS errors over all joints, each of the present calibration and then of the challenger."""

    duration_s: float
    full_deg: Floats
    drop_in_deg: Floats

    @property
    def won(self) -> bool:
        """The full model decides, since the drop-in's own error can hide a small change."""
        better = self.full_deg[1] < _BETTER * self.full_deg[0]
        return bool(better and self.drop_in_deg[1] < _NO_WORSE * self.drop_in_deg[0])

    def __str__(self) -> str:
        full, drop_in = (
            "{:.2f}° to {:.2f}°".format(*each) for each in (self.full_deg, self.drop_in_deg)
        )
        return (
            f"On {self.duration_s:.0f} s of held-out motion, the RMS error goes from {full} "
            f"(the drop-in's from {drop_in})."
        )


def contest(present: StoredFit, challenger: StoredFit, logs: Sequence[Recording]) -> Contest:
    """Score on the held-out segments of logs that have any, and on all of the other logs.

    Raises:
        InputError: Either calibration was fitted to any of that motion.
    """
    for fit in challenger, present:
        _refuse_fitted(fit, logs)
    windows = most_informative(_held_out(challenger, logs), _MAX_S)
    errors_rad, free = zip(*(_errors(each, windows) for each in (present, challenger)), strict=True)
    # What only one of the two takes for a contact is that model's error.
    counted = np.any(free, axis=0)
    if not counted.any():
        raise InputError("the models cannot be compared: no held-out motion is free of contact")
    rms_deg = np.degrees(np.sqrt(np.mean(np.array(errors_rad)[:, :, counted] ** 2, axis=-1)))
    return Contest(duration_s(windows), *rms_deg.T)


def _refuse_fitted(fit: StoredFit, logs: Sequence[Recording]) -> None:
    given = {entry["samples_sha256"] for entry in read_manifest(fit.folder)["logs"]}
    stored = set[int]().union(*(_runs(arm_motion(each)) for each in fit.recordings))
    for log in logs:
        spans_s = _held_out_spans_s(log)
        # A fit spares the held-out segments of a bag that it is given, but not those of its prior.
        if spans_s and digest(log) in given:
            continue
        motion = arm_motion(log)
        scored = [motion.between(*span) for span in spans_s] or [motion]
        if sum(len(stored & _runs(part)) for part in scored) > _RUN_ROWS:
            raise InputError(
                f"{log.name} repeats the readings that {fit.folder.name} was fitted to, directly "
                "or through --prior. Judge on a log that neither calibration was fitted to."
            )


def _runs(motion: Motion) -> set[int]:
    """Hash each run of rows in which the arm moves. Stamps are left out, as formats change them."""
    angles_rad = np.hstack([motion.commands_at(motion.time_s), np.nan_to_num(motion.readings)])
    half_ticks = np.round(2 * angles_rad / RAD_PER_TICK).astype(np.int32)
    changes = np.cumsum(np.diff(half_ticks[:, len(JOINTS) :], axis=0).any(axis=1))
    starts = np.flatnonzero(changes[_RUN_ROWS:] - changes[:-_RUN_ROWS] >= _RUN_CHANGES) + 1
    return {hash(half_ticks[row : row + _RUN_ROWS].tobytes()) for row in starts}


def _held_out_spans_s(log: Recording) -> list[Span]:
    return [(each.start_s, each.end_s) for each in log.segments if each.role == "held_out"]


def _held_out(challenger: StoredFit, logs: Sequence[Recording]) -> list[Window]:
    planned = [log for log in logs if _held_out_spans_s(log)]
    others = [log for log in logs if not _held_out_spans_s(log)]
    # Beside the challenger's own motion, a log with other servo settings is refused.
    own = challenger.recordings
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
        contacts = list(find_contacts(window, angles_rad["full"], RAD_PER_TICK, stiffness))
        errors_rad.append([angles_rad[m] - window.motion.readings for m in ("full", "drop_in")])
        free.append(np.isfinite(window.counted(contacts)))
    return np.concatenate(errors_rad, axis=1), np.concatenate(free)
