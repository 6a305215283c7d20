"""A plain position actuator, which every simulator has, refitted for a timestep.

    torque = clip(stiffness × (goal − angle) − speed_gain × speed, ±torque_limit)

The goal lags the command through either a first-order filter or a delay of whole steps. The real
servo lags more in faster motion, because of its acceleration limit. Here only the torque limit can
imitate that, so it comes out far below the real one, and has a floor.
"""

import itertools
from collections.abc import Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import mujoco
import numpy as np

from sim2real_calib.arm.so101 import JOINTS
from sim2real_calib.arrays import Bools, Floats
from sim2real_calib.errors import InputError
from sim2real_calib.estimation.optimiser import Estimate
from sim2real_calib.estimation.parameters import Parameter, Space, Values
from sim2real_calib.fit.distil import distil
from sim2real_calib.fit.full_model import first_sample
from sim2real_calib.fit.offsets import joint_limits_rad, safe_limits_rad, stops_measured
from sim2real_calib.fit.problem import ArmProblem
from sim2real_calib.fit.score import Replay, errors_deg, scored
from sim2real_calib.logs.screening import screen
from sim2real_calib.logs.windows import Window, cut
from sim2real_calib.model.calibration import MANIFEST_NAME, Calibration, read_manifest
from sim2real_calib.model.drop_in import set_limits
from sim2real_calib.model.joint_map import LoggedFrame
from sim2real_calib.model.loads import Mounting, loads_along
from sim2real_calib.model.priors import drop_in_priors, stall_torque_nm
from sim2real_calib.model.replay import replay_mjcf
from sim2real_calib.model.surrogate import STEP_S
from sim2real_calib.results.folder import StoredFit

# A calibration folder, opened so that another model can be fitted to its motion.


@dataclass(frozen=True)
class Source:
    """What an export starts from. Angles are in the model's frame, unless stated.

    Attributes:
        folder: The calibration's.
        calibration: As published.
        bench: Its base is the drop-in, which already carries the payload.
        full: The full model's values on that base, so without the payload.
        fitted: The windows to fit.
        held_out: Those to score on: of logs with the published acceleration limit, if any.
        limits_rad: Where each joint's stops most likely are.
        safe_reported_rad: Each joint's limits for a planner, as the arm reports its angles.
        stops_measured: Whether LeRobot's sweep gave each joint's stops.
    """

    folder: Path
    calibration: Calibration
    bench: ArmProblem
    full: Values
    fitted: Sequence[Window]
    held_out: Sequence[Window]
    limits_rad: Floats
    safe_reported_rad: Floats
    stops_measured: Bools

    @classmethod
    def load(cls, folder: Path, pool: Executor) -> Self:
        fit = StoredFit.load(folder)
        calibration, stored = fit.calibration, fit.recordings
        bench = ArmProblem(fit.base, pool, np.ones(len(JOINTS)), fit.exclusions, fit.accelerations)
        recordings, motions = screen(stored, len(stored))
        half_ranges_rad = LoggedFrame.load(folder).half_ranges_rad
        limits_rad = joint_limits_rad(fit.base, calibration, motions, half_ranges_rad)
        intervals_rad = _offset_intervals_rad(fit.folder)
        safe_rad = safe_limits_rad(calibration, intervals_rad, motions, half_ranges_rad)
        windows = [
            replace(each, motion=each.motion.mapped(calibration.frames.arm_to_model))
            for each in cut(recordings, motions, len(stored))
        ]
        full = fit.values | {
            "offset": np.zeros(len(JOINTS)),
            "goal_bias": calibration.goal_bias_rad,
        }
        bench = bench.linearised(windows, full)
        read = [w for w in windows if np.isfinite(w.counted(bench.exclusions)[:, :-1]).any()]
        if not (held_out := scored(read, bench.acceleration_limits_rad_s2)):
            raise InputError(f"{folder} holds too little motion in free space to score an export")
        fitted = [window for window in read if not window.held_out]
        stops = limits_rad, safe_rad, stops_measured(half_ranges_rad)
        return cls(fit.folder, calibration, bench, full, fitted, held_out, *stops)

    def replays(self, model: mujoco.MjModel) -> list[Replay]:
        """Replay the held-out motion in MuJoCo. This switches the model's contacts off."""
        model.opt.disableflags |= mujoco.mjtDisableBit.mjDSBL_CONTACT

        def replay(window: Window) -> Replay:
            predicted_rad = {"model": replay_mjcf(model, window.motion)}
            return Replay(window, window.counted(self.bench.exclusions), predicted_rad)

        return list(self.bench.pool.map(replay, self.held_out))

    def errors_deg(self, model: mujoco.MjModel) -> dict[str, float]:
        return errors_deg(self.replays(model), "model")


def _offset_intervals_rad(folder: Path) -> Floats:
    joints = read_manifest(folder)["joints"]
    try:
        entries = [joints[joint]["parameters"]["offset"] for joint in JOINTS]
        return np.array([(each["low"], each["high"]) for each in entries], float)
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(f"{folder / MANIFEST_NAME} lacks the offsets' intervals") from error


LIFTED_KG = 0.1
"""Each joint stays strong enough to lift this at the tool tip, in any pose."""

_ABSENT = {"motor_lag": 1e-5, "motor_damping": 1e-9, "torque_rate": 1e5, "drag": 1e-9}
_ROBUSTNESS = 1.5
"""It cannot match the fastest motion, which must not spoil its fit of the rest."""
_GRIPPER = np.array(JOINTS) == "gripper"


