"""The motions on offer, and the test signals in them. docs/excitation.md explains the choices."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from sim2real_calib.arm.so101 import JOINTS, SO101
from sim2real_calib.arrays import Floats
from sim2real_calib.errors import InputError
from sim2real_calib.excitation.plan import STEP_S, Design, Piece
from sim2real_calib.logs.recording import Role
from sim2real_calib.safety.description import ArmDescription
from sim2real_calib.safety.route import glide, way_out


@dataclass(frozen=True)
class MotionConfig:
    """What the designs share. Tuned by judgement, unless marked. Rows of six are by joint."""

    amplitudes_rad: tuple[float, ...] = (0.4, 0.25, 0.25, 0.35, 0.45, 0.4)
    alone_rad_s: tuple[float, ...] = (1.7, 1.6, 1.8, 2.0, 2.5, 1.8)
    alone_rad_s2: float = 36.0  # Derived: just under the firmware's profile.
    # Derived: the inner joints' speeds add up at the tool tip, which must stay under 0.7 m/s.
    together_rad_s: tuple[float, ...] = (1.2, 0.9, 1.1, 1.7, 2.0, 1.8)
    together_rad_s2: float = 18.0
    travel_rad_s: float = 1.1
    fade_s: float = 0.3  # A smooth signal takes this long to begin, and to end.
    step_rad: float = 0.2
    step_hold_s: float = 0.33
    step_levels: tuple[float, ...] = (0.2, -0.2, 0.5, -0.5, 1, -1, 0)  # As shares of a step,
    together_step_share: float = 0.75  # which is smaller when all joints take it.
    reversal_s: float = 3.5
    chirp_s: float = 2.5
    chirp_band_hz: tuple[float, float] = (1.0, 3.0)
    chirp_band_ratio: float = 0.87  # So that no two chirps are at one frequency, each joint's band
    chirp_band_powers: tuple[int, ...] = (2, 5, 3, 1, 4, 0)  # is lower by its power of this ratio.
    multisine_s: float = 3.0
    tone_band_hz: tuple[float, float] = (0.35, 3.0)
    tones_per_joint: int = 3  # No two joints share one.
    phase_draws: int = 16
    drift_slowdown: int = 6  # Of the tones, during a sweep.
    settling_s: float = 0.3  # Before each repeat, so that both start alike.
    repeat_s: float = 2.0
    held_out_s: float = 5.0
    # A joint alone is brief, because all together tell about six times as much in the same time.
    alone_multisine_s: float = 1.0
    alone_chirp_s: float = 1.2
    alone_chirp_band_hz: tuple[float, float] = (1.2, 3.5)
    short_step_rad: float = 0.15  # These four are the short design's,
    short_step_hold_s: float = 0.3
    short_repeat_s: float = 1.2
    short_held_out_s: float = 1.5
    probe_upright_s: float = 4.0  # and these two the probe's.
    probe_reaching_s: float = 2.5
    # Tuned on the forecast of the offsets and the payload: gravity pulls each joint both ways.
    tour: tuple[str, ...] = ("reaching out", "upright", "hand raised", "drawn in", "elbow forwards")


MOTION = MotionConfig()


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


def _by_joint(speeds_rad_s: Sequence[float], acceleration_rad_s2: float) -> list[Peaks]:
    pairs = zip(MOTION.amplitudes_rad, speeds_rad_s, strict=True)
    return [Peaks(angle_rad, speed_rad_s, acceleration_rad_s2) for angle_rad, speed_rad_s in pairs]


TOGETHER = _by_joint(MOTION.together_rad_s, MOTION.together_rad_s2)
ALTERNATE = np.resize([1, -1], len(JOINTS))
"""Neighbours move against each other, which keeps the gripper's speed and the base's load low."""

_ALONE = _by_joint(MOTION.alone_rad_s, MOTION.alone_rad_s2)
_ALL_TONES_HZ = np.geomspace(*MOTION.tone_band_hz, MOTION.tones_per_joint * len(JOINTS))
_TONES_HZ = _ALL_TONES_HZ.reshape(-1, len(JOINTS)).T
_LOADED = SO101.gravity_loaded


class Script:
    """Collects an arm's pieces, each about the pose that it was last sent to, at first home."""

    def __init__(self, arm: ArmDescription, seed: int = 0) -> None:
        self.pieces: list[Piece] = []
        self._pose_rad, self._signs = way_out(arm)[-1], arm.signs
        self._random = np.random.default_rng(seed)

    def go(self, pose: str, role: Role = "fit", name: str | None = None) -> None:
        """Move to one of the robot's named poses. Only the gravity-loaded joints take part."""
        self.pieces.append(Piece(f"move: {name or pose}", role, self._travel([pose])))

    def sweep(self, name: str, poses: Sequence[str]) -> None:
        """Move through these poses, while the joints that carry no weight drift to and fro."""
        path_rad = self._travel(poses)
        drift_rad = self.multisines((len(path_rad) - 1) * STEP_S, _TONES_HZ / MOTION.drift_slowdown)
        drift_rad[:, _LOADED] = 0
        self.pieces.append(Piece(f"sweep: {name}", "fit", path_rad + self._signs * drift_rad))

    def add(self, name: str, motion_rad: Floats, role: Role = "fit") -> None:
        self.pieces.append(Piece(name, role, self._pose_rad + self._signs * motion_rad))

    def multisines(
        self, duration_s: float, tones_hz: Floats = _TONES_HZ, peaks: Sequence[Peaks] = TOGETHER
    ) -> Floats:
        """Return a column for each joint, with phases that no earlier call had."""
        joints = zip(peaks, tones_hz, strict=True)
        return np.column_stack([multisine(own, duration_s, hz, self._random) for own, hz in joints])

    def warm_up(self) -> None:
        """Begin small and slow, so that a blocked joint shows before anything is fast."""
        self.add("slow reversals: home", reversals_together())

    def finish(self) -> None:
        """From home, measure repeatability, make motion to score on, and come home again."""
        self.repeat(MOTION.repeat_s)
        self.go("held-out pose", "held_out")
        self.add("held out: multisine", self.multisines(MOTION.held_out_s), "held_out")
        self.go("home", "held_out", name="home again")

    def repeat(self, duration_s: float) -> None:
        settling_rows = round(MOTION.settling_s / STEP_S)
        motion_rad = np.pad(self.multisines(duration_s), ((settling_rows, 0), (0, 0)))
        for count in (1, 2):
            self.add(f"repeat {count}", motion_rad, "repeat")

    def _travel(self, poses: Sequence[str]) -> Floats:
        poses_rad = np.tile(self._pose_rad, (1 + len(poses), 1))
        for pose_rad, name in zip(poses_rad[1:], poses, strict=True):
            pose_rad[_LOADED] = (self._signs * SO101.poses_rad[name])[_LOADED]
        self._pose_rad = poses_rad[-1]
        return glide(list(poses_rad), MOTION.travel_rad_s, STEP_S)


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
        for phases in random.uniform(0, math.tau, (MOTION.phase_draws, len(tones_hz)))
    ]
    return max(draws_rad, key=lambda draw_rad: float(np.diff(draw_rad).std()))


