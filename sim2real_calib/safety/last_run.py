"""Keeps each arm's last description on this host, so that ``park`` knows the way back to rest."""

import hashlib
import json
import os
from pathlib import Path

from sim2real_calib.arm.so101 import JOINTS
from sim2real_calib.logs.files import replacing
from sim2real_calib.safety.description import ArmDescription
from sim2real_calib.safety.preflight import RefusalError, Registers, stored_calibration


def remember(arm: ArmDescription) -> list[str]:
    """Store the description. Return a note for the user if that fails."""
    path = _path(arm.registers)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as file:
            json.dump(arm.to_document(), file)
    except OSError as error:
        return [f"`sim2real-calib park` will not know this rest pose: {error}."]
    return []


def recall(registers: Registers) -> ArmDescription:
    """Return the arm with these registers as it was found before its last run."""
    try:
        return ArmDescription.from_document(json.loads(_path(registers).read_bytes()))
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise RefusalError(
            "the arm was not moved: this host knows of no run with it, and so not its rest pose. "
            "Use `sim2real-calib release`, and fold it by hand."
        ) from error


def _path(registers: Registers) -> Path:
    # Ports change their names, but no two arms store the same calibration.
    identity = repr([stored_calibration(registers[joint]) for joint in JOINTS])
    state = Path(os.environ.get("XDG_STATE_HOME") or "~/.local/state").expanduser()
    return state / "sim2real_calib" / f"{hashlib.sha256(identity.encode()).hexdigest()[:16]}.json"
