"""From a calibration folder to what each training simulator accepts.

A new export is a row in ``TARGETS`` and a function in write.py. The table stands apart from those
functions so that ``--help`` loads nothing heavy.
"""

from dataclasses import dataclass
from typing import Literal

type Lag = Literal["goal_lag", "delay"]
"""The parameter by which a goal lags its command: a filter's time constant, or a delay."""


@dataclass(frozen=True)
class ExportTarget:
    """One thing that ``export`` can write."""

    summary: str
    lag: Lag
    unmeasured_in: str | None = None  # Its simulator, if that is not the MuJoCo that scores it.
    holds_payload: bool = True
    from_urdf: bool = False  # It edits the user's URDF, whose angles are in the arm's frame.


TARGETS = {
    "portable": ExportTarget(
        "an MJCF for MJX and MuJoCo 3.3 or later", "goal_lag", "MJX or an older MuJoCo"
    ),
    "randomisation": ExportTarget("that, with a distribution of its parameters", "goal_lag"),
    "mjlab": ExportTarget("actuator settings and their MJCF", "delay", "mjlab"),
    "isaaclab": ExportTarget("actuator settings", "delay", "Isaac Lab", holds_payload=False),
    "urdf": ExportTarget(
        "yours, with calibrated limits and dynamics",
        "delay",
        "a simulator that reads the URDF",
        holds_payload=False,
        from_urdf=True,
    ),
}
