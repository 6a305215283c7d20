from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from scenarios.formats import in_units, write_data_set
from sim2real_calib.arm.so101 import JOINTS
from sim2real_calib.errors import InputError
from sim2real_calib.logs import data_set
from sim2real_calib.logs.options import ReadOptions
from sim2real_calib.logs.read import read_log
from sim2real_calib.logs.screening import screen
from sim2real_calib.logs.windows import cut, dropped_samples


@pytest.fixture
def four(motion, tmp_path):
    return write_data_set(tmp_path / "me" / "four", [in_units(motion, "degrees")] * 4)


def test_episodes_are_chosen_and_held_out_whole(four):
    assert list(read_log(four, ReadOptions(episodes="0, 2-3")).episodes) == [0, 2, 3]
    recordings, motions = screen([read_log(four)], 1)
    held_out = [window for window in cut(recordings, motions, 1) if window.held_out]
    assert (held_out[0].start_s, held_out[-1].end_s) == pytest.approx((23, 31.98))
    assert not dropped_samples(recordings, motions)


def test_two_arms_need_a_choice(motion, tmp_path, check_reads_as):
    both = replace(
        motion,
        commands=np.c_[-motion.commands, motion.commands],
        readings=np.c_[-motion.readings, motion.readings],
    )
    names = [f"{side}_{joint}.pos" for side in ("left", "right") for joint in JOINTS]
    path = write_data_set(tmp_path / "a", [both], names=names, robot_type="bi_so_follower")
    with pytest.raises(InputError, match="--arm left or --arm right"):
        read_log(path)
    check_reads_as(path, motion, ReadOptions(arm="right"))


@pytest.mark.parametrize(
    ("info", "options", "cause"),
    [
        ({"robot_type": "koch_follower"}, {}, "another robot"),
        ({"codebase_version": "v1.6"}, {}, "v1.6 data set"),
        ({"features": {"observation.state": {}}}, {}, "no 'action'"),
        ({"fps": None}, {}, "not LeRobot's"),
        ({}, {"episodes": "1"}, "no episode 1"),
        ({}, {"episodes": "3-1"}, "such as 0-9,12"),
        ({}, {"fps": 0}, "frame rate"),
    ],
)
def test_refusals_name_their_cause(motion, tmp_path, info, options, cause):
    with pytest.raises(InputError, match=cause):
        read_log(write_data_set(tmp_path / "a", [motion], **info), ReadOptions(**options))


def test_too_many_frames_and_broken_tables_are_refused(four, monkeypatch):
    monkeypatch.setattr(data_set, "MAX_FRAMES", 1000)
    with pytest.raises(InputError, match="over 1,000 frames"):
        read_log(four)
    assert len(read_log(four, ReadOptions(episodes="0-1")).episodes) == 2
    next(four.rglob("*.parquet")).write_text("version 1")
    with pytest.raises(InputError, match="Git LFS pointer"):
        read_log(four)


@pytest.mark.parametrize("part", ["data", "data/chunk-000/file-000.parquet"])
def test_part_of_a_data_set_asks_for_the_whole(four, part):
    with pytest.raises(InputError, match="whole folder"):
        read_log(four / part)


def test_a_hub_id_is_found_in_lerobots_folder_or_fetched_without_videos(four, monkeypatch):
    asked = []

    def download(repo_id, repo_type, allow_patterns):
        asked.extend(allow_patterns)
        if (repo_id, repo_type) != ("you/four", "dataset"):
            raise OSError("404")
        return four

    monkeypatch.setattr(data_set, "snapshot_download", download)
    monkeypatch.setenv("HF_LEROBOT_HOME", str(four.parents[1]))
    monkeypatch.chdir(four)
    Path("you").mkdir()  # A folder of the owner's name hides nothing.
    assert len(read_log(Path("me/four")).episodes) == 4
    assert not asked
    assert read_log(Path("you/four")).name == "you/four"
    assert set(asked) == {"meta/info.json", "data/*.parquet"}
    with pytest.raises(InputError, match=r"no such file or folder.*404"):
        read_log(Path("you/none"))
