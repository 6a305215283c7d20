"""What follows from stamps that only count frames: the loop may have run slower than they say."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from sim2real_calib.logs.recording import Recording
from sim2real_calib.model.parameters import Parameter
from sim2real_calib.model.priors import LEROBOT_ACCELERATION_RAD_S2

_RATE_SPREAD = 0.1
_POWERS_OF_TIME = {
    **dict.fromkeys(("damping", "top_speed", "derivative_time", "derivative_filter"), 1),
    **dict.fromkeys(("armature", "acceleration"), 2),
    "delay": 4,  # It also takes up the unknown time between a frame's reading and its action.
}
_CLEARLY_FASTER = 1.4
_TOO_FAST = (
    "Its servos seem to accelerate faster than LeRobot lets them, so the recording may have run "
    "slower than its stamps say, and the model may be too quick. Give the real rate with --fps."
)


def widen(priors: Mapping[str, Parameter]) -> dict[str, Parameter]:
    """Add the doubt about the rate to the tolerance of each parameter that has time in it."""
    return {
        name: replace(
            each, tolerance=math.hypot(each.tolerance, _RATE_SPREAD * _POWERS_OF_TIME.get(name, 0))
        )
        for name, each in priors.items()
    }


def check_rates(
    recordings: Sequence[Recording], usual_rad_s2: float, others_rad_s2: Mapping[int, float]
) -> list[Recording]:
    """Note the data sets whose servos seem to accelerate faster than LeRobot lets them."""
    most_rad_s2 = _CLEARLY_FASTER * LEROBOT_ACCELERATION_RAD_S2
    return [
        replace(recording, notes=(_TOO_FAST, *recording.notes))
        if recording.nominal_fps and others_rad_s2.get(log, usual_rad_s2) > most_rad_s2
        else recording
        for log, recording in enumerate(recordings)
    ]
