"""A Gymnasium reaching task on a calibrated arm, which is drawn anew for each episode.

pip install gymnasium
sim2real-calib export my_arm --to randomisation
python examples/reach_env.py my_arm/export/randomisation
"""

import argparse
from typing import Any

import gymnasium
import mujoco
import numpy as np

from sim2real_calib.arm.so101 import TOOL_TIP_SITE
from sim2real_calib.arrays import Floats
from sim2real_calib.errors import InputError
from sim2real_calib.model.reset import start_at_rest
from sim2real_calib.randomisation import Randomisation, band

PERIOD_S = 0.02
EPISODE_S = 2.0


class ReachEnv(gymnasium.Env[Floats, Floats]):
    """Actions are joint angles, as LeRobot sends them. The reward is minus the tip's miss."""

    def __init__(self, folder: str) -> None:
        self.arms = Randomisation.load(folder)
        self.action_space = gymnasium.spaces.Box(
            *self.arms.model.actuator_ctrlrange.T, dtype=np.float64
        )
        self.observation_space = gymnasium.spaces.Box(-4, 4, (12,), dtype=np.float64)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Floats, dict[str, Any]]:
        super().reset(seed=seed, options=options)
        # The goal is where the calibrated arm's tip would be in some pose.
        self.pose_rad = np.append(self.np_random.uniform(-0.5, 0.5, 5), 0.5)
        posed = mujoco.MjData(self.arms.model)
        posed.qpos = self.pose_rad
        mujoco.mj_kinematics(self.arms.model, posed)
        self.goal_m = posed.site(TOOL_TIP_SITE).xpos.copy()

        self.model = self.arms.draw(self.np_random)
        self.data = mujoco.MjData(self.model)
        start_at_rest(self.model, self.data)
        return self._observe(), {}

    def step(self, action: Floats) -> tuple[Floats, float, bool, bool, dict[str, Any]]:
        self.data.ctrl = action
        mujoco.mj_step(self.model, self.data, round(PERIOD_S / self.model.opt.timestep))
        miss_m = float(np.linalg.norm(self.data.site(TOOL_TIP_SITE).xpos - self.goal_m))
        return self._observe(), -miss_m, False, self.data.time >= EPISODE_S, {}

    def _observe(self) -> Floats:
        return np.concatenate([self.data.qpos, self.pose_rad])


def main() -> None:
    parser = argparse.ArgumentParser(description="Send each arm straight to its goal's pose.")
    parser.add_argument("folder", help="written by `export --to randomisation`")
    try:
        env, misses_mm = ReachEnv(parser.parse_args().folder), []
    except InputError as error:
        parser.error(str(error))
    for seed in range(39):
        (observation, _), truncated = env.reset(seed=seed), False
        while not truncated:
            observation, reward, _, truncated, _ = env.step(observation[6:])
        misses_mm.append(-1000 * reward)
    low_mm, high_mm = band(misses_mm)
    print(
        f"With no policy to correct it, nine arms in ten miss by {low_mm:.0f} to {high_mm:.0f} mm."
    )


if __name__ == "__main__":
    main()
