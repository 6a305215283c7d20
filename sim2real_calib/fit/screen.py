"""Refuses logs from which nothing can be learnt, and clears the others of what would mislead."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise, product

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from sim2real_calib.arm.so101 import JOINTS, RAD_PER_TICK
from sim2real_calib.arrays import Bools, Floats
from sim2real_calib.errors import InputError
from sim2real_calib.fit.frame import other_ranges
from sim2real_calib.fit.teleoperation import set_aside
from sim2real_calib.logs.motion import Motion, arm_motion
from sim2real_calib.logs.recording import Recording

_SHARED_REGISTERS = (
    *("Homing_Offset", "Min_Position_Limit", "Max_Position_Limit"),
    *("P_Coefficient", "D_Coefficient"),
)
_MOVED_RAD = 12 * RAD_PER_TICK
_COPY_SHARE = 0.9
_DRIVEN_RAD = 0.35
_FOLLOWING = 0.5
_LAGS_S = (0.0, 0.1, 0.2, 0.4)
_MOST_ASTRAY = 2
_GLITCH_RAD = 0.15
_FASTEST_RAD_S = 8.0
_SEAM_RAD = 5.5


def screen(recordings: Sequence[Recording], fitted: int) -> tuple[list[Recording], list[Motion]]:
    """Return the logs, with notes on what was cleared, and their motion.

    Those from index ``fitted`` on are only for scoring.
    """
    _check_settings(recordings)
    cleared = [_clear(recording) for recording in recordings]
    motions = [motion for _, motion in cleared]
    if len(recordings) > 1:
        _check_overlap(recordings, motions)
    if not any((_moves(m) & (np.ptp(m.commands, axis=0) > 0)).any() for m in motions[:fitted]):
        raise InputError("nothing can be fitted: no joint is commanded to move and does")
    return [recording for recording, _ in cleared], motions


def _clear(recording: Recording) -> tuple[Recording, Motion]:
    motion, notes = arm_motion(recording), list(recording.notes)
    if len(own := recording.channels.keys() & {"gripper_cmd", "gripper_pos"}) == 1:
        notes.append(f"The gripper is not fitted, because the log has only {own.pop()}.")
    if (glitches := _glitches(motion)).any():
        motion = replace(motion, readings=np.where(glitches, np.nan, motion.readings))
        notes.append(f"Readings that no servo could have reached were dropped: {glitches.sum()}.")
    readings, moves = motion.readings_at(motion.time_s), _moves(motion)
    if moves.any() and _copies(motion.commands_at(motion.time_s)[:, moves], readings[:, moves]):
        raise InputError(
            f"{recording.name} cannot be fitted: its commands are copies of its positions, so "
            "it does not show how the arm answers a command"
        )

    # Past the seam, a goal means another angle to the servo than the same reading does.
    leaps = np.abs(np.diff(readings, axis=0)) > _SEAM_RAD
    if (wraps := leaps[np.diff(motion.time_s) < max(_LAGS_S)].any(axis=0)).any():
        names = ", ".join(np.array(JOINTS)[wraps])
        notes.append(f"Not fitted, because it crosses the encoder's seam at 4095/0: {names}.")
        unwrapped = replace(motion, readings=np.where(wraps, np.unwrap(readings, axis=0), readings))
        motion = _carry(motion, wraps, unwrapped)

    driven = (np.ptp(motion.commands, axis=0) > _DRIVEN_RAD) & ~np.isnan(motion.readings).all(0)
    astray = driven & ~(moves & (_correlations(motion, readings) > _FOLLOWING))
    names = ", ".join(np.array(JOINTS)[astray])
    if astray.sum() > _MOST_ASTRAY:
        raise InputError(
            f"{recording.name} cannot be fitted: {names} do not follow their commands. Was the "
            "torque on? Commands and positions must share their names, signs and units."
        )
    if astray.any():
        notes.append(f"Not fitted, because the position does not follow the command: {names}.")
        motion = _carry(motion, astray, motion)
    return set_aside(replace(recording, notes=tuple(notes)), motion), motion


def _carry(motion: Motion, joints: Bools, measured: Motion) -> Motion:
    """Fit nothing of these joints, but move them as measured for the sake of the others' loads."""
    commands = np.where(joints, measured.readings_at(motion.command_time_s), motion.commands)
    return replace(motion, commands=commands, readings=np.where(joints, np.nan, motion.readings))


