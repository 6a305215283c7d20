"""Refuses logs from which nothing can be learnt, before any time is spent on them."""

from collections.abc import Sequence

import numpy as np

from sim2real_calib.arm.so101 import JOINTS, RAD_PER_TICK
from sim2real_calib.arrays import Floats
from sim2real_calib.errors import InputError
from sim2real_calib.logs.motion import Motion
from sim2real_calib.logs.recording import Recording

_MOVED_RAD = 12 * RAD_PER_TICK
_COPY_SHARE = 0.9
_DRIVEN_RAD = 0.35
_FOLLOWING = 0.3
_LAGS_S = (0.0, 0.1, 0.2, 0.4)


def screen(recordings: Sequence[Recording], motions: Sequence[Motion], fitted: int) -> None:
    """Check the logs, of which those from index ``fitted`` on are only for scoring."""
    moved = False
    for index, (recording, motion) in enumerate(zip(recordings, motions, strict=True)):
        readings, commands = motion.readings_at(motion.time_s), motion.commands_at(motion.time_s)
        logged = ~np.isnan(motion.readings).all(axis=0)
        moving = logged & (np.ptp(readings, axis=0) > _MOVED_RAD)
        if moving.any() and _copies(commands[:, moving], readings[:, moving]):
            raise InputError(
                f"{recording.name} cannot be fitted: its commands are copies of its positions, so "
                "it does not show how the arm answers a command"
            )
        moved |= index < fitted and bool((moving & (np.ptp(commands, axis=0) > 0)).any())
        for joint in np.flatnonzero(logged & (np.ptp(commands, axis=0) > _DRIVEN_RAD)):
            if moving[joint] and _correlation(motion, int(joint)) < -_FOLLOWING:
                raise InputError(
                    f"{recording.name}: {JOINTS[joint]} moves against its command. Commands and "
                    "positions must share one frame; check their signs and the columns' names."
                )
        if index >= fitted and any(_same(motion, other) for other in motions[:fitted]):
            raise InputError(f"{recording.name} is also fitted, so it cannot validate the fit")
    if not moved:
        raise InputError("nothing can be fitted: no joint is commanded to move and does")


def _copies(commands: Floats, readings: Floats) -> bool:
    """Tell whether commands equal the readings of the same row, or of one next to it."""
    changed = np.diff(readings, axis=0, prepend=readings[:1]) != 0
    return any(
        np.mean(np.abs(np.roll(commands, shift, axis=0) - readings)[changed] < RAD_PER_TICK / 4)
        > _COPY_SHARE
        for shift in (-1, 0, 1)
    )


def _correlation(motion: Motion, joint: int) -> float:
    """Return how well the joint follows its command, at the lag that suits it best."""
    readings = motion.readings_at(motion.time_s)[:, joint]
    lagged = [motion.commands_at(motion.time_s - lag_s)[:, joint] for lag_s in _LAGS_S]
    with np.errstate(invalid="ignore"):
        return float(np.nanmax(np.asarray(np.corrcoef([readings, *lagged]))[0, 1:]))


def _same(one: Motion, other: Motion) -> bool:
    return np.array_equal(one.readings, other.readings, equal_nan=True)
