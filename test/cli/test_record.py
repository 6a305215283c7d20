"""``record`` through LeRobot and a pseudo-terminal, on a clock that only sleeping moves."""

import errno
import io
import os
import signal
import threading
from argparse import Namespace
from contextlib import closing
from pathlib import Path
from unittest.mock import Mock

import pytest
from lerobot.motors import SerialMotorsBus

from sim2real_calib.activity import ActivityConfig
from sim2real_calib.arm.bus import LeRobotBus
from sim2real_calib.arm.virtual.arm import VirtualArm
from sim2real_calib.arm.virtual.hidden import HiddenArm
from sim2real_calib.arm.virtual.port import VirtualPort, threaded_port
from sim2real_calib.arm.virtual.wire import Wire
from sim2real_calib.cli.drive import DriveConfig, _next_step
from sim2real_calib.cli.main import main
from sim2real_calib.errors import InputError
from sim2real_calib.logs.rosbag import topics
from sim2real_calib.logs.rosbag.reader import read_bag
from sim2real_calib.logs.rosbag.writer import McapStorage


class SleepClock:
    """Stands in for the module ``time``, so that a busy machine changes nothing."""

    def __init__(self):
        self.now_ns = 10**18

    def sleep(self, duration_s):
        self.now_ns += round(duration_s * 1e9)

    def monotonic_ns(self):
        return self.now_ns

    def monotonic(self):
        return self.now_ns / 1e9

    time_ns = perf_counter_ns = monotonic_ns


@pytest.fixture
def arm(monkeypatch, tmp_path_factory):
    clock, virtual = SleepClock(), VirtualArm(HiddenArm.from_seed(0))
    for module in "arm.virtual.port", "control.bridge", "cli.drive":
        monkeypatch.setattr(f"sim2real_calib.{module}.time", clock)
    monkeypatch.setattr(SerialMotorsBus, "default_timeout", 10_000)  # ms, for a busy machine.
    (path := tmp_path_factory.mktemp("arm") / "arm.json").write_text(virtual.calibration.to_json())
    with threaded_port(Wire(virtual)) as port:
        yield VirtualPort(port, path)


@pytest.fixture(autouse=True)
def own_state(monkeypatch, tmp_path_factory):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))


def powered(port):
    with closing(LeRobotBus(port)) as bus:
        return any(servo["Torque_Enable"] for servo in bus.read_registers().values())


@pytest.fixture
def record(arm, tmp_path):
    """Runs the command, and checks whether it leaves the arm limp."""

    def record(*options, holds=False):
        where = ["--port", arm.port, "--lerobot-calibration", str(arm.calibration_path)]
        status = main(
            ["record", *where, "--out", str(tmp_path / "bag"), "--plan", "short", *options]
        )
        assert powered(arm.port) == holds
        return status

    return record


def during_motion(monkeypatch, fault):
    write, sent = McapStorage.write, []

    def write_or_fail(storage, topic, data, stamp_ns):
        if topic == topics.SENT_COMMANDS:
            sent.append(stamp_ns)
            if len(sent) == 60:
                fault()
        write(storage, topic, data, stamp_ns)

    monkeypatch.setattr(McapStorage, "write", write_or_fail)


