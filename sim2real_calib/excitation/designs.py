"""The motions on offer, by name. docs/excitation.md explains the choices."""

from collections.abc import Sequence

import numpy as np

from sim2real_calib.arm.so101 import JOINTS
from sim2real_calib.arrays import Floats
from sim2real_calib.errors import InputError
from sim2real_calib.excitation import plan
from sim2real_calib.excitation.plan import Design, Peaks, Piece
from sim2real_calib.logs.recording import Role
from sim2real_calib.safety.route import glide

type Pitches = tuple[float, float, float]
"""The angles of lift, elbow and wrist, in radians."""

_AMPLITUDES_RAD = np.array([0.4, 0.25, 0.25, 0.35, 0.45, 0.4])
_STEPS_RAD = plan.growing_steps(0.2, 0.33)
_ALONE = [
    Peaks(angle_rad, speed_rad_s, 36.0)  # Just under the firmware's profile.
    for angle_rad, speed_rad_s in zip(_AMPLITUDES_RAD, (1.7, 1.6, 1.8, 2.0, 2.5, 1.8), strict=True)
]
TOGETHER = [
    Peaks(angle_rad, speed_rad_s, 18.0)
    for angle_rad, speed_rad_s in zip(_AMPLITUDES_RAD, (1.2, 0.9, 1.1, 1.7, 2.0, 1.8), strict=True)
]
"""The inner joints' speeds add up at the tool tip, which must stay under 0.7 m/s."""
_TRAVEL_RAD_S = 1.1
_TONES_HZ = np.geomspace(0.35, 3.0, 3 * len(JOINTS)).reshape(3, -1).T
"""Three tones for each joint, which no other joint shares."""
_BANDS_HZ = np.outer(0.87 ** np.array([2, 5, 3, 1, 4, 0]), (1.0, 3.0))
"""Chirps that run together are never at one frequency."""
_SLOW_TONES_HZ = _TONES_HZ / 6

_ALTERNATE = np.array([1, -1, 1, -1, 1, -1])
"""Neighbours move against each other, which keeps the gripper's speed and the base's load low."""

_PITCHING = slice(1, 4)
POSES_RAD: dict[str, Pitches] = {
    "reaching out": (0.2, -1.15, -0.35),
    "upright": (-0.7, -1.15, 0.95),
    "hand raised": (-0.95, 0.15, -0.9),
    "drawn in": (-0.95, -0.1, 0.9),
    "elbow forwards": (-0.6, 0.3, -0.9),
}
"""Gravity, the only evidence of offsets and payload, pulls each joint both ways along this tour."""
_HELD_OUT_POSE_RAD = (-0.1, -0.7, 0.25)


class Script:
    """Collects pieces, each about the pose that the arm was last sent to."""

    def __init__(self, home_rad: Floats, signs: Floats, seed: int = 0) -> None:
        self.pieces: list[Piece] = []
        self._home_rad = self._pose_rad = home_rad
        self._signs = signs
        self._random = np.random.default_rng(seed)

    def go(self, name: str, pitches_rad: Pitches | None, role: Role = "fit") -> None:
        """Move to these angles, or home."""
        self.pieces.append(Piece(f"move: {name}", role, self._travel([pitches_rad])))

    def sweep(self, name: str, stops_rad: Sequence[Pitches | None]) -> None:
        """Move through these poses, while the joints that carry no weight drift to and fro."""
        path_rad = self._travel(stops_rad)
        drift_rad = self.multisines((len(path_rad) - 1) * plan.STEP_S, _SLOW_TONES_HZ)
        drift_rad[:, _PITCHING] = 0
        self.pieces.append(Piece(f"sweep: {name}", "fit", path_rad + self._signs * drift_rad))

    def add(self, name: str, motion_rad: Floats, role: Role = "fit") -> None:
        self.pieces.append(Piece(name, role, self._pose_rad + self._signs * motion_rad))

    def multisines(
        self, duration_s: float, tones_hz: Floats = _TONES_HZ, peaks: Sequence[Peaks] = TOGETHER
    ) -> Floats:
        """Return a column for each joint, with phases that no earlier call had."""
        return np.column_stack(
            [
                plan.multisine(own, duration_s, own_hz, self._random)
                for own, own_hz in zip(peaks, tones_hz, strict=True)
            ]
        )

    def warm_up(self) -> None:
        """Begin small and slow, so that a blocked joint shows before anything is fast."""
        self.add("slow reversals: home", reversals_together())

    def wind_up(self) -> None:
        """From home, measure repeatability, make motion to score on, and come home again."""
        self.repeat(2.0)
        self.go("held-out pose", _HELD_OUT_POSE_RAD, "held_out")
        self.add("held out: multisine", self.multisines(5.0), "held_out")
        self.go("home again", None, "held_out")

    def repeat(self, duration_s: float) -> None:
        # The pause lets the arm settle, so that both passes start alike.
        motion_rad = np.pad(self.multisines(duration_s), ((round(0.3 / plan.STEP_S), 0), (0, 0)))
        for count in (1, 2):
            self.add(f"repeat {count}", motion_rad, "repeat")

    def _travel(self, stops_rad: Sequence[Pitches | None]) -> Floats:
        poses_rad = [self._pose_rad]
        for pitches_rad in stops_rad:
            poses_rad.append(self._home_rad.copy())
            if pitches_rad is not None:
                poses_rad[-1][_PITCHING] = self._signs[_PITCHING] * pitches_rad
        self._pose_rad = poses_rad[-1]
        return glide(poses_rad, _TRAVEL_RAD_S, plan.STEP_S)