def fit_filtered(source: Source, step_s: float) -> Estimate:
    """Fit the actuator whose goal is filtered, for simulators that have no delay."""
    priors = _priors(source)
    priors["goal_lag"] = replace(priors["delay"], name="goal_lag")
    # A filter's output comes a step late, which the surrogate takes as a delay.
    priors["delay"] = priors["delay"].fixed((STEP_S + step_s) / 2)
    return _settle(source, _search(source, priors), {})


def fit_delayed(source: Source, step_s: float) -> Values:
    """Fit the actuator whose goal is delayed. The rest make up for rounding that to steps."""
    free = _search(source, _priors(source))
    delay_s = step_s * np.round(free.values["delay"] / step_s)
    rounded = free.space.parameters["delay"].fixed(delay_s)
    return _settle(source, free, {"delay": rounded}).values | {"delay": delay_s}


def position_spec(source: Source, values: Values, step_s: float) -> mujoco.MjSpec:
    """Return the drop-in with these actuators in place of its own."""
    spec = source.bench.base.spec.copy()
    spec.option.timestep = step_s
    for index, (name, old) in enumerate(zip(JOINTS, list(spec.actuators), strict=True)):
        own = {key: float(each[index]) for key, each in values.items() if key != "payload"}
        joint, stiffness = spec.joint(name), own["stiffness"]
        joint.damping, joint.armature = (own["damping"], 0, 0), own["armature"]
        joint.frictionloss = own["friction"]
        kept = {"name": old.name, "ctrllimited": old.ctrllimited}
        spec.delete(old)
        actuator = spec.add_actuator(target=name, trntype=mujoco.mjtTrn.mjTRN_JOINT, **kept)
        actuator.set_to_position(
            kp=stiffness, kv=own["speed_gain"], timeconst=own.get("goal_lag", 0)
        )
        actuator.ctrlspec = 0  # Older versions refuse the attribute that this would write.
        actuator.gainprm[0] *= own["goal_scale"]
        actuator.biasprm[0], actuator.gear[0] = stiffness * own["goal_bias"], 1
        actuator.forcelimited = mujoco.mjtLimited.mjLIMITED_TRUE
        actuator.forcerange = -own["torque_limit"], own["torque_limit"]
        if "goal_lag" not in own and (steps := round(own["delay"] / step_s)):
            actuator.delay, actuator.nsample = own["delay"], steps + 2
            actuator.interp = 1  # Linear, so that rounding cannot pick the step before.
    set_limits(spec, source.bench.base, source.limits_rad, values)
    # Replacing the actuators clears the keyframes' commands, at the next compilation.
    spec.compile()
    for key, old_key in zip(spec.keys, source.bench.base.spec.keys, strict=True):
        key.ctrl = list(old_key.ctrl)
        key.act = list(old_key.ctrl) if "goal_lag" in values else []
    return spec


def _priors(source: Source) -> dict[str, Parameter]:
    full = source.full
    priors = {parameter.name: parameter for parameter in drop_in_priors(full)}
    damping = np.add(priors["damping"].median, priors["motor_damping"].median)
    profile_nm = np.add(full["armature"] * full["acceleration"], priors["friction"].median)
    profiled = (profile_nm < full["torque_limit"] / 2) & ~_GRIPPER
    # Damping outside the limit sets a top speed, and would spoil an even acceleration.
    outside = np.where(profiled, 0.1, 0.7)
    limit_nm = np.where(profiled, profile_nm, full["torque_limit"])
    limit = replace(priors["torque_limit"], median=limit_nm)
    return priors | {
        **{name: replace(priors[name].fixed(x), high=2 * x) for name, x in _ABSENT.items()},
        "delay": replace(priors["delay"], high=0.6),
        "damping": replace(priors["damping"], median=outside * damping),
        "speed_gain": replace(priors["damping"], name="speed_gain", median=(1 - outside) * damping),
        # The grip must be as strong as the real one, whatever that costs in free motion.
        "torque_limit": limit.assumed(stall_torque_nm(full)[-1], 0, _GRIPPER),
    }


def _search(source: Source, priors: Mapping[str, Parameter]) -> Estimate:
    rounds = (first_sample(source.fitted), 8), (source.fitted, 3)
    start = Estimate.guess(Space(priors.values()))
    return distil(source.bench, source.full, start, rounds, _ROBUSTNESS)


def _settle(source: Source, found: Estimate, changes: Mapping[str, Parameter]) -> Estimate:
    """Refit with these changes to the priors, and with no torque limit under its floor."""
    values, limit = found.values, found.space.parameters["torque_limit"]
    floors_nm = lifting_nm(source) + values["friction"]
    for index in np.flatnonzero((values["torque_limit"] < floors_nm) & ~_GRIPPER):
        limit = limit.assumed(floors_nm[index], 0, np.arange(len(JOINTS)) == index)
    space = Space({**found.space.parameters, "torque_limit": limit, **changes}.values())
    start = found.moved(space, values)
    return distil(source.bench, source.full, start, [(source.fitted, 4)], _ROBUSTNESS)


def lifting_nm(source: Source) -> Floats:
    """Return each joint's largest torque from gravity, with ``LIFTED_KG`` at the tool tip.

    It is less where the real joint could not lift that.
    """
    angles_rad = np.linspace(-1.5, 1.5, 7)
    poses_rad = np.array([(0, *each, 0, 0) for each in itertools.product(angles_rad, repeat=3)])
    mounting = Mounting(source.bench.signs, source.full["offset"], LIFTED_KG)
    loads = loads_along(source.bench.base, mounting, poses_rad, period_s=np.inf)
    return np.asarray(np.minimum(np.abs(loads.torque_nm).max(axis=0), stall_torque_nm(source.full)))
