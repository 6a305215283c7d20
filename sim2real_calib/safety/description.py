"""What the bridge knows of its arm, for the planner and for the bag."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from typing import Any, Self

import numpy as np

from sim2real_calib.arm.driver import ServoProperties
from sim2real_calib.arm.serial_driver import describe_servos
from sim2real_calib.arm.so101 import JOINTS
from sim2real_calib.arrays import Floats
from sim2real_calib.errors import InputError
from sim2real_calib.logs.rosbag.topics import FORMAT
from sim2real_calib.safety.guard import Envelope


@dataclass(frozen=True)
class Workspace:
    """What the user says of the arm's surroundings and of what it carries.

    Lengths are in the base's frame: x forwards, y to the arm's left, z up from its underside.

    Attributes:
        table_height_m: The table's surface.
        tool_length_m: How far a tool reaches beyond the fingertips.
        payload_kg: The mass at the tip of the fingers or the tool.
        keep_in_m: The box's back, front, right, left and top. Empty for none.
        pan_zero_rad: What pan reads when the arm points forwards. Giving it also vouches for pan's
            sign. Without it, the arm must keep inside the box whichever way pan counts.
    """

    table_height_m: float = 0.0
    tool_length_m: float = 0.0
    payload_kg: float = 0.0
    keep_in_m: tuple[float, ...] = ()
    pan_zero_rad: float | None = None

    def __post_init__(self) -> None:
        for name, value, low, high, unit in (
            ("table height", self.table_height_m, -2, 2, "m"),
            ("tool length", self.tool_length_m, 0, 0.5, "m"),
            ("payload", self.payload_kg, 0, 2, "kg"),
            ("pan zero", self.pan_zero_rad or 0, -2, 2, "rad"),
        ):
            if not low <= value <= high:
                raise InputError(f"the {name} must be {low} to {high} {unit}, not {value:g}")
        if self.keep_in_m and not _surrounds_base(self.keep_in_m):
            raise InputError(
                "the keep-in box must surround the base. Give its back, front, right, left and "
                "top in metres, such as -0.3 0.5 -0.4 0.4 0.6"
            )

    def describe(self) -> str:
        """Return a sentence that states every value, so that a user sees what was understood."""
        sides = zip(("back", "front", "right", "left", "top"), self.keep_in_m, strict=False)
        box = ", ".join(f"{side} {distance_m:g}" for side, distance_m in sides)
        pan_zero = "unknown" if self.pan_zero_rad is None else f"{self.pan_zero_rad:g} rad"
        return (
            f"Limits in force: table height {self.table_height_m:g} m; tool length "
            f"{self.tool_length_m:g} m; payload {self.payload_kg:g} kg; keep-in box "
            f"{f'{box} m' if box else 'none'}; pan zero {pan_zero}."
        )


@dataclass(frozen=True)
class ArmDescription:
    """An arm as it was found.

    Attributes:
        servos: How its joints behave, as its driver says.
        rest_rad: The folded pose that the arm starts from and returns to.
        signs: -1 for a joint that the user declared reversed, else 1. They serve safety only.
        workspace: What the user said of its surroundings.
        supply_v: The supply, before the arm moved.
        rate_hz: The bridge's cycles per second.
        notes: Findings that do not forbid a run.
    """

    servos: ServoProperties
    rest_rad: Floats
    signs: Floats
    workspace: Workspace
    supply_v: float
    rate_hz: float
    notes: tuple[str, ...] = ()

    @property
    def envelope(self) -> Envelope:
        return Envelope.around(self.servos.half_range_rad, self.rest_rad)

    def to_document(self) -> dict[str, object]:
        return {
            "format": FORMAT,
            "joints": JOINTS,
            **self.servos.settings,
            "rest_rad": self.rest_rad.tolist(),
            "signs": self.signs.tolist(),
            **asdict(self.workspace),
            "supply_v": self.supply_v,
            "rate_hz": self.rate_hz,
            "notes": self.notes,
        }

    @classmethod
    def from_document(cls, document: Mapping[str, Any]) -> Self:
        """Read the description of an arm on the serial bus."""
        workspace = {field.name: document[field.name] for field in fields(Workspace)}
        workspace["keep_in_m"] = tuple(workspace["keep_in_m"])
        return cls(
            servos=describe_servos(document),
            rest_rad=np.array(document["rest_rad"]),
            signs=np.array(document["signs"]),
            workspace=Workspace(**workspace),
            supply_v=document["supply_v"],
            rate_hz=document["rate_hz"],
            notes=tuple(document["notes"]),
        )


def _surrounds_base(box_m: tuple[float, ...]) -> bool:
    if len(box_m) != 5 or not all(map(math.isfinite, box_m)):
        return False
    back, front, right, left, top = box_m
    return back < 0 < front and right < 0 < left and top > 0
