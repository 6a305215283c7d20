"""The user's URDF, with calibrated limits and joint dynamics."""

import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Self
from xml.etree import ElementTree

from sim2real_calib.arm.so101 import JOINTS
from sim2real_calib.arrays import Floats
from sim2real_calib.errors import InputError
from sim2real_calib.export.mjcf import ASSETS_NAME
from sim2real_calib.model.parameters import Values


@dataclass(frozen=True)
class Urdf:
    """A file's tree, and its six joints in LeRobot's order."""

    path: Path
    tree: "ElementTree.ElementTree[ElementTree.Element]"
    joints: list[ElementTree.Element]

    @classmethod
    def load(cls, path: Path) -> Self:
        parser = ElementTree.XMLParser(target=ElementTree.TreeBuilder(insert_comments=True))
        try:
            tree = ElementTree.parse(path, parser)
        except OSError as error:
            raise InputError(f"cannot read the URDF {path}: {error.strerror}") from error
        except ElementTree.ParseError as error:
            raise InputError(f"{path} is not a URDF: {error}") from error
        revolute = {joint.get("name"): joint for joint in tree.findall("joint[@type='revolute']")}
        if missing := [name for name in JOINTS if name not in revolute]:
            raise InputError(
                f"the URDF {path} lacks the revolute joints {', '.join(missing)}. "
                "It needs LeRobot's names, and any xacro expanded."
            )
        lift = _child(revolute["shoulder_lift"], "limit")
        try:
            middle_rad = (float(lift.get("lower", 0)) + float(lift.get("upper", 0))) / 2
        except ValueError as error:
            raise InputError(f"{path} has a joint limit that is no number: {error}") from error
        if middle_rad < -1:
            raise InputError(
                f"the URDF {path} uses LeRobot's old zero, with the arm stretched out. "
                "Use one whose zero is mid-range, such as so101_new_calib.urdf."
            )
        return cls(path, tree, [revolute[name] for name in JOINTS])

    def write(self, path: Path, values: Values, limits_rad: Floats, speed_rad_s: float) -> None:
        """Write it with these values, and copy the files that it names by a relative path."""
        for index, joint in enumerate(self.joints):
            lower, upper = limits_rad[index]
            limit = {"effort": values["torque_limit"][index], "velocity": speed_rad_s}
            dynamics = {name: values[name][index] for name in ("damping", "friction")}
            if lower < upper:
                limit |= {"lower": lower, "upper": upper}
            for tag, numbers in (("limit", limit), ("dynamics", dynamics)):
                _child(joint, tag).attrib |= {key: f"{x:.6g}" for key, x in numbers.items()}
        copies: dict[Path, str] = {}
        for element in self.tree.iterfind(".//*[@filename]"):
            name = Path(element.attrib["filename"])
            if not name.is_absolute() and (source := self.path.parent / name).is_file():
                copy = copies.setdefault(source, f"{ASSETS_NAME}/{len(copies)}_{name.name}")
                (path.parent / ASSETS_NAME).mkdir(exist_ok=True)
                shutil.copyfile(source, path.parent / copy)
                element.set("filename", copy)
        self.tree.write(path, encoding="utf-8", xml_declaration=True)


def _child(parent: ElementTree.Element, tag: str) -> ElementTree.Element:
    found = parent.find(tag)
    return ElementTree.SubElement(parent, tag) if found is None else found