def _moves(motion: Motion) -> Bools:
    spans_rad = np.fmax.reduce(motion.readings) - np.fmin.reduce(motion.readings)
    return np.asarray(spans_rad > _MOVED_RAD)


def _glitches(motion: Motion) -> Bools:
    """Find up to three readings in a row that leap away from their neighbours and back."""
    padded = np.pad(motion.readings_at(motion.time_s), ((3, 3), (0, 0)), mode="reflect")
    # Joint by joint, and copied, so that hours of readings are never held seven times over.
    medians = np.column_stack(
        [np.partition(sliding_window_view(column, 7), 3)[:, 3].copy() for column in padded.T]
    )
    reach_rad = _GLITCH_RAD + 2 * _FASTEST_RAD_S * np.gradient(motion.time_s)
    return np.asarray(np.abs(motion.readings - medians) > reach_rad[:, None])


def _copies(commands: Floats, readings: Floats) -> bool:
    """Tell whether commands equal the readings of the same row, or of one next to it."""
    changed = np.diff(readings, axis=0, prepend=readings[:1]) != 0
    return any(
        np.mean(np.abs(np.roll(commands, shift, axis=0) - readings)[changed] < RAD_PER_TICK / 4)
        > _COPY_SHARE
        for shift in (-1, 0, 1)
    )


def _correlations(motion: Motion, readings: Floats) -> Floats:
    """Return how well each joint follows its command, at the lag that suits it best."""

    def standard(values: Floats) -> Floats:
        return np.asarray((values - values.mean(axis=0)) / (values.std(axis=0) + 1e-12))

    followed = standard(readings)
    lagged = (standard(motion.commands_at(motion.time_s - lag_s)) for lag_s in _LAGS_S)
    return np.asarray(np.max([np.mean(followed * each, axis=0) for each in lagged], axis=0))


def _check_settings(recordings: Sequence[Recording]) -> None:
    for one, other in pairwise(each for each in recordings if each.half_ranges_rad):
        if joints := other_ranges(one.half_ranges_rad, other):
            raise InputError(
                f"{one.name} and {other.name} cannot share a model: {joints[0]} has another range, "
                "so they were taken under different LeRobot calibrations."
            )
    described = [recording for recording in recordings if recording.registers]
    for other, joint, name in product(described[1:], JOINTS, _SHARED_REGISTERS):
        if other.registers[joint][name] != described[0].registers[joint][name]:
            raise InputError(
                f"{described[0].name} and {other.name} cannot share a model: {joint} had another "
                f"{name}. Fit only logs taken with the same settings and LeRobot calibration."
            )


def _check_overlap(recordings: Sequence[Recording], motions: Sequence[Motion]) -> None:
    """Refuse motion that is given twice, which could be both fitted and scored."""
    owners: dict[int, str] = {}
    for recording, motion in zip(recordings, motions, strict=True):
        # Twenty changing readings in a row, with their stamps, do not recur by chance. Made-up
        # stamps depend on which episodes were chosen.
        stamps_s = 0 * motion.time_s if recording.nominal_fps else motion.time_s
        rows = np.column_stack([stamps_s, np.nan_to_num(motion.readings)])
        steps = np.abs(np.diff(rows[:, 1:], axis=0)).sum(axis=1)
        starts = np.flatnonzero((steps > 0) & (np.round(rows[:-1, 1:].sum(axis=1) * 1e4) % 8 == 0))
        keys = {hash(rows[row : row + 20].tobytes()) for row in starts[starts + 20 < len(rows)]}
        # Two runs of a simulated arm can share their way out of the rest pose.
        allowed = max(min(len(keys), len(owners)) / (10 if recording.nominal_fps else 2), 2)
        if len(shared := keys & owners.keys()) > allowed:
            raise InputError(
                f"{recording.name} repeats the readings of {owners[shared.pop()]}. "
                "Give each recording once."
            )
        owners |= dict.fromkeys(keys, recording.name)
