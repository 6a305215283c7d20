"""Rolls many candidates out at once, on threads, in one compiled model."""

import copy
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import mujoco
import numpy as np
from mujoco.batch import Batch, SimulationError

from sim2real_calib.arrays import Floats
from sim2real_calib.errors import InputError
from sim2real_calib.estimation.parameters import Values
from sim2real_calib.mjcf_fit.fields import flat
from sim2real_calib.mjcf_fit.model import DELAYS, Rig
from sim2real_calib.mjcf_fit.signals import Experiment, ShootingSegment, Signal

LOST = 1e6
"""What a simulation that blew up predicts."""
_STATES = ("qpos", "qvel")
_NO_STAGE = mujoco.mjtStage.mjSTAGE_NONE.value
_ZERO_ORDER_HOLD = 0
_LAGGED = (mujoco.mjtDyn.mjDYN_FILTER.value, mujoco.mjtDyn.mjDYN_FILTEREXACT.value)
_INTEGRATING = mujoco.mjtDyn.mjDYN_INTEGRATOR.value


@dataclass(frozen=True)
class SimulatorConfig:
    """Tuned by judgement."""

    most_steps: int = 1_000_000  # In all the logs of one fit.
    candidates_per_thread: int = 4
    spare_predictions: int = 16  # Remembered for each segment, besides those of one Jacobian.


SIMULATOR = SimulatorConfig()


def check_steps(model: mujoco.MjModel, runs: Sequence[Experiment]) -> None:
    steps, most = sum(r.motion.duration_s for r in runs) / model.opt.timestep, SIMULATOR.most_steps
    if steps > most:
        raise InputError(
            f"the logs last {steps:,.0f} of the model's steps, and the limit is {most:,}. "
            "Use less of them, or a longer timestep."
        )


@contextmanager
def quietly() -> Iterator[None]:
    """A search tries unstable values, and MuJoCo would print each and append it to a file."""
    before = mujoco.get_mju_user_warning()
    mujoco.set_mju_user_warning(lambda _: None)
    try:
        yield
    finally:
        mujoco.set_mju_user_warning(before)


