"""Turns one of our bags into a Recording, and passes any other on."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, get_args

import numpy as np
from rosbags.serde import SerdeError

from sim2real_calib.arm.so101 import JOINTS
from sim2real_calib.arrays import Floats, Ints
from sim2real_calib.errors import InputError
from sim2real_calib.logs.conventions import is_of_arm
from sim2real_calib.logs.options import INFER, ReadOptions
from sim2real_calib.logs.recording import Channel, Recording, Role, Segment
from sim2real_calib.logs.rosbag import topics
from sim2real_calib.logs.rosbag.foreign import read_foreign
from sim2real_calib.logs.rosbag.storage import read_topics
from sim2real_calib.logs.rosbag.topics import NS_PER_S, JointSample, Topic
from sim2real_calib.logs.windows import WINDOWS

type Messages = Mapping[Topic, Sequence[bytes]]

_DOCUMENT_KEYS = {topics.DESCRIPTION: "format", topics.PLAN: "segments", topics.RUN_STATUS: "phase"}


def read_bag(path: Path, options: ReadOptions = INFER) -> Recording:
    """Read a bag's folder or its one file, even if it was cut short or lost its metadata.yaml."""
    found, damaged = read_topics(path)
    if damaged and not found:
        raise InputError(f"{damaged[0].name} is damaged or empty: no message in it can be read")
    notes = [f"{file.name} is cut short or damaged; it was read up to there." for file in damaged]
    suffix = f"/{topics.DESCRIPTION.name}"
    namespaces = [name.removesuffix(suffix) for name in found if name.endswith(suffix)]
    if not namespaces:
        return read_foreign(str(path), found, options, notes)
    chosen = [name for name in namespaces if options.arm and is_of_arm(name, options.arm)]
    chosen = chosen or namespaces
    if len(chosen) > 1:
        raise InputError(f"it holds the arms {', '.join(namespaces)}. Choose one with --arm.")
    names = {topic: f"{chosen[0]}/{topic.name}" for topic in topics.RECORDED}
    messages = {topic: found[name].messages for topic, name in names.items() if name in found}
    try:
        return to_recording(str(path), messages, notes)
    except (SerdeError, ValueError, KeyError, TypeError, OverflowError, RecursionError) as error:
        raise InputError(f"it does not follow sim2real_calib's bag format: {error}") from error


def to_recording(name: str, messages: Messages, notes: Sequence[str] = ()) -> Recording:
    """Decode a run's messages. Time starts at the last reading before the first command."""
    description = topics.decode_document(messages[topics.DESCRIPTION][-1])
    if description["format"] > topics.FORMAT:
        raise InputError(
            f"it has bag format {description['format']}, but this version of sim2real_calib "
            f"reads up to {topics.FORMAT}. Upgrade it."
        )
    sent_ns, sent_rad = _stack(messages, topics.SENT_COMMANDS)
    read_ns, read_rad = _stack(messages, topics.STATES)
    if min(len(sent_ns), len(read_ns)) < 2:
        raise InputError("it holds no motion: it ends before the arm's first commands")
    # Before the first goal and after the last one, the arm may be limp.
    first = max(int(np.searchsorted(read_ns, sent_ns[0], side="right")) - 1, 0)
    driven = slice(first, np.searchsorted(read_ns, sent_ns[-1], side="right") + 1)
    origin_ns = int(read_ns[first])
    read_s, sent_s = (read_ns[driven] - origin_ns) / NS_PER_S, (sent_ns - origin_ns) / NS_PER_S
    channels = {}
    for index, joint in enumerate(JOINTS):
        channels[f"{joint}_cmd"] = Channel(sent_s, sent_rad[:, index])
        channels[f"{joint}_pos"] = Channel(read_s, read_rad[driven, index])

    status = _last_document(messages, topics.RUN_STATUS)
    notes = [*notes, *map(str, [*description["notes"], *status.get("notes", ())])]
    end_s = float(read_s[-1])
    if status.get("cause"):
        end_s = min(end_s, (status["stopped_ns"] - origin_ns) / NS_PER_S - WINDOWS.before_stop_s)
    return Recording(
        name=name,
        channels=channels,
        segments=_segments(_last_document(messages, topics.PLAN), origin_ns, end_s),
        registers=_registers(description["registers"]),
        supply_v=_supply_v(messages.get(topics.DIAGNOSTICS, ())),
        notes=(*notes, *_ending(status), *_gaps(read_s)),
    )


