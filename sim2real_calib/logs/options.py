"""What a user may have to say about a log. The command line imports this, so it stays light."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from sim2real_calib.files import optional_path

type Units = Literal["radians", "degrees", "normalised", "ticks"]


@dataclass(frozen=True)
class ReadOptions:
    """Each is needed only where a log leaves it open, and is ignored by the other formats.

    Attributes:
        units: Those of the positions and commands. ``normalised`` is LeRobot's -100..100.
        lerobot_calibration: The follower's file, which holds each joint's range.
        state_topic: A bag's topic of positions.
        command_topics: Its topics of commands. An arm and its gripper may each have one.
        arm: What the joint names of one of several arms begin with, such as ``left``.
        episodes: Those of a data set to read, as in ``0-9,12``.
        fps: The rate at which a data set was really recorded.
    """

    units: Units | None = None
    lerobot_calibration: Path | None = None
    state_topic: str | None = None
    command_topics: tuple[str, ...] = ()
    arm: str | None = None
    episodes: str | None = None
    fps: float | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "lerobot_calibration", optional_path(self.lerobot_calibration))
        if isinstance(self.command_topics, str):
            object.__setattr__(self, "command_topics", (self.command_topics,))


INFER = ReadOptions()
