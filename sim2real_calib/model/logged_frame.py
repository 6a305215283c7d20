"""What a calibration's logs show of the LeRobot calibration under which they were recorded."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any, Self
from zipfile import BadZipFile

import numpy as np

from sim2real_calib.arm.calibration import ArmCalibration
from sim2real_calib.arm.so101 import JOINTS, RAD_PER_TICK
from sim2real_calib.arrays import Floats
from sim2real_calib.errors import InputError
from sim2real_calib.model.calibration import MOTION_NAME, read_manifest

_REGISTERS = {
    "homing_offset": "Homing_Offset",
    "range_min": "Min_Position_Limit",
    "range_max": "Max_Position_Limit",
}
_SPAN_TOLERANCE_TICKS = 4
"""A range that is inferred from the encoder's step may be this far off."""

# A folder records these two assumptions of the log readers only in its logs' notes.
_ASSUMED_RANGES = re.compile(r"A usual range is assumed for what hardly moves: ([\w, ]+)")
_ASSUMED_ZERO = "zero is taken to be tick 2048"


@dataclass(frozen=True)
class LoggedFrame:
    """The frame in which a calibration's "reported angles" are given.

    Attributes:
        entries: By joint, those fields of LeRobot's file that were read from the servo.
        spans_ticks: By joint, the width of its range, if the servo or the log's units showed it.
        centred: The joints whose zero is known to be the middle of that range, in every log.
        counts_from_half_turn: Whether zero is tick 2048, and not the middle of each range.
    """

    entries: Mapping[str, Mapping[str, int]]
    spans_ticks: Mapping[str, int]
    centred: frozenset[str]
    counts_from_half_turn: bool

    @classmethod
    def load(cls, folder: str | PathLike[str]) -> Self:
        """Read calibration.json, and motion.npz unless that was left out of a copy."""
        logs, motion = read_manifest(Path(folder)).get("logs", []), Path(folder) / MOTION_NAME
        try:
            entries = {
                joint: {field: registers[name] for field, name in _REGISTERS.items()}
                for log in logs
                for joint, registers in log["registers"].items()
            }
            by_log = _measured_spans_ticks(motion) if motion.exists() else [{}]
            spans = {joint: span for each in by_log for joint, span in each.items()}
            spans |= {joint: e["range_max"] - e["range_min"] for joint, e in entries.items()}
            in_ticks = all(_ASSUMED_ZERO in " ".join(log["notes"]) for log in logs)
        except (OSError, BadZipFile, EOFError, KeyError, TypeError, ValueError) as error:
            raise InputError(f"the record of the logs in {folder} is damaged: {error}") from error
        centred = frozenset(spans).intersection(*by_log).union(entries)
        return cls(entries, spans, centred, bool(logs) and in_ticks)

    @property
    def half_ranges_rad(self) -> Floats:
        """How far each joint travels from its zero, or NaN if that is not known."""
        spans_ticks = [self.spans_ticks[j] if j in self.centred else np.nan for j in JOINTS]
        return np.multiply(spans_ticks, RAD_PER_TICK / 2)

    def differences(self, arm: ArmCalibration) -> list[str]:
        """Say where a LeRobot calibration is not the one of the logs, once for each joint."""
        found = []
        for joint, own in zip(JOINTS, arm.joints, strict=True):
            span = own.range_max - own.range_min
            changes = [
                f"{field} {getattr(own, field)} instead of {logged}"
                for field, logged in self.entries.get(joint, {}).items()
                if getattr(own, field) != logged
            ]
            if changes:
                found.append(f"{joint} has {', '.join(changes)}")
            elif abs(span - self.spans_ticks.get(joint, span)) > _SPAN_TOLERANCE_TICKS:
                found.append(f"{joint} spans {span} ticks instead of {self.spans_ticks[joint]}")
        return found


def _measured_spans_ticks(motion: Path) -> list[dict[str, int]]:
    """Return, for each stored log, the ranges that its units showed."""
    with np.load(motion) as arrays:
        logs: list[dict[str, Any]] = json.loads(str(arrays["logs"]))
    return [
        {
            joint: round(2 * half_rad / RAD_PER_TICK)
            for joint, half_rad in log["half_ranges_rad"].items()
            if not any(joint in names for names in _ASSUMED_RANGES.findall(" ".join(log["notes"])))
        }
        for log in logs
    ]
