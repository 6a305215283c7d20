"""Reads the tables of a LeRobot data set, v2.0 to v3.0, as one recording."""

import json
import math
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import pyarrow as pa  # type: ignore[import-untyped]
from huggingface_hub import constants, snapshot_download
from pyarrow.parquet import ParquetFile  # type: ignore[import-untyped]

from sim2real_calib.arm.so101 import JOINTS
from sim2real_calib.arrays import Floats, Ints
from sim2real_calib.errors import InputError
from sim2real_calib.logs.conventions import choose_arm, to_mid_range, to_radians
from sim2real_calib.logs.options import ReadOptions
from sim2real_calib.logs.recording import LOG_LIMITS, Channel, Recording

MAX_FRAMES = 5_000_000  # What is read into memory at once.
_MAX_COUNT = 10**9
_FEATURES = {"pos": "observation.state", "cmd": "action"}
_VERSIONS = ("v2.0", "v2.1", "v3.0")
_OUR_ROBOTS = re.compile(r"so[-_ ]?(arm)?[-_ ]?10[01]|so_follower|lekiwi|^unknown$|^$")
_BETWEEN_EPISODES_S = 1.0
_WRONG_SHAPE = (AttributeError, KeyError, OverflowError, RecursionError, TypeError, ValueError)


@dataclass(frozen=True)
class Info:
    """What meta/info.json says: the rate, the episodes, and each feature's names."""

    fps: float
    episodes: int
    robot: str
    names: dict[str, list[str]]

    @classmethod
    def load(cls, folder: Path) -> Self:
        try:
            info = json.loads((folder / "meta" / "info.json").read_bytes())
            if (version := info["codebase_version"]) not in _VERSIONS:
                raise InputError(f"it is a {version} data set. These open: {', '.join(_VERSIONS)}.")
            if not _OUR_ROBOTS.search(robot := str(info.get("robot_type") or "").lower()):
                raise InputError(
                    f"it is of another robot: meta/info.json has the robot_type '{robot}', and "
                    "not so101_follower"
                )
            if missing := [key for key in _FEATURES.values() if key not in info["features"]]:
                raise InputError(f"it has no '{missing[0]}', and a fit needs states and actions")
            names = {kind: _names(info["features"][key]) for kind, key in _FEATURES.items()}
            return cls(float(info["fps"]), int(info["total_episodes"]), robot, names)
        except _WRONG_SHAPE as error:
            cause = f"it lacks {error}" if isinstance(error, KeyError) else error
            raise InputError(f"its meta/info.json is not LeRobot's: {cause}") from error


def read_data_set(path: Path, options: ReadOptions) -> Recording:
    """Read a folder or a Hub id. Each episode starts on a whole second, after a gap."""
    folder = path if path.exists() else _find_by_id(str(path))
    info = Info.load(folder)
    joints = {kind: choose_arm(names, options.arm) for kind, names in info.names.items()}
    fps = info.fps if options.fps is None else options.fps
    least, most = 1 / LOG_LIMITS.max_period_s, LOG_LIMITS.max_fps
    if not least <= fps <= most:
        raise InputError(f"its frame rate must be from {least:g} to {most} a second, not {fps:g}")
    episode, frame, values = _read_tables(folder, info, _parse_episodes(options.episodes))
    numbers, firsts, index = np.unique(episode, return_index=True, return_inverse=True)
    lengths_s = np.ceil(np.maximum.reduceat(frame, firsts) / fps) + _BETWEEN_EPISODES_S
    starts_s = np.cumsum(lengths_s) - lengths_s
    time_s = starts_s[index] + frame / fps
    channels = {
        f"{joint}_{kind}": Channel.of_samples(time_s, values[kind][:, info.names[kind].index(key)])
        for kind in _FEATURES
        for joint, key in joints[kind].items()
    }
    notes = [
        f"Its stamps only count frames at {fps:g} a second, so the intervals of the delay and of "
        "all that depends on time are wider. Its actions are those requested, not those sent."
    ]
    if not options.episodes and len(numbers) < info.episodes:
        notes.append(f"Only {len(numbers)} of its {info.episodes} episodes are there.")
    if "100" in info.robot:
        notes.append("It is of an SO-100, whose links differ a little from the model's.")
    episodes = dict(zip(numbers.tolist(), starts_s.tolist(), strict=True))
    recording = Recording(str(path), channels, episodes=episodes, nominal_fps=fps)
    recording = to_radians(recording, options, gripper_scale=100.0)
    # LeRobot dropped this prefix in the change that moved its zero.
    recording = to_mid_range(recording, joints["pos"]["elbow_flex"].startswith("main_"))
    return recording.with_notes(*notes)


