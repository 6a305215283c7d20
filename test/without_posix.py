"""Runs the commands in the working folder, after taking away what Python lacks on Windows.

It is a program of its own, so that nothing has been imported before. See test_portability.py.
"""

import os
import runpy
import signal
import sys
import warnings
from contextlib import suppress
from pathlib import Path
from unittest.mock import patch

WINDOWS_TICK_NS = 15_625_000
PENDULUM = """<mujoco><option timestep="0.01"/>
<worldbody><body>
  <joint name="hinge" axis="0 1 0" damping="{damping}"/><geom pos="0 0 -0.5" size="0.04" mass="1"/>
</body></worldbody>
<actuator><motor name="hinge" joint="hinge"/></actuator></mujoco>"""


def take_away_posix():
    sys.modules.update(dict.fromkeys(("fcntl", "termios", "tty", "pty", "resource")))
    for name in "SIGHUP", "SIGPIPE", "SIGALRM", "SIGUSR1", "SIGQUIT":
        vars(signal).pop(name, None)
    for name in "openpty", "fork", "nice", "sched_getaffinity", "sched_setscheduler":
        vars(os).pop(name, None)
    sys.addaudithook(refuse_as_windows_does)
    warnings.filterwarnings("error", category=EncodingWarning, module="sim2real_calib")


def refuse_as_windows_does(event, arguments):
    if event == "os.symlink":
        raise OSError("A required privilege is not held by the client")
    if event in ("os.rename", "os.remove"):
        paths = [os.path.realpath(each) for each in arguments[: 2 if event == "os.rename" else 1]]
        for descriptor in Path("/proc/self/fd").glob("*"):
            opened = Path(os.path.realpath(descriptor))
            # The lock library handles its own file differently on each system.
            if opened.name != ".lock" and any(map(opened.is_relative_to, paths)):
                raise PermissionError(f"{opened} is being used by a process")


class SteppedTime:
    """Stands in for the module ``time``. Its monotonic clock is as coarse as that of Windows."""

    def __init__(self, bus):
        self.sleep, self.perf_counter = bus.sleep, bus.now

    def perf_counter_ns(self):
        return round(self.perf_counter() * 1e9)

    def monotonic_ns(self):
        return self.perf_counter_ns() // WINDOWS_TICK_NS * WINDOWS_TICK_NS

    def monotonic(self):
        return self.monotonic_ns() / 1e9

    def time_ns(self):
        return 10**18 + self.monotonic_ns()


def run(line, status=0):
    from sim2real_calib.cli.main import main

    print(f"$ {line}")
    assert main(line.split()) == status, line


def drive_an_arm():
    import numpy as np

    from sim2real_calib.arm.virtual.arm import VirtualArm
    from sim2real_calib.arm.virtual.hidden import HiddenArm
    from sim2real_calib.arm.virtual.stepped import SteppedBus
    from sim2real_calib.fit.alignment import POSES_RAD

    bus = SteppedBus(arm := VirtualArm(HiddenArm.from_seed(0)))
    Path("arm.json").write_text(arm.calibration.to_json(), encoding="utf-8")
    poses_rad = iter(np.nan_to_num(POSES_RAD, nan=1.2))

    def set_pose(_):
        arm.place(next(poses_rad))
        bus.sleep(0.002)
        return ""

    with (
        patch("sim2real_calib.arm.bus.LeRobotBus", return_value=bus),
        patch("sim2real_calib.control.bridge.time", SteppedTime(bus)),
        patch("sim2real_calib.cli.drive.time", SteppedTime(bus)),
        patch("sim2real_calib.cli.align.time"),
        patch("builtins.input", set_pose),
    ):
        where = "--port COM3 --lerobot-calibration arm.json"
        run(f"record {where} --plan probe --out probe --dry-run")
        run(f"record {where} --plan probe --out probe --yes")
        run("park --port COM3 --yes")
        run("release --port COM3 --yes")
        run(f"align {where}")


def use_its_recording():
    run("inspect probe")
    run("grade probe")
    run("fit probe --out fitted --alignment alignment.json")
    run("history arm --add fitted")
    run("check arm probe")
    run("replay arm probe --out predicted.csv")
    run("export arm/current --to portable")
    run("history arm --roll-back current")
    run("history arm")


def fit_another_rig():
    import mujoco
    import numpy as np

    data = mujoco.MjData(model := mujoco.MjModel.from_xml_string(PENDULUM.format(damping=0.1)))
    rows = ["time,hinge_cmd,hinge_pos"]
    while data.time < 6:
        data.ctrl = np.sin(3 * data.time)
        rows.append(f"{data.time:.2f},{data.ctrl[0]},{data.qpos[0]}")
        mujoco.mj_step(model, data)
    for name, text in {
        "swing.csv": "\n".join(rows),
        "rig.xml": PENDULUM.format(damping=0.2),
        "rig.yaml": "damping: {field: joint/hinge/damping, min: 0, max: 1}",
    }.items():
        Path(name).write_text(text, encoding="utf-8")
    run("fit swing.csv --model rig.xml --parameters rig.yaml --out rig")
    run("replay rig swing.csv --out swung.csv")


def ask_for_the_virtual_port():
    run("demo --out demo", status=2)
    with patch("sys.argv", ["virtual", "0", "virtual.json"]), suppress(SystemExit):
        runpy.run_module("sim2real_calib.arm.virtual", run_name="__main__")


if __name__ == "__main__":
    take_away_posix()
    drive_an_arm()
    use_its_recording()
    fit_another_rig()
    ask_for_the_virtual_port()
