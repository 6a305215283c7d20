"""Starts an episode at rest. Needs only NumPy and the MuJoCo that loads the model."""

import mujoco
import numpy as np

from sim2real_calib.arm.robot import Robot
from sim2real_calib.arm.so101 import SO101
from sim2real_calib.errors import InputError

_DC_MOTOR_STIFFNESS = 4
"""Its place in a dcmotor's ``gainprm``."""


def start_at_rest(
    model: mujoco.MjModel, data: mujoco.MjData, prefix: str = "", robot: Robot = SO101
) -> None:
    """Put the arm at rest in ``data.qpos``, and set ``data.ctrl`` to the command that holds it.

    MuJoCo's resets fill delay buffers and filters with zeros, and a keyframe cannot hold a delay
    buffer. An arm that starts in any other pose is then pulled towards zero until they have filled.

    Example:
        >>> mujoco.mj_resetData(model, data)
        >>> data.qpos[:] = pose_rad
        >>> start_at_rest(model, data)

    Args:
        model: Holds a calibration's so101.xml or a portable export's, alone or in a scene.
        data: The simulation. Its time and all but this arm stay as they are.
        prefix: What attaching the arm to a scene put before its joints' names.
        robot: What the calibration is of.
    """
    actuators = [find_actuator(model, prefix + joint) for joint in robot.joint_names]
    dofs = model.jnt_dofadr[model.actuator_trnid[actuators, 0]]
    data.qvel[dofs] = 0
    mujoco.mj_forward(model, data)
    for actuator, dof in zip(actuators, dofs, strict=True):
        _hold(model, data, actuator, data.qfrc_bias[dof])
    mujoco.mj_forward(model, data)


def find_actuator(model: mujoco.MjModel, joint_name: str) -> int:
    """Return the id of the one actuator that drives a joint."""
    joint = mujoco.mj_name2id(model, mujoco.mjtObj.mjOBJ_JOINT, joint_name)
    on_joints = model.actuator_trntype == mujoco.mjtTrn.mjTRN_JOINT
    actuators = np.flatnonzero(on_joints & (model.actuator_trnid[:, 0] == joint))
    if len(actuators) != 1:
        raise InputError(
            f"the model needs a joint '{joint_name}' with one actuator. Is there a prefix?"
        )
    return int(actuators.item())


def _hold(model: mujoco.MjModel, data: mujoco.MjData, actuator: int, load_nm: float) -> None:
    """Set an actuator's command and state as if it had carried this load for a long time."""
    own, state = model.actuator(actuator), data.actuator(actuator)
    length = state.length.item()
    # In both kinds of actuator, the first bias is a constant force.
    force = load_nm / own.gear[0] - own.biasprm[0]
    if own.dyntype == mujoco.mjtDyn.mjDYN_FILTEREXACT:
        command = activation = (force - own.biasprm[1] * length) / own.gainprm[0]
    elif own.dyntype == mujoco.mjtDyn.mjDYN_DCMOTOR:
        command, activation = length + force / own.gainprm[_DC_MOTOR_STIFFNESS], force
        history = np.full(model.actuator_history[actuator, 0], command)
        mujoco.mj_initCtrlHistory(model, data, actuator, None, history)
    else:
        raise InputError(
            f"the actuator '{own.name}' is not a calibrated one. Load the so101.xml of a "
            "calibration or of a portable export."
        )
    state.ctrl, data.act[own.actadr] = command, activation
