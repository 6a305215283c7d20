"""A plan, and the check that fits it to an arm."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from sim2real_calib.arm.lerobot_calibration import RECALIBRATE
from sim2real_calib.arm.so101 import JOINTS, ROLL
from sim2real_calib.arrays import Floats
from sim2real_calib.logs.recording import Role
from sim2real_calib.safety.description import ArmDescription, Workspace
from sim2real_calib.safety.guard import GUARD
from sim2real_calib.safety.preflight import RefusalError
from sim2real_calib.safety.roll_stop import ROLL_SEARCH, overtravel_rad
from sim2real_calib.safety.route import CLEARANCE, MORE_ROOM, ROUTE, Clearance, glide, way_out
from sim2real_calib.safety.statics import Statics

STEP_S = 0.005
"""The time between two rows of a plan."""


@dataclass(frozen=True)
class PlanConfig:
    """Tuned by judgement."""

    scales: tuple[float, ...] = (1.0, 0.85, 0.7, 0.55)  # A design is tried at these sizes.
    # Up and away from the table, and further than friction can hold back a weak servo.
    probe_rad: tuple[float, ...] = (0.2, -0.2, -0.2, -0.2, 0.2, 0.2)
    rows_per_load_check: int = 4


PLAN = PlanConfig()


@dataclass(frozen=True)
class Piece:
    """One segment's commands in the arm's frame, a row every ``STEP_S``."""

    name: str
    role: Role
    angles_rad: Floats


type Design = Callable[[ArmDescription], Sequence[Piece]]
"""Returns motion for this arm that starts and ends at its home pose, or raises RefusalError."""


@dataclass(frozen=True)
class Plan:
    """Pieces that lead from rest back to rest."""

    pieces: tuple[Piece, ...]  # Each starts where the one before ends.
    workspace: Workspace  # The surroundings that they were checked for.
    scale: float = 1.0  # Below 1 if the design had to shrink towards the home pose to fit this arm.

    @property
    def duration_s(self) -> float:
        return STEP_S * sum(len(piece.angles_rad) for piece in self.pieces)

    def briefing(self) -> str:
        """Return what the user should know before giving the start command."""
        shrunk = f", shrunk to {self.scale:.0%} to fit" if self.scale < 1 else ""
        return (
            f"The plan is checked{shrunk}. {self.workspace.describe()} The arm will unfold and "
            f"move for {self.duration_s:.0f} s, at times fast. Clamp its base, empty the gripper, "
            "and keep 50 cm clear on all sides and above. Ctrl+C parks it."
        )


def fit_plan(design: Design, arm: ArmDescription) -> Plan:
    """Return the largest version of the design that is safe for this arm, or refuse.

    The bridge has checked the way out of the rest pose.
    """
    clearance = Clearance(arm)
    waypoints_rad = way_out(arm)
    home_rad = waypoints_rad[-1]
    unfold_rad = _gently(*waypoints_rad)
    unfold = Piece("leave rest", "transit", unfold_rad)
    fold = Piece("return to rest", "transit", unfold_rad[::-1])
    # The guard keeps a joint slow until it has followed its goal, so each gets the chance first.
    probe_rad = _gently(home_rad, home_rad + arm.signs * PLAN.probe_rad, home_rad)
    probe = Piece("probe", "transit", probe_rad)
    full_size = design(arm)
    for scale in PLAN.scales:
        pieces = [
            Piece(piece.name, piece.role, home_rad + scale * (piece.angles_rad - home_rad))
            for piece in full_size
        ]
        pieces.insert(0, probe)
        if not arm.servos.roll_was_swept:
            pieces.insert(1, _feel_for_roll_stop(pieces, home_rad, arm))
        if not (problem := _first_problem(pieces, arm, clearance)):
            return Plan((unfold, *pieces, fold), arm.workspace, scale)
    raise RefusalError(f"the arm was not moved: even at {scale:.0%} of the plan's size, {problem}")


def _gently(*waypoints_rad: Floats) -> Floats:
    return glide(waypoints_rad, ROUTE.speed_rad_s, STEP_S)


def _feel_for_roll_stop(pieces: Sequence[Piece], home_rad: Floats, arm: ArmDescription) -> Piece:
    """Turn the roll slowly as far as these pieces will, which lets the bridge find a stop there."""
    rolls_rad = np.concatenate([piece.angles_rad[:, ROLL] for piece in pieces])
    beyond_rad, legs_rad = overtravel_rad(arm), []
    for roll_rad in rolls_rad.max() + beyond_rad, rolls_rad.min() - beyond_rad:
        end_rad = home_rad.copy()
        end_rad[ROLL] = np.clip(roll_rad, arm.envelope.low_rad[ROLL], arm.envelope.high_rad[ROLL])
        rows = math.ceil(abs(end_rad[ROLL] - home_rad[ROLL]) / ROLL_SEARCH.speed_rad_s / STEP_S) + 1
        legs_rad += [np.linspace(home_rad, end_rad, rows), _gently(end_rad, home_rad)]
    return Piece("feel for the roll's stop", "transit", np.concatenate(legs_rad))


def _first_problem(
    pieces: Sequence[Piece], arm: ArmDescription, clearance: Clearance
) -> str | None:
    statics = Statics(arm)
    for piece in pieces:
        angles_rad, where = piece.angles_rad, f"in '{piece.name}'"
        if (outside := (arm.envelope.clip(angles_rad) != angles_rad).any(axis=0)).any():
            joint = JOINTS[outside.argmax()]
            return f"{joint} would come too near its stop {where}. {RECALIBRATE}"
        if np.abs(np.diff(angles_rad, axis=0)).max(initial=0) > GUARD.max_jump_rad:
            return f"a step {where} is too large for the guard."
        shares = statics.lifting_share(angles_rad[:: PLAN.rows_per_load_check]).max(axis=0)
        if shares.max() > 1:
            weakest = shares.argmax()
            return (
                f"{JOINTS[weakest]} would need {shares.max():.0%} of the torque that it has on "
                f"{arm.supply_v:.1f} V {where}. Lighten the payload. "
                f"{arm.servos.torque_limits[weakest]}"
            )
        if obstacle := clearance.obstacle(angles_rad, CLEARANCE.plan_margins):
            return f"{obstacle} {where}. {MORE_ROOM}"
    return None
