"""The commands on a Python like that of Windows. The workflow also runs this there and on macOS."""

import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from sim2real_calib.cli.main import COMMANDS
from sim2real_calib.logs.read import read_log


def test_every_command_runs_or_says_why_not_without_posix(tmp_path):
    program = Path(__file__).with_name("without_posix.py")
    result = subprocess.run(
        [sys.executable, "-X", "warn_default_encoding", "-P", program],
        cwd=tmp_path,
        env=os.environ | {"PYTHONIOENCODING": "cp1252", "XDG_STATE_HOME": str(tmp_path)},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        encoding="cp1252",
    )
    assert result.returncode == 0, result.stdout + result.stderr
    assert set(re.findall(r"^\$ (\w+)", result.stdout, re.MULTILINE)) == set(COMMANDS)
    assert result.stderr.count("needs a pseudo-terminal") == 2

    time_s = read_log(tmp_path / "probe").channels["gripper_pos"].time_s
    assert np.median(np.diff(time_s)) == pytest.approx(0.01, abs=1e-4)
    current = tmp_path / "arm" / "current"
    assert not current.is_symlink()
    assert (current / "so101.xml").read_bytes() == (tmp_path / "fitted" / "so101.xml").read_bytes()
    assert (current / "export" / "portable" / "so101.xml").is_file()
