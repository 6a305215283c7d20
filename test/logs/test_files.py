import os

import pytest

from sim2real_calib.files import replacing


@pytest.mark.parametrize("old", [None, "old"])
def test_a_write_that_fails_leaves_the_folder_as_it_was(tmp_path, old):
    if old:
        (tmp_path / "file").write_text(old)

    def fill_the_disk():
        with replacing(tmp_path / "file") as file:
            file.write("half")
            raise OSError("the disk is full")

    with pytest.raises(OSError, match="full"):
        fill_the_disk()
    assert [path.read_text() for path in tmp_path.iterdir()] == ([old] if old else [])


def test_a_link_is_written_through(tmp_path):
    (tmp_path / "link").symlink_to("file")
    with replacing(tmp_path / "link") as file:
        file.write("new")
    assert (tmp_path / "link").is_symlink()
    assert (tmp_path / "file").read_text() == "new"


def test_a_pipe_stays_a_pipe(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with os.fdopen(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)) as reader:
        with replacing(pipe) as file:
            file.write("new")
        assert reader.read() == "new"
    assert pipe.is_fifo()
