"""Scores the models on held-out motion in MuJoCo itself, and analyses the error that is left."""

from collections import defaultdict
from collections.abc import Container, Iterator, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass

import mujoco
import numpy as np
from mujoco import mjtStage
from mujoco.batch import Batch
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from sim2real_calib.arm.robot import JointFrames
from sim2real_calib.arm.sts3215 import RAD_PER_TICK
from sim2real_calib.arrays import Bools, Floats
from sim2real_calib.errors import InputError
from sim2real_calib.estimation.posterior import Interval
from sim2real_calib.logs.recording import Motion, Recording
from sim2real_calib.logs.windows import Exclusion, Window
from sim2real_calib.model.base import BaseModel
from sim2real_calib.model.calibration import Calibration
from sim2real_calib.model.replay import replay_full, replay_mjcf

MODELS = ("stock", "drop_in", "full")
_MAIN_PARAMETERS = ("delay", "stiffness", "damping", "friction", "armature", "torque_limit")


@dataclass(frozen=True)
class ScoreConfig:
    """How errors are measured and explained. Tuned by judgement."""

    min_scored_s: float = 0.3
    settling_s: float = 0.3  # Repeated segments are compared from this long after their start,
    repeat_step_s: float = 0.005  # at times this far apart.
    spectrum_step_s: float = 0.02
    spectrum_samples: int = 100  # In each of Welch's overlapping pieces.
    # A response is shown where the commands explain this share of the motion,
    min_coherence: float = 0.6
    min_command_rad: float = RAD_PER_TICK / 2  # and are at least this large.
    encoder_error_rad: float = RAD_PER_TICK * 2 / 3  # What even a perfect model leaves.
    error_ratio: float = 1.5  # One RMS error is clearly above another from this ratio.


SCORE = ScoreConfig()


@dataclass(frozen=True)
class Replay:
    """One window in the arm's frame: the readings that count, and each model's prediction."""

    window: Window
    readings_rad: Floats
    predicted_rad: Mapping[str, Floats]

    @property
    def counted(self) -> Bools:
        """Which rows have a reading of the arm that counts."""
        return np.asarray(np.isfinite(self.readings_rad[:, self.window.robot.is_arm]).any(axis=1))

    @property
    def counted_s(self) -> float:
        return self.window.period_s * int(self.counted.sum())

    def errors_rad(self, model: str) -> Floats:
        return self.predicted_rad[model] - self.readings_rad


def replay_models(
    stock: mujoco.MjModel,
    drop_in: mujoco.MjModel,
    calibration: Calibration,
    windows: Sequence[Window],
    exclusions: Sequence[Exclusion],
    pool: Executor,
) -> list[Replay]:
    """Replay windows through the stock model and both fitted ones."""
    drop_in.opt.disableflags |= mujoco.mjtDisableBit.mjDSBL_CONTACT
    # The stock model gets the gripper's offset, which anyone would correct without a calibration.
    offsets_rad = calibration.offsets_rad * calibration.robot.is_gripper
    stock_frames = JointFrames(np.ones_like(offsets_rad), offsets_rad)

    def replay(window: Window) -> Replay:
        as_logged = window.motion.mapped(stock_frames.arm_to_model)
        predicted_rad = {
            "stock": stock_frames.model_to_arm(replay_mjcf(stock, as_logged)),
            **replay_fitted(drop_in, calibration, window.motion),
        }
        return Replay(window, window.counted(exclusions), predicted_rad)

    replays = list(pool.map(replay, windows))
    if sum(each.counted_s for each in replays) < SCORE.min_scored_s:
        raise InputError(
            "no model can be scored: all the held-out motion looks like contact. Was the arm "
            "blocked, or carrying something else than in the rest of the logs?"
        )
    return replays


def scored(windows: Sequence[Window], other_limits: Container[int]) -> list[Window]:
    """Return the held-out windows: those of logs with the published acceleration limit, if any."""
    held_out = [window for window in windows if window.held_out]
    return [window for window in held_out if window.log not in other_limits] or held_out


