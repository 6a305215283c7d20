"""Weighs the joints' signs by the trace that gravity leaves in the tracking error.

Commands and readings share one frame, so nothing else in the motion depends on a sign. Averaged
over half a second, a servo's error is its load divided by its stiffness, plus lag and friction.
Each hypothesis is judged by how well a regression of that form fits.
"""

from collections.abc import Sequence

import numpy as np

from sim2real_calib.arm.so101 import JOINTS
from sim2real_calib.arrays import Floats
from sim2real_calib.fit.windows import Window
from sim2real_calib.model.base import BaseModel
from sim2real_calib.model.loads import Mounting, loads_along

PITCHING = [JOINTS.index(joint) for joint in ("shoulder_lift", "elbow_flex", "wrist_flex")]

_STEP_S = 0.05
_BLOCK = 10
_FRESH_S = 1.0
_INDEPENDENT_S = 1.5
_MAX_SAMPLES = 100
_OFFSET_RAD = 0.25
_PAYLOAD_KG = 0.05
_BIAS_RAD = 0.001
_MODEL_ERROR_RAD = 0.001
_STIFFNESSES_NM_RAD = np.geomspace(2, 45, 12)


def log_evidence(base: BaseModel, windows: Sequence[Window], hypotheses: Floats) -> Floats:
    """Return the evidence for each row of signs. A contact can mislead it."""
    poses_rad, errors_rad, terms = map(np.concatenate, zip(*map(_blocks, windows), strict=True))
    if np.isnan(errors_rad).all():
        return np.zeros(len(hypotheses))
    return np.array([_regress(base, signs, poses_rad, errors_rad, terms) for signs in hypotheses])


def _blocks(window: Window) -> tuple[Floats, Floats, Floats]:
    """Return, by block, the mean pose, the mean error, and the other terms that explain it."""
    motion = window.motion
    time_s = motion.steps_s(_STEP_S)
    angles_rad = motion.readings_at(time_s)
    speeds = np.gradient(angles_rad, _STEP_S, axis=0)
    # At rest, friction still acts against the latest motion.
    moving = np.abs(speeds) > 0.02
    latest = np.maximum.accumulate(moving * np.arange(len(time_s))[:, None])
    directions = np.take_along_axis(np.sign(speeds) * moving, latest, axis=0)
    terms = np.dstack(
        [directions, speeds, speeds * np.abs(speeds), np.gradient(speeds, _STEP_S, axis=0)]
    )
    commands_rad = motion.mean_commands(_STEP_S)
    errors_rad = (commands_rad + np.roll(commands_rad, 1, axis=0)) / 2 - angles_rad
    # A joint that has not moved for a while can be anywhere within its friction.
    errors_rad[(np.arange(len(time_s))[:, None] - latest) * _STEP_S > _FRESH_S] = np.nan
    errors_rad[directions == 0] = np.nan

    def means(values: Floats) -> Floats:
        tail = values[len(values) % _BLOCK or _BLOCK :]
        return np.asarray(tail.reshape(-1, _BLOCK, *values.shape[1:]).mean(axis=1))

    return means(angles_rad), means(errors_rad)[:, PITCHING], means(terms)[:, PITCHING]


def _regress(
    base: BaseModel, signs: Floats, poses_rad: Floats, errors_rad: Floats, terms: Floats
) -> float:
    # A long period leaves gravity alone.
    loads = loads_along(base, Mounting(signs, np.zeros(len(JOINTS)), 0.0), poses_rad, 1e3)
    used = ~np.isnan(errors_rad)
    joints = np.eye(len(PITCHING))[np.nonzero(used)[1]]
    counts = joints.sum(axis=0).clip(min=1)
    shares = np.minimum(_BLOCK * _STEP_S / _INDEPENDENT_S, _MAX_SAMPLES / counts)
    torque_nm, errors_rad, terms = loads.torque_nm[:, PITCHING][used], errors_rad[used], terms[used]

    # Each column is scaled to what its coefficient may plausibly be.
    load_friction_nm = terms[:, 0] * np.abs(torque_nm)
    torques_nm = np.column_stack(
        [
            loads.slopes[:, PITCHING][used][:, [*PITCHING, -1]] * [*[_OFFSET_RAD] * 3, _PAYLOAD_KG],
            joints * 0.15 * torque_nm[:, None],
            0.15 * load_friction_nm,
        ]
    )
    own = (joints[:, :, None] * terms[:, None]).reshape(len(joints), -1)
    others_rad = np.hstack([_BIAS_RAD * joints, 0.05 * own])
    best = -np.inf
    for stiffness in _STIFFNESSES_NM_RAD:
        design = np.hstack([torques_nm / stiffness, others_rad])
        target = errors_rad - (torque_nm + 0.2 * load_friction_nm) / stiffness
        weights = joints @ shares / 0.01**2
        for _ in range(4):
            weighted = design.T * weights
            solution = np.linalg.solve(weighted @ design + np.eye(len(weighted)), weighted @ target)
            # Laplace noise, so that contacts and steps do not decide.
            sizes_rad = np.hypot(target - design @ solution, _MODEL_ERROR_RAD)
            scales_rad = (sizes_rad @ joints / counts).clip(min=_MODEL_ERROR_RAD)
            weights = joints @ (shares / scales_rad) / sizes_rad
        best = max(best, -(shares * counts) @ np.log(scales_rad) - solution @ solution / 2)
    return float(best)
