"""Refuses logs from which nothing can be learnt, and clears the others of what would mislead."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from sim2real_calib.arm.lerobot_calibration import ArmCalibration
from sim2real_calib.arm.so101 import JOINTS
from sim2real_calib.arm.sts3215 import RAD_PER_TICK
from sim2real_calib.arrays import Bools, Floats, runs
from sim2real_calib.errors import InputError
from sim2real_calib.logs.recording import (
    Motion,
    Recording,
    Registers,
    Segment,
    arm_motion,
    joint_channels,
    moving_average,
)

FRAME_REGISTERS = ("Homing_Offset", "Min_Position_Limit", "Max_Position_Limit")
"""Those in which a servo holds its LeRobot calibration."""
MODEL_REGISTERS = (*FRAME_REGISTERS, "P_Coefficient", "D_Coefficient")
"""Those that must be the same in logs that share a model."""


@dataclass(frozen=True)
class ScreeningConfig:
    """What counts as a fault in any log. Tuned by judgement."""

    range_tolerance_rad: float = 2 * RAD_PER_TICK  # Between half ranges of one calibration.
    moved_rad: float = 12 * RAD_PER_TICK  # A joint whose readings span less is still.
    glitch_rows: int = 3  # A glitch is up to this many readings in a row
    glitch_rad: float = 0.15  # that stray this much further from their neighbours
    fastest_rad_s: float = 8.0  # than a servo gets at this speed
    glitch_periods: float = 2.0  # in this many intervals between readings.
    seam_rad: float = 5.5  # A leap this large crosses the encoder's seam.
    copy_share: float = 0.9  # Commands that equal this share of the readings are copies,
    copy_rad: float = RAD_PER_TICK / 4  # to within this,
    copy_samples: int = 100_000  # as judged on this many.
    driven_rad: float = 0.35  # A joint whose commands span more must follow them,
    min_correlation: float = 0.5  # this well,
    lags_s: tuple[float, ...] = (0.0, 0.1, 0.2, 0.4)  # at one of these lags.
    max_astray: int = 2  # A log is refused if more joints do not.
    repeat_rows: int = 20  # So many changing readings in a row do not recur by chance.
    hashed_one_in: int = 8  # One such run in so many is compared between logs.
    # Logs may share one in so many such runs, as simulated arms do on leaving the rest pose.
    shared_one_in: int = 2
    data_set_one_in: int = 10


@dataclass(frozen=True)
class DataSetConfig:
    """How a data set shows objects carried and goals capped. Tuned by judgement."""

    steady_s: float = 0.2  # Either must last this long,
    settling_s: float = 0.5  # and this much is left out on each side of it.
    still_rad_s: float = 0.1  # A gripper holds something if it is this slow,
    squeeze_rad: float = np.radians(4)  # this far short of its goal,
    ajar_rad: float = 0.1  # and this far from closed.
    max_holding_share: float = 0.7  # An object that is held for longer is part of the payload.
    far_rad: float = 0.25  # A free servo that stays this far from its goal
    capped_rad_s: float = 1.5  # is much faster than this.
    min_capped_s: float = 0.3  # It takes this much such motion to show a cap,
    top_speed_quantile: float = 0.9  # which is this quantile of its speed
    lag_s: float = 0.1  # times a free servo's lag.


SCREENING, DATA_SET = ScreeningConfig(), DataSetConfig()


class UnfittableError(InputError):
    """A log that was read, but shows nothing to fit. Its arguments are its name and the cause."""

    def __str__(self) -> str:
        return "{} cannot be fitted: {}".format(*self.args)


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


def latest_described(logs: Sequence[Recording]) -> Recording:
    """Return the last log that has the servos' settings, or else just the last."""
    return next((log for log in reversed(logs) if log.registers), logs[-1])


def frame_registers(calibration: ArmCalibration) -> dict[str, dict[str, int]]:
    """Return what the servos hold under this LeRobot calibration."""
    return {
        joint: dict(zip(FRAME_REGISTERS, (e.homing_offset, e.range_min, e.range_max), strict=True))
        for joint, e in zip(JOINTS, calibration.joints, strict=True)
    }


def other_settings(
    then: Registers, now: Registers, names: Sequence[str] = MODEL_REGISTERS
) -> dict[str, str]:
    """Return, for each servo that is known to differ ``now``, the first register that does."""
    differing = {j: [name for name in names if then[j][name] != now[j][name]] for j in now}
    return {joint: registers[0] for joint, registers in differing.items() if registers}


def other_frames(then: Registers, now: Registers) -> list[str]:
    """Name the joints whose servos ``now`` hold another LeRobot calibration, if that is known."""
    return list(other_settings(then, now, FRAME_REGISTERS))


def other_ranges(half_ranges_rad: Mapping[str, float], log: Recording) -> list[str]:
    """Name the joints whose range in the log is not this one, which means another zero too."""
    return [
        joint
        for joint, half_rad in log.half_ranges_rad.items()
        if abs(half_rad - half_ranges_rad.get(joint, half_rad)) > SCREENING.range_tolerance_rad
    ]


