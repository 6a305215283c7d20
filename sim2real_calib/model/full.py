"""The full model, for a MuJoCo loop of your own."""

import math
from os import PathLike
from pathlib import Path

import mujoco
import numpy as np

from sim2real_calib.arm.so101 import JOINTS
from sim2real_calib.arrays import Floats
from sim2real_calib.errors import InputError
from sim2real_calib.model import servo
from sim2real_calib.model.calibration import Calibration
from sim2real_calib.model.lanes import WIDTH
from sim2real_calib.model.reset import find_actuator
from sim2real_calib.model.residual import Corrector, Residual

MAX_STEP_S = 0.005


class Servos:
    """Drives an arm's joints with the calibrated servo law, in place of its MJCF actuators.

    ``data.ctrl`` is still the commanded angle, in the model's frame. Each ``MjData`` needs a
    ``Servos`` of its own, which writes the six joints' ``qfrc_applied``.

    Example:
        >>> model = mujoco.MjModel.from_xml_path("my_arm/so101.xml")
        >>> data = mujoco.MjData(model)
        >>> servos = Servos(model, data, Calibration.load("my_arm"))
        >>> data.ctrl[:] = goal_rad
        >>> servos.step()  # In place of mujoco.mj_step(model, data).

    Args:
        model: Holds so101.xml, alone or in a scene, with its final timestep. It is changed: the
            arm's actuators and joints lose the forces that the servo law now provides.
        data: The simulation.
        calibration: From the same folder as so101.xml.
        prefix: What attaching the arm to a scene put before its joints' names.
    """

    def __init__(
        self, model: mujoco.MjModel, data: mujoco.MjData, calibration: Calibration, prefix: str = ""
    ) -> None:
        step_s = float(model.opt.timestep)
        if step_s > MAX_STEP_S:
            raise InputError(f"the servos need a timestep of {MAX_STEP_S} s or less, not {step_s}")
        if model.opt.integrator == mujoco.mjtIntegrator.mjINT_RK4:
            raise InputError("the servos are unstable under RK4. Use Euler or implicitfast.")
        addresses = np.array([_take_over(model, prefix + joint) for joint in JOINTS])
        mujoco.mj_setConst(model, mujoco.MjData(model))
        values = calibration.values | {"goal_bias": calibration.goal_bias_rad}
        table = np.zeros(1, servo.SERVO)
        servo.configure(table, {name: np.resize(v, WIDTH) for name, v in values.items()}, step_s)
        delay_steps = servo.delay_steps(values["delay"], step_s)
        goals_rad = np.zeros((math.ceil(delay_steps.max()) + 2, len(JOINTS)))
        self._model, self._data, self._addresses = model, data, addresses
        self._arguments = (table, goals_rad, delay_steps, addresses, step_s)
        self._arrays = (data.ctrl, data.qpos, data.qvel, data.qfrc_bias, data.qfrc_applied)
        self._count, self._time_s = 0, -math.inf

    def reset(self) -> None:
        """Start again from rest. This also happens whenever ``data.time`` goes back."""
        self._count = 0

    def apply(self) -> None:
        """Set the joints' torques. Without ``step``, call this before each ``mj_step``."""
        time_s = self._data.time
        if self._count == 0 or time_s <= self._time_s:
            self._count = 0
            mujoco.mj_forward(self._model, self._data)
        servo.drive_joints(self._count, *self._arguments, *self._arrays)
        self._count, self._time_s = self._count + 1, time_s

    def step(self) -> None:
        """Advance the servos and the simulation by one timestep."""
        self.apply()
        mujoco.mj_step(self._model, self._data)


class CorrectedServos(Servos):
    """``Servos`` that also follow a folder's learned residual, if it has one.

    Example:
        >>> servos = CorrectedServos(model, data, "my_arm")
        >>> servos.step()
        >>> servos.angles_rad()  # In place of data.qpos, which the residual never touches.
    """

    def __init__(
        self,
        model: mujoco.MjModel,
        data: mujoco.MjData,
        folder: str | PathLike[str],
        prefix: str = "",
    ) -> None:
        self._calibration, self._residual = (
            Calibration.load(Path(folder)),
            Residual.load(Path(folder)),
        )
        super().__init__(model, data, self._calibration, prefix)
        self._corrector: Corrector | None = None
        self._unseen_rad: Floats | None = None

    def apply(self) -> None:
        self._catch_up()
        super().apply()
        if self._residual:
            self._unseen_rad = self._reported(self._data.ctrl[self._addresses[:, 0]])
            if self._count == 1:
                step_s = self._model.opt.timestep
                self._corrector = Corrector(self._residual, step_s, self._unseen_rad, self._read())

    def angles_rad(self) -> Floats:
        """Return the six corrected angles, in the model's frame."""
        self._catch_up()
        running = self._count and self._data.time > self._time_s
        reported_rad = self._corrector.corrected() if self._corrector and running else self._read()
        return self._calibration.signs * reported_rad + self._calibration.offsets_rad

    def _catch_up(self) -> None:
        """Show the corrector the last command, once the simulation has stepped with it."""
        if self._corrector and self._unseen_rad is not None and self._data.time > self._time_s:
            self._corrector.advance(self._unseen_rad, self._read())
            self._unseen_rad = None

    def _read(self) -> Floats:
        return self._reported(self._data.qpos[self._addresses[:, 1]])

    def _reported(self, angles_rad: Floats) -> Floats:
        return self._calibration.signs * (angles_rad - self._calibration.offsets_rad)


def _take_over(model: mujoco.MjModel, name: str) -> tuple[int, int, int]:
    """Leave the joint a bare link, and return its place in ``ctrl``, ``qpos`` and ``qvel``."""
    actuator = find_actuator(model, name)
    joint = model.actuator_trnid[actuator, 0]
    dof = model.jnt_dofadr[joint]
    model.actuator_forcelimited[actuator], model.actuator_forcerange[actuator] = True, 0
    model.actuator_biasprm[actuator] = 0
    model.dof_armature[dof] = servo.SHAFT_INERTIA_KGM2
    model.dof_damping[dof] = model.dof_dampingpoly[dof] = model.dof_frictionloss[dof] = 0
    return model.actuator_ctrladr[actuator], model.jnt_qposadr[joint], dof
