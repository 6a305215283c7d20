"""What the bridge knows of its arm, for the planner and for the bag."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from typing import Any, Self

import numpy as np

from sim2real_calib.arm.calibration import ArmCalibration
from sim2real_calib.arm.so101 import JOINTS
from sim2real_calib.arrays import Floats
from sim2real_calib.logs.topics import FORMAT
from sim2real_calib.safety.envelope import Envelope
from sim2real_calib.safety.workspace import Workspace


@dataclass(frozen=True)
class ArmDescription:
    """An arm as it was found.

    Attributes:
        calibration: LeRobot's calibration, which defines the arm's frame.
        registers: The servos' settings during the run, by joint.
        rest_rad: The folded pose that the arm starts from and returns to.
        signs: -1 for a joint that the user declared reversed, else 1. They serve safety only.
        workspace: What the user said of its surroundings.
        supply_v: The supply, before the arm moved.
        rate_hz: The bridge's cycles per second.
        notes: Findings that do not forbid a run.
    """

    calibration: ArmCalibration
    registers: Mapping[str, Mapping[str, int]]
    rest_rad: Floats
    signs: Floats
    workspace: Workspace
    supply_v: float
    rate_hz: float
    notes: tuple[str, ...] = ()

    @property
    def envelope(self) -> Envelope:
        return Envelope.around(self.calibration, self.rest_rad)

    def to_document(self) -> dict[str, object]:
        return {
            "format": FORMAT,
            "joints": JOINTS,
            "lerobot_calibration": json.loads(self.calibration.to_json()),
            "registers": self.registers,
            "rest_rad": self.rest_rad.tolist(),
            "signs": self.signs.tolist(),
            **asdict(self.workspace),
            "supply_v": self.supply_v,
            "rate_hz": self.rate_hz,
            "notes": self.notes,
        }

    @classmethod
    def from_document(cls, document: Mapping[str, Any]) -> Self:
        calibration = json.dumps(document["lerobot_calibration"])
        workspace = {field.name: document[field.name] for field in fields(Workspace)}
        workspace["keep_in_m"] = tuple(workspace["keep_in_m"])
        return cls(
            calibration=ArmCalibration.from_json(calibration, "the arm's description"),
            registers=document["registers"],
            rest_rad=np.array(document["rest_rad"]),
            signs=np.array(document["signs"]),
            workspace=Workspace(**workspace),
            supply_v=document["supply_v"],
            rate_hz=document["rate_hz"],
            notes=tuple(document["notes"]),
        )
