"""The user's URDF, with calibrated zeros, limits and joint dynamics.

A planner sends a URDF's angles straight to the driver. So the signs and offsets go into the
joints' axes and origins, and the angles and their limits are those that the arm reports.
"""

import copy
import os
import shutil
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Self
from xml.etree import ElementTree

import numpy as np
from scipy.spatial.transform import Rotation

from sim2real_calib.arm.so101 import JOINTS
from sim2real_calib.arrays import Floats
from sim2real_calib.errors import InputError
from sim2real_calib.estimation.parameters import Values
from sim2real_calib.export.position_actuator import Source
from sim2real_calib.model.base import ASSETS_NAME

_MARK = " Calibrated by sim2real_calib: the joints' origins hold one arm's offsets. "
_OLD_ZERO_RAD = -1  # Derived: the lift's range centres on 0, or on -1.6 with LeRobot's old zero.
_DEFAULTS = {
    ("origin", "rpy"): "0 0 0",
    ("axis", "xyz"): "1 0 0",
    ("limit", "lower"): "0",
    ("limit", "upper"): "0",
    ("mimic", "multiplier"): "1",
    ("mimic", "offset"): "0",
}
"""The numbers that are read from a joint, by element and attribute, with URDF's defaults."""


@dataclass(frozen=True)
class Urdf:
    """A file as parsed, with its comments."""

    tree: "ElementTree.ElementTree[ElementTree.Element]"
    joints: list[ElementTree.Element]  # In LeRobot's order.
    files: dict[ElementTree.Element, Path]  # The meshes and textures that it names by a path.

    @classmethod
    def load(cls, path: Path) -> Self:
        parser = ElementTree.XMLParser(target=ElementTree.TreeBuilder(insert_comments=True))
        try:
            tree = ElementTree.parse(path, parser)
        except OSError as error:
            raise InputError(f"cannot read the URDF {path}: {error.strerror}") from error
        except ElementTree.ParseError as error:
            raise InputError(f"{path} is not a URDF: {error}") from error
        if any(element.text == _MARK for element in tree.iter()):
            raise InputError(f"{path} is already calibrated. Give the URDF that it was made from.")
        revolute = {joint.get("name"): joint for joint in tree.findall("joint[@type='revolute']")}
        if missing := [name for name in JOINTS if name not in revolute]:
            raise InputError(
                f"the URDF {path} lacks the revolute joints {', '.join(missing)}. "
                "It needs LeRobot's names, and any xacro expanded."
            )
        joints = [revolute[name] for name in JOINTS]
        _check_numbers(path, [*joints, *tree.findall("joint[mimic]")])
        lift = revolute["shoulder_lift"]
        if (_read(lift, "limit", "lower") + _read(lift, "limit", "upper")) / 2 < _OLD_ZERO_RAD:
            raise InputError(
                f"the URDF {path} uses LeRobot's old zero, with the arm stretched out. "
                "Use one whose zero is mid-range, such as so101_new_calib.urdf."
            )
        return cls(tree, joints, _find_files(path, tree.getroot()))

    def calibrated(self, source: Source, values: Values) -> Self:
        """Return a copy with this arm's zeros and limits, and the refitted actuator's values."""
        urdf, frames = copy.deepcopy(self), source.calibration.frames
        for index, joint in enumerate(urdf.joints):
            urdf._move_zero(joint, frames.signs[index], frames.offsets_rad[index])
            lower, upper = source.safe_reported_rad[index]
            effort, velocity = values["torque_limit"][index], source.full["top_speed"]
            _set(joint, "limit", lower=lower, upper=upper, effort=effort, velocity=velocity)
            _set(joint, "dynamics", **{key: values[key][index] for key in ("damping", "friction")})
        urdf.tree.getroot().insert(0, ElementTree.Comment(_MARK))
        return urdf

    def write(self, path: Path) -> None:
        """Write it, and copy its files to a folder beside it."""
        copies: dict[Path, str] = {}
        for element, file in self.files.items():
            name = copies.setdefault(file, f"{ASSETS_NAME}/{len(copies)}_{file.name}")
            (path.parent / ASSETS_NAME).mkdir(exist_ok=True)
            shutil.copyfile(file, path.parent / name)
            element.set("filename", name)
        self.tree.write(path, encoding="utf-8", xml_declaration=True)

    def _move_zero(self, joint: ElementTree.Element, sign: float, offset_rad: float) -> None:
        """Make the joint take the reported angle, where it took sign × that + offset."""
        axis = _read(joint, "axis", "xyz")
        turn = Rotation.from_rotvec(offset_rad * axis / np.linalg.norm(axis))
        origin = Rotation.from_euler("xyz", _read(joint, "origin", "rpy")) * turn
        with warnings.catch_warnings(action="ignore"):  # At gimbal lock, any solution will do.
            _set(joint, "origin", rpy=origin.as_euler("xyz"))
        _set(joint, "axis", xyz=sign * axis)
        for follower in self.tree.iterfind(f"joint/mimic[@joint='{joint.get('name')}']/.."):
            ratio, offset = (_read(follower, "mimic", key) for key in ("multiplier", "offset"))
            _set(follower, "mimic", multiplier=sign * ratio, offset=offset + ratio * offset_rad)


def _check_numbers(path: Path, joints: list[ElementTree.Element]) -> None:
    for joint in joints:
        for (tag, key), default in _DEFAULTS.items():
            try:
                numbers = _read(joint, tag, key)
            except ValueError:
                numbers = np.empty(0)
            whole = len(numbers) == len(default.split()) and np.isfinite(numbers).all()
            if not whole or (tag == "axis" and not numbers.any()):
                raise InputError(
                    f"{path}: the <{tag} {key}> of {joint.get('name')} is no number, or no "
                    f"vector. It should be like '{default}', with any xacro expanded."
                )


def _find_files(path: Path, robot: ElementTree.Element) -> dict[ElementTree.Element, Path]:
    """Leave out the names that only ROS can resolve, such as those with package://."""
    files = {}
    for element in (*robot.iter("mesh"), *robot.iter("texture")):
        name = Path(element.get("filename", "").removeprefix("file://"))
        file = path.parent / name
        if file.is_file() and os.access(file, os.R_OK):
            files[element] = file
        elif name.is_absolute() or file.is_file():
            raise InputError(f"the URDF {path} names {name}, which cannot be read")
    return files


def _read(joint: ElementTree.Element, tag: str, key: str) -> Floats:
    element, default = joint.find(tag), _DEFAULTS[tag, key]
    return np.array((default if element is None else element.get(key, default)).split(), float)


def _set(joint: ElementTree.Element, tag: str, **numbers: float | Floats) -> None:
    if (element := joint.find(tag)) is None:
        element = ElementTree.SubElement(joint, tag)
    for key, values in numbers.items():
        element.set(key, " ".join(f"{value:.7g}" for value in np.ravel(values)))
