"""Writes one motion as other programs would have logged it, with their libraries."""

import json
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa  # type: ignore[import-untyped]
from mcap.writer import CompressionType, Writer
from pyarrow import parquet
from rosbags import rosbag2
from rosbags.typesys import Stores, get_typestore

from sim2real_calib.arm.lerobot_calibration import ArmCalibration, JointCalibration
from sim2real_calib.arm.so101 import JOINTS, SO101
from sim2real_calib.arm.sts3215 import RAD_PER_TICK
from sim2real_calib.arrays import Floats
from sim2real_calib.logs.csv_log import write_csv
from sim2real_calib.logs.recording import Motion
from sim2real_calib.logs.rosbag.topics import ARRAY, JOINT_STATE, TRAJECTORY

type Message = tuple[int, str, str, bytes]
"""The log time in ns, the topic, its type and the data."""

STORE: Any = get_typestore(Stores.ROS2_JAZZY)
EPOCH_NS = 1_700_000_000 * 10**9
MODEL_NAMES = ("Rotation", "Pitch", "Elbow", "Wrist_Pitch", "Wrist_Roll", "Jaw")
ARM = ArmCalibration(
    tuple(
        JointCalibration(number, 0, 0, 2048 - half, 2048 + half)
        for number, half in enumerate((1260, 1180, 1105, 1160, 1930, 740), 1)
    )
)
_FEATURE_NAMES = tuple(f"{joint}.pos" for joint in JOINTS)
_NONE = np.empty(0)


def on_ticks(motion: Motion, every: float) -> Motion:
    """Return a row ``every`` so many hundredths of a second from 0, on ``ARM``'s ticks."""
    time_s = np.arange(0, motion.duration_s, every / 100)
    commands, readings = (
        ARM.to_rad(ARM.to_ticks(at(time_s + motion.time_s[0])))
        for at in (motion.commands_at, motion.readings_at)
    )
    return Motion(time_s, commands, time_s, readings)


def in_units(motion: Motion, units: str) -> Motion:
    """Convert as LeRobot does, whose gripper is in percent."""

    def convert(angles_rad: Floats) -> Floats:
        ticks, shares = angles_rad / RAD_PER_TICK, angles_rad / ARM.half_range_rad
        if units in ("radians", "ticks"):
            return angles_rad if units == "radians" else np.rint(ticks + ARM.zero_ticks)
        arm = ticks * 360 / 4095 if units == "degrees" else 100 * shares
        return np.where(SO101.is_gripper, 50 + 50 * shares, arm)

    return Motion(motion.time_s, convert(motion.commands), motion.time_s, convert(motion.readings))


def write_table(path: Path, motion: Motion, names: Sequence[str] = JOINTS) -> Path:
    columns = {f"{name}_cmd": motion.commands[:, j] for j, name in enumerate(names)}
    columns |= {f"{name}_pos": motion.readings[:, j] for j, name in enumerate(names)}
    write_csv(path, motion.time_s, dict(sorted(columns.items())))
    return path


def write_sage(folder: Path, motion: Motion) -> Path:
    folder.mkdir()
    (folder / "joint_list.txt").write_text("\n".join(MODEL_NAMES))
    for name, angles_rad in (("control", motion.commands), ("state_motor", motion.readings)):
        rows = np.where(SO101.is_gripper, (1 + angles_rad / ARM.half_range_rad) / 2, angles_rad)
        lines = [
            f'X,{1e6 * t},"{row}"' for t, row in zip(motion.time_s, rows.tolist(), strict=True)
        ]
        (folder / f"{name}.csv").write_text("\n".join(["type,timestamp,positions", *lines]))
    return folder


def write_data_set(
    folder: Path,
    episodes: Sequence[Motion],
    version: str = "v3.0",
    names: Sequence[str] = _FEATURE_NAMES,
    **info: object,
) -> Path:
    (folder / "meta").mkdir(parents=True)
    (data := folder / "data" / "chunk-000").mkdir(parents=True)
    feature = {"dtype": "float32", "shape": [len(names)], "names": list(names)}
    usual = {
        "codebase_version": version,
        "robot_type": "so101_follower",
        "fps": round(1 / (episodes[0].time_s[1] - episodes[0].time_s[0])),
        "total_episodes": len(episodes),
        "features": {"action": feature, "observation.state": feature},
    }
    (folder / "meta" / "info.json").write_text(json.dumps(usual | info, indent=4))

    def lists(rows: Floats) -> object:
        fixed = pa.FixedSizeListArray.from_arrays(rows.astype(np.float32).ravel(), len(names))
        return fixed if version == "v3.0" else fixed.cast(pa.list_(pa.float32()))

    tables = [
        pa.table(
            {
                "action": lists(episode.commands),
                "observation.state": lists(episode.readings),
                "frame_index": np.arange(len(episode.time_s)),
                "episode_index": np.full(len(episode.time_s), number),
            }
        )
        for number, episode in enumerate(episodes)
    ]
    if version == "v3.0":
        parquet.write_table(pa.concat_tables(tables), data / "file-000.parquet")
    else:
        for number, table in enumerate(tables):
            parquet.write_table(table, data / f"episode_{number:06d}.parquet")
    return folder


