import io
import os
import subprocess
import sys

from sim2real_calib.cli.main import COMMANDS, main

ENTRY = "import sys; from sim2real_calib.cli.main import main; sys.exit(main())"
EVERY_HELP = """
import contextlib, sys
from sim2real_calib.cli.main import COMMANDS, main
for command in [], *([name] for name in COMMANDS):
    with contextlib.suppress(SystemExit):
        main([*command, "--help"])
print(*sys.modules, file=sys.stderr)
"""


def test_help_imports_nothing_slow():
    done = subprocess.run([sys.executable, "-c", EVERY_HELP], capture_output=True, text=True)
    assert done.stdout.count("usage:") == 1 + len(COMMANDS)
    assert not {"numpy", "mujoco", "numba", "rclpy", "rich"} & set(done.stderr.split())


def test_ctrl_c_ends_a_command_quietly(tmp_path, monkeypatch, capsys):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr("sim2real_calib.cli.logs.read_log", interrupt)
    assert main(["inspect", str(tmp_path)]) == 130
    assert capsys.readouterr().err == ""


def test_a_closed_pipe_ends_a_command_quietly(virtual_motion, save_log):
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer, "wb") as pipe:
        done = subprocess.run(
            [sys.executable, "-c", ENTRY, "inspect", save_log(virtual_motion)],
            stdout=pipe,
            stderr=subprocess.PIPE,
            env=os.environ | {"PYTHONUNBUFFERED": ""},
        )
    assert (done.returncode, done.stderr) == (141, b"")


def test_an_ascii_terminal_is_served(virtual_motion, save_log, monkeypatch):
    monkeypatch.setattr(sys, "stdout", shown := io.TextIOWrapper(io.BytesIO(), "ascii"))
    assert main(["inspect", str(save_log(virtual_motion))]) == 0
    assert b"shoulder_pan" in shown.buffer.getvalue()


def test_fitting_and_replaying_another_model_do_not_wait_for_numba():
    modules = "cli.models", "identify", "mjcf_fit.prediction"
    code = "".join(f"import sim2real_calib.{name}\n" for name in modules)
    done = subprocess.run(
        [sys.executable, "-c", f"{code}import sys; print(*sys.modules)"],
        capture_output=True,
        text=True,
    )
    assert {"mujoco", "numba"} & set(done.stdout.split()) == {"mujoco"}
