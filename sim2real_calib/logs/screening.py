"""Refuses logs from which nothing can be learnt, and clears the others of what would mislead."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import pairwise, product

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from sim2real_calib.arm.lerobot_calibration import ArmCalibration
from sim2real_calib.arm.so101 import JOINTS
from sim2real_calib.arm.sts3215 import RAD_PER_TICK
from sim2real_calib.arrays import Bools, Floats
from sim2real_calib.errors import InputError
from sim2real_calib.logs.recording import (
    Motion,
    Recording,
    Registers,
    Segment,
    arm_motion,
    moving_average,
)

# What logs state of the servos' settings, and of the LeRobot calibration among them.

FRAME_REGISTERS = ("Homing_Offset", "Min_Position_Limit", "Max_Position_Limit")
"""Those in which a servo holds its LeRobot calibration."""


def latest_described(logs: Sequence[Recording]) -> Recording:
    """Return the last log that has the servos' settings, or else just the last."""
    return next((log for log in reversed(logs) if log.registers), logs[-1])


def frame_registers(calibration: ArmCalibration) -> dict[str, dict[str, int]]:
    """Return what the servos hold under this LeRobot calibration."""
    return {
        joint: dict(zip(FRAME_REGISTERS, (e.homing_offset, e.range_min, e.range_max), strict=True))
        for joint, e in zip(JOINTS, calibration.joints, strict=True)
    }


def other_frames(then: Registers, now: Registers) -> list[str]:
    """Name the joints whose servos ``now`` hold another LeRobot calibration, if that is known."""
    return [
        joint
        for joint in JOINTS
        if joint in now and any(then[joint][name] != now[joint][name] for name in FRAME_REGISTERS)
    ]


def other_ranges(half_ranges_rad: Mapping[str, float], log: Recording) -> list[str]:
    """Name the joints whose range in the log is not this one, which means another zero too."""
    return [
        joint
        for joint, half_rad in log.half_ranges_rad.items()
        if abs(half_rad - half_ranges_rad.get(joint, half_rad)) > 2 * RAD_PER_TICK
    ]


# Leaves out of a data set what its actions do not explain: objects carried, and goals capped.

_STEADY_S = 0.2
_SETTLING_S = 0.5
_SQUEEZE_RAD = np.radians(4)
_AJAR_RAD = 0.1
_STILL_RAD_S = 0.1
_MOST_HOLDING = 0.7
_FAR_RAD = 0.25
_CAPPED_RAD_S = 1.5
"""A servo that has been ``_FAR_RAD`` from its goal for ``_STEADY_S`` is much faster than this."""
_LEAST_CAPPED_S = 0.3
_LAG_S = 0.1
"""A free servo is about this far behind its goal, so a speed shows the cap that gives it."""


def set_aside(recording: Recording, motion: Motion) -> Recording:
    """Return the data set with segments that avoid those stretches, and with notes on them."""
    if not recording.nominal_fps or recording.segments:
        return recording
    fps, angles_rad = recording.nominal_fps, motion.readings_at(motion.time_s)
    errors_rad = motion.commands_at(motion.time_s) - angles_rad
    speeds_rad_s = np.diff(angles_rad, axis=0, prepend=angles_rad[:1]) * fps
    steady, notes = max(2, round(_STEADY_S * fps)), []

    arm, jaw = recording.robot.is_arm, recording.robot.is_gripper
    jaw_rad = angles_rad[:, jaw]
    stopped = (errors_rad[:, jaw] < -_SQUEEZE_RAD) & (np.abs(speeds_rad_s[:, jaw]) < _STILL_RAD_S)
    holding = _lasting(stopped & (jaw_rad > jaw_rad.min(axis=0) + _AJAR_RAD), steady).any(axis=1)
    if holding.mean() > _MOST_HOLDING:
        notes.append("The gripper holds something most of the time. The payload includes it.")
        holding[:] = False
    elif holding.any():
        notes.append(f"Left out while the gripper holds something: {holding.sum() / fps:.0f} s.")

    capped = np.zeros_like(holding)
    if cap_rad := _cap_rad(errors_rad[:, arm], speeds_rad_s[:, arm], steady, fps):
        capped = (np.abs(errors_rad[:, arm]) > cap_rad).any(axis=1)
        notes.append(
            "The arm is slow when far from its action, as if max_relative_target had capped the "
            f"goals. Left out where it is over {np.degrees(cap_rad):.0f}° away: "
            f"{capped.sum() / fps:.0f} s."
        )
    segments = _avoiding(holding | capped, motion.time_s, fps) if (holding | capped).any() else ()
    return replace(recording, segments=segments, notes=(*recording.notes, *notes))


def _cap_rad(errors_rad: Floats, speeds_rad_s: Floats, steady: int, fps: float) -> float | None:
    far = _lasting(errors_rad > _FAR_RAD, steady) | _lasting(errors_rad < -_FAR_RAD, steady)
    closing_rad_s = speeds_rad_s[far] * np.sign(errors_rad[far])
    closing_rad_s = closing_rad_s[closing_rad_s > _STILL_RAD_S]  # The rest is blocked.
    if len(closing_rad_s) < _LEAST_CAPPED_S * fps:
        return None
    top_rad_s = float(np.quantile(closing_rad_s, 0.9))
    return max(top_rad_s * _LAG_S, _SQUEEZE_RAD) if top_rad_s < _CAPPED_RAD_S else None


def _lasting(flags: Bools, width: int) -> Bools:
    """Keep the flags that have been up for ``width`` rows."""
    lasting = flags.copy()
    for shift in range(1, width):
        lasting &= np.roll(flags, shift, axis=0)
    return lasting