class Simulator:
    """Predicts a rig's outputs, and remembers its latest candidates.

    Delays are applied here, by interpolation. MuJoCo's own have no slope: it takes any delay under
    a step for a whole one, and by default holds its samples. Its buffers also start at zero.
    """

    def __init__(self, rig: Rig, outputs: Sequence[Signal]) -> None:
        self.rig, self.outputs, self.step_s = rig, outputs, float(rig.model.opt.timestep)
        # The compiler takes shortcuts for values that are zero, so compile with none of those.
        nonzero = rig.space.values(np.full(len(rig.bindings), 1e-3))
        model = rig.at(nonzero).model if rig.bindings else copy.copy(rig.model)
        self._delays_s = {array: _delays_s(rig.model, array) for array in DELAYS}
        model.actuator_delay[:] = model.sensor_delay[:] = 0
        if all(signal.array != "sensordata" for signal in outputs):
            model.opt.disableflags |= mujoco.mjtDisableBit.mjDSBL_SENSOR
        if model.ntree < 2:  # Looking for islands then only costs time.
            model.opt.disableflags |= mujoco.mjtDisableBit.mjDSBL_ISLAND
        if any(signal.array == "energy" for signal in outputs):
            model.opt.enableflags |= mujoco.mjtEnableBit.mjENBL_ENERGY
        threads = os.cpu_count() or 1
        sleepy = bool(model.opt.enableflags & mujoco.mjtEnableBit.mjENBL_SLEEP)
        self._batch = Batch(
            model, SIMULATOR.candidates_per_thread * threads, threads, persistent=sleepy
        )
        self._data = mujoco.MjData(rig.model)
        self._controls = WeakKeyDictionary[ShootingSegment, tuple[Floats, Floats]]()
        self._recent = WeakKeyDictionary[ShootingSegment, dict[bytes, Floats]]()

    def predict(self, values: Values, segment: ShootingSegment) -> Floats:
        """Return the outputs at the readings' times, by reading, output and candidate."""
        names = [binding.parameter.name for binding in self.rig.bindings]
        if segment.free:
            names.append(segment.parameter.name)
        own = {name: np.atleast_2d(values[name]) for name in names}
        keys = [row.tobytes() for row in np.hstack([*own.values()])] if own else [b""]
        known = self._recent.setdefault(segment, {})
        new = [*{key: row for row, key in enumerate(keys) if key not in known}.values()]
        for first in range(0, len(new), self._batch.nsim):
            rows = new[first : first + self._batch.nsim]
            chosen = {name: each[rows] for name, each in own.items()}
            for row, outputs in zip(rows, self._roll(chosen, len(rows), segment), strict=True):
                known[keys[row]] = outputs
        predicted = np.stack([known[key] for key in keys], axis=-1)
        for key in keys:  # The dictionary's order is that of the latest use.
            known[key] = known.pop(key)
        capacity = sum(each.shape[1] for each in own.values()) + SIMULATOR.spare_predictions
        for key in [*known][:-capacity]:
            del known[key]
        return predicted

    def _steps(self, duration_s: float) -> int:
        """Return enough steps to interpolate at any time within this duration."""
        return int(duration_s / self.step_s) + 2

    def _roll(self, values: Values, count: int, segment: ShootingSegment) -> Floats:
        batch, ids = self._batch, np.arange(count)
        predicted = np.full((count, len(segment.motion.time_s), len(self.outputs)), LOST)
        if segment not in self._controls:
            self._controls[segment] = self._inputs(segment)
        commands, act = self._controls[segment]
        length = self._steps(segment.motion.duration_s)
        try:
            command_delays_s, sensor_delays_s = self._configure(values, count)
            batch.reset(ids, stage=_NO_STAGE)
            batch.qpos[:count], batch.qvel[:count] = segment.qpos, segment.qvel
            batch.act[:count] = act
            for sim, errors in enumerate(values.get(segment.parameter.name, ())):
                batch.qpos[sim], batch.qvel[sim] = segment.start(errors)
            first = {name: batch.bind(name)[:count].copy() for name in _STATES}
            controls = self._delayed(commands, command_delays_s, length) if commands.size else None
            wanted = [*{signal.array for signal in self.outputs}]
            records = batch.rollout(length, controls, record=wanted, ids=ids)
        except SimulationError as error:
            # Only those that failed are lost, or the result would depend on the batch's size.
            if (others := np.setdiff1d(ids, error.ids)).size:
                chosen = {name: each[others] for name, each in values.items()}
                predicted[others] = self._roll(chosen, len(others), segment)
            return predicted
        time_s = segment.motion.time_s - segment.motion.time_s[0]
        for sim in np.flatnonzero(~batch.warning[:count, :, 1].any(axis=1)).tolist():
            for column, signal in enumerate(self.outputs):
                path = records[signal.array][sim].reshape(length, -1)[:, signal.index]
                # A step ends in the next state, but all that it computes is of the one before.
                if signal.array in _STATES:
                    path = np.append(first[signal.array][sim, signal.index], path)
                late_s = 0 if signal.sensor is None else sensor_delays_s[sim, signal.sensor]
                at = (time_s - late_s) / self.step_s
                predicted[sim, :, column] = np.interp(at, np.arange(len(path)), path)
        return np.asarray(np.nan_to_num(predicted, nan=LOST).clip(-LOST, LOST))

    def _configure(self, values: Values, count: int) -> list[Floats]:
        """Write the candidates into the batch. Return their actuators' and sensors' delays."""
        arrays = self.rig.arrays(values)
        delays_s = {name: np.tile(self._delays_s[name], (count, 1)) for name in DELAYS}
        for name, rows in arrays.items():
            if name in DELAYS:
                np.copyto(delays_s[name], rows, where=rows != flat(self.rig.model, name))
            else:
                self._batch.expand(name)[:count].flat = rows
        if arrays:
            self._batch.set_const(np.arange(count))
        return [*delays_s.values()]

    def _delayed(self, commands: Floats, delays_s: Floats, length: int) -> Floats:
        """Return the controls of the last ``length`` steps, by candidate, step and control."""
        lags = np.repeat(delays_s, self.rig.model.actuator_ctrlnum, axis=1) / self.step_s
        if self.rig.model.opt.integrator == mujoco.mjtIntegrator.mjINT_RK4:
            lags -= lags.clip(max=1) / 2  # Its stages read MuJoCo's buffer later in the step.
        steps = np.arange(len(commands), dtype=float)
        controls = np.empty((len(lags), length, commands.shape[1]))
        for (sim, column), lag in np.ndenumerate(lags):
            controls[sim, :, column] = np.interp(steps[-length:] - lag, steps, commands[:, column])
        return controls

    def _inputs(self, segment: ShootingSegment) -> tuple[Floats, Floats]:
        """Return the commands of each step, led by those that a delay reaches, and activations."""
        model, whole, start_s = self.rig.model, segment.run.motion, segment.motion.time_s[0]
        longest_s = max(self._delays_s[DELAYS[0]], default=0.0)
        for binding in self.rig.bindings:
            settings = zip(binding.fields, binding.gains, binding.offsets, strict=True)
            for field, gain, offset in settings:
                if field.cells[0].array == DELAYS[0]:
                    longest_s = max(longest_s, offset + gain * binding.parameter.high)
        lead, length = self._steps(longest_s), self._steps(segment.motion.duration_s)
        if not model.nu:
            return np.zeros((lead + length, 0)), np.zeros(model.na)
        edges_s = start_s + self.step_s * np.arange(-lead, length + 1.0)
        commands = whole.between(edges_s[0], edges_s[-1]).commands_over(edges_s)
        idle = self._idle(segment, np.nan_to_num(commands[0]))
        commands[edges_s[1:] < whole.command_time_s[0] + self.step_s / 2] = np.nan
        commands = np.where(np.isnan(commands), idle, commands)
        act = np.zeros(model.na)
        for actuator in np.flatnonzero(model.actuator_actnum):
            place, control = model.actuator_actadr[actuator], model.actuator_ctrladr[actuator]
            if model.actuator_dyntype[actuator] in _LAGGED:
                act[place] = commands[lead - 1, control]
            elif model.actuator_dyntype[actuator] == _INTEGRATING:
                act[place] = self._data.actuator_length[model.actuator_outadr[actuator]]
        return commands, act

    def _idle(self, segment: ShootingSegment, first: Floats) -> Floats:
        """Return what is commanded where the log is silent: no force, in the starting pose."""
        model, data, idle = self.rig.model, self._data, first.copy()
        data.qpos = segment.qpos
        mujoco.mj_fwdPosition(model, data)
        simple = model.actuator_biastype <= mujoco.mjtBias.mjBIAS_AFFINE.value
        for actuator in np.flatnonzero(simple):
            affine = model.actuator_biastype[actuator] == mujoco.mjtBias.mjBIAS_AFFINE
            length = data.actuator_length[model.actuator_outadr[actuator]]
            bias = affine * model.actuator_biasprm[actuator, :2] @ (1, length)
            gain = model.actuator_gainprm[actuator, 0]
            direct = gain and model.actuator_dyntype[actuator] != _INTEGRATING
            idle[model.actuator_ctrladr[actuator]] = -bias / gain if direct else 0
        return idle


def _delays_s(model: mujoco.MjModel, array: str) -> Floats:
    """Return the delays that MuJoCo would really apply."""
    steps = flat(model, array) / model.opt.timestep
    held = getattr(model, array.replace("delay", "history"))[:, 1] == _ZERO_ORDER_HOLD
    steps = np.where(held | (steps < 1), np.ceil(steps - 1e-9), steps)
    return np.asarray(steps * model.opt.timestep)
