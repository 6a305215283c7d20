"""The full model, for a MuJoCo loop of your own."""

import math

import mujoco
import numpy as np

from sim2real_calib.arrays import Floats, Ints
from sim2real_calib.compiling import compiled
from sim2real_calib.errors import InputError
from sim2real_calib.files import PathLike
from sim2real_calib.model import lanes, servo_law
from sim2real_calib.model.calibration import Calibration
from sim2real_calib.model.lanes import WIDTH, Table, table_dtype
from sim2real_calib.model.reset import find_actuator
from sim2real_calib.model.residual import Corrector, Residual

MAX_STEP_S = 0.005  # Derived: see SHAFT_INERTIA_KGM2.

_LINK = ("command_rad", "angle_rad", "speed_rad_s", "torque_nm")
_JOINTS_AS_LANES = table_dtype([*servo_law.Servo._fields, *servo_law.State._fields, *_LINK])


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
        addresses = np.array(
            [_take_over(model, prefix + joint) for joint in calibration.robot.joint_names]
        )
        mujoco.mj_setConst(model, mujoco.MjData(model))
        values = calibration.values | {"goal_bias": calibration.goal_bias_rad}
        by_lane = {name: np.resize(v, WIDTH).astype(np.float32) for name, v in values.items()}
        table = np.zeros(1, _JOINTS_AS_LANES)
        for name, column in servo_law.configure(by_lane, step_s)._asdict().items():
            table[name] = column
        delay_steps = servo_law.delay_steps(np, values["delay"], step_s)
        commands_rad = np.zeros((math.ceil(delay_steps.max()) + 2, len(addresses)))
        self._model, self._data, self._addresses = model, data, addresses
        self._arguments = (table, commands_rad, delay_steps, addresses, step_s)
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
        _drive_joints(self._count, *self._arguments, *self._arrays)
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
        self, model: mujoco.MjModel, data: mujoco.MjData, folder: PathLike, prefix: str = ""
    ) -> None:
        self._calibration, self._residual = Calibration.load(folder), Residual.load(folder)
        super().__init__(model, data, self._calibration, prefix)
        self._corrector: Corrector | None = None
        self._unseen_rad: Floats | None = None

    def apply(self) -> None:
        self._catch_up()
        super().apply()
        if self._residual:
            self._unseen_rad = self._calibration.frames.model_to_arm(
                self._data.ctrl[self._addresses[:, 0]]
            )
            if self._count == 1:
                step_s = self._model.opt.timestep
                self._corrector = Corrector(self._residual, step_s, self._unseen_rad, self._read())

    def angles_rad(self) -> Floats:
        """Return the six corrected angles, in the model's frame."""
        self._catch_up()
        running = self._count and self._data.time > self._time_s
        reported_rad = self._corrector.corrected() if self._corrector and running else self._read()
        return self._calibration.frames.arm_to_model(reported_rad)

    def _catch_up(self) -> None:
        """Show the corrector the last command, once the simulation has stepped with it."""
        if self._corrector and self._unseen_rad is not None and self._data.time > self._time_s:
            self._corrector.advance(self._unseen_rad, self._read())
            self._unseen_rad = None

    def _read(self) -> Floats:
        return self._calibration.frames.model_to_arm(self._data.qpos[self._addresses[:, 1]])


def _take_over(model: mujoco.MjModel, name: str) -> tuple[int, int, int]:
    """Leave the joint a bare link, and return its place in ``ctrl``, ``qpos`` and ``qvel``."""
    actuator = find_actuator(model, name)
    joint = model.actuator_trnid[actuator, 0]
    dof = model.jnt_dofadr[joint]
    model.actuator_forcelimited[actuator], model.actuator_forcerange[actuator] = True, 0
    model.actuator_biasprm[actuator] = 0
    model.dof_armature[dof] = servo_law.SHAFT_INERTIA_KGM2
    model.dof_damping[dof] = model.dof_dampingpoly[dof] = model.dof_frictionloss[dof] = 0
    return model.actuator_ctrladr[actuator], model.jnt_qposadr[joint], dof


@compiled()
def _drive_joints(
    count: int,
    table: Table,
    commands_rad: Floats,
    delay_steps: Floats,
    addresses: Ints,
    step_s: float,
    ctrl: Floats,
    qpos: Floats,
    qvel: Floats,
    qfrc_bias: Floats,
    qfrc_applied: Floats,
) -> None:
    """Run step ``count`` of one arm's servos on MuJoCo's arrays, with a joint in each lane.

    ``commands_rad`` is a ring of past commands. ``addresses`` has each joint's place in ``ctrl``,
    ``qpos`` and ``qvel``.
    """
    columns, size = table[0], len(commands_rad)
    for joint, (control, position, dof) in enumerate(addresses):
        if count == 0:
            for row in range(size):
                commands_rad[row, joint] = ctrl[control]
        commands_rad[count % size, joint] = ctrl[control]
        whole = int(delay_steps[joint])
        newer_rad = commands_rad[(count - whole) % size, joint]
        older_rad = commands_rad[(count - whole - 1) % size, joint]
        share = delay_steps[joint] - whole
        columns["command_rad"][joint] = newer_rad + share * (older_rad - newer_rad)
        columns["angle_rad"][joint], columns["speed_rad_s"][joint] = qpos[position], qvel[dof]
        columns["torque_nm"][joint] = qfrc_bias[dof]
    arm = lanes.record(table, 0)  # It serves as both the law's Servo and its State.
    if count == 0:
        lanes.store(
            arm, servo_law.at_rest(lanes, arm, arm.command_rad, arm.angle_rad, arm.torque_nm)
        )
    state, arm.torque_nm = servo_law.step(
        lanes, arm, arm, arm.command_rad, arm.angle_rad, arm.speed_rad_s, step_s
    )
    lanes.store(arm, state)
    for joint, (_, _, dof) in enumerate(addresses):
        qfrc_applied[dof] = columns["torque_nm"][joint]
