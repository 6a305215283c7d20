"""A plan, and the check that fits it to an arm."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from sim2real_calib.arm.so101 import JOINTS
from sim2real_calib.arrays import Floats
from sim2real_calib.excitation.signals import STEP_S
from sim2real_calib.logs.recording import Role
from sim2real_calib.safety.clearance import Clearance
from sim2real_calib.safety.description import ArmDescription
from sim2real_calib.safety.preflight import RefusalError
from sim2real_calib.safety.route import GENTLE_RAD_S, glide, way_out

_SCALES = (1.0, 0.85, 0.7, 0.55)


@dataclass(frozen=True)
class Piece:
    """One segment's commands in the arm's frame, a row every ``STEP_S``."""

    name: str
    role: Role
    angles_rad: Floats


type Design = Callable[[Floats, Floats], Sequence[Piece]]
"""Takes the home pose and the joints' signs, and returns motion that starts and ends at home."""


@dataclass(frozen=True)
class Plan:
    """Pieces that lead from rest back to rest.

    Attributes:
        pieces: Each starts where the one before ends.
        scale: Below 1 if the design had to shrink towards the home pose to fit this arm.
    """

    pieces: tuple[Piece, ...]
    scale: float = 1.0

    @property
    def duration_s(self) -> float:
        return STEP_S * sum(len(piece.angles_rad) for piece in self.pieces)

    def briefing(self) -> str:
        """Return what the user should know before giving the word."""
        shrunk = f", shrunk to {self.scale:.0%} to fit" if self.scale < 1 else ""
        return (
            f"The plan is checked{shrunk}. The arm will unfold and move for {self.duration_s:.0f} "
            "s, at times fast. Clamp its base, empty the gripper, and keep 50 cm clear on all "
            "sides and above. Ctrl+C parks it."
        )


def fit_plan(design: Design, arm: ArmDescription) -> Plan:
    """Return the largest version of the design that is safe for this arm, or refuse."""
    clearance = Clearance(arm)
    waypoints_rad = way_out(arm)
    home_rad = waypoints_rad[-1]
    unfold_rad = glide(waypoints_rad, GENTLE_RAD_S, STEP_S)
    if obstacle := clearance.obstacle_leaving_rest(unfold_rad):
        raise RefusalError(
            f"the arm was not moved: while it unfolds, {obstacle}. Close the gripper, fold the "
            "arm fully, and point the gripper forwards and down."
        )
    unfold = Piece("leave rest", "transit", unfold_rad)
    fold = Piece("return to rest", "transit", unfold_rad[::-1])
    full_size = design(home_rad, arm.signs)
    for scale in _SCALES:
        pieces = [
            Piece(piece.name, piece.role, home_rad + scale * (piece.angles_rad - home_rad))
            for piece in full_size
        ]
        if not (problem := _first_problem(pieces, arm, clearance)):
            return Plan((unfold, *pieces, fold), scale)
    raise RefusalError(
        f"the arm was not moved: even at {_SCALES[-1]:.0%} of the plan's size, {problem}. Check "
        "the table height and the ranges in the calibration file."
    )


def _first_problem(
    pieces: Sequence[Piece], arm: ArmDescription, clearance: Clearance
) -> str | None:
    for piece in pieces:
        outside = (arm.envelope.clip(piece.angles_rad) != piece.angles_rad).any(axis=0)
        if outside.any():
            return f"{JOINTS[np.argmax(outside)]} would come too near its stop in '{piece.name}'"
        if obstacle := clearance.obstacle(piece.angles_rad):
            return f"{obstacle} in '{piece.name}'"
    return None
