"""The fitted motion that a calibration folder keeps, for later fits and checks."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from sim2real_calib.arrays import Floats
from sim2real_calib.errors import InputError
from sim2real_calib.logs.recording import Channel, Recording, Segment
from sim2real_calib.logs.windows import Window
from sim2real_calib.manifest import MANIFEST_NAME, ServoLog, ServoManifest
from sim2real_calib.model.calibration import MOTION_NAME, load_arrays

# The fields of a Recording that motion.npz keeps as they are.
_KEPT_FIELDS = ("name", "registers", "supply_v", "nominal_fps", "half_ranges_rad")


def store_motion(path: Path, recordings: Sequence[Recording], windows: Sequence[Window]) -> None:
    """Write the parts of the recordings that the windows cover.

    A later fit adds them to its new logs. That updates the posterior exactly, where multiplying two
    normal approximations would not, and would count the model's error as independent in each.
    """
    arrays: dict[str, Any] = {}
    logs: list[dict[str, Any]] = []
    for index, recording in enumerate(recordings):
        if own := [window for window in windows if window.log == index]:
            for name, channel in recording.channels.items():
                rows = _rows_within(channel.time_s, own)
                arrays[f"{len(logs)}/{name}"] = [channel.time_s[rows], channel.values[rows]]
            fields = {key: getattr(recording, key) for key in (*_KEPT_FIELDS, "notes")}
            logs.append(fields | {"spans_s": [(each.start_s, each.end_s) for each in own]})
    np.savez_compressed(path, logs=json.dumps(logs), **arrays)


def load_motion(folder: Path, manifest: ServoManifest) -> list[tuple[Recording, ServoLog]]:
    """Return each log that ``store_motion`` wrote, with its entry in the folder's manifest."""
    arrays, entries, logs = load_arrays(folder / MOTION_NAME), iter(manifest.logs), []
    try:
        for index, log in enumerate(json.loads(str(arrays["logs"]))):
            # Both lists are in one order, but a log of which nothing was used has no motion.
            entry = next(each for each in entries if each.name == log["name"])
            recording = Recording(
                channels={
                    key.removeprefix(f"{index}/"): Channel(*columns)
                    for key, columns in arrays.items()
                    if key.startswith(f"{index}/")
                },
                segments=tuple(Segment("earlier", a, b, "fit") for a, b in log["spans_s"]),
                notes=tuple(log["notes"]),
                robot=manifest.robot_in(folder),
                assumed_ranges=entry.assumed_ranges,
                zero_at_half_turn=entry.zero_at_half_turn,
                **{key: log[key] for key in _KEPT_FIELDS},
            )
            logs.append((recording, entry))
    except StopIteration:
        path = folder / MANIFEST_NAME
        raise InputError(f"{path} does not describe the logs in {MOTION_NAME}") from None
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(f"{folder / MOTION_NAME} is not a calibration's motion") from error
    return logs


def _rows_within(time_s: Floats, windows: Sequence[Window]) -> list[int]:
    """Return the samples within the windows, and the one that holds at each one's start."""
    edges = np.searchsorted(time_s, [(w.motion.time_s[0], w.end_s) for w in windows], side="right")
    return sorted({row for first, last in edges.tolist() for row in range(max(first - 1, 0), last)})