def _avoiding(bad: Bools, time_s: Floats, fps: float) -> tuple[Segment, ...]:
    near = moving_average(bad[:, None].astype(float), round(2 * _SETTLING_S * fps))[:, 0] > 0
    edges = np.flatnonzero(np.diff(~near, prepend=False, append=False)).reshape(-1, 2)
    clear = (Segment("free", time_s[first], time_s[last - 1], "fit") for first, last in edges)
    return tuple(clear) or (Segment("not free", time_s[0], time_s[-1], "transit"),)


_SHARED_REGISTERS = (*FRAME_REGISTERS, "P_Coefficient", "D_Coefficient")
_MOVED_RAD = 12 * RAD_PER_TICK
_COPY_SHARE = 0.9
_COPY_SAMPLES = 100_000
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
    robot = recording.robot
    jaw_channels = {
        f"{name}_{kind}" for name in robot.names_of(robot.is_gripper) for kind in ("cmd", "pos")
    }
    if len(own := recording.channels.keys() & jaw_channels) == 1:
        notes.append(f"The gripper is not fitted, because the log has only {own.pop()}.")
    readings = motion.readings_at(motion.time_s)
    if (glitches := _glitches(motion, readings)).any():
        motion = replace(motion, readings=np.where(glitches, np.nan, motion.readings))
        readings = motion.readings_at(motion.time_s)
        notes.append(f"Readings that no servo could have reached were dropped: {glitches.sum()}.")
    moves = _moves(motion)
    if moves.any() and _copies(motion.commands_at(motion.time_s)[:, moves], readings[:, moves]):
        raise InputError(
            f"{recording.name} cannot be fitted: its commands are copies of its positions, so "
            "it does not show how the arm answers a command"
        )

    # Past the seam, a goal means another angle to the servo than the same reading does.
    leaps = np.abs(np.diff(readings, axis=0)) > _SEAM_RAD
    if (wraps := leaps[np.diff(motion.time_s) < max(_LAGS_S)].any(axis=0)).any():
        names = ", ".join(robot.names_of(wraps))
        notes.append(f"Not fitted, because it crosses the encoder's seam at 4095/0: {names}.")
        unwrapped = replace(motion, readings=np.where(wraps, np.unwrap(readings, axis=0), readings))
        motion = _carry(motion, wraps, unwrapped)

    driven = (np.ptp(motion.commands, axis=0) > _DRIVEN_RAD) & ~np.isnan(motion.readings).all(0)
    astray = driven & ~(moves & (_correlations(motion, readings) > _FOLLOWING))
    names = ", ".join(robot.names_of(astray))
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


def _glitches(motion: Motion, readings: Floats) -> Bools:
    """Find up to three readings in a row that leap away from their neighbours and back."""
    reach_rad = _GLITCH_RAD + 2 * _FASTEST_RAD_S * np.gradient(motion.time_s)
    glitches = np.zeros(readings.shape, bool)
    for joint, column in enumerate(readings.T):
        # A median lies within three steps of its reading, so only rows near a steep one need it.
        steep = 3 * np.abs(np.diff(column)) > reach_rad.min()
        rows = np.flatnonzero(np.convolve(steep, np.ones(6))[2:-2])
        neighbours = sliding_window_view(np.pad(column, 3, mode="reflect"), 7)[rows]
        strays_rad = np.abs(motion.readings[rows, joint] - np.partition(neighbours, 3)[:, 3])
        glitches[rows, joint] = strays_rad > reach_rad[rows]
    return glitches


def _copies(commands: Floats, readings: Floats) -> bool:
    """Tell whether commands equal the readings of the same row, or of one next to it."""
    changed = np.flatnonzero(np.diff(readings, axis=0, prepend=readings[:1]))
    rows, joints = np.divmod(changed[:: len(changed) // _COPY_SAMPLES + 1], readings.shape[1])
    beside = commands[(rows + np.array([[-1], [0], [1]])) % len(commands), joints]
    shares = np.mean(np.abs(beside - readings[rows, joints]) < RAD_PER_TICK / 4, axis=1)
    return bool(shares.max() > _COPY_SHARE)


def _correlations(motion: Motion, readings: Floats) -> Floats:
    """Return how well each joint follows its command, at the lag that suits it best."""

    def mean_product(one: Floats, other: Floats) -> Floats:
        return np.asarray(np.einsum("ij,ij->j", one, other) / len(one))

    followed, correlations = readings - readings.mean(axis=0), []
    variances = mean_product(followed, followed)
    for lag_s in _LAGS_S:
        lagged = motion.commands_at(motion.time_s - lag_s)
        lagged -= np.einsum("ij->j", lagged) / len(lagged)
        spreads = np.sqrt(variances * mean_product(lagged, lagged))
        correlations.append(mean_product(followed, lagged) / (spreads + 1e-12))
    return np.asarray(np.max(correlations, axis=0))


def _check_settings(recordings: Sequence[Recording]) -> None:
    for one, other in pairwise(each for each in recordings if each.half_ranges_rad):
        if joints := other_ranges(one.half_ranges_rad, other):
            raise InputError(
                f"{one.name} and {other.name} cannot share a model: {joints[0]} has another range, "
                "so they were taken under different LeRobot calibrations."
            )
    described = [recording for recording in recordings if recording.registers]
    for other, joint, name in product(
        described[1:], recordings[0].robot.joint_names, _SHARED_REGISTERS
    ):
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
