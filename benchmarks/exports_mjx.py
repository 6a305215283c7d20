"""score.py with MJX in MuJoCo's place. benchmarks/exports.py runs it in your MJX environment."""

# mypy: disable-error-code="import-not-found, untyped-decorator"

import copy
import sys
from functools import partial
from typing import Any

import jax
import mujoco
import numpy as np
import score
from mujoco import mjx

from sim2real_calib.arrays import Floats
from sim2real_calib.randomisation import Randomisation

_CHUNK = 250  # One length of rollout, so one compilation.


@jax.jit
def _roll(model: mjx.Model, data: mjx.Data, commands: Floats) -> tuple[mjx.Data, Floats]:
    def step(data: mjx.Data, ctrl: Floats) -> tuple[mjx.Data, Floats]:
        data = mjx.step(model, data.replace(ctrl=ctrl))
        return data, data.qpos

    rolled: tuple[mjx.Data, Floats] = jax.lax.scan(step, data, commands)
    return rolled


def replay(model: mujoco.MjModel, times: Floats, commands: Floats, start: Floats) -> Floats:
    step_s, device_model = model.opt.timestep, mjx.put_model(model)
    data = mjx.make_data(model).replace(
        qpos=jax.numpy.array(start), act=jax.numpy.array(commands[0])
    )
    grid_s = step_s * np.arange(_CHUNK * np.ceil(times[-1] / step_s / _CHUNK))
    held, chunks = commands[np.searchsorted(times, grid_s + 1e-9, side="right") - 1], []
    for chunk in held.reshape(-1, _CHUNK, model.nu):
        data, angles = _roll(device_model, data, chunk)
        chunks.append(angles)
    return np.column_stack([np.interp(times, grid_s + step_s, q) for q in np.vstack(chunks).T])


def batch_gap_mm(folder: str) -> float:
    """Return how far a batch of arms in MJX ends from the same arms in MuJoCo, at the jaw."""
    arms = Randomisation.load(folder)
    arms.model.opt.disableflags |= mujoco.mjtDisableBit.mjDSBL_CONTACT
    fields, model = arms.fields(np.random.default_rng(0), 8), mjx.put_model(arms.model)
    commands = np.full((_CHUNK, arms.model.nu), 0.5)

    def jaw_m(data: mjx.Data, own: dict[str, Floats]) -> Any:  # noqa: ANN401
        return _roll(model.tree_replace(own), data, commands)[0].xpos[-1]

    gaps_m = []
    for index, batched_m in enumerate(jax.vmap(partial(jaw_m, mjx.make_data(arms.model)))(fields)):
        plain, data = copy.copy(arms.model), mujoco.MjData(arms.model)
        for name, rows in fields.items():
            getattr(plain, name)[:] = rows[index]
        mujoco.mj_setConst(plain, mujoco.MjData(plain))
        data.ctrl = commands[0]
        mujoco.mj_step(plain, data, _CHUNK)
        gaps_m.append(np.linalg.norm(data.xpos[-1] - batched_m))
    return 1000 * float(max(gaps_m))


if __name__ == "__main__":
    score.replay = replay
    score.main()
    print(f"Batched arms end within {batch_gap_mm(sys.argv[1]):.2f} mm of MuJoCo's.")