def _find_by_id(repo_id: str) -> Path:
    """Return the folder in which LeRobot recorded it, or else fetch its tables, without videos."""
    home = Path(os.environ.get("HF_LEROBOT_HOME", f"{constants.HF_HOME}/lerobot")).expanduser()
    if (home / repo_id / "meta" / "info.json").is_file():
        return home / repo_id
    Info.load(_download(repo_id, ["meta/info.json"]))  # Refuses before the long download.
    return _download(repo_id, ["meta/info.json", "data/*.parquet"])


def _download(repo_id: str, patterns: list[str]) -> Path:
    try:
        return Path(snapshot_download(repo_id, repo_type="dataset", allow_patterns=patterns))
    except Exception as error:  # Its HTTP library's errors share no root with its own.
        cause = str(error).strip().partition("\n")[0]
        raise InputError(
            f"there is no such file or folder, and the Hub gave no such data set ({cause})"
        ) from error


def _names(feature: dict[str, Any]) -> list[str]:
    names = feature.get("names")
    if isinstance(names, dict):  # As in {"motors": [...]}.
        names = [name for group in names.values() for name in group]
    if not names and math.prod(feature["shape"]) == len(JOINTS):
        return list(JOINTS)
    return [str(name) for name in names or ()]


def _parse_episodes(text: str | None) -> list[range]:
    spans = []
    for part in [] if text is None else text.strip("[] ").split(","):
        match = re.fullmatch(r"\s*(\d{1,9})\s*(?:-\s*(\d{1,9})\s*)?", part)
        if not (match and (span := range(int(match[1]), int(match[2] or match[1]) + 1))):
            raise InputError(f"--episodes takes numbers and spans such as 0-9,12, not '{text}'")
        spans.append(span)
    return spans


def _read_tables(
    folder: Path, info: Info, wanted: list[range]
) -> tuple[Ints, Ints, dict[str, Floats]]:
    """Return each frame's episode, number and features, in order."""
    parts, frames = [], 0
    for path in sorted(folder.glob("data/**/*.parquet")):
        try:
            with ParquetFile(path) as file:
                if not wanted:
                    _check_size(frames + file.metadata.num_rows)
                parts.append(_columns(file, info, wanted))
        except (pa.ArrowException, OSError, *_WRONG_SHAPE) as error:
            raise InputError(
                f"{path.relative_to(folder)} is not a table of LeRobot frames. It may be cut "
                f"short, or a Git LFS pointer. ({error})"
            ) from error
        _check_size(frames := frames + len(parts[-1][0]))
    if not parts:
        raise InputError("it has no tables in data/")
    episode, frame, *features = map(np.concatenate, zip(*parts, strict=True))
    for number in (end for span in wanted for end in (span[0], span[-1])):
        if number not in episode:
            raise InputError(f"it has no episode {number}. Its {info.episodes} count from 0.")
    if not frames:
        raise InputError("its tables are empty")
    order = np.lexsort((frame, episode))
    values = {kind: each[order] for kind, each in zip(_FEATURES, features, strict=True)}
    return episode[order], frame[order], values


def _columns(file: ParquetFile, info: Info, wanted: list[range]) -> list[Any]:
    table = file.read(["episode_index", "frame_index", *_FEATURES.values()], use_threads=False)
    columns: list[Any] = [_counts(table, key) for key in ("episode_index", "frame_index")]
    for kind, key in _FEATURES.items():
        flat = np.asarray(table[key].combine_chunks().flatten(), float)
        columns.append(flat.reshape(len(table), len(info.names[kind])))
    if not wanted:
        return columns
    kept = np.any([(s.start <= columns[0]) & (columns[0] < s.stop) for s in wanted], axis=0)
    return [column[kept] for column in columns]


def _counts(table: pa.Table, key: str) -> Ints:
    counts = np.asarray(table[key], float)
    if not np.array_equal(counts, counts.clip(0, _MAX_COUNT).round()):
        raise ValueError(f"{key} must count from 0")
    return counts.astype(np.int64)


def _check_size(frames: int) -> None:
    if frames > MAX_FRAMES:
        raise InputError(f"it has over {MAX_FRAMES:,} frames. Choose some with --episodes.")
