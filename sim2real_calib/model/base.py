"""The MJCF that a calibration starts from: loading it, and writing a copy that can be moved."""

import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Self
from xml.etree import ElementTree

import mujoco
import numpy as np

from sim2real_calib.arm.robot import Robot
from sim2real_calib.arm.so101 import SO101
from sim2real_calib.arrays import Floats
from sim2real_calib.errors import InputError
from sim2real_calib.files import PathLike

ASSETS_NAME = "assets"


@dataclass(frozen=True)
class BaseModel:
    """A model with a robot's joints, each with one actuator.

    Attributes:
        robot: What it is a model of.
        path: Its file.
        spec: As parsed. Copy it before editing.
        model: As compiled, with contacts off.
        tip_in_tool_m: The tool tip, where a payload sits, in the frame of the tool's body.
    """

    robot: Robot
    path: Path
    spec: mujoco.MjSpec
    model: mujoco.MjModel
    tip_in_tool_m: Floats

    @classmethod
    def load(cls, path: PathLike | None = None, robot: Robot = SO101) -> Self:
        path = Path(path or robot.mjcf_path)
        spec, model = load_mjcf(path)
        _check(path, model, robot)
        model.opt.disableflags |= mujoco.mjtDisableBit.mjDSBL_CONTACT
        return cls(robot, path, spec, model, _tip_in_tool_m(model, robot))

    @property
    def name(self) -> str | None:
        """The file's name, or None for the robot's own model."""
        return None if self.path.resolve() == self.robot.mjcf_path.resolve() else self.path.name

    @property
    def tool_body(self) -> int:
        return int(self.model.jnt_bodyid[self.robot.tool_joint])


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


def write_mjcf(spec: mujoco.MjSpec, path: Path) -> None:
    """Write the MJCF, and copy the files that it names to a folder beside it."""
    spec, copies = spec.copy(), dict[Path, Path]()
    assets = path.absolute().parent / ASSETS_NAME

    def copy(source: Path) -> str:
        if source not in copies:
            name = source.name
            while name.casefold() in {taken.name.casefold() for taken in copies.values()}:
                name = f"{len(copies)}_{name}"
            assets.mkdir(exist_ok=True)
            copies[source] = shutil.copyfile(source, assets / name)
        return str(copies[source])

    # Included and attached files have folders of their own, so ask MuJoCo where it found each file.
    model = spec.compile()
    for elements, addresses in (
        (spec.meshes, model.mesh_pathadr),
        (spec.hfields, model.hfield_pathadr),
        (spec.skins, model.skin_pathadr),
        (spec.textures, model.tex_pathadr),
    ):
        for element, address in zip(elements, addresses, strict=True):
            if element.file:
                element.file = copy(Path(model.paths[address:].partition(b"\0")[0].decode()))
    for texture in spec.textures:
        folder = Path(spec.modelfiledir, texture.compiler.texturedir)
        texture.cubefiles = [file and copy(folder / file) for file in texture.cubefiles]
    spec.meshdir = spec.texturedir = ASSETS_NAME if copies else ""
    spec.strippath = spec.compiler.savecompiled = spec.compiler.savecanonical = False
    text = spec.to_xml()
    path.write_text(_with_relative_files(text) if copies else text, encoding="utf-8")


def check_writable(spec: mujoco.MjSpec, name: object) -> None:
    """Refuse a model of which no working copy can be written, by trying it."""
    with tempfile.TemporaryDirectory() as folder:
        try:
            write_mjcf(spec, path := Path(folder) / "model.xml")
            mujoco.MjModel.from_xml_path(str(path))
        except (OSError, ValueError) as error:
            cause = " ".join(str(error).split())
            raise InputError(f"cannot write a copy of the model {name}: {cause}") from error


def _check(path: Path, model: mujoco.MjModel, robot: Robot) -> None:
    joints = tuple(model.joint(index).name for index in range(model.njnt))
    if joints != robot.joint_names or model.nq != len(joints):
        raise InputError(
            f"the model {path} must have the hinges {', '.join(robot.joint_names)}, in that order "
            f"and no others. It has {', '.join(joints) or 'none'}. Any other model needs "
            "--parameters."
        )
    on_joints = model.actuator_trntype == mujoco.mjtTrn.mjTRN_JOINT
    if not on_joints.all() or model.actuator_trnid[:, 0].tolist() != list(range(len(joints))):
        raise InputError(f"the model {path} must have one actuator for each joint, in their order")
    if robot is SO101 and model.joint("shoulder_lift").range.mean() < -1:
        raise InputError(
            f"the model {path} uses LeRobot's old zero, with the arm stretched out. "
            "Use one whose zero is mid-range, such as so101_new_calib.xml."
        )


def _tip_in_tool_m(model: mujoco.MjModel, robot: Robot) -> Floats:
    site = mujoco.mj_name2id(model, mujoco.mjtObj.mjOBJ_SITE, robot.tool_tip_site)
    if site < 0:  # A user's model without the site has the robot's own tool.
        _, model = load_mjcf(robot.mjcf_path)
        site = mujoco.mj_name2id(model, mujoco.mjtObj.mjOBJ_SITE, robot.tool_tip_site)
    if site < 0:
        raise InputError(f"the model {robot.mjcf_path} has no site '{robot.tool_tip_site}'")
    data = mujoco.MjData(model)
    mujoco.mj_kinematics(model, data)
    tool = data.body(model.jnt_bodyid[robot.tool_joint])
    return np.asarray((data.site_xpos[site] - tool.xpos) @ tool.xmat.reshape(3, 3))


def _with_relative_files(text: str) -> str:
    """Shorten the copies' paths, which had to be absolute while MuJoCo wrote the text."""
    builder = ElementTree.TreeBuilder(insert_comments=True)
    root = ElementTree.fromstring(text, ElementTree.XMLParser(target=builder))
    for element in root.iterfind("asset/*"):
        element.attrib |= {k: Path(v).name for k, v in element.items() if k.startswith("file")}
    return ElementTree.tostring(root, encoding="unicode") + "\n"
