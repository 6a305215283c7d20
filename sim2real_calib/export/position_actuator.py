"""A plain position actuator, which every simulator has, refitted for a timestep.

    torque = clip(stiffness × (goal − angle) − speed_gain × speed, ±torque_limit)

The goal lags the command through either a first-order filter or a delay of whole steps. The real
servo lags more in faster motion, because of its acceleration limit. Here only the torque limit can
imitate that, so it comes out far below the real one, and has a floor.
"""

import copy
import itertools
from collections.abc import Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import mujoco
import numpy as np

from sim2real_calib.arm.robot import Robot
from sim2real_calib.arm.so101 import SO101
from sim2real_calib.arrays import Bools, Floats
from sim2real_calib.errors import InputError
from sim2real_calib.estimation.optimiser import Estimate
from sim2real_calib.estimation.parameters import Parameter, Space, Values
from sim2real_calib.export import Lag
from sim2real_calib.fit.distil import distil
from sim2real_calib.fit.full_model import first_sample
from sim2real_calib.fit.problem import ArmProblem
from sim2real_calib.fit.score import Replay, errors_deg, scored
from sim2real_calib.logs.screening import screen
from sim2real_calib.logs.windows import Window, cut
from sim2real_calib.model.base import Mounting, loads_along
from sim2real_calib.model.calibration import Calibration
from sim2real_calib.model.drop_in import set_limits
from sim2real_calib.model.joint_map import LoggedFrame
from sim2real_calib.model.limits import joint_limits_rad, safe_limits_rad, stops_measured
from sim2real_calib.model.priors import drop_in_priors, stall_torque_nm
from sim2real_calib.model.replay import replay_mjcf
from sim2real_calib.model.surrogate import STEP_S
from sim2real_calib.results.folder import StoredFit

_ABSENT = {"motor_lag": 1e-5, "motor_damping": 1e-9, "torque_rate": 1e5, "drag": 1e-9}
"""The values that switch off the drop-in's terms which this actuator lacks."""


@dataclass(frozen=True)
class ActuatorConfig:
    """How the position actuator is refitted. Tuned by judgement."""

    lifted_kg: float = 0.1  # Each joint stays strong enough to lift this at the tool tip,
    lifting_rad: tuple[float, ...] = tuple(np.linspace(-1.5, 1.5, 7))  # at all of these angles.
    robustness: float = 1.5  # It cannot match the fastest motion, which must not spoil the rest.
    sample_iterations: int = 8  # The search begins on a sample of the motion,
    whole_iterations: int = 3  # goes on with all of it,
    settling_iterations: int = 4  # and ends with rounded delays and floored torque limits.
    most_delay_s: float = 0.6
    profiled_share: float = 0.5  # A joint is profiled if it accelerates with less of its torque.
    # The priors' share of the damping that the torque limit does not clip, if profiled and if not.
    unclipped_shares: tuple[float, float] = (0.1, 0.7)


ACTUATOR = ActuatorConfig()


@dataclass(frozen=True)
class Source:
    """A calibration, opened to refit it. Angles are in the model's frame, unless stated."""

    folder: Path
    calibration: Calibration
    problem: ArmProblem  # Its base is the drop-in, which already carries the payload.
    full: Values  # The full model's values on that base, so without the payload.
    fitted: Sequence[Window]
    held_out: Sequence[Window]  # Of logs with the published acceleration limit, if there are any.
    limits_rad: Floats  # Where each joint's stops most likely are.
    safe_reported_rad: Floats  # Each joint's limits for a planner, as the arm reports its angles.
    stops_measured: Bools  # Whether LeRobot's sweep gave each joint's stops.

    @classmethod
    def load(cls, folder: Path, pool: Executor) -> Self:
        fit = StoredFit.load(folder)
        calibration, stored, robot = fit.calibration, fit.recordings, fit.base.robot
        if robot != SO101:
            raise InputError(f"{folder} is of '{robot.name}', and only an SO-101 can be exported")
        recordings, motions = screen(stored, len(stored))
        half_ranges_rad = LoggedFrame.load(folder).half_ranges_rad
        limits_rad = joint_limits_rad(fit.base, calibration, motions, half_ranges_rad)
        offsets = [fit.manifest.joints[name].parameters["offset"] for name in robot.joint_names]
        intervals_rad = np.array([(each.low, each.high) for each in offsets])
        safe_rad = safe_limits_rad(calibration, intervals_rad, motions, half_ranges_rad)
        windows = [
            replace(each, motion=each.motion.mapped(calibration.frames.arm_to_model))
            for each in cut(recordings, motions, len(stored))
        ]
        signs, offsets_rad = np.ones(len(robot.joints)), np.zeros(len(robot.joints))
        full = fit.values | {"offset": offsets_rad, "goal_bias": calibration.goal_bias_rad}
        problem = ArmProblem(fit.base, pool, signs, fit.exclusions, fit.accelerations)
        problem = problem.linearised(windows, full)
        read = [w for w in windows if np.isfinite(w.counted(fit.exclusions)[:, robot.is_arm]).any()]
        if not (held_out := scored(read, problem.acceleration_limits_rad_s2)):
            raise InputError(f"{folder} holds too little motion in free space to score an export")
        fitted = [window for window in read if not window.held_out]
        stops = limits_rad, safe_rad, stops_measured(half_ranges_rad)
        return cls(fit.folder, calibration, problem, full, fitted, held_out, *stops)

    @property
    def robot(self) -> Robot:
        return self.calibration.robot

    def replays(self, model: mujoco.MjModel) -> list[Replay]:
        """Replay the held-out motion in MuJoCo, without contacts."""
        model = copy.copy(model)
        model.opt.disableflags |= mujoco.mjtDisableBit.mjDSBL_CONTACT

        def replay(window: Window) -> Replay:
            predicted_rad = {"model": replay_mjcf(model, window.motion)}
            return Replay(window, window.counted(self.problem.exclusions), predicted_rad)

        return list(self.problem.pool.map(replay, self.held_out))

    def errors_deg(self, model: mujoco.MjModel) -> dict[str, float]:
        return errors_deg(self.replays(model), "model")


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


