import subprocess
import sys
from pathlib import Path

import serial

from sim2real_calib.arm.lerobot_calibration import ArmCalibration
from sim2real_calib.arm.virtual.hidden import HiddenArm
from sim2real_calib.arm.virtual.port import virtual_port
from sim2real_calib.arm.virtual.wire import packet


def test_an_arm_in_its_own_process_serves_one_host_after_another():
    hidden = HiddenArm.from_seed(4).changed(p_gain=21)
    with virtual_port(hidden) as virtual:
        assert ArmCalibration.load(virtual.calibration_path) == hidden.calibration()
        for _ in range(2):
            with serial.Serial(virtual.port, 1_000_000, timeout=60) as host:
                host.write(packet(2, 0x02, bytes([21, 1])))
                assert host.read(7) == packet(2, 0, bytes([21]))
    assert not Path(virtual.calibration_path).exists()


def test_the_command_serves_the_same_arm_again(tmp_path):
    (path := tmp_path / "virtual.json").write_text(HiddenArm.from_seed(0).calibration().to_json())
    command = [sys.executable, "-m", "sim2real_calib.arm.virtual", "0", path]
    assert subprocess.check_output(command, input="", text=True).startswith("/dev/")


def test_the_command_never_overwrites_a_calibration(tmp_path):
    (precious := tmp_path / "my_arm.json").write_text("mine")
    result = subprocess.run(
        [sys.executable, "-m", "sim2real_calib.arm.virtual", "0", precious],
        input="",
        capture_output=True,
        text=True,
    )
    assert (result.returncode, precious.read_text()) == (2, "mine")
    assert "my_arm.json" in result.stderr