def is_of_the_run(topic: Topic, data: bytes) -> bool:
    """Tell a message of the run from one that another node published under the same name."""
    if topic.type == topics.JOINT_STATE:
        return _is_from_bridge(topic, JointSample.decode(data))
    if topic == topics.DIAGNOSTICS:
        return bool(_voltages_v(data))
    try:
        return _DOCUMENT_KEYS[topic] in topics.decode_document(data)
    except (TypeError, ValueError):
        return False


def _stack(messages: Messages, topic: Topic) -> tuple[Ints, Floats]:
    decoded = map(JointSample.decode, messages.get(topic, ()))
    samples = [sample for sample in decoded if _is_from_bridge(topic, sample)]
    stamps_ns, order = np.unique(
        np.array([sample.stamp_ns for sample in samples], dtype=np.int64), return_index=True
    )
    return stamps_ns, np.array([sample.position_rad for sample in samples])[order]


def _is_from_bridge(topic: Topic, sample: JointSample) -> bool:
    """A ``joint_state_publisher`` for this arm has the same joints, but reports no duty."""
    arrays = [sample.position_rad, sample.duty] if topic == topics.STATES else [sample.position_rad]
    return sample.joints == JOINTS and all(
        len(array) == len(JOINTS) and all(map(math.isfinite, array.tolist())) for array in arrays
    )


def _registers(stored: Mapping[str, Any]) -> dict[str, dict[str, int]]:
    names = dict.fromkeys(name for joint in JOINTS for name in stored[joint])
    return {joint: {name: int(stored[joint][name]) for name in names} for joint in JOINTS}


def _last_document(messages: Messages, topic: Topic) -> dict[str, Any]:
    return topics.decode_document(messages[topic][-1]) if messages.get(topic) else {}


def _segments(plan: Mapping[str, Any], origin_ns: int, end_s: float) -> tuple[Segment, ...]:
    segments = []
    for entry in plan.get("segments", ()):
        start_s, stop_s = ((entry[key] - origin_ns) / NS_PER_S for key in ("start_ns", "end_ns"))
        if entry["role"] not in get_args(Role.__value__):
            raise ValueError(f"a segment has the role {entry['role']!r}")
        if start_s < end_s:
            # Part of a repeat can no longer be compared with the others, but it can be fitted.
            role: Role = "fit" if entry["role"] == "repeat" and stop_s > end_s else entry["role"]
            segments.append(Segment(entry["name"], max(start_s, 0), min(stop_s, end_s), role))
    return tuple(segments)


def _supply_v(messages: Sequence[bytes]) -> float | None:
    voltages_v = [voltage_v for data in messages for voltage_v in _voltages_v(data)]
    return float(np.median(voltages_v)) if voltages_v else None


def _voltages_v(diagnostics: bytes) -> list[float]:
    """Return each servo's voltage, or none if the report is not the bridge's."""
    rows = topics.decode_diagnostics(diagnostics)
    try:
        return [float(rows[joint]["voltage_v"]) for joint in JOINTS]
    except (KeyError, ValueError):
        return []


def _ending(status: Mapping[str, Any]) -> list[str]:
    if status.get("cause"):
        return [f"The run stopped early: {status['cause']}"]
    return [] if status.get("phase") == "parked" else ["The recording ends before the run did."]


def _gaps(read_s: Floats) -> list[str]:
    intervals_s = np.diff(read_s)
    gaps_s = intervals_s[intervals_s > WINDOWS.gap_periods * np.median(intervals_s)]
    if not gaps_s.size:
        return []
    return [f"Gaps in the readings: {gaps_s.size}, the longest {1000 * gaps_s.max():.0f} ms."]
