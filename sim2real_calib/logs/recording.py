"""The one form in which every log reaches the fit."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, Self

import numpy as np

from sim2real_calib.arrays import Floats
from sim2real_calib.errors import InputError

type Role = Literal["transit", "fit", "repeat", "held_out"]


@dataclass(frozen=True)
class Channel:
    """One signal with its own stamps, which rise strictly."""

    time_s: Floats
    values: Floats

    @classmethod
    def of_samples(cls, time_s: Floats, values: Floats) -> Self:
        """Sort samples, drop those that are not numbers, and keep the last of equal stamps."""
        if not (taken := np.isfinite(values) & np.isfinite(time_s)).any():
            raise InputError("one of its joints has no values")
        if taken.all() and (np.diff(time_s) > 0).all():
            return cls(time_s, values)
        stamps_s, last = np.unique(time_s[taken][::-1], return_index=True)
        return cls(stamps_s, values[taken][::-1][last])


@dataclass(frozen=True)
class Segment:
    """A named stretch of a plan, on the recording's clock.

    The fit uses ``fit`` and ``repeat`` segments, and only scores on ``held_out`` ones. All the
    ``repeat`` segments send the same commands. ``transit`` leaves or enters the rest pose, where
    the arm touches itself.
    """

    name: str
    start_s: float
    end_s: float
    role: Role


@dataclass(frozen=True)
class Recording:
    """Named channels on one clock, in the arm's own frame, with what is known of the arm.

    Attributes:
        name: What the report calls this log.
        channels: ``<joint>_cmd``, each value held until the next, and ``<joint>_pos``, in radians.
            Zero is the middle of the joint's LeRobot range.
        segments: The plan, where the log has one.
        registers: Raw servo registers by joint, under LeRobot's register names.
        supply_v: The median supply voltage, where it was logged.
        notes: What a reader of the report should know about this log, such as why it ended early.
        episodes: Where each of a data set's episodes starts, by its number. Gaps lie between them.
        nominal_fps: The frame rate from which the stamps were made up, if they were not measured.
        units: Those in which the log was written, and how that is known.
        half_ranges_rad: How far joints travel from their zero, where the log's units show it.
    """

    name: str
    channels: Mapping[str, Channel]
    segments: tuple[Segment, ...] = ()
    registers: Mapping[str, Mapping[str, int]] = field(default_factory=dict)
    supply_v: float | None = None
    notes: tuple[str, ...] = ()
    episodes: Mapping[int, float] = field(default_factory=dict)
    nominal_fps: float | None = None
    units: str = "radians"
    half_ranges_rad: Mapping[str, float] = field(default_factory=dict)
