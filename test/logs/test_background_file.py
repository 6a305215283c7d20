"""A bag on a disk that blocks or fills up while the arm moves."""

import errno
import io
from contextlib import closing
from threading import Event

import numpy as np
import pytest

from sim2real_calib.errors import CalibError
from sim2real_calib.logs.rosbag import topics
from sim2real_calib.logs.rosbag.reader import read_topics
from sim2real_calib.logs.rosbag.topics import NS_PER_S, JointSample
from sim2real_calib.logs.rosbag.writer import BagWriter


@pytest.fixture
def disk(monkeypatch):
    """Return a list of functions, which are called before each write to a bag's file."""
    hooks = []

    class File(io.FileIO):
        def write(self, data):
            for hook in hooks:
                hook()
            return super().write(data)

    def open_file(path, mode="r", *arguments, **options):
        return File(path, mode) if mode == "xb" else usual(path, mode, *arguments, **options)

    monkeypatch.setattr("pathlib.Path.open", open_file)
    usual = open
    return hooks


def move(bag, seconds):
    for stamp_ns in (second * NS_PER_S for second in seconds):
        bag.write(topics.SENT_COMMANDS, JointSample(stamp_ns, np.zeros(6)).encode(), stamp_ns)


def fill_up():
    raise OSError(errno.ENOSPC, "No space left on device")


def test_a_blocked_disk_holds_up_no_cycle_and_loses_nothing(disk, tmp_path):
    free, waits = Event(), []
    with closing(BagWriter(tmp_path / "bag")) as bag:
        disk.append(lambda: waits.append(free.wait(timeout=20)))
        move(bag, range(1, 3))
        free.set()
    assert set(waits) == {True}
    assert read_topics(tmp_path / "bag")[0]["/sent_commands"].count == 2


def test_a_full_disk_shows_at_once_before_the_arm_moves(disk, tmp_path):
    with closing(BagWriter(tmp_path / "bag")) as bag:
        disk.append(fill_up)
        with pytest.raises(CalibError, match="No space left"):
            bag.write(topics.DESCRIPTION, topics.encode_document({}), 0)


def test_a_write_that_failed_in_the_background_is_reported(disk, tmp_path):
    bag = BagWriter(tmp_path / "bag")
    disk.append(fill_up)
    move(bag, [1])
    with pytest.raises(CalibError, match="No space left"):
        bag.close()
