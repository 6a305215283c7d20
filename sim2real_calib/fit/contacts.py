"""Finds where an arm met something that no model of it in free space can know of."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from sim2real_calib.arm.so101 import JOINTS
from sim2real_calib.arrays import Floats
from sim2real_calib.fit.windows import Exclusion, Window
from sim2real_calib.logs.motion import moving_average

_AVERAGE_S = 0.2
_ONSET_RAD = np.radians(1.0)
_ONSET_NM = 0.3
_ONSET_NOISES = 5.0
_RELEASE_SHARE = 0.5
_TIMING_S = 0.02
_OUTRUN_RAD = 0.15
_MARGIN_S = 0.3
_STALL_RAD = np.radians(5.0)
_STALL_S = 0.5
_STILL_RAD_S = 0.03


def find_contacts(
    window: Window, predicted_rad: Floats, noise_rad: float, stiffness_nm_rad: Floats
) -> Iterator[Exclusion]:
    """Yield the stretches in which a joint stays further from its goal than the model does."""
    motion, width = window.motion, max(1, round(_AVERAGE_S / window.period_s))
    measured_rad, goals_rad = motion.readings_at(motion.time_s), motion.commands_at(motion.time_s)
    pushed_rad = moving_average(np.nan_to_num(window.counted() - predicted_rad), width)
    astray_rad = moving_average(measured_rad - goals_rad, width)
    # In fast motion, a small error in timing is a large one in angle.
    speeds_rad_s = np.abs(np.gradient([predicted_rad, goals_rad], axis=1)).max(0) / window.period_s
    onset_rad = (_ONSET_NM / stiffness_nm_rad).clip(min=max(_ONSET_RAD, _ONSET_NOISES * noise_rad))
    # Commands that outrun the firmware's profile make its path chaotic.
    outrun_rad = moving_average(np.abs(goals_rad - predicted_rad), 4 * width) - _OUTRUN_RAD
    slack_rad = _TIMING_S * moving_average(speeds_rad_s, 2 * width) + outrun_rad.clip(min=0)
    excess = np.abs(pushed_rad) / (onset_rad + slack_rad)
    excess[pushed_rad * astray_rad <= 0] = 0
    still = (
        np.abs(np.gradient(moving_average(measured_rad, width), axis=0))
        < _STILL_RAD_S * window.period_s
    )

    jaw = np.array(JOINTS) == "gripper"
    for group, run in ((g, r) for g in (excess * ~jaw, excess * jaw) for r in _runs(g.max(axis=1))):
        if group[run].max() > 1:
            index = int(group[run].max(axis=0).argmax())
            sizes_rad = np.abs(pushed_rad[run, index])
            stuck_s = window.period_s * np.sum(still[run, index] & (sizes_rad > _STALL_RAD))
            yield Exclusion(
                log=window.log,
                start_s=float(motion.time_s[run.start]) - _MARGIN_S,
                end_s=float(motion.time_s[run.stop - 1]) + _MARGIN_S,
                kind="stall" if stuck_s > _STALL_S else "contact",
                joint=JOINTS[index],
                peak_rad=float(sizes_rad.max()),
            )


def merge(exclusions: Iterable[Exclusion]) -> list[Exclusion]:
    """Join those that overlap, under the name of the worst."""
    merged: list[Exclusion] = []
    for new in sorted(exclusions, key=lambda each: (each.log, each.grasp, each.start_s)):
        alike = merged and (merged[-1].log, merged[-1].grasp) == (new.log, new.grasp)
        if alike and new.start_s <= merged[-1].end_s:
            old = merged.pop()
            worst = max(old, new, key=lambda exclusion: exclusion.peak_rad)
            merged.append(replace(worst, start_s=old.start_s, end_s=max(old.end_s, new.end_s)))
        else:
            merged.append(new)
    return merged


def _runs(excess: Floats) -> list[slice]:
    edges = np.flatnonzero(np.diff(excess > _RELEASE_SHARE, prepend=False, append=False))
    return [slice(*pair) for pair in edges.reshape(-1, 2)]
