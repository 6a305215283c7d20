"""The motions on offer, by name."""

import math
from collections.abc import Sequence

import numpy as np

from sim2real_calib.arm.so101 import JOINTS
from sim2real_calib.arrays import Floats
from sim2real_calib.errors import InputError
from sim2real_calib.excitation import signals
from sim2real_calib.excitation.plan import Design, Piece
from sim2real_calib.logs.recording import Role
from sim2real_calib.safety.route import glide

_AMPLITUDES_RAD = np.array([0.4, 0.25, 0.25, 0.35, 0.45, 0.4])
_STEP_RAD = 0.2
_ALONE_RAD_S2 = 36.0  # Just under the firmware's profile.
_TOGETHER_RAD_S2 = 18.0
_TRAVEL_RAD_S = 1.1
_TONES_HZ = np.geomspace(0.35, 3.0, 3 * len(JOINTS)).reshape(3, -1).T
"""Three tones for each joint, which no other joint shares."""

_ALTERNATE = np.array([1, -1, 1, -1, 1, -1])
"""Neighbours move against each other, which keeps the gripper's speed and the base's load low."""

_PITCHING = slice(1, 4)
_POSES_RAD = {
    "reaching out": (0.4, -1.1, -0.15),
    "upright": (-0.05, -1.15, -0.35),
    "leaning back": (-0.85, -1.1, -0.6),
    "drawn in": (-1.0, 0.35, 0.75),
}
"""Lift, elbow and wrist. Gravity, the only evidence of their offsets, pulls each both ways."""
_HELD_OUT_POSE_RAD = (-0.1, -0.7, 0.25)


class _Script:
    """Collects pieces, each about the pose that the arm was last sent to."""

    def __init__(self, home_rad: Floats, signs: Floats) -> None:
        self.pieces: list[Piece] = []
        self._home_rad = self._pose_rad = home_rad
        self._signs = signs
        self._random = np.random.default_rng(0)

    def go(self, name: str, pitches_rad: Sequence[float] | None, role: Role = "fit") -> None:
        """Move to these angles of lift, elbow and wrist, or home."""
        pose_rad = self._home_rad.copy()
        if pitches_rad is not None:
            pose_rad[_PITCHING] = self._signs[_PITCHING] * pitches_rad
        path_rad = glide([self._pose_rad, pose_rad], _TRAVEL_RAD_S, signals.STEP_S)
        self.pieces.append(Piece(f"move: {name}", role, path_rad))
        self._pose_rad = pose_rad

    def add(self, name: str, motion_rad: Floats, role: Role = "fit") -> None:
        self.pieces.append(Piece(name, role, self._pose_rad + self._signs * motion_rad))

    def multisines(self, duration_s: float, peak_rad_s2: float = _TOGETHER_RAD_S2) -> Floats:
        """Return a column for each joint, with phases that no earlier call had."""
        phases = self._random.uniform(0, math.tau, _TONES_HZ.shape)
        return np.column_stack(
            [
                signals.multisine(amplitude_rad, duration_s, tones_hz, phase, peak_rad_s2)
                for amplitude_rad, tones_hz, phase in zip(
                    _AMPLITUDES_RAD, _TONES_HZ, phases, strict=True
                )
            ]
        )

    def repeat(self, duration_s: float) -> None:
        # The pause lets the arm settle, so that both passes start alike.
        motion_rad = np.pad(self.multisines(duration_s), ((round(0.3 / signals.STEP_S), 0), (0, 0)))
        for count in (1, 2):
            self.add(f"repeat {count}", motion_rad, "repeat")


def _full(home_rad: Floats, signs: Floats) -> list[Piece]:
    script = _Script(home_rad, signs)
    # Small, slow motion comes first: a blocked joint then shows before anything is fast.
    reversals_rad = np.outer(signals.slow_reversals(1, 3.5), _ALTERNATE * _AMPLITUDES_RAD)
    script.add("slow reversals: home", reversals_rad)
    steps_rad = signals.growing_steps(_STEP_RAD, 0.33)
    alone_rad = script.multisines(1.4, _ALONE_RAD_S2)
    for index, (joint, axis) in enumerate(zip(JOINTS, np.eye(len(JOINTS)), strict=True)):
        chirp_rad = signals.chirp(_AMPLITUDES_RAD[index], 2.2, (0.8, 3.5), _ALONE_RAD_S2)
        script.add(f"steps: {joint}", np.outer(steps_rad, axis))
        script.add(f"chirp: {joint}", np.outer(chirp_rad, axis))
        script.add(f"multisine: {joint}", alone_rad * axis)
    script.add("steps: all joints", np.outer(steps_rad, 0.75 * _ALTERNATE))
    chirp_rad = signals.chirp(_STEP_RAD, 2.5, (0.7, 3.0), _TOGETHER_RAD_S2)
    script.add("chirp: all joints", np.outer(chirp_rad, _ALTERNATE))
    for name, pitches_rad in _POSES_RAD.items():
        script.go(name, pitches_rad)
        script.add(f"slow reversals: {name}", reversals_rad)
        script.add(f"multisine: {name}", script.multisines(2.5))
    script.go("home", None)
    script.repeat(2.0)
    script.go("held-out pose", _HELD_OUT_POSE_RAD, "held_out")
    script.add("held out: multisine", script.multisines(5.0), "held_out")
    script.go("home again", None, "held_out")
    return script.pieces


def _short(home_rad: Floats, signs: Floats) -> list[Piece]:
    script = _Script(home_rad, signs)
    script.add("steps: all joints", np.outer(signals.growing_steps(0.15, 0.3), _ALTERNATE))
    script.repeat(1.2)
    script.add("held out: multisine", script.multisines(1.5), "held_out")
    return script.pieces


DESIGNS: dict[str, Design] = {"full": _full, "short": _short}
"""``short`` stays in one pose. It tries out a set-up, but cannot show offsets."""


def find_design(name: str) -> Design:
    if name not in DESIGNS:
        raise InputError(f"there is no plan '{name}', only {' and '.join(DESIGNS)}")
    return DESIGNS[name]
