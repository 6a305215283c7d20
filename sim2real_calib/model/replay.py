"""Predicts a log from its commands and its first reading, with a band that holds the real arm.

The band joins two things: the error that the fit left, and the spread of the posterior's replays.
"""

import copy
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import mujoco
import numpy as np
from mujoco import rollout

from sim2real_calib.arrays import Floats
from sim2real_calib.estimation.parameters import Values
from sim2real_calib.files import PathLike
from sim2real_calib.logs.recording import (
    Motion,
    Recording,
    arm_motion,
    interpolate,
    moving_average,
    split_episodes,
)
from sim2real_calib.manifest import ServoManifest, load_servo_manifest
from sim2real_calib.model.base import BaseModel, Mounting
from sim2real_calib.model.calibration import Calibration, load_samples
from sim2real_calib.model.full import Servos
from sim2real_calib.model.residual import Residual
from sim2real_calib.model.surrogate import STEP_S, Candidates, Singles, Surrogate

_STATE = mujoco.mjtState.mjSTATE_FULLPHYSICS
_PRIMING_S = 0.4  # Derived: longer than any delay that a fit allows.
_BLOCK_ROWS = 4096  # A standard deviation copies its input, and an hour of that is 0.5 GB.

COVERAGE = 0.9  # The share of the readings that the band holds.
BAND_SIGMAS = 1.645  # Derived: the normal distribution's half width at that share.


@dataclass(frozen=True)
class BandConfig:
    """How the band's width is found. Tuned by judgement."""

    members: int = 32  # Posterior samples that are replayed.
    activity_s: float = 0.6  # The error grows with the RMS speed over this time,
    growths_s_rad: tuple[float, ...] = (0, 0.25, 0.5, 1, 2, 4)  # at one of these relative rates.


BAND = BandConfig()


@dataclass(frozen=True)
class ErrorBound:
    """The error that the fit left, by joint: a 90% bound at rest, which grows with the speed."""

    at_rest_rad: Floats
    per_speed_s: Floats

    @classmethod
    def stored_in(cls, manifest: ServoManifest) -> Self:
        entries = [joint.leftover for joint in manifest.joints.values()]
        return cls(*np.transpose([(each.at_rest_rad, each.per_speed_s) for each in entries]))

    @classmethod
    def covering(cls, errors_rad: Floats, unknown_rad: Floats, activity_rad_s: Floats) -> Self:
        """Return the bound with which the band just holds its share of these rows of errors."""
        needed_rad = np.sqrt((errors_rad**2 - unknown_rad**2).clip(min=0))
        read, lines = ~np.isnan(needed_rad), []
        for joint, rows in enumerate(read.T):
            # A joint that was not logged takes after all the others.
            cells = np.s_[rows, joint] if rows.any() else read
            lines.append(_quantile_line(needed_rad[cells], activity_rad_s[cells]))
        return cls(*np.transpose(lines))

    def along(self, time_s: Floats, predicted_rad: Floats) -> Floats:
        """Return the bound at each row of a prediction, in radians."""
        return self.at_rest_rad + self.per_speed_s * activity_rad_s(time_s, predicted_rad)


def predict(
    folder: PathLike, recording: Recording, band: bool = False
) -> tuple[Floats, dict[str, Floats]]:
    """Return the log's times and the full model's ``<joint>_pos``, in the arm's frame.

    A folder's learned residual is included. With ``band``, ``<joint>_low`` and ``<joint>_high``
    hold the real arm nine times in ten.
    """
    folder, manifest = Path(folder), load_servo_manifest(folder)
    calibration, residual = Calibration.from_manifest(manifest, folder), Residual.load(folder)
    robot, frames = calibration.robot, calibration.frames
    base = BaseModel.load(folder / robot.mjcf_path.name, robot)
    motion = arm_motion(replace(recording, robot=robot))

    def replay(episode: Motion) -> Floats:
        model_rad = replay_full(base.model, calibration, episode.mapped(frames.arm_to_model))
        angles_rad = frames.model_to_arm(model_rad)
        return residual.corrected(episode, angles_rad) if residual else angles_rad

    angles_rad = np.concatenate([replay(each) for each in split_episodes(recording, motion)])
    columns = {"pos": angles_rad}
    if band:
        mounting = Mounting(calibration.signs, calibration.offsets_rad, payload_kg=0)
        surrogate = Surrogate(base, mounting, replace(motion, readings=angles_rad))
        members_rad = surrogate.predict(Candidates(load_members(folder, calibration), "full"))
        bound = ErrorBound.stored_in(manifest)
        half_rad = np.hypot(bound.along(motion.time_s, angles_rad), unknown_rad(members_rad))
        columns |= {"low": angles_rad - half_rad, "high": angles_rad + half_rad}
    return motion.time_s, {
        f"{joint}_{kind}": values[:, index]
        for kind, values in columns.items()
        for index, joint in enumerate(robot.joint_names)
    }