def _check_settings(recordings: Sequence[Recording]) -> None:
    for one, other in pairwise(each for each in recordings if each.half_ranges_rad):
        if joints := other_ranges(one.half_ranges_rad, other):
            raise InputError(
                f"{one.name} and {other.name} cannot share a model: {joints[0]} has another range, "
                "so they were taken under different LeRobot calibrations."
            )
    described = [recording for recording in recordings if recording.registers]
    for other in described[1:]:
        if differing := other_settings(described[0].registers, other.registers):
            joint, name = next(iter(differing.items()))
            raise InputError(
                f"{described[0].name} and {other.name} cannot share a model: {joint} had another "
                f"{name}. Fit only logs taken with the same settings and LeRobot calibration."
            )


def _check_overlap(recordings: Sequence[Recording], motions: Sequence[Motion]) -> None:
    """Refuse motion that is given twice, which could be both fitted and scored."""
    owners: dict[int, str] = {}
    length = SCREENING.repeat_rows
    for recording, motion in zip(recordings, motions, strict=True):
        # A data set's made-up stamps depend on which episodes were chosen.
        stamps_s = 0 * motion.time_s if recording.nominal_fps else motion.time_s
        readings = np.nan_to_num(motion.readings)
        rows = np.column_stack([stamps_s, readings])
        # Hash runs from some of the rows, chosen by value so that any copy has the same ones.
        chosen = np.round(readings[:-1].sum(axis=1) * 1e4) % SCREENING.hashed_one_in == 0
        starts = np.flatnonzero(chosen & np.diff(readings, axis=0).any(axis=1))
        starts = starts[starts + length < len(rows)]
        keys = {hash(rows[row : row + length].tobytes()) for row in starts}
        one_in = SCREENING.data_set_one_in if recording.nominal_fps else SCREENING.shared_one_in
        allowed = max(min(len(keys), len(owners)) / one_in, 2)
        if len(shared := keys & owners.keys()) > allowed:
            raise InputError(
                f"{recording.name} repeats the readings of {owners[shared.pop()]}. "
                "Give each recording once."
            )
        owners |= dict.fromkeys(keys, recording.name)


def _clear(recording: Recording) -> tuple[Recording, Motion]:
    robot, motion, notes = recording.robot, arm_motion(recording), []
    for gripper in robot.names_of(robot.is_gripper):
        if len(own := recording.channels.keys() & set(joint_channels(recording, gripper))) == 1:
            notes.append(f"The gripper is not fitted, because the log has only {own.pop()}.")
    readings = motion.readings_at(motion.time_s)
    if (glitches := _glitches(motion, readings)).any():
        motion = replace(motion, readings=np.where(glitches, np.nan, motion.readings))
        readings = motion.readings_at(motion.time_s)
        notes.append(f"Readings that no servo could have reached were dropped: {glitches.sum()}.")
    moves = _moves(motion)
    if moves.any() and _copies(motion.commands_at(motion.time_s)[:, moves], readings[:, moves]):
        raise UnfittableError(
            recording.name,
            "its commands are copies of its positions, so it does not show how the arm answers a "
            "command",
        )

    # Past the seam, a goal means another angle to the servo than the same reading does.
    leaps = np.abs(np.diff(readings, axis=0)) > SCREENING.seam_rad
    if (wraps := leaps[np.diff(motion.time_s) < max(SCREENING.lags_s)].any(axis=0)).any():
        names = ", ".join(robot.names_of(wraps))
        notes.append(f"Not fitted, because it crosses the encoder's seam at 4095/0: {names}.")
        unwrapped = replace(motion, readings=np.where(wraps, np.unwrap(readings, axis=0), readings))
        motion = _as_measured(motion, wraps, unwrapped)

    logged = ~np.isnan(motion.readings).all(axis=0)
    driven = logged & (np.ptp(motion.commands, axis=0) > SCREENING.driven_rad)
    astray = driven & ~(moves & (_correlations(motion, readings) > SCREENING.min_correlation))
    names = ", ".join(robot.names_of(astray))
    if astray.sum() > SCREENING.max_astray:
        raise UnfittableError(
            recording.name,
            f"{names} do not follow their commands. Was the torque on? Commands and positions "
            "must share their names, signs and units.",
        )
    if astray.any():
        notes.append(f"Not fitted, because the position does not follow the command: {names}.")
        motion = _as_measured(motion, astray, motion)
    return _set_aside(recording.with_notes(*notes), motion), motion


def _as_measured(motion: Motion, joints: Bools, measured: Motion) -> Motion:
    """Fit nothing of these joints, but move them as measured for the sake of the others' loads."""
    commands = np.where(joints, measured.readings_at(motion.command_time_s), motion.commands)
    return replace(motion, commands=commands, readings=np.where(joints, np.nan, motion.readings))


def _moves(motion: Motion) -> Bools:
    spans_rad = np.fmax.reduce(motion.readings) - np.fmin.reduce(motion.readings)
    return np.asarray(spans_rad > SCREENING.moved_rad)


