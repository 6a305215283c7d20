"""A piece of a run, and the state from which a simulation of it starts."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import mujoco
import numpy as np

from sim2real_calib.arrays import Floats
from sim2real_calib.logs.motion import Motion
from sim2real_calib.model.parameters import Parameter, Values
from sim2real_calib.rig.signals import Run, Signal

_FIRST_READINGS = 8
_SIGMAS = 4.0
_UNSEEN = 0.05
"""How far off a position may be that no column shows, in metres or radians. Ten times, a speed."""


@dataclass(frozen=True, eq=False)
class Stretch:
    """Readings to predict in one rollout.

    Attributes:
        model: The model, for the layout of its positions.
        run: What they are part of.
        motion: The readings.
        qpos: The positions at the first of them.
        qvel: The speeds.
        doubt: If the start is fitted too, how far each position and then each speed may be off.
    """

    model: mujoco.MjModel
    run: Run
    motion: Motion
    qpos: Floats
    qvel: Floats
    doubt: Floats | None = None

    def until(self, end_s: float) -> Self:
        if end_s > self.motion.time_s[-1]:
            return self
        end_s = max(end_s, self.motion.time_s[1] + 1e-9)
        return replace(self, motion=self.motion.between(self.motion.time_s[0], end_s))

    def settled(self, values: Values) -> Self:
        """Return it with one candidate's correction of its start written in."""
        if self.doubt is None:
            return self
        qpos, qvel = self.start(values[self.parameter.name])
        return replace(self, qpos=qpos, qvel=qvel, doubt=None)

    def start(self, errors: Floats) -> tuple[Floats, Floats]:
        """Return the positions and speeds, if they were off by these shares of their doubt."""
        assert self.doubt is not None
        qpos, (shift, change) = self.qpos.copy(), np.split(errors * self.doubt, 2)
        mujoco.mj_integratePos(self.model, qpos, shift, 1)
        return qpos, self.qvel + change

    @property
    def parameter(self) -> Parameter:
        """The error of the start, in units of ``doubt``."""
        name, size = f"start {id(self.run)} {self.motion.time_s[0]}", 2 * len(self.qvel)
        return Parameter(name, "1", np.zeros(size), -20.0, 20.0, np.zeros(size), np.full(size, 0.2))


@dataclass(frozen=True)
class Starts:
    """Reads the start of a stretch from its first readings, whose ``noise`` is known."""

    model: mujoco.MjModel
    outputs: Sequence[Signal]
    noise: Floats

    def as_modelled(self, run: Run) -> Stretch:
        """Start from the model's first keyframe, or else from its default pose."""
        model = self.model
        if model.nkey:
            return Stretch(
                model, run, run.motion, model.key_qpos[0].copy(), model.key_qvel[0].copy()
            )
        return Stretch(model, run, run.motion, model.qpos0.copy(), np.zeros(model.nv))

    def at_rest(self, run: Run) -> Stretch:
        """Start as modelled, but for what the first reading clearly contradicts."""
        stretch = self.as_modelled(run)
        state = {"qpos": stretch.qpos, "qvel": stretch.qvel}
        for signal, column, noise in zip(
            self.outputs, run.motion.readings.T, self.noise, strict=True
        ):
            first = column[np.isfinite(column)][:1]
            if signal.array not in state or not first.size:
                continue
            if abs(first.item() - state[signal.array][signal.index]) > _SIGMAS * noise:
                state[signal.array][signal.index] = first.item()
        return stretch

    def in_motion(self, run: Run, motion: Motion) -> Stretch:
        """Start on a parabola through the first readings, and leave the fit to correct it."""
        stretch, nv = self.as_modelled(run), self.model.nv
        doubt = np.repeat([_UNSEEN, 10 * _UNSEEN], nv)
        for signal, column, noise in zip(self.outputs, motion.readings.T, self.noise, strict=True):
            rows = np.flatnonzero(np.isfinite(column))[:_FIRST_READINGS]
            if signal.array != "qpos" or len(rows) < 3:
                continue
            weights = np.linalg.pinv(np.vander(motion.time_s[rows] - motion.time_s[0], 3))[:0:-1]
            (position, speed), sigmas = weights @ column[rows], noise * np.hypot.reduce(weights, 1)
            stretch.qpos[signal.index] = position
            if (dof := self.dof(signal)) is not None:
                stretch.qvel[dof] = speed * (abs(speed) > 3 * sigmas[1])
                doubt[[dof, nv + dof]] = 2 * sigmas + (0, 0.3 * abs(speed))
        return replace(stretch, motion=motion, doubt=doubt)

    def dof(self, signal: Signal) -> int | None:
        """Return the degree of freedom whose position this is. A quaternion's entry has none."""
        if signal.array != "qpos":
            return None
        joint = np.searchsorted(self.model.jnt_qposadr, signal.index, side="right") - 1
        entry = signal.index - self.model.jnt_qposadr[joint]
        if entry > 2 or self.model.jnt_type[joint] == mujoco.mjtJoint.mjJNT_BALL:
            return None
        return int(self.model.jnt_dofadr[joint] + entry)

    @property
    def complete(self) -> bool:
        return shows_every_position(self.model, self.outputs)


def shows_every_position(model: mujoco.MjModel, outputs: Sequence[Signal]) -> bool:
    """Tell whether a stretch can start anywhere in readings of these outputs."""
    return len({signal.index for signal in outputs if signal.array == "qpos"}) == int(model.nq)
