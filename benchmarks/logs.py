"""Prints the figures of docs/logs.md. Name parts to run only those."""

import argparse
import heapq
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks.data import SHARED
from scenarios import formats
from sim2real_calib.arm.so101 import JOINTS
from sim2real_calib.arm.virtual.hidden import HiddenArm
from sim2real_calib.calibrate import calibrate
from sim2real_calib.errors import InputError
from sim2real_calib.excitation.simulate import record_virtual
from sim2real_calib.logs.recording import Motion, arm_motion
from sim2real_calib.manifest import load_servo_manifest

_RECORDINGS = SHARED / "recordings"
_COMPARED = ("delay", "stiffness", "damping", "friction", "armature")
_MEASURED = """
import sys
from sim2real_calib.cli.main import main
status = main(sys.argv[1:])
print(next(line for line in open("/proc/self/status") if "VmHWM" in line).split()[1])
sys.exit(status)
"""


def _motion(every: int) -> Motion:
    recording = record_virtual(HiddenArm.from_seed(0))
    clear = [segment for segment in recording.segments if segment.role != "transit"]
    return formats.on_ticks(arm_motion(recording).between(clear[0].start_s, clear[-1].end_s), every)


def _errors(folder: Path) -> str:
    errors = load_servo_manifest(folder).held_out.error_deg
    return ", ".join(f"{model} {each['arm']:.2f}°" for model, each in errors.items())


def _cost(*arguments: object) -> str:
    """Run a command in a process of its own."""
    start_s, before = time.perf_counter(), os.times()
    command = [sys.executable, "-c", _MEASURED, *map(str, arguments)]
    output = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    wall_s, cpu_s = time.perf_counter() - start_s, sum(os.times()[2:4]) - sum(before[2:4])
    return f"{wall_s:.1f} s, {cpu_s:.1f} CPU s, {int(output.split()[-1]) / 1000:.0f} MB"


def published(work: Path) -> Iterator[str]:
    """Fit each real log but arm_a's plain runs, which the accuracy benchmark covers."""
    patterns = ("lerobot/*", "arm_a/as_published/*", "arm_a/earlier/*", "arm_b/*", "bags/*/*/")
    logs = [path for pattern in patterns for path in sorted(_RECORDINGS.glob(pattern))]
    logs += [path.parent for path in sorted(_RECORDINGS.glob("bags/*/metadata.yaml"))]
    for number, log in enumerate(logs):
        try:
            calibrate([log], work / str(number))
            yield f"{log.relative_to(_RECORDINGS)}: {_errors(work / str(number))}"
        except InputError as error:
            cause = str(error).removeprefix(str(log)).lstrip(": ")
            yield f"{log.relative_to(_RECORDINGS)} is refused: {cause}"


def same(work: Path) -> Iterator[str]:
    first = None
    logs = formats.every_format(work, _motion(2))
    reseeded = "CSV, radians, another seed"
    for name, log in {**logs, reseeded: logs["CSV, radians"]}.items():
        calibrate([log], work / name, seed=int(name == reseeded))
        joints = load_servo_manifest(work / name).joints
        entries = [joints[joint].parameters[key] for joint in JOINTS for key in _COMPARED]
        first = first or entries
        shift = max(
            abs(new.value - old.value) / (old.high - old.low)
            for new, old in zip(entries, first, strict=True)
        )
        yield f"{name}: {_errors(work / name)}; values differ by {shift:.0%} of an interval at most"


def large_bags(work: Path) -> Iterator[str]:
    motion, pixels = _motion(1), np.random.default_rng(0).integers(0, 256, 640 * 480 * 3, np.uint8)
    fields = (formats.header(0), 480, 640, "rgb8", 0, 640 * 3, pixels)
    image = formats.message(0, "/camera/image_raw", "sensor_msgs/msg/Image", *fields)
    stamps_ns = formats.EPOCH_NS + np.linspace(0, motion.duration_s * 1e9, 2200).astype(int)
    for name, write in (("big.mcap", formats.write_mcap), ("big", formats.write_sqlite)):
        with tempfile.TemporaryDirectory(dir=work) as folder:
            images = ((int(stamp), *image[1:]) for stamp in stamps_ns)
            bag = write(Path(folder) / name, heapq.merge(formats.driver(motion), images))
            files = [file for file in Path(folder).rglob("*") if file.is_file()]
            for file in files:  # So that it is read from the disk.
                with file.open("rb") as stream:
                    os.fsync(stream)
                    os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            size_gb = sum(file.stat().st_size for file in files) / 1e9
            yield f"inspect, {size_gb:.2f} GB by {write.__name__}: {_cost('inspect', bag)}"


def long_data_set(work: Path) -> Iterator[str]:
    source = _motion(1)
    starts_s = np.random.default_rng(0).uniform(0, source.duration_s - 12, 3000)
    episodes = []
    for time_s in starts_s[:, None] + np.arange(360) / 30:
        rows = np.searchsorted(source.time_s, time_s)
        episode = Motion(time_s, source.commands[rows], time_s, source.readings[rows])
        episodes.append(formats.in_units(episode, "normalised"))
    log = formats.write_data_set(work / "long", episodes, "v2.1")
    yield f"inspect, 10 hours in 3000 files: {_cost('inspect', log)}"
    yield f"fit: {_cost('fit', log, '--out', work / 'out')}; {_errors(work / 'out')}"
    yield f"its report: {(work / 'out' / 'report.html').stat().st_size / 1e3:.0f} kB"


def main() -> None:
    parts = {part.__name__: part for part in (published, same, large_bags, long_data_set)}
    parser = argparse.ArgumentParser(prog="python -m benchmarks.logs", description=__doc__)
    parser.add_argument("parts", nargs="*", choices=parts)
    for name in parser.parse_args().parts or parts:
        with tempfile.TemporaryDirectory() as work:
            for line in parts[name](Path(work)):
                print(line, flush=True)


if __name__ == "__main__":
    main()