def replay_fitted(
    drop_in: mujoco.MjModel, calibration: Calibration, motion: Motion
) -> dict[str, Floats]:
    """Return the drop-in's and the full model's angles. Like ``motion``, in the arm's frame."""
    frames = calibration.frames
    mapped = motion.mapped(frames.arm_to_model)
    return {
        "drop_in": frames.model_to_arm(replay_mjcf(drop_in, mapped)),
        "full": frames.model_to_arm(replay_full(drop_in, calibration, mapped)),
    }


def errors_deg(replays: Sequence[Replay], model: str) -> dict[str, float]:
    """Return the RMS error of each joint that was read and, as ``arm``, of all but the gripper."""
    errors = np.degrees(np.concatenate([replay.errors_rad(model) for replay in replays]))
    robot = replays[0].window.robot
    columns = {"arm": errors[:, robot.is_arm]} | dict(zip(robot.joint_names, errors.T, strict=True))
    return {
        name: float(np.sqrt(np.nanmean(column**2)))
        for name, column in columns.items()
        if not np.isnan(column).all()
    }


def tip_error_mm(
    base: BaseModel, calibration: Calibration, replays: Sequence[Replay], model: str
) -> float:
    """Return the RMS distance between the tool tips at the measured and at the predicted angles."""
    predicted = np.concatenate([replay.predicted_rad[model] for replay in replays])
    measured = np.concatenate([replay.readings_rad for replay in replays])
    counted = np.concatenate([replay.counted for replay in replays])
    poses_rad = np.array([predicted, np.where(np.isnan(measured), predicted, measured)])[:, counted]
    batch = Batch(base.model, 2 * int(counted.sum()), nthread=1)
    batch.qpos = calibration.frames.arm_to_model(np.concatenate(poses_rad))
    origins_m, frames = batch.bind("xpos"), batch.bind("xmat")
    batch.forward(stage=mjtStage.mjSTAGE_POS)
    one_m, other_m = base.tips_m(origins_m, frames).reshape(2, -1, 3)
    return 1000 * float(np.sqrt(np.mean(np.sum((one_m - other_m) ** 2, axis=1))))


def repeatability_rad(recordings: Sequence[Recording], replays: Sequence[Replay]) -> Floats | None:
    """Return how far each joint strays from its own mean path, if a plan repeated a segment.

    It compares the passes' residuals, because friction makes each begin where the last one ended.
    """
    differences = []
    for log, recording in enumerate(recordings):
        repeats = [each for each in recording.segments if each.role == "repeat"]
        own = [each for each in replays if each.window.log == log and each.counted_s]
        if len(repeats) > 1 and own:
            time_s = np.concatenate([each.window.motion.time_s for each in own])
            errors_rad = np.concatenate([each.errors_rad("full") for each in own])
            counted = np.isfinite(errors_rad).any(axis=1)
            into_s = np.arange(
                SCORE.settling_s, repeats[0].end_s - repeats[0].start_s, SCORE.repeat_step_s
            )
            rows = np.searchsorted(time_s[counted], [each.start_s + into_s for each in repeats])
            differences += list(np.diff(errors_rad[counted].take(rows, 0, mode="clip"), axis=0))
    if not differences:
        return None
    return np.asarray(np.sqrt(np.mean(np.nan_to_num(np.concatenate(differences)) ** 2, axis=0) / 2))


def errors_by_segment(
    recordings: Sequence[Recording], replays: Sequence[Replay]
) -> dict[str, Floats]:
    """Return the full model's errors for each kind of segment in a plan, or else for each log."""
    parts = defaultdict(list)
    for replay in replays:
        recording, time_s = recordings[replay.window.log], replay.window.motion.time_s
        errors_rad = replay.errors_rad("full")
        status = "held out" if replay.window.held_out else "fitted"
        spans = [(each.family, each.start_s, each.end_s) for each in recording.segments]
        for name, start_s, end_s in spans or [(recording.name, -np.inf, np.inf)]:
            rows = errors_rad[(start_s <= time_s) & (time_s < end_s)]
            if np.isfinite(rows).any():
                parts[f"{name}, {status}"].append(rows)
    return {name: np.concatenate(rows) for name, rows in parts.items()}


