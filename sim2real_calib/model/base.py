"""The MJCF that a calibration starts from: loading it, its links' loads, and writing a copy."""

import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Self
from xml.etree import ElementTree

import mujoco
import numpy as np
from mujoco.batch import Batch

from sim2real_calib.arm.robot import JointFrames, Robot
from sim2real_calib.arm.so101 import SO101
from sim2real_calib.arrays import Floats
from sim2real_calib.errors import InputError
from sim2real_calib.files import PathLike

ASSETS_NAME = "assets"

_BLOCK_POSES = 2000  # MuJoCo's arrays take 4 kB for each pose, so long paths are done in blocks.
_NEIGHBOURS = 2  # An acceleration looks this far to either side.


@dataclass(frozen=True)
class BaseModel:
    """A model with a robot's joints, each with one actuator."""

    robot: Robot
    path: Path
    spec: mujoco.MjSpec  # As parsed. Copy it before editing.
    model: mujoco.MjModel  # As compiled, with contacts off.
    tip_in_tool_m: Floats  # The tool tip, where a payload sits, in the frame of the tool's body.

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

    def tips_m(self, xpos: Floats, xmat: Floats) -> Floats:
        """Return the tool tip's position in each pose, from a batch's arrays of those names."""
        frames = xmat[:, self.tool_body].reshape(-1, 3, 3)
        return xpos[:, self.tool_body] + frames @ self.tip_in_tool_m


@dataclass(frozen=True)
class Mounting(JointFrames):
    """How the arm differs from the base model: signs, offsets and a mass at the tool tip."""

    payload_kg: float


@dataclass(frozen=True)
class Loads:
    """The links' rigid-body dynamics in the arm's frame, with a row for each pose."""

    inertia_kgm2: Floats  # The mass matrix, without armature.
    torque_nm: Floats  # Gravity, centrifugal and Coriolis torque on each joint.
    slopes: Floats  # How that changes with each joint's offset and, last, with the payload.


def loads_along(base: BaseModel, mounting: Mounting, path_rad: Floats, period_s: float) -> Loads:
    """Return the loads at evenly timed poses, which are in the arm's frame.

    A servo keeps its joint within a few degrees of where the real one went, so these hardly depend
    on the servo's parameters. Computing them once takes MuJoCo out of the search's inner loop.
    """
    blocks = []
    for start in range(0, len(path_rad), _BLOCK_POSES):
        first, end = max(start - _NEIGHBOURS, 0), start + _BLOCK_POSES
        loads = _loads(base, mounting, path_rad[first : end + _NEIGHBOURS], period_s)
        blocks.append([array[start - first : end - first] for array in vars(loads).values()])
    return Loads(*map(np.concatenate, zip(*blocks, strict=True)))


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
    spec = spec.copy()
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
                element.file = model.paths[address:].partition(b"\0")[0].decode()
    for texture in spec.textures:
        folder = Path(spec.modelfiledir, texture.compiler.texturedir)
        texture.cubefiles = [file and str(folder / file) for file in texture.cubefiles]
    assets = (*spec.meshes, *spec.hfields, *spec.skins, *spec.textures)
    has_files = any(a.file for a in assets) or any(any(t.cubefiles) for t in spec.textures)
    spec.meshdir = spec.texturedir = ASSETS_NAME if has_files else ""
    spec.strippath = spec.compiler.savecompiled = spec.compiler.savecanonical = False
    # Writing compiles again. With the original files, MuJoCo's cache spares it reading them.
    text = spec.to_xml()
    if has_files:
        text = _with_copied_files(text, path.parent / ASSETS_NAME)
    path.write_text(text, encoding="utf-8")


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
    if others := robot.names_of(model.jnt_type != mujoco.mjtJoint.mjJNT_HINGE):
        raise InputError(
            f"{others[0]} is not a hinge in the model {path}. Such a model needs --parameters."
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


def _loads(base: BaseModel, mounting: Mounting, path_rad: Floats, period_s: float) -> Loads:
    model, signs, payload_kg = base.model, mounting.signs, mounting.payload_kg
    speed_rad_s = signs * _rate(path_rad, period_s)
    batch = Batch(model, len(path_rad), nthread=1)
    batch.qpos, batch.qvel = mounting.arm_to_model(path_rad), speed_rad_s
    fields = ("xaxis", "xanchor", "subtree_com", "xpos", "xmat", "M", "qfrc_bias")
    axes, anchors_m, centres_m, origins_m, frames, packed, bias_nm = map(batch.bind, fields)
    batch.forward(stage=mujoco.mjtStage.mjSTAGE_VEL)

    inertia_kgm2 = np.zeros((len(path_rad), model.nv, model.nv))
    rows = np.repeat(np.arange(model.nv), model.M_rownnz)
    inertia_kgm2[:, rows, model.M_colind] = inertia_kgm2[:, model.M_colind, rows] = packed
    inertia_kgm2 -= np.diag(model.dof_armature)

    # The payload is a point mass, whose effect is linear in its mass.
    levers_m = (base.tips_m(origins_m, frames)[:, None] - anchors_m) * base.robot.is_arm[:, None]
    jacobian = np.cross(axes, levers_m)
    tip_inertia = jacobian @ jacobian.transpose(0, 2, 1)
    felt_m_s2 = np.einsum("nj,njx->nx", speed_rad_s, _rate(jacobian, period_s)) - model.opt.gravity
    tip_bias = np.einsum("njx,nx->nj", jacobian, felt_m_s2)
    tip_torque = tip_bias + np.einsum("nij,nj->ni", tip_inertia, _rate(speed_rad_s, period_s))

    # An offset turns the links against gravity: its slope is the potential energy's Hessian.
    bodies = model.jnt_bodyid
    moments = model.body_subtreemass[bodies, None] * (centres_m[:, bodies] - anchors_m)
    swings = np.cross(axes, moments + payload_kg * levers_m)
    tilts = np.cross(axes, model.opt.gravity)
    inner, outer = np.sort(np.indices((model.nv, model.nv)), axis=0)  # Of each pair of joints.
    hessian = (tilts @ swings.transpose(0, 2, 1))[:, inner, outer]

    return Loads(
        inertia_kgm2=(inertia_kgm2 + payload_kg * tip_inertia) * np.outer(signs, signs),
        torque_nm=(bias_nm + payload_kg * tip_bias) * signs,
        slopes=np.dstack([hessian, tip_torque]) * signs[:, None],
    )


def _rate(values: Floats, period_s: float) -> Floats:
    return np.asarray(np.gradient(values, period_s, axis=0))


def _with_copied_files(text: str, folder: Path) -> str:
    """Copy the files that an MJCF names by their whole paths, and name the copies instead."""
    names: dict[Path, str] = {}

    def copy(source: Path) -> str:
        if source not in names:
            name = source.name
            while name.casefold() in map(str.casefold, names.values()):
                name = f"{len(names)}_{name}"
            names[source] = shutil.copyfile(source, folder / name).name
        return names[source]

    folder.mkdir(exist_ok=True)
    builder = ElementTree.TreeBuilder(insert_comments=True)
    root = ElementTree.fromstring(text, ElementTree.XMLParser(target=builder))
    for element in root.iterfind("*/*"):  # Skins are not under <asset>.
        element.attrib |= {k: copy(Path(v)) for k, v in element.items() if k.startswith("file")}
    return ElementTree.tostring(root, encoding="unicode") + "\n"
