"""Fits an actuator that plain MJCF can express, guided by the full model where logs are silent."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from sim2real_calib.arm.robot import Robot
from sim2real_calib.estimation.optimiser import Estimate, Target, gauss_newton
from sim2real_calib.estimation.parameters import Space, Values
from sim2real_calib.fit.problem import ArmProblem
from sim2real_calib.logs.recording import Motion
from sim2real_calib.logs.windows import Window, duration_s
from sim2real_calib.model.priors import drop_in_priors, stall_torque_nm
from sim2real_calib.model.surrogate import TORQUE_TERMS


@dataclass(frozen=True)
class DistilConfig:
    """How the drop-in is fitted. Tuned by judgement, unless marked."""

    # Its large errors in fast motion are its own and no outliers, so its loss stays squared longer.
    robustness: float = 8.0
    iterations: tuple[int, int] = (5, 3)  # On a sample of the motion, and then on all of it.
    # Tuned on arm_b: the synthetic trajectory's weight beside the logs.
    synthetic_share: float = 0.01
    period_s: float = 0.02  # That trajectory's commands are this far apart.
    steps_rad: tuple[float, ...] = (0.0, 0.5, -0.5, 1.0, 0.9, 0.0)
    hold_s: float = 1.2  # Each step lasts this long,
    sweep_rad: float = 1.4  # and two sweeps of this amplitude follow.


DISTIL = DistilConfig()


def fit_drop_in(
    problem: ArmProblem, full: Values, sample: Sequence[Window], fitted: Sequence[Window]
) -> Values:
    """Return the drop-in's values, from a ``sample`` of the ``fitted`` windows and then all."""
    robot = problem.base.robot
    start = Estimate.guess(Space(drop_in_priors(full, robot)))
    rounds = list(zip((sample, fitted), DISTIL.iterations, strict=True))
    values = distil(problem, full, start, rounds, DISTIL.robustness).values
    # A jaw is too light to set a scale for the gripper's torques, so its torque cap sets it.
    capped = np.minimum(1, stall_torque_nm(full, robot) / values["torque_limit"])
    scales = np.where(robot.is_gripper, capped, 1)
    return values | {name: scales * values[name] for name in TORQUE_TERMS}


def distil(
    problem: ArmProblem,
    full: Values,
    start: Estimate,
    rounds: Sequence[tuple[Sequence[Window], int]],
    robustness: float,
) -> Estimate:
    """Fit a simpler actuator than the ``full`` one. Each round has its windows and iterations."""
    fitted = dict.fromkeys(window for windows, _ in rounds for window in windows)
    # The full model translates logs of another acceleration limit to the published one.
    others = [window for window in fitted if window.log in problem.acceleration_limits_rad_s2]
    as_logged = problem.least_squares(others).predictions(full)
    synthetic = _synthetic_trajectory(problem.base.robot)
    problem = problem.with_acceleration_limits({}).linearised([synthetic], full)
    *as_published, synthetic_rad = problem.least_squares([*others, synthetic]).predictions(full)
    shifts_rad = {
        window: new - old for window, new, old in zip(others, as_published, as_logged, strict=True)
    }
    estimate = start
    for windows, iterations in rounds:
        targets = [
            Target(window.counted(problem.exclusions) + shifts_rad.get(window, 0), window.period_s)
            for window in windows
        ]
        # A target's period is the weight of each of its rows.
        weight_s = DISTIL.synthetic_share * duration_s(windows) / len(synthetic_rad)
        least_squares = replace(
            problem.least_squares([*windows, synthetic], "drop_in"),
            targets=[*targets, Target(synthetic_rad, weight_s)],
            robustness=robustness,
        )
        estimate = gauss_newton(least_squares, estimate, iterations)
    return estimate


def _synthetic_trajectory(robot: Robot) -> Window:
    """Return large steps and fast sweeps, about a pose that does not change.

    A limit on the torque's rate that suits small motions can make large ones overshoot and ring.
    A policy in training will ask for them, whether or not the logs did.
    """
    hold = round(DISTIL.hold_s / DISTIL.period_s)
    sweeps_rad = DISTIL.sweep_rad * np.sin(np.linspace(0, 4 * np.pi, 3 * hold))
    path_rad = np.concatenate([np.repeat(DISTIL.steps_rad, hold), sweeps_rad, np.zeros(hold)])
    time_s = DISTIL.period_s * np.arange(len(path_rad), dtype=float)
    commands_rad = np.outer(path_rad, (-1.0) ** np.arange(len(robot.joints)))
    motion = Motion(time_s, commands_rad, time_s, np.zeros_like(commands_rad))
    return Window(robot, log=-1, motion=motion, start_s=0.0, held_out=False)