def spectra(replays: Sequence[Replay]) -> tuple[Floats, dict[str, Floats], dict[str, Floats]]:
    """Estimate spectra by Welch's method, with a column for each joint.

    Returns:
        The frequencies. Each model's error, as an RMS angle per √Hz. The response from command to
        angle, measured and of each model, which is NaN where commands do not explain the angle.
    """
    pieces = defaultdict(list)
    for replay in replays:
        for name, transforms in _transforms(replay):
            pieces[name].append(transforms)
    frequencies_hz = np.fft.rfftfreq(SCORE.spectrum_samples, SCORE.spectrum_step_s)[1:]
    if not pieces:
        return frequencies_hz, {}, {}
    angles = {name: np.concatenate(each) for name, each in pieces.items()}
    commands = angles.pop("commanded")
    power = np.mean(np.abs(commands) ** 2, axis=0) + 1e-30
    responses = {name: np.mean(x * commands.conj(), axis=0) / power for name, x in angles.items()}
    measured = angles.pop("measured")
    explained = np.abs(responses["measured"]) ** 2 * power
    clear = explained > SCORE.min_coherence * np.mean(np.abs(measured) ** 2, axis=0)
    clear &= power > SCORE.min_command_rad**2
    errors = {
        name: np.sqrt(np.mean(np.abs(x - measured) ** 2, axis=0)) for name, x in angles.items()
    }
    responses = {name: np.where(clear, x, np.nan) for name, x in responses.items()}
    return frequencies_hz, errors, responses


def _transforms(replay: Replay) -> Iterator[tuple[str, NDArray[np.complex128]]]:
    """Yield each signal's transforms by piece, frequency and joint, over unbroken pieces."""
    motion, taper = replay.window.motion, np.hanning(SCORE.spectrum_samples)
    time_s = np.arange(replay.window.start_s, replay.window.end_s, SCORE.spectrum_step_s)
    if len(time_s) < SCORE.spectrum_samples:
        return
    taper *= np.sqrt(2 * SCORE.spectrum_step_s / np.sum(taper**2))
    rows = np.searchsorted(motion.time_s, time_s).clip(max=len(motion.time_s) - 1)

    def pieces(values: Floats) -> Floats:
        return sliding_window_view(values[rows], len(taper), axis=0)[:: len(taper) // 2]

    whole = np.isfinite(pieces(replay.readings_rad)).all(axis=2, keepdims=True)
    signals = {"commanded": motion.commands_at(motion.time_s), "measured": replay.readings_rad}
    for name, values in (signals | dict(replay.predicted_rad)).items():
        kept = np.where(whole, pieces(values), 0)
        transforms = np.fft.rfft((kept - kept.mean(axis=2, keepdims=True)) * taper)
        yield name, transforms[..., 1:].transpose(0, 2, 1)


def likely_cause(
    joint: int,
    errors_rad: tuple[float, float],
    repeat_rad: float,
    intervals: Mapping[str, Interval],
    flawed_logs: bool,
) -> tuple[str, str]:
    """Name what keeps a joint's error from being lower, given its fitted and its held-out RMS."""
    fitted_rad, held_out_rad = errors_rad
    if held_out_rad < SCORE.error_ratio * max(repeat_rad, SCORE.encoder_error_rad):
        return "none", "It is about what the encoder and the arm's own repeatability allow."
    if bounded := [name for name in _MAIN_PARAMETERS if intervals[name].at_bound[joint]]:
        return "bound", f"The fit pressed {' and '.join(bounded)} against a bound."
    if held_out_rad > SCORE.error_ratio * fitted_rad:
        return "experiment", "It is much lower on the fitted motion, which is too unlike this."
    if flawed_logs:
        return "data", "The logs have made-up stamps, or much was left out of them."
    return "structure", "It is as high on the fitted motion, so more of that would not help."