def _glitches(motion: Motion, readings: Floats) -> Bools:
    """Find a few readings in a row that leap away from their neighbours and back."""
    most, within_s = SCREENING.glitch_rows, SCREENING.glitch_periods * np.gradient(motion.time_s)
    reach_rad = SCREENING.glitch_rad + SCREENING.fastest_rad_s * within_s
    glitches = np.zeros(readings.shape, bool)
    for joint, column in enumerate(readings.T):
        # A median is within that many steps of its reading, so only rows near a steep one need it.
        steep = most * np.abs(np.diff(column)) > reach_rad.min()
        rows = np.flatnonzero(np.convolve(steep, np.ones(2 * most))[most - 1 :][: len(column)])
        neighbours = sliding_window_view(np.pad(column, most, mode="reflect"), 2 * most + 1)[rows]
        strays_rad = np.abs(motion.readings[rows, joint] - np.partition(neighbours, most)[:, most])
        glitches[rows, joint] = strays_rad > reach_rad[rows]
    return glitches


def _copies(commands: Floats, readings: Floats) -> bool:
    """Tell whether commands equal the readings of the same row, or of one next to it."""
    changed = np.flatnonzero(np.diff(readings, axis=0, prepend=readings[:1]))
    sample = changed[:: len(changed) // SCREENING.copy_samples + 1]
    rows, joints = np.divmod(sample, readings.shape[1])
    beside = commands[(rows + np.array([[-1], [0], [1]])) % len(commands), joints]
    shares = np.mean(np.abs(beside - readings[rows, joints]) < SCREENING.copy_rad, axis=1)
    return bool(shares.max() > SCREENING.copy_share)


def _correlations(motion: Motion, readings: Floats) -> Floats:
    """Return how well each joint follows its command, at the lag that suits it best."""

    def mean_product(one: Floats, other: Floats) -> Floats:
        return np.asarray(np.einsum("ij,ij->j", one, other) / len(one))

    followed, correlations = readings - readings.mean(axis=0), []
    variances = mean_product(followed, followed)
    for lag_s in SCREENING.lags_s:
        lagged = motion.commands_at(motion.time_s - lag_s)
        lagged -= np.einsum("ij->j", lagged) / len(lagged)
        spreads = np.sqrt(variances * mean_product(lagged, lagged))
        correlations.append(mean_product(followed, lagged) / (spreads + 1e-12))
    return np.asarray(np.max(correlations, axis=0))


def _set_aside(recording: Recording, motion: Motion) -> Recording:
    """Give a data set segments that avoid where it carries objects, or its goals were capped."""
    if not recording.nominal_fps or recording.segments:
        return recording
    fps, angles_rad = recording.nominal_fps, motion.readings_at(motion.time_s)
    errors_rad = motion.commands_at(motion.time_s) - angles_rad
    speeds_rad_s = np.diff(angles_rad, axis=0, prepend=angles_rad[:1]) * fps
    steady, notes = max(2, round(DATA_SET.steady_s * fps)), []

    arm, jaw = recording.robot.is_arm, recording.robot.is_gripper
    squeezing = (errors_rad < -DATA_SET.squeeze_rad) & (np.abs(speeds_rad_s) < DATA_SET.still_rad_s)
    ajar = angles_rad > angles_rad.min(axis=0) + DATA_SET.ajar_rad
    holding = _lasting((squeezing & ajar)[:, jaw], steady).any(axis=1)
    if holding.mean() > DATA_SET.max_holding_share:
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
    return replace(recording, segments=segments).with_notes(*notes)


def _cap_rad(errors_rad: Floats, speeds_rad_s: Floats, steady: int, fps: float) -> float | None:
    """Return how near its reading each goal seems to have been kept, if it was."""
    far_rad = DATA_SET.far_rad
    far = _lasting(errors_rad > far_rad, steady) | _lasting(errors_rad < -far_rad, steady)
    closing_rad_s = speeds_rad_s[far] * np.sign(errors_rad[far])
    closing_rad_s = closing_rad_s[closing_rad_s > DATA_SET.still_rad_s]  # The rest is blocked.
    if len(closing_rad_s) < DATA_SET.min_capped_s * fps:
        return None
    top_rad_s = float(np.quantile(closing_rad_s, DATA_SET.top_speed_quantile))
    cap_rad = max(top_rad_s * DATA_SET.lag_s, DATA_SET.squeeze_rad)
    return cap_rad if top_rad_s < DATA_SET.capped_rad_s else None


def _lasting(flags: Bools, width: int) -> Bools:
    """Keep the flags that have been up for ``width`` rows."""
    lasting = flags.copy()
    for shift in range(1, width):
        lasting &= np.roll(flags, shift, axis=0)
    return lasting


def _avoiding(bad: Bools, time_s: Floats, fps: float) -> tuple[Segment, ...]:
    width = round(2 * DATA_SET.settling_s * fps)
    near = moving_average(bad[:, None].astype(float), width)[:, 0] > 0
    clear = (Segment("free", time_s[run.start], time_s[run.stop - 1], "fit") for run in runs(~near))
    return tuple(clear) or (Segment("not free", time_s[0], time_s[-1], "transit"),)
