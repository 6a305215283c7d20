"""Replays commands in MuJoCo, from rest at the first reading."""

import copy
from dataclasses import replace
from os import PathLike
from pathlib import Path

import mujoco
import numpy as np
from mujoco import rollout

from sim2real_calib.arm.so101 import JOINTS
from sim2real_calib.arrays import Floats
from sim2real_calib.logs.motion import Motion, arm_motion, interpolate, split_episodes
from sim2real_calib.logs.recording import Recording
from sim2real_calib.model.band import half_width_rad
from sim2real_calib.model.base import BaseModel
from sim2real_calib.model.calibration import MJCF_NAME, Calibration
from sim2real_calib.model.full import Servos
from sim2real_calib.model.residual import Residual
from sim2real_calib.model.surrogate import STEP_S

_PRIMING_S = 0.4
_STATE = mujoco.mjtState.mjSTATE_FULLPHYSICS


def predict(
    folder: str | PathLike[str], recording: Recording, band: bool = False
) -> tuple[Floats, dict[str, Floats]]:
    """Return the log's times and the full model's ``<joint>_pos``, in the arm's frame.

    A folder's learned residual is included. With ``band``, ``<joint>_low`` and ``<joint>_high``
    hold the real arm nine times in ten.
    """
    folder = Path(folder)
    calibration, motion = Calibration.load(folder), arm_motion(recording)
    signs, offsets_rad = calibration.signs, calibration.offsets_rad
    base, residual = BaseModel.load(folder / MJCF_NAME), Residual.load(folder)

    def replay(episode: Motion) -> Floats:
        angles_rad = replay_full(base.model, calibration, episode.mapped(signs, offsets_rad))
        angles_rad = signs * (angles_rad - offsets_rad)
        return residual.corrected(episode, angles_rad) if residual else angles_rad

    angles_rad = np.concatenate([replay(each) for each in split_episodes(recording, motion)])
    columns = {"pos": angles_rad}
    if band:
        half_rad = half_width_rad(folder, base, calibration, replace(motion, readings=angles_rad))
        columns |= {"low": angles_rad - half_rad, "high": angles_rad + half_rad}
    return motion.time_s, {
        f"{joint}_{kind}": values[:, index]
        for kind, values in columns.items()
        for index, joint in enumerate(JOINTS)
    }


def replay_mjcf(model: mujoco.MjModel, motion: Motion) -> Floats:
    """Return the angles at the readings' times, as score scripts do, all in the model's frame."""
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
    for step, ctrl[:] in enumerate(commands_rad, 1):
        servos.step()
        angles_rad[step] = qpos
    return _at_readings(motion, angles_rad, STEP_S)


def _at_readings(motion: Motion, angles_rad: Floats, step_s: float) -> Floats:
    steps_s = motion.time_s[0] + step_s * np.arange(len(angles_rad), dtype=float)
    return interpolate(motion.time_s, steps_s, angles_rad)