def reversals_together() -> Floats:
    """Pass each angle slowly in both directions, which tells friction from gravity."""
    time_s = _times(MOTION.reversal_s)
    wave = np.sin(math.tau * time_s / MOTION.reversal_s) * _fade(time_s)
    return np.outer(wave, ALTERNATE * MOTION.amplitudes_rad)


def steps_together() -> Floats:
    return np.outer(_growing_steps(), MOTION.together_step_share * ALTERNATE)


def steps_alone(joint: str) -> Floats:
    return np.outer(_growing_steps(), np.array(JOINTS) == joint)


def chirps_together() -> Floats:
    shares = MOTION.chirp_band_ratio ** np.array(MOTION.chirp_band_powers)
    joints = zip(TOGETHER, np.outer(shares, MOTION.chirp_band_hz), strict=True)
    chirps_rad = [chirp(peaks, MOTION.chirp_s, band_hz) for peaks, band_hz in joints]
    return np.asarray(ALTERNATE * np.column_stack(chirps_rad))


def find_design(name: str) -> Design:
    if name not in DESIGNS:
        raise InputError(f"there is no plan '{name}', only {', '.join(DESIGNS)}")
    return DESIGNS[name]


def _full(arm: ArmDescription) -> list[Piece]:
    script = Script(arm)
    script.warm_up()
    alone_rad = script.multisines(MOTION.alone_multisine_s, peaks=_ALONE)
    for index, (joint, axis) in enumerate(zip(JOINTS, np.eye(len(JOINTS)), strict=True)):
        chirp_rad = chirp(_ALONE[index], MOTION.alone_chirp_s, MOTION.alone_chirp_band_hz)
        script.add(f"steps: {joint}", steps_alone(joint))
        script.add(f"chirp: {joint}", np.outer(chirp_rad, axis))
        script.add(f"multisine: {joint}", alone_rad * axis)
    script.add("steps: all joints", steps_together())
    script.add("chirp: all joints", chirps_together())
    for pose in MOTION.tour:
        script.go(pose)
        script.add(f"multisine: {pose}", script.multisines(MOTION.multisine_s))
    # Friction turns round on the way back and gravity does not, which tells them apart.
    script.sweep("the same way back", [*reversed(MOTION.tour[:-1]), "home"])
    script.finish()
    return script.pieces


def _short(arm: ArmDescription) -> list[Piece]:
    """Stay in one pose. That tries out a set-up, but cannot show offsets."""
    script = Script(arm)
    steps_rad = _growing_steps(MOTION.short_step_rad, MOTION.short_step_hold_s)
    script.add("steps: all joints", np.outer(steps_rad, ALTERNATE))
    script.repeat(MOTION.short_repeat_s)
    script.add("held out: multisine", script.multisines(MOTION.short_held_out_s), "held_out")
    return script.pieces


def _probe(arm: ArmDescription) -> list[Piece]:
    """Show ``check`` whether the arm has changed. This is too brief to calibrate from."""
    script = Script(arm, seed=1)
    # A slipped horn changes the load most where its link stands upright, and a payload least.
    script.sweep("upright", ["upright"])
    script.add("multisine: upright", script.multisines(MOTION.probe_upright_s))
    script.go("reaching out")
    script.add("multisine: reaching out", script.multisines(MOTION.probe_reaching_s))
    script.go("home")
    # Steps show delay, and the D term and saturation, which tell the supply from the gain.
    script.add("steps: all joints", steps_together())
    return script.pieces


DESIGNS: dict[str, Design] = {"full": _full, "short": _short, "probe": _probe}


def _growing_steps(
    amplitude_rad: float = MOTION.step_rad, hold_s: float = MOTION.step_hold_s
) -> Floats:
    """Jump to either side, further each time. The guard rounds the edges to its own limits."""
    levels = np.repeat(MOTION.step_levels, round(hold_s / STEP_S))
    return amplitude_rad * np.pad(levels, (1, 0))


def _times(duration_s: float) -> Floats:
    return np.linspace(0, duration_s, round(duration_s / STEP_S) + 1)


def _fade(time_s: Floats) -> Floats:
    edge = np.minimum(time_s, time_s[-1] - time_s).clip(max=MOTION.fade_s) / MOTION.fade_s
    return np.asarray(np.sin(math.pi / 2 * edge) ** 2)
