"""A plan, and the check that fits it to an arm."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from sim2real_calib.arm.lerobot_calibration import RECALIBRATE
from sim2real_calib.arm.so101 import JOINTS, ROLL
from sim2real_calib.arrays import Floats
from sim2real_calib.logs.recording import Role
from sim2real_calib.safety.clearance import PLAN_MARGINS_M, Clearance
from sim2real_calib.safety.description import ArmDescription, Workspace
from sim2real_calib.safety.guard import MAX_JUMP_RAD
from sim2real_calib.safety.preflight import RefusalError, stated
from sim2real_calib.safety.roll_stop import FEELING_RAD_S, overtravel_rad
from sim2real_calib.safety.route import GENTLE_RAD_S, MORE_ROOM, glide, way_out
from sim2real_calib.safety.statics import Statics

# Test signals for one joint, in radians about a pose. Each starts and ends at zero.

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


_SCALES = (1.0, 0.85, 0.7, 0.55)
_PROBE_RAD = 0.2 * np.array([1, -1, -1, -1, 1, 1])
"""Up and away from the table, and further than friction can hold back a weak servo."""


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
        workspace: The surroundings that they were checked for.
        scale: Below 1 if the design had to shrink towards the home pose to fit this arm.
    """

    pieces: tuple[Piece, ...]
    workspace: Workspace
    scale: float = 1.0

    @property
    def duration_s(self) -> float:
        return STEP_S * sum(len(piece.angles_rad) for piece in self.pieces)

    def briefing(self) -> str:
        """Return what the user should know before giving the word."""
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
    unfold_rad = glide(waypoints_rad, GENTLE_RAD_S, STEP_S)
    unfold = Piece("leave rest", "transit", unfold_rad)
    fold = Piece("return to rest", "transit", unfold_rad[::-1])
    # The guard keeps a joint slow until it has followed its goal, so each gets the chance first.
    probe_rad = glide([home_rad, home_rad + arm.signs * _PROBE_RAD, home_rad], GENTLE_RAD_S, STEP_S)
    probe = Piece("probe", "transit", probe_rad)
    full_size = design(home_rad, arm.signs)
    for scale in _SCALES:
        pieces = [
            Piece(piece.name, piece.role, home_rad + scale * (piece.angles_rad - home_rad))
            for piece in full_size
        ]
        pieces.insert(0, probe)
        if not arm.calibration.roll_was_swept:
            pieces.insert(1, _feel_for_roll_stop(pieces, home_rad, arm))
        if not (problem := _first_problem(pieces, arm, clearance)):
            return Plan((unfold, *pieces, fold), arm.workspace, scale)
    raise RefusalError(
        f"the arm was not moved: even at {_SCALES[-1]:.0%} of the plan's size, {problem}"
    )


def _feel_for_roll_stop(pieces: Sequence[Piece], home_rad: Floats, arm: ArmDescription) -> Piece:
    """Turn the roll slowly as far as these pieces will, which lets the bridge find a stop there."""
    rolls_rad = np.concatenate([piece.angles_rad[:, ROLL] for piece in pieces])
    beyond_rad, legs_rad = overtravel_rad(arm), []
    for roll_rad in rolls_rad.max() + beyond_rad, rolls_rad.min() - beyond_rad:
        end_rad = home_rad.copy()
        end_rad[ROLL] = np.clip(roll_rad, arm.envelope.low_rad[ROLL], arm.envelope.high_rad[ROLL])
        rows = math.ceil(abs(end_rad[ROLL] - home_rad[ROLL]) / FEELING_RAD_S / STEP_S) + 1
        legs_rad += [
            np.linspace(home_rad, end_rad, rows),
            glide([end_rad, home_rad], GENTLE_RAD_S, STEP_S),
        ]
    return Piece("feel for the roll's stop", "transit", np.concatenate(legs_rad))


def _first_problem(
    pieces: Sequence[Piece], arm: ArmDescription, clearance: Clearance
) -> str | None:
    loads = Statics(arm)
    for piece in pieces:
        angles_rad, where = piece.angles_rad, f"in '{piece.name}'"
        if (outside := (arm.envelope.clip(angles_rad) != angles_rad).any(axis=0)).any():
            joint = JOINTS[outside.argmax()]
            return f"{joint} would come too near its stop {where}. {RECALIBRATE}"
        if np.abs(np.diff(angles_rad, axis=0)).max(initial=0) > MAX_JUMP_RAD:
            return f"a step {where} is too large for the guard."
        if (shares := loads.lifting_share(angles_rad[::4]).max(axis=0)).max() > 1:
            joint = JOINTS[shares.argmax()]
            limits = [stated(arm.registers[joint], r) for r in ("Torque_Limit", "Overload_Torque")]
            return (
                f"{joint} would need {shares.max():.0%} of the torque that it has on "
                f"{arm.supply_v:.1f} V {where}. Lighten the payload. Its {' and its '.join(limits)}"
                ", where a new servo has 1000 and 80."
            )
        if obstacle := clearance.obstacle(angles_rad, PLAN_MARGINS_M):
            return f"{obstacle} {where}. {MORE_ROOM}"
    return None
