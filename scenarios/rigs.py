"""Simulated rigs with known parameters, made with plain MuJoCo and nothing of the fit's."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

import mujoco
import numpy as np

from sim2real_calib.arm.so101 import JOINTS, MJCF_PATH
from sim2real_calib.arrays import Floats
from sim2real_calib.logs.csv_log import write_csv

type Apply = Callable[[mujoco.MjSpec, Mapping[str, float]], None]

EXAMPLES = Path(__file__).parents[1] / "examples"
PENDULUM = {"mass": 1.3, "damping": 0.08, "friction": 0.05, "delay": 0.01}
BALL = {"time_constant": 0.015, "damping_ratio": 0.25}
BALL_STARTS = ((0.02, 1), (0.02, 0.5), (0.02, 0.1), (0.005, 0.25), (0.04, 0.05))
ARM = {"mass": 1.2, "armature": 0.04, "damping": 0.9, "friction": 0.1, "kp": 0.7, "delay": 0.015}


@dataclass(frozen=True)
class Log:
    """Commands and true positions at the same times."""

    joints: tuple[str, ...]
    time_s: Floats
    commands: Floats
    positions: Floats

    def measured(self, noise: float, seed: int) -> Floats:
        return self.positions + np.random.default_rng(seed).normal(0, noise, self.positions.shape)

    def save(self, path: Path, positions: Floats) -> Path:
        columns = {
            f"{joint}_cmd": c for joint, c in zip(self.joints, self.commands.T, strict=False)
        }
        columns |= {f"{joint}_pos": c for joint, c in zip(self.joints, positions.T, strict=True)}
        write_csv(path, self.time_s, columns)
        return path

    def error(self, model: Path) -> float:
        """Return the RMS distance from the true positions of a published model in plain MuJoCo."""
        return self.distance(mujoco.MjModel.from_xml_path(str(model)))

    def distance(self, model: mujoco.MjModel) -> float:
        replayed = simulate(model, self.time_s, self.commands)
        return float(np.sqrt(np.mean((replayed.positions - self.positions) ** 2)))


def multisine(time_s: Floats, hz: Floats, peak: float, count: int, seed: int) -> Floats:
    phases = np.random.default_rng(seed).uniform(0, 2 * np.pi, (count, len(hz)))
    waves = np.sin(2 * np.pi * time_s[:, None, None] * hz + phases).sum(axis=2)
    return np.asarray(np.round(peak * waves / np.abs(waves).max(axis=0), 7))


def simulate(model: mujoco.MjModel, time_s: Floats, commands: Floats) -> Log:
    """Hold each row of commands until the next, and read the positions as it is sent."""
    data, positions = mujoco.MjData(model), np.empty((len(time_s), model.nq))
    steps = round((time_s[1] - time_s[0]) / model.opt.timestep)
    for row, data.ctrl[:] in enumerate(commands):
        positions[row] = data.qpos
        mujoco.mj_step(model, data, steps)
    joints = tuple(model.joint(index).name for index in range(model.njnt))
    return Log(joints, time_s, commands, positions)


def set_pendulum(spec: mujoco.MjSpec, values: Mapping[str, float]) -> None:
    spec.geom("bob").mass, spec.joint("hinge").frictionloss = values["mass"], values["friction"]
    spec.joint("hinge").damping[0] = values["damping"]


def set_ball(spec: mujoco.MjSpec, values: Mapping[str, float]) -> None:
    spec.geom("ball").solref = spec.geom("floor").solref = [values[name] for name in BALL]


def set_arm(spec: mujoco.MjSpec, values: Mapping[str, float]) -> None:
    for body in spec.bodies[1:]:
        body.mass *= values["mass"]
    for joint, actuator in zip(spec.joints, spec.actuators, strict=True):
        joint.armature, joint.frictionloss = values["armature"], values["friction"]
        joint.damping[0] = values["damping"]
        actuator.gainprm[0] *= values["kp"]
        actuator.biasprm[1] *= values["kp"]


def planted(path: Path, apply: Apply, values: Mapping[str, float]) -> mujoco.MjModel:
    apply(spec := mujoco.MjSpec.from_file(str(path)), values)
    for actuator in spec.actuators:
        actuator.delay, actuator.nsample, actuator.interp = values["delay"], 20, 1
    return spec.compile()


def pendulum(seed: int, duration_s: float = 10, **changes: float) -> Log:
    time_s = np.arange(0, duration_s, 0.002)
    torques_nm = multisine(time_s, np.array([0.2, 0.5, 0.9, 1.4, 2.1, 3.0]), 3.0, 1, seed)
    model = planted(EXAMPLES / "pendulum.xml", set_pendulum, PENDULUM | changes)
    return simulate(model, time_s, torques_nm)


def ball() -> Log:
    model, time_s = planted(EXAMPLES / "ball.xml", set_ball, BALL), np.arange(0, 1.2, 0.002)
    return simulate(model, time_s, np.zeros((len(time_s), 0)))


def arm(amplitude_rad: float, seed: int) -> Log:
    time_s = np.arange(0, 4, 0.01)
    commands_rad = multisine(time_s, np.arange(0.5, 3.6, 0.5), amplitude_rad, len(JOINTS), seed)
    return simulate(planted(MJCF_PATH, set_arm, ARM), time_s, commands_rad)
