"""The MJCF that a calibration starts from."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

import mujoco
import numpy as np

from sim2real_calib.arm.so101 import JOINTS, MJCF_PATH, TOOL_TIP_SITE
from sim2real_calib.arrays import Floats
from sim2real_calib.errors import InputError
from sim2real_calib.paths import PathLike

TOOL_JOINT = JOINTS.index("wrist_roll")
"""The last joint that moves the tool tip."""


@dataclass(frozen=True)
class BaseModel:
    """An SO-101 model with LeRobot's joints, each with one actuator.

    Attributes:
        path: Its file.
        spec: As parsed. Copy it before editing.
        model: As compiled, with contacts off.
        tip_in_tool_m: The tool tip, where a payload sits, in the frame of the wrist_roll's body.
    """

    path: Path
    spec: mujoco.MjSpec
    model: mujoco.MjModel
    tip_in_tool_m: Floats

    @classmethod
    def load(cls, path: PathLike | None = None) -> Self:
        path = Path(path or MJCF_PATH)
        spec, model = load_mjcf(path)
        _check(path, model)
        model.opt.disableflags |= mujoco.mjtDisableBit.mjDSBL_CONTACT
        return cls(path, spec, model, _tip_in_tool_m(model))

    @property
    def name(self) -> str | None:
        """The file's name, or None for the package's own model."""
        return None if self.path.resolve() == MJCF_PATH.resolve() else self.path.name

    @property
    def tool_body(self) -> int:
        return int(self.model.jnt_bodyid[TOOL_JOINT])


def load_mjcf(path: Path) -> tuple[mujoco.MjSpec, mujoco.MjModel]:
    """Parse and compile any model."""
    if not path.is_file():
        raise InputError(f"cannot read the model {path}: there is no such file")
    try:
        spec = mujoco.MjSpec.from_file(str(path.resolve()))
        model = spec.compile()
    except ValueError as error:
        cause = " ".join(str(error).split())
        raise InputError(f"MuJoCo cannot load the model {path}: {cause}") from error
    return spec, model


def _check(path: Path, model: mujoco.MjModel) -> None:
    joints = tuple(model.joint(index).name for index in range(model.njnt))
    if joints != JOINTS or model.nq != len(JOINTS):
        raise InputError(
            f"the model {path} must have the hinges {', '.join(JOINTS)}, in that order and no "
            f"others. It has {', '.join(joints) or 'none'}. Any other model needs --parameters."
        )
    on_joints = model.actuator_trntype == mujoco.mjtTrn.mjTRN_JOINT
    if not on_joints.all() or model.actuator_trnid[:, 0].tolist() != list(range(len(JOINTS))):
        raise InputError(f"the model {path} must have one actuator for each joint, in their order")
    if model.joint("shoulder_lift").range.mean() < -1:
        raise InputError(
            f"the model {path} uses LeRobot's old zero, with the arm stretched out. "
            "Use one whose zero is mid-range, such as so101_new_calib.xml."
        )


def _tip_in_tool_m(model: mujoco.MjModel) -> Floats:
    site = mujoco.mj_name2id(model, mujoco.mjtObj.mjOBJ_SITE, TOOL_TIP_SITE)
    if site < 0:
        return BaseModel.load().tip_in_tool_m
    data = mujoco.MjData(model)
    mujoco.mj_kinematics(model, data)
    tool = data.body(model.jnt_bodyid[TOOL_JOINT])
    return np.asarray((data.site_xpos[site] - tool.xpos) @ tool.xmat.reshape(3, 3))
