"""Our optimiser on mujoco.sysid's own problem: its parameters, bounds, start, loss and samples."""

import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
from threadpoolctl import threadpool_limits

from benchmarks.peer import RANGES, THREADS
from sim2real_calib.arm.so101 import JOINTS
from sim2real_calib.arrays import Floats
from sim2real_calib.estimation.optimiser import Estimate, gauss_newton
from sim2real_calib.estimation.parameters import Parameter, Space
from sim2real_calib.fit.problem import ArmProblem
from sim2real_calib.logs.recording import Recording, arm_motion
from sim2real_calib.logs.windows import cut
from sim2real_calib.model.base import BaseModel

_NAMES = ("stiffness", "damping", "friction", "armature", "delay", "torque_limit")
_UNUSED = {
    **dict.fromkeys(("offset", "goal_bias", "motor_damping", "drag"), 0.0),
    "goal_scale": 1.0,
    "motor_lag": 1e-5,
    "torque_rate": 1e4,
}


def fit_same_problem(recordings: Sequence[Recording]) -> tuple[dict[str, Floats], float]:
    """Return the values under the peer's names, and the seconds that the fit took."""
    start_s = time.perf_counter()
    ones = np.ones(len(JOINTS))
    space = Space(
        [
            Parameter("payload", "", 0.0, -1, 1, 0.0),
            *(Parameter(name, "", x, x - 1, x + 1, 0.0, 0 * ones) for name, x in _UNUSED.items()),
            *(
                Parameter(name, "", *limits, spread=1.0, own_spread=ones)
                for name, limits in zip(_NAMES, RANGES.values(), strict=True)
            ),
        ]
    )
    windows = cut(recordings, [arm_motion(recording) for recording in recordings], len(recordings))
    estimate = Estimate.guess(space)
    with threadpool_limits(1), ThreadPoolExecutor(THREADS) as pool:
        arm = ArmProblem(BaseModel.load(), pool, ones)
        arm = arm.linearised(windows, space.medians)
        problem = replace(arm.least_squares(windows, "drop_in"), robustness=1e3)
        estimate = gauss_newton(problem, estimate, 12)
    found = {theirs: estimate.values[ours] for ours, theirs in zip(_NAMES, RANGES, strict=True)}
    return found, time.perf_counter() - start_s
