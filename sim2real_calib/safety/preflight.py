"""The rest pose: checked before a run, and remembered so that ``park`` knows the way back to it."""

import hashlib
import json
import math
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from sim2real_calib.arm.driver import Driver, ServoProperties
from sim2real_calib.arm.so101 import ELBOW, JOINTS, LIFT, WRIST
from sim2real_calib.arrays import Floats
from sim2real_calib.errors import CalibError
from sim2real_calib.files import replacing
from sim2real_calib.safety.description import ArmDescription

_FOLD = "Fold the arm into its rest pose, with the gripper pointing forwards and down."


@dataclass(frozen=True)
class RestPoseConfig:
    """What a folded SO-101 reads."""

    # Tuned by judgement: these joints are at least this far from zero, on this side.
    folded_rad: tuple[tuple[int, float], ...] = ((LIFT, -1.3), (ELBOW, 1.15), (WRIST, 0.2))
    # Derived: the gripper meets the shoulder at 73°. Stowed up and back, it reaches -103°.
    stowed_wrist_rad: float = math.radians(-78)


REST_POSE = RestPoseConfig()


class RefusalError(CalibError):
    """It would not be safe to move. Nothing has moved."""


def pose_problems(position_rad: Floats, signs: Floats) -> Iterator[str]:
    """Say why the arm is not folded. That pose is safe without torque, and shows three signs."""
    for index, folded_rad in REST_POSE.folded_rad:
        reading_rad, named_reversed = position_rad[index], signs[index] < 0
        at = f"{JOINTS[index]} is at {math.degrees(reading_rad):.0f}°"
        stowed = index == WRIST and reading_rad < REST_POSE.stowed_wrist_rad
        if stowed and named_reversed:
            yield (
                f"{at}, which contradicts naming it as reversed: the gripper would be inside the "
                f"shoulder. It is probably stowed up and back. {_FOLD}"
            )
        elif stowed:
            yield f"{at}, so the gripper is stowed up and back. {_FOLD}"
        elif abs(reading_rad) < abs(folded_rad):
            yield (
                f"{at}, but at rest it is beyond {math.degrees(signs[index] * folded_rad):.0f}°. "
                f"{_FOLD} After a stopped run, `sim2real-calib park` does that."
            )
        elif reading_rad / folded_rad > 0 and named_reversed:
            yield (
                f"{at}, as on a folded arm that counts the usual way. That contradicts naming it "
                f"as reversed. {_FOLD} If it is in that pose, do not name this joint."
            )
        elif reading_rad / folded_rad < 0 and not named_reversed:
            yield (
                f"{at}, but at rest it is beyond {math.degrees(folded_rad):.0f}°. {_FOLD} Only if "
                "it reads the same in that pose, this joint counts backwards: name it as reversed."
            )


def remember(arm: ArmDescription) -> list[str]:
    """Store the description on this host. Return a note for the user if that fails."""
    path = _path(arm.servos)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as file:
            json.dump(arm.to_document(), file)
    except OSError as error:
        return [f"`sim2real-calib park` will not know this rest pose: {error}."]
    return []


def recall(driver: Driver) -> ArmDescription:
    """Return this driver's arm as it was found before its last run."""
    path = _path(driver.inspect(to_park=True).servos)
    try:
        return ArmDescription.from_document(json.loads(path.read_bytes()))
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise RefusalError(
            "the arm was not moved: this host knows of no run with it, and so not its rest pose. "
            "Use `sim2real-calib release`, and fold it by hand."
        ) from error


def _path(servos: ServoProperties) -> Path:
    name = hashlib.sha256(servos.identity.encode()).hexdigest()[:16]
    state = Path(os.environ.get("XDG_STATE_HOME") or "~/.local/state").expanduser()
    return state / "sim2real_calib" / f"{name}.json"