def position_spec(source: Source, values: Values, step_s: float, lag: Lag) -> mujoco.MjSpec:
    """Return the drop-in with these actuators in place of its own."""
    spec, filtered = source.problem.base.spec.copy(), lag == "goal_lag"
    spec.option.timestep = step_s
    for index, old in enumerate(list(spec.actuators)):
        name = source.robot.joint_names[index]
        own = {key: float(each[index]) for key, each in values.items() if key != "payload"}
        joint, stiffness = spec.joint(name), own["stiffness"]
        joint.damping, joint.armature = (own["damping"], 0, 0), own["armature"]
        joint.frictionloss = own["friction"]
        kept = {"name": old.name, "ctrllimited": old.ctrllimited}
        spec.delete(old)
        actuator = spec.add_actuator(target=name, trntype=mujoco.mjtTrn.mjTRN_JOINT, **kept)
        filter_s = own["goal_lag"] if filtered else 0
        actuator.set_to_position(kp=stiffness, kv=own["speed_gain"], timeconst=filter_s)
        actuator.ctrlspec = 0  # Older versions refuse the attribute that this would write.
        actuator.gainprm[0] *= own["goal_scale"]
        actuator.biasprm[0], actuator.gear[0] = stiffness * own["goal_bias"], 1
        actuator.forcelimited = mujoco.mjtLimited.mjLIMITED_TRUE
        actuator.forcerange = -own["torque_limit"], own["torque_limit"]
        if not filtered and (steps := round(own["delay"] / step_s)):
            actuator.delay, actuator.nsample = own["delay"], steps + 2
            actuator.interp = 1  # Linear, so that rounding cannot pick the step before.
    set_limits(spec, source.problem.base, source.limits_rad, values)
    # Replacing the actuators clears the keyframes' commands, at the next compilation.
    spec.compile()
    for key, old_key in zip(spec.keys, source.problem.base.spec.keys, strict=True):
        key.ctrl = list(old_key.ctrl)
        key.act = list(old_key.ctrl) if filtered else []
    return spec


def lifting_nm(source: Source) -> Floats:
    """Return each joint's largest torque from gravity and the lifted mass, or its stall torque."""
    angles_rad = [
        ACTUATOR.lifting_rad if each.gravity_loaded else [0] for each in source.robot.joints
    ]
    poses_rad = np.array([*itertools.product(*angles_rad)], float)
    mounting = Mounting(source.problem.signs, source.full["offset"], ACTUATOR.lifted_kg)
    loads = loads_along(source.problem.base, mounting, poses_rad, period_s=np.inf)
    return np.asarray(np.minimum(np.abs(loads.torque_nm).max(axis=0), stall_torque_nm(source.full)))


def _priors(source: Source) -> dict[str, Parameter]:
    full, robot = source.full, source.robot
    priors = {parameter.name: parameter for parameter in drop_in_priors(full)}
    damping = np.add(priors["damping"].median, priors["motor_damping"].median)
    profile_nm = np.add(full["armature"] * full["acceleration"], priors["friction"].median)
    profiled = (profile_nm < ACTUATOR.profiled_share * full["torque_limit"]) & robot.is_arm
    # Damping outside the limit sets a top speed, and would spoil an even acceleration.
    outside = np.where(profiled, *ACTUATOR.unclipped_shares)
    limit_nm = np.where(profiled, profile_nm, full["torque_limit"])
    limit = replace(priors["torque_limit"], median=limit_nm)
    return priors | {
        **{name: replace(priors[name].fixed(x), high=2 * x) for name, x in _ABSENT.items()},
        "delay": replace(priors["delay"], high=ACTUATOR.most_delay_s),
        "damping": replace(priors["damping"], median=outside * damping),
        "speed_gain": replace(priors["damping"], name="speed_gain", median=(1 - outside) * damping),
        # The grip must be as strong as the real one, whatever that costs in free motion.
        "torque_limit": limit.assumed(
            stall_torque_nm(full)[robot.is_gripper].item(), 0, robot.is_gripper
        ),
    }


def _search(source: Source, priors: Mapping[str, Parameter]) -> Estimate:
    rounds = (
        (first_sample(source.fitted), ACTUATOR.sample_iterations),
        (source.fitted, ACTUATOR.whole_iterations),
    )
    start = Estimate.guess(Space(priors.values()))
    return distil(source.problem, source.full, start, rounds, ACTUATOR.robustness)


def _settle(source: Source, found: Estimate, changes: Mapping[str, Parameter]) -> Estimate:
    """Refit with these changes to the priors, and with no torque limit under its floor."""
    values, limit = found.values, found.space.parameters["torque_limit"]
    floors_nm = lifting_nm(source) + values["friction"]
    for index in np.flatnonzero((values["torque_limit"] < floors_nm) & source.robot.is_arm):
        limit = limit.assumed(floors_nm[index], 0, np.arange(len(floors_nm)) == index)
    space = Space({**found.space.parameters, "torque_limit": limit, **changes}.values())
    start = found.moved(space, values)
    rounds = [(source.fitted, ACTUATOR.settling_iterations)]
    return distil(source.problem, source.full, start, rounds, ACTUATOR.robustness)