def replay_mjcf(model: mujoco.MjModel, motion: Motion) -> Floats:
    """Return the angles at the readings' times, all in the model's frame."""
    data, step_s = mujoco.MjData(model), model.opt.timestep
    start_rad = motion.readings_at(motion.time_s[:1])[0]
    commands_rad = motion.commands_at(motion.steps_s(step_s))
    data.ctrl = commands_rad[0]
    for _ in range(round(_PRIMING_S / step_s)):  # Delay buffers and motors start at zero.
        data.qpos, data.qvel = start_rad, 0
        mujoco.mj_step(model, data)
    data.qpos, data.qvel = start_rad, 0
    state = np.empty(mujoco.mj_stateSize(model, _STATE))
    mujoco.mj_getState(model, data, state, _STATE)
    states, _ = rollout.rollout(model, data, state, commands_rad[None])
    return _at_readings(motion, np.vstack([start_rad, states[0, :, 1 : 1 + model.nq]]), step_s)


def replay_full(model: mujoco.MjModel, calibration: Calibration, motion: Motion) -> Floats:
    """Return the full model's angles at the readings' times, with nothing in the arm's way."""
    model = copy.copy(model)
    model.opt.timestep, model.opt.integrator = STEP_S, mujoco.mjtIntegrator.mjINT_EULER
    model.opt.disableflags |= mujoco.mjtDisableBit.mjDSBL_CONSTRAINT
    model.opt.disableflags |= mujoco.mjtDisableBit.mjDSBL_ACTUATION
    data = mujoco.MjData(model)
    servos, ctrl, qpos = Servos(model, data, calibration), data.ctrl, data.qpos
    commands_rad = motion.mean_commands(STEP_S)
    angles_rad = np.empty((len(commands_rad) + 1, model.nq))
    angles_rad[0] = qpos[:] = motion.readings_at(motion.time_s[:1])[0]
    for step, command_rad in enumerate(commands_rad, 1):
        ctrl[:] = command_rad
        servos.step()
        angles_rad[step] = qpos
    return _at_readings(motion, angles_rad, STEP_S)


def load_members(folder: str | Path, calibration: Calibration) -> Values:
    """Return the band's posterior samples, less the payload that so101.xml already carries."""
    members = {name: rows[: BAND.members] for name, rows in load_samples(folder).items()}
    return members | {"payload": members["payload"] - calibration.values["payload"]}


def unknown_rad(members_rad: Floats | Singles) -> Floats:
    """Return the 90% half width of predictions that have the samples on their last axis."""
    blocks_rad = np.array_split(members_rad, len(members_rad) // _BLOCK_ROWS + 1)
    sigmas_rad = np.concatenate([each.std(axis=-1, dtype=float) for each in blocks_rad])
    return np.asarray(BAND_SIGMAS * sigmas_rad)


def activity_rad_s(time_s: Floats, predicted_rad: Floats) -> Floats:
    """Return each joint's RMS speed around each time."""
    squares = np.gradient(predicted_rad, time_s, axis=0) ** 2
    width = max(1, round(BAND.activity_s / np.median(np.diff(time_s))))
    return np.sqrt(moving_average(squares, width).clip(min=0))


def _quantile_line(needed_rad: Floats, activity_rad_s: Floats) -> tuple[float, float]:
    """Fit the bound's intercept and slope by quantile regression."""
    shapes = 1 + np.outer(BAND.growths_s_rad, activity_rad_s)
    at_rest_rad = np.quantile(needed_rad / shapes, COVERAGE, axis=1)
    excess = needed_rad - at_rest_rad[:, None] * shapes
    best = np.maximum(COVERAGE * excess, (COVERAGE - 1) * excess).sum(axis=1).argmin()
    return at_rest_rad[best], at_rest_rad[best] * BAND.growths_s_rad[best]


def _at_readings(motion: Motion, angles_rad: Floats, step_s: float) -> Floats:
    steps_s = motion.time_s[0] + step_s * np.arange(len(angles_rad), dtype=float)
    return interpolate(motion.time_s, steps_s, angles_rad)