def header(stamp_ns: int) -> object:
    stamp = STORE.types["builtin_interfaces/msg/Time"](*divmod(stamp_ns, 10**9))
    return STORE.types["std_msgs/msg/Header"](stamp, "base")


def point(positions: Floats, after_s: float = 0, speeds: Floats = _NONE) -> object:
    after = STORE.types["builtin_interfaces/msg/Duration"](*divmod(round(after_s * 1e9), 10**9))
    return STORE.types[f"{TRAJECTORY}Point"](positions, speeds, _NONE, _NONE, after)


def message(time_s: float, topic: str, kind: str, *fields: object) -> Message:
    data = bytes(STORE.serialize_cdr(STORE.types[kind](*fields), kind))
    return EPOCH_NS + round(time_s * 1e9), topic, kind, data


def stream(
    topic: str,
    kind: str,
    time_s: Floats,
    rows: Floats,
    names: Sequence[str] = JOINTS,
    epoch_ns: int | None = EPOCH_NS,
) -> Iterator[Message]:
    """Yield a message for each row, with names in alphabetical order. No epoch gives no stamps."""
    order, layout = np.argsort(names), STORE.types["std_msgs/msg/MultiArrayLayout"]([], 0)
    for now_s, row in zip(time_s, rows, strict=True):
        stamp_ns = 0 if epoch_ns is None else epoch_ns + round(now_s * 1e9)
        fields: tuple[object, ...] = (layout, row.copy())
        if kind == TRAJECTORY:
            fields = (header(0), sorted(names), [point(row[order])])
        elif kind != ARRAY:
            fields = (header(stamp_ns), sorted(names), row[order], _NONE, _NONE)
        yield message(now_s, topic, kind, *fields)


def driver(
    motion: Motion, kind: str = JOINT_STATE, names: Sequence[str] = JOINTS, space: str = ""
) -> list[Message]:
    """Return a driver's states, and its commands as messages of this kind."""
    states = stream(f"{space}/joint_states", JOINT_STATE, motion.time_s, motion.readings, names)
    commands = stream(f"{space}/arm/commands", kind, motion.time_s, motion.commands, names)
    return sorted([*states, *commands])


def write_mcap(path: Path, messages: Iterable[Message], compression: str = "NONE") -> Path:
    with path.open("wb") as file:
        checked = compression != "NONE"
        writer = Writer(file, compression=CompressionType[compression], enable_crcs=checked)
        writer.start(profile="ros2")
        channels = {}
        for log_ns, topic, kind, data in messages:
            if topic not in channels:
                schema = writer.register_schema(kind, "ros2msg", b"")
                channels[topic] = writer.register_channel(topic, "cdr", schema)
            writer.add_message(channels[topic], log_ns, data, log_ns)
        writer.finish()  # type: ignore[no-untyped-call]
    return path


def write_sqlite(folder: Path, messages: Iterable[Message], zstd: str | None = None) -> Path:
    """``zstd`` is FILE or MESSAGE."""
    writer, connections = rosbag2.Writer(folder, version=8), {}
    if zstd:
        writer.set_compression(rosbag2.CompressionMode[zstd], rosbag2.CompressionFormat.ZSTD)
    with writer:
        for log_ns, topic, kind, data in messages:
            if topic not in connections:
                connections[topic] = writer.add_connection(topic, kind, typestore=STORE)
            writer.write(connections[topic], log_ns, data)
    return folder


def every_format(work: Path, motion: Motion) -> dict[str, Path]:
    """Write a motion that is ``on_ticks`` in each format, unit and order of joints."""
    suffixed, numbers = [f"{joint}_joint" for joint in JOINTS], list("123456")
    logs = {
        f"CSV, {units}": write_table(work / f"{units}.csv", in_units(motion, units), names)
        for units, names in (
            ("radians", JOINTS),
            ("degrees", MODEL_NAMES),
            ("normalised", suffixed),
            ("ticks", numbers),
        )
    }
    for version, units in (("v2.0", "degrees"), ("v2.1", "radians"), ("v3.0", "normalised")):
        episodes = [in_units(motion, units)]
        logs[f"LeRobot {version}, {units}"] = write_data_set(work / version, episodes, version)
    return logs | {
        "SAGE": write_sage(work / "sage", motion),
        "MCAP, JointState": write_mcap(work / "a.mcap", driver(motion), "ZSTD"),
        "MCAP, array": write_mcap(work / "b.mcap", driver(motion, ARRAY, suffixed), "LZ4"),
        "SQLite, trajectory": write_sqlite(work / "c", driver(motion, TRAJECTORY, numbers), "FILE"),
        "SQLite, array": write_sqlite(work / "d", driver(motion, ARRAY, MODEL_NAMES), "MESSAGE"),
    }