def test_a_confirmed_run_records_the_whole_plan(record, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("sys.stdin", io.StringIO("y\n"))
    assert record() == 0
    assert "The arm is parked" in capsys.readouterr().out
    assert read_bag(tmp_path / "bag").segments[-1].name == "return to rest"


@pytest.mark.parametrize(("answer", "status"), [("\n", 1), ("", 2)])
def test_nothing_moves_without_a_yes(record, tmp_path, monkeypatch, answer, status):
    monkeypatch.setattr("sys.stdin", io.StringIO(answer))
    assert record() == status
    assert not (tmp_path / "bag").exists()


def test_ctrl_c_parks_and_marks_the_bag(record, tmp_path, monkeypatch, capsys):
    during_motion(monkeypatch, lambda: signal.raise_signal(signal.SIGINT))
    assert record("--yes") == 1
    assert "interrupted. The arm is parked" in capsys.readouterr().err
    assert "The run stopped early: The run was interrupted." in read_bag(tmp_path / "bag").notes


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_during_the_checks_leaves_nothing(record, tmp_path, monkeypatch, number):
    monkeypatch.setattr("sim2real_calib.cli.drive.fit_plan", lambda *_: signal.raise_signal(number))
    assert record("--yes") == 1
    assert not (tmp_path / "bag").exists()


def test_a_full_disk_parks_and_keeps_what_was_written(record, tmp_path, monkeypatch, capsys):
    def fill_disk():
        no_space = OSError(errno.ENOSPC, "No space left on device")
        monkeypatch.setattr("os.fsync", Mock(side_effect=no_space))  # Closing fails too.
        raise no_space

    during_motion(monkeypatch, fill_disk)
    assert record("--yes") == 1
    assert "No space left on device. The arm is parked" in capsys.readouterr().err
    assert len(read_bag(tmp_path / "bag").channels["gripper_cmd"].values) == 59


def test_park_folds_an_arm_that_a_stop_left_holding(arm, record, monkeypatch, capsys):
    def press_twice():
        monkeypatch.setattr("sim2real_calib.control.interrupts._ECHO_S", -1)
        signal.raise_signal(signal.SIGINT)
        signal.raise_signal(signal.SIGINT)

    during_motion(monkeypatch, press_twice)
    assert record("--yes", holds=True) == 1
    assert f"`sim2real-calib park --port {arm.port}`" in capsys.readouterr().err
    assert main(["park", "--port", arm.port, "--yes"]) == 0
    assert not powered(arm.port)


def test_park_refuses_an_arm_whose_rest_pose_it_never_saw(arm, capsys):
    assert main(["park", "--port", arm.port, "--yes"]) == 1
    assert "sim2real-calib release" in capsys.readouterr().err


def test_release_waits_until_the_arm_is_supported(arm, monkeypatch):
    with closing(LeRobotBus(arm.port)) as bus:
        bus.set_torque(True)
    for answer, status in ("n", 1), ("y", 0):
        monkeypatch.setattr("sys.stdin", io.StringIO(answer))
        assert main(["release", "--port", arm.port]) == status
        assert powered(arm.port) == bool(status)


def test_a_dry_run_writes_one_offline_page_and_replaces_only_its_own(record, tmp_path):
    assert record("--dry-run", "--yes", "--tool-length", "0.01") == 0
    (page,) = tmp_path.iterdir()
    assert "leave rest" in page.read_text()
    assert "://" not in page.read_text()
    assert record("--dry-run") == 0
    page.write_text("mine")
    assert (record("--dry-run"), page.read_text()) == (2, "mine")


@pytest.mark.parametrize(
    ("bag", "plan", "command"),
    [
        ("my arm/bag", "full", "fit 'my arm/bag' --out 'my arm'"),
        ("bag", "full", "fit bag --out bag_model"),
        ("bag", "probe", "check DIR bag"),
    ],
)
def test_the_next_command_can_be_pasted(bag, plan, command):
    assert _next_step(Namespace(out=Path(bag), plan=plan, refine=None)).endswith(command)


def test_progress_is_printed_to_a_pipe_and_its_closing_stops_nothing(record, monkeypatch):
    def print_until_closed(line, **_):
        if "s left" in line:
            closed.set()
            raise BrokenPipeError

    closed = threading.Event()
    monkeypatch.setattr("sim2real_calib.cli.drive.DRIVE", DriveConfig(line_every_s=0.001))
    monkeypatch.setattr("sim2real_calib.cli.drive.print", print_until_closed, raising=False)
    during_motion(monkeypatch, lambda: closed.wait(60) and signal.raise_signal(signal.SIGINT))
    assert record("--yes") == 1


def test_the_design_of_a_refined_run_is_never_silent(arm, tmp_path, monkeypatch):
    def hear(line, **_):
        lines.append(line)
        if len(lines) == 2:
            repeated.set()

    def design_until_heard_again(_):
        repeated.wait(60)
        raise InputError("enough")

    lines, repeated = [], threading.Event()
    monkeypatch.setattr("sim2real_calib.activity.ACTIVITY", ActivityConfig(repeat_every_s=0))
    monkeypatch.setattr("sim2real_calib.cli.terminal.print", hear, raising=False)
    monkeypatch.setattr(
        "sim2real_calib.excitation.optimal_design.refined_design", design_until_heard_again
    )
    where = ["--port", arm.port, "--lerobot-calibration", str(arm.calibration_path)]
    assert main(["record", *where, "--out", str(tmp_path / "bag"), "--refine", "my_arm"]) == 2
    assert "designing the run that my_arm needs" in lines[0]
    assert lines[1].startswith(lines[0])


def test_a_second_process_cannot_share_the_port(arm, capsys):
    with closing(LeRobotBus(arm.port)):
        assert main(["release", "--port", arm.port, "--yes"]) == 2
    assert "Another program is using it" in capsys.readouterr().err


def test_a_program_that_took_no_lock_is_named(tmp_path, capsys):
    with (tmp_path / "port").open("w") as port:
        assert main(["release", "--port", port.name, "--yes"]) == 2
    assert f"(process {os.getpid()})" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--out", "."], "never overwritten"),
        (["--port", "missing"], "cannot open the port"),
        (["--lerobot-calibration", "missing.json"], "cannot read"),
        (["--plan", "long"], "no plan 'long'"),
        (["--rate", "5"], "50 to 250 Hz"),
        (["--payload", "-1"], "0 to 2 kg"),
    ],
)
def test_bad_input_gets_one_message(record, tmp_path, monkeypatch, capsys, options, cause):
    monkeypatch.chdir(tmp_path)
    assert record("--yes", *options) == 2
    (message,) = capsys.readouterr().err.splitlines()
    assert cause in message
    assert not any(tmp_path.iterdir())
