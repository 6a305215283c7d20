"""Test signals for one joint, in radians about a pose. Each starts and ends at zero."""

import math

import numpy as np

from sim2real_calib.arrays import Floats

STEP_S = 0.005
MAX_SPEED_RAD_S = 2.5
"""An unloaded servo on 5 V can still follow this."""

_FADE_S = 0.3
_STEP_LEVELS = (0.2, -0.2, 0.5, -0.5, 1, -1, 0)


def growing_steps(amplitude_rad: float, hold_s: float) -> Floats:
    """Jump to either side, further each time. The guard rounds the edges to its own limits."""
    levels = np.repeat(_STEP_LEVELS, round(hold_s / STEP_S))
    return amplitude_rad * np.pad(levels, (1, 0))


def slow_reversals(amplitude_rad: float, duration_s: float) -> Floats:
    """Pass each angle slowly in both directions, which tells friction from gravity."""
    time_s = _times(duration_s)
    return amplitude_rad * np.sin(math.tau * time_s / duration_s) * _fade(time_s)


def chirp(
    amplitude_rad: float, duration_s: float, band_hz: tuple[float, float], peak_rad_s2: float
) -> Floats:
    """Sweep the band, as widely as the amplitude, the speed and ``peak_rad_s2`` allow."""
    time_s = _times(duration_s)
    omega = math.tau * np.geomspace(*band_hz, len(time_s))
    size_rad = np.minimum(MAX_SPEED_RAD_S / omega, peak_rad_s2 / omega**2).clip(max=amplitude_rad)
    signal_rad = size_rad * np.sin(np.cumsum(omega) * STEP_S) * _fade(time_s)
    return _limited(signal_rad, amplitude_rad, peak_rad_s2)


def multisine(
    amplitude_rad: float, duration_s: float, tones_hz: Floats, phases: Floats, peak_rad_s2: float
) -> Floats:
    """Sum tones of equal speed, as strongly as the same three limits allow."""
    time_s = _times(duration_s)
    tones = np.sin(math.tau * np.outer(time_s, tones_hz) + phases) / tones_hz
    signal_rad = tones.sum(axis=1) * _fade(time_s)
    return _limited(signal_rad, amplitude_rad, peak_rad_s2)


def _limited(signal_rad: Floats, amplitude_rad: float, peak_rad_s2: float) -> Floats:
    """Scale a signal until it just meets the tightest limit."""
    limits = (amplitude_rad, MAX_SPEED_RAD_S * STEP_S, peak_rad_s2 * STEP_S**2)
    return signal_rad * min(
        limit / float(np.abs(np.diff(signal_rad, order)).max())
        for order, limit in enumerate(limits)
    )


def _times(duration_s: float) -> Floats:
    return np.linspace(0, duration_s, round(duration_s / STEP_S) + 1)


def _fade(time_s: Floats) -> Floats:
    edge = np.minimum(time_s, time_s[-1] - time_s).clip(max=_FADE_S) / _FADE_S
    return np.asarray(np.sin(math.pi / 2 * edge) ** 2)
