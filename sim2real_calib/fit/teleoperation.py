"""Leaves out of a data set what its actions do not explain: objects carried, and goals capped."""

from dataclasses import replace

import numpy as np

from sim2real_calib.arrays import Bools, Floats
from sim2real_calib.logs.motion import Motion, moving_average
from sim2real_calib.logs.recording import Recording, Segment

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

    jaw_rad = angles_rad[:, -1:]
    stopped = (errors_rad[:, -1:] < -_SQUEEZE_RAD) & (np.abs(speeds_rad_s[:, -1:]) < _STILL_RAD_S)
    holding = _lasting(stopped & (jaw_rad > jaw_rad.min() + _AJAR_RAD), steady)[:, 0]
    if holding.mean() > _MOST_HOLDING:
        notes.append("The gripper holds something most of the time. The payload includes it.")
        holding[:] = False
    elif holding.any():
        notes.append(f"Left out while the gripper holds something: {holding.sum() / fps:.0f} s.")

    capped = np.zeros_like(holding)
    if cap_rad := _cap_rad(errors_rad[:, :-1], speeds_rad_s[:, :-1], steady, fps):
        capped = (np.abs(errors_rad[:, :-1]) > cap_rad).any(axis=1)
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
