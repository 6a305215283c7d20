"""Python modules that hold the actuator settings for Isaac Lab and mjlab.

No text of the user's goes into them, only numbers and this package's own words.
"""

import os
import shutil
import textwrap
import warnings
from collections.abc import Mapping, Sequence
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

# The user's URDF, with calibrated zeros, limits and joint dynamics.
#
# A planner sends a URDF's angles straight to the driver. So the signs and offsets go into the
# joints' axes and origins, and the angles and their limits are those that the arm reports.

_MARK = " Calibrated by sim2real_calib: the joints' origins hold one arm's offsets. "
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
    """A file's tree.

    Attributes:
        tree: As parsed, with its comments.
        joints: Its six joints, in LeRobot's order.
        files: The meshes and textures that it names by a path, by their elements.
    """

    tree: "ElementTree.ElementTree[ElementTree.Element]"
    joints: list[ElementTree.Element]
    files: dict[ElementTree.Element, Path]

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
        if (_read(lift, "limit", "lower") + _read(lift, "limit", "upper")) / 2 < -1:
            raise InputError(
                f"the URDF {path} uses LeRobot's old zero, with the arm stretched out. "
                "Use one whose zero is mid-range, such as so101_new_calib.urdf."
            )
        return cls(tree, joints, _find_files(path, tree.getroot()))

    def calibrate(self, source: Source, values: Values) -> None:
        """Give the joints this arm's zeros and limits, and the refitted actuator's values."""
        for index, joint in enumerate(self.joints):
            self._move_zero(
                joint, source.calibration.signs[index], source.calibration.offsets_rad[index]
            )
            lower, upper = source.safe_reported_rad[index]
            effort, velocity = values["torque_limit"][index], source.full["top_speed"]
            _set(joint, "limit", lower=lower, upper=upper, effort=effort, velocity=velocity)
            _set(joint, "dynamics", **{key: values[key][index] for key in ("damping", "friction")})
        self.tree.getroot().insert(0, ElementTree.Comment(_MARK))

    def write(self, path: Path) -> None:
        """Write it, and copy its files to a folder beside it."""
        copies: dict[Path, str] = {}
        for element, file in self.files.items():
            copy = copies.setdefault(file, f"{ASSETS_NAME}/{len(copies)}_{file.name}")
            (path.parent / ASSETS_NAME).mkdir(exist_ok=True)
            shutil.copyfile(file, path.parent / copy)
            element.set("filename", copy)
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


_SHARED_FIELDS = {"stiffness": "stiffness", "damping": "speed_gain", "armature": "armature"}
_ISAACLAB_FIELDS = _SHARED_FIELDS | {
    "actuator_effort_limit": "torque_limit",
    **dict.fromkeys(("friction", "dynamic_friction"), "friction"),
    "viscous_friction": "damping",
    **dict.fromkeys(("min_delay", "max_delay"), "delay"),
}
_MJLAB_FIELDS = _SHARED_FIELDS | {
    "effort_limit": "torque_limit",
    "frictionloss": "friction",
    "viscous_damping": "damping",
    **dict.fromkeys(("delay_min_lag", "delay_max_lag"), "delay"),
}
_MJLAB_SPEC = '''

def get_spec() -> mujoco.MjSpec:
    """Return the arm without actuators. Its friction sticks, where MuJoCo's default creeps."""
    return mujoco.MjSpec.from_file(str(Path(__file__).with_name("so101.xml")))
'''


def isaaclab_module(values: Values, step_s: float, notes: Sequence[str]) -> str:
    # A group has one delay, so each joint is a group.
    groups = "".join(
        f'    "{joint}": DelayedPDActuatorCfg(\n        joint_names_expr=["{joint}"],\n'
        f"{_arguments(values, index, _ISAACLAB_FIELDS, step_s)}    ),\n"
        for index, joint in enumerate(JOINTS)
    )
    return (
        _docstring("For Isaac Lab 3: ArticulationCfg(actuators=ACTUATORS, ...).", notes)
        + "from isaaclab.actuators import DelayedPDActuatorCfg\n"
        + _constants(values, step_s)
        + f"ACTUATORS = {{\n{groups}}}\n"
    )


def mjlab_module(values: Values, step_s: float, notes: Sequence[str]) -> str:
    groups = "".join(
        f'    BuiltinPositionActuatorCfg(\n        target_names_expr=("{joint}",),\n'
        f"{_arguments(values, index, _MJLAB_FIELDS, step_s)}    ),\n"
        for index, joint in enumerate(JOINTS)
    )
    usage = "EntityCfg(spec_fn=get_spec, articulation=EntityArticulationInfoCfg(ACTUATORS))"
    return (
        _docstring(f"For mjlab 1.6: {usage}.", notes)
        + "from pathlib import Path\n\nimport mujoco\n"
        + "from mjlab.actuator import BuiltinPositionActuatorCfg\n"
        + _constants(values, step_s)
        + f"ACTUATORS = (\n{groups})\n"
        + _MJLAB_SPEC
    )


def _docstring(title: str, notes: Sequence[str]) -> str:
    paragraphs = [title, *(textwrap.fill(note, 99) for note in notes)]
    return '"""' + "\n\n".join(paragraphs) + '\n"""\n\n'


def _constants(values: Values, step_s: float) -> str:
    def by_joint(name: str) -> str:
        rows = zip(JOINTS, values[name], strict=True)
        return "{\n" + "".join(f'    "{joint}": {_number(x)},\n' for joint, x in rows) + "}"

    return (
        f"\nTIMESTEP_S = {step_s!r}  # The delays count physics steps of this length.\n\n"
        "# A joint's position target is scale * command + bias.\n"
        f"COMMAND_SCALE = {by_joint('goal_scale')}\nCOMMAND_BIAS_RAD = {by_joint('goal_bias')}\n\n"
    )


def _arguments(values: Values, index: int, fields: Mapping[str, str], step_s: float) -> str:
    own = {name: _number(values[name][index]) for name in fields.values()}
    own["delay"] = round(values["delay"][index] / step_s)
    return "".join(f"        {field}={own[name]},\n" for field, name in fields.items())


def _number(value: float) -> float:
    return round(float(value), 6)
