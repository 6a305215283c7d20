"""Test signals for one joint, in radians about a pose. Each starts and ends at zero."""

import math
from typing import NamedTuple

import numpy as np

from sim2real_calib.arrays import Floats

STEP_S = 0.005

_FADE_S = 0.3
_PHASE_DRAWS = 16
_STEP_LEVELS = (0.2, -0.2, 0.5, -0.5, 1, -1, 0)


class Peaks(NamedTuple):
    """What a smooth signal may reach. It grows until it meets the tightest of the three."""

    angle_rad: float
    speed_rad_s: float
    acceleration_rad_s2: float

    def fill(self, signal_rad: Floats) -> Floats:
        return signal_rad * min(
            peak * STEP_S**order / float(np.abs(np.diff(signal_rad, order)).max())
            for order, peak in enumerate(self)
        )


def growing_steps(amplitude_rad: float, hold_s: float) -> Floats:
    """Jump to either side, further each time. The guard rounds the edges to its own limits."""
    levels = np.repeat(_STEP_LEVELS, round(hold_s / STEP_S))
    return amplitude_rad * np.pad(levels, (1, 0))


def slow_reversals(amplitude_rad: float, duration_s: float) -> Floats:
    """Pass each angle slowly in both directions, which tells friction from gravity."""
    time_s = _times(duration_s)
    return amplitude_rad * np.sin(math.tau * time_s / duration_s) * _fade(time_s)


def chirp(peaks: Peaks, duration_s: float, band_hz: tuple[float, float]) -> Floats:
    """Sweep the band, at each frequency as widely as the peaks allow."""
    time_s = _times(duration_s)
    omega = math.tau * np.geomspace(*band_hz, len(time_s))
    size_rad = np.min([peak / omega**order for order, peak in enumerate(peaks)], axis=0)
    return peaks.fill(size_rad * np.sin(np.cumsum(omega) * STEP_S) * _fade(time_s))


def multisine(
    peaks: Peaks, duration_s: float, tones_hz: Floats, random: np.random.Generator
) -> Floats:
    """Sum tones of equal speed, with a low crest factor.

    Of several draws of the phases, this is the one that has the most power within the peaks.
    """
    time_s = _times(duration_s)
    angles, fade = math.tau * np.outer(time_s, tones_hz), _fade(time_s)
    draws_rad = [
        peaks.fill(np.sin(angles + phases) @ (1 / tones_hz) * fade)
        for phases in random.uniform(0, math.tau, (_PHASE_DRAWS, len(tones_hz)))
    ]
    return max(draws_rad, key=lambda draw_rad: float(np.diff(draw_rad).std()))


def _times(duration_s: float) -> Floats:
    return np.linspace(0, duration_s, round(duration_s / STEP_S) + 1)


def _fade(time_s: Floats) -> Floats:
    edge = np.minimum(time_s, time_s[-1] - time_s).clip(max=_FADE_S) / _FADE_S
    return np.asarray(np.sin(math.pi / 2 * edge) ** 2)