def reversals_together() -> Floats:
    return np.outer(plan.slow_reversals(1, 3.5), _ALTERNATE * _AMPLITUDES_RAD)


def steps_together() -> Floats:
    return np.outer(_STEPS_RAD, 0.75 * _ALTERNATE)


def steps_alone(joint: str) -> Floats:
    return np.outer(_STEPS_RAD, np.array(JOINTS) == joint)


def chirps_together() -> Floats:
    chirps_rad = [plan.chirp(own, 2.5, band) for own, band in zip(TOGETHER, _BANDS_HZ, strict=True)]
    return np.asarray(_ALTERNATE * np.column_stack(chirps_rad))


def _full(home_rad: Floats, signs: Floats) -> list[Piece]:
    script = Script(home_rad, signs)
    script.warm_up()
    # These are brief, because all joints together tell about six times as much in the same time.
    alone_rad = script.multisines(1.0, peaks=_ALONE)
    for index, (joint, axis) in enumerate(zip(JOINTS, np.eye(len(JOINTS)), strict=True)):
        chirp_rad = plan.chirp(_ALONE[index], 1.2, (1.2, 3.5))
        script.add(f"steps: {joint}", steps_alone(joint))
        script.add(f"chirp: {joint}", np.outer(chirp_rad, axis))
        script.add(f"multisine: {joint}", alone_rad * axis)
    script.add("steps: all joints", steps_together())
    script.add("chirp: all joints", chirps_together())
    for name, pitches_rad in POSES_RAD.items():
        script.go(name, pitches_rad)
        script.add(f"multisine: {name}", script.multisines(3.0))
    # Friction turns round on the way back and gravity does not, which tells them apart.
    script.sweep("the same way back", [*list(POSES_RAD.values())[-2::-1], None])
    script.wind_up()
    return script.pieces


def _short(home_rad: Floats, signs: Floats) -> list[Piece]:
    script = Script(home_rad, signs)
    script.add("steps: all joints", np.outer(plan.growing_steps(0.15, 0.3), _ALTERNATE))
    script.repeat(1.2)
    script.add("held out: multisine", script.multisines(1.5), "held_out")
    return script.pieces


def _probe(home_rad: Floats, signs: Floats) -> list[Piece]:
    script = Script(home_rad, signs, seed=1)
    # A slipped horn changes the load most where its link stands upright, and a payload least.
    script.sweep("upright", [POSES_RAD["upright"]])
    script.add("multisine: upright", script.multisines(4.0))
    script.go("reaching out", POSES_RAD["reaching out"])
    script.add("multisine: reaching out", script.multisines(2.5))
    script.go("home", None)
    # Steps show delay, and the D term and saturation, which tell the supply from the gain.
    script.add("steps: all joints", steps_together())
    return script.pieces


DESIGNS: dict[str, Design] = {"full": _full, "short": _short, "probe": _probe}
"""``short`` stays in one pose. It tries out a set-up, but cannot show offsets.

``probe`` is for ``check``, and too brief to calibrate from.
"""


def find_design(name: str) -> Design:
    if name not in DESIGNS:
        raise InputError(f"there is no plan '{name}', only {', '.join(DESIGNS)}")
    return DESIGNS[name]
