"""The virtual arm in real time, on a pseudo-terminal."""

import os
import select
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from sim2real_calib.arm.virtual.hidden import HiddenArm
from sim2real_calib.errors import CalibError, InputError

if TYPE_CHECKING:  # Only the arm's own process should pay for importing numba and MuJoCo.
    from sim2real_calib.arm.virtual.wire import Wire

_IDLE_S = 0.02


@dataclass(frozen=True)
class VirtualPort:
    """What a user has of a real arm: a serial port, and LeRobot's calibration file."""

    port: str
    calibration_path: Path


def require_pseudo_terminals() -> None:
    if not hasattr(os, "openpty"):
        raise InputError(
            "the virtual arm's port needs a pseudo-terminal, which Windows does not have. "
            "Run this on Linux, or in WSL."
        )


@contextmanager
def virtual_port(hidden: HiddenArm) -> Iterator[VirtualPort]:
    """Run an arm in a process of its own, which ends with this block or with this process."""
    with tempfile.TemporaryDirectory(prefix="virtual_arm_") as folder:
        arm_path, calibration_path = Path(folder, "arm.yaml"), Path(folder, "virtual.json")
        arm_path.write_text(hidden.to_yaml(), encoding="utf-8")
        with subprocess.Popen(
            [sys.executable, "-m", "sim2real_calib.arm.virtual", arm_path, calibration_path],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            encoding="utf-8",
            start_new_session=True,  # Like a real arm, it must outlive Ctrl+C to be parked.
        ) as process:
            assert process.stdout is not None
            if not (port := process.stdout.readline().strip()):
                raise CalibError("the virtual arm did not start")
            yield VirtualPort(port, calibration_path)


@contextmanager
def threaded_port(wire: "Wire") -> Iterator[str]:
    """Serve an arm of this process, which a test can then reach into. Yield the port's name."""
    stop_fd, stopper_fd = os.pipe()
    with pseudo_terminal() as (servo_end, port):
        (server := threading.Thread(target=serve, args=(wire, servo_end, stop_fd))).start()
        try:
            yield port
        finally:
            os.close(stopper_fd)
            server.join()
            os.close(stop_fd)


@contextmanager
def pseudo_terminal() -> Iterator[tuple[int, str]]:
    """Yield the descriptor of the servos' end, and the name of the port for the host."""
    require_pseudo_terminals()
    import tty  # Windows cannot import it.

    servo_end, host_end = os.openpty()  # Holding the host's end open lets hosts come and go.
    try:
        tty.setraw(host_end)
        os.set_blocking(servo_end, False)
        yield servo_end, os.ttyname(host_end)
    finally:
        os.close(servo_end)
        os.close(host_end)


def serve(wire: "Wire", servo_end: int, stop_fd: int) -> None:
    """Answer requests until ``stop_fd`` can be read.

    The arm catches up with the clock just before it hears a request, so no 1 kHz timer is needed.
    """
    epoch_s = time.monotonic() - wire.arm.time_s
    while stop_fd not in (ready := select.select([servo_end, stop_fd], [], [], _IDLE_S)[0]):
        wire.arm.advance_to(time.monotonic() - epoch_s)
        if not ready:
            wire.idle()
        elif replies := wire.exchange(os.read(servo_end, 4096)):
            with suppress(BlockingIOError):  # A host that reads nothing loses its replies.
                os.write(servo_end, replies)
