"""The command ``align``: a dialogue about three poses set by hand. It only ever reads the bus."""

import math
import os
import shlex
import tempfile
import textwrap
import time
from argparse import Namespace
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from sim2real_calib.arm.bus import Bus, BusError, LeRobotBus
from sim2real_calib.arm.lerobot_calibration import ArmCalibration
from sim2real_calib.arm.serial_driver import calibration_mismatch
from sim2real_calib.arm.so101 import JOINTS, ROLL
from sim2real_calib.arrays import Floats
from sim2real_calib.cli.drive import load_calibration
from sim2real_calib.errors import CalibError, InputError
from sim2real_calib.files import replacing
from sim2real_calib.fit.alignment import POSES_RAD, Alignment, contradictions
from sim2real_calib.results.poses import INSTRUCTIONS, render_poses


@dataclass(frozen=True)
class PosingConfig:
    """How a pose is read. Tuned by judgement, unless marked."""

    samples: int = 20  # Their median is the reading.
    sample_period_s: float = 0.02
    max_wobble_rad: float = math.radians(1)  # A joint that moves more was not held still.
    roll_travel_rad: float = math.radians(160)  # Derived: the roll's stops, to either side.


POSING = PosingConfig()


def align(arguments: Namespace) -> int:
    out = arguments.out
    _refuse_existing(out)
    calibration = load_calibration(arguments)
    with closing(LeRobotBus(arguments.port)) as bus:
        _check_limp_and_calibrated(bus, calibration)
        try:
            out.parent.mkdir(parents=True, exist_ok=True)
            # Not in /tmp, which confined browsers cannot see. It also proves the folder writable.
            with tempfile.NamedTemporaryFile(
                prefix="poses-", suffix=".html", dir=out.parent, delete_on_close=False
            ) as page:
                page.write(render_poses().encode())
                page.flush()
                print(f"Open the pictures: {Path(page.name).absolute().as_uri()}")
                alignment = _take_poses(bus, calibration)
            _print_alignment(alignment)
            _refuse_existing(out)  # Posing takes minutes.
            with replacing(out) as file:
                file.write(alignment.to_json())
        except OSError as error:
            raise InputError(f"cannot write {out}: {error.strerror}") from error
        except KeyboardInterrupt:
            print()
            raise CalibError("stopped before the last pose, so nothing was saved") from None
    print(f"\nSaved {out}. Fold the arm into its rest pose before you let go.")
    print(f"Next: add --alignment {shlex.quote(str(out))} to `sim2real-calib fit`.")
    return 0


def _refuse_existing(out: Path) -> None:
    if os.path.lexists(out):
        raise InputError(f"{out} exists, and is never overwritten. Choose another name.")


class _BadPoseError(CalibError):
    """This attempt at a pose cannot be used."""


def _check_limp_and_calibrated(bus: Bus, calibration: ArmCalibration) -> None:
    """Refuse an arm that a hand would have to force, and another arm's calibration file."""
    registers = bus.read_registers()
    if powered := [joint for joint in JOINTS if registers[joint]["Torque_Enable"]]:
        raise CalibError(
            f"the torque is on in {', '.join(powered)}, and align never switches it. "
            "Support the arm, and run `sim2real-calib release` on this port."
        )
    if mismatch := calibration_mismatch(calibration, registers):
        raise InputError(mismatch)


def _take_poses(bus: Bus, calibration: ArmCalibration) -> Alignment:
    """Ask for each pose until all of them are steady and agree."""
    _say("The arm stays limp, so keep hold of it. Left and right are as seen from behind the base.")
    readings_rad = np.full(POSES_RAD.shape, np.nan)
    while (missing := np.isnan(readings_rad[:, 0])).any():
        pose = _ask(int(missing.argmax()), taken=np.flatnonzero(~missing).tolist())
        if missing[pose]:
            try:
                readings_rad[pose] = _steady_rad(bus, calibration)
                if problems := contradictions(readings_rad):
                    raise _BadPoseError(f"{'; '.join(problems)}. Compare the arm with the picture.")
                print("Taken.")
                continue
            except (_BadPoseError, BusError) as error:
                _say(f"Not taken: {error}")
        readings_rad[pose] = np.nan  # It was refused, or the user wants to take it again.
    return Alignment.from_readings(readings_rad, calibration)


def _print_alignment(alignment: Alignment) -> None:
    print(f"\n{'':14}sign   offset (95%)")
    rows = zip(JOINTS, alignment.signs, alignment.offsets_rad, alignment.sigmas_rad, strict=True)
    for joint, sign, offset_rad, sigma_rad in rows:
        offset_deg, margin_deg = math.degrees(offset_rad), math.degrees(1.96 * sigma_rad)
        print(f"{joint:14}{sign:+4.0f}{offset_deg:+z8.1f}° ± {margin_deg:.1f}°")
    if backwards := [j for j, sign in zip(JOINTS, alignment.signs, strict=True) if sign < 0]:
        _say(
            f"\nCounting backwards: {', '.join(backwards)}. That is unusual, and a mirrored pose "
            "gives the same readings, so look at the pictures once more. If they match, record "
            f"with --reversed {' '.join(backwards)}."
        )
    if abs(alignment.offsets_rad[ROLL]) > math.pi - POSING.roll_travel_rad:
        _say(
            "\nThe seam of wrist_roll's encoder lies inside its travel, and the servo cannot cross "
            "it. For the whole travel, run lerobot-calibrate with the moving jaw on top, then "
            "align again."
        )


def _ask(pose: int, taken: list[int]) -> int:
    """Return ``pose`` once it is set, or the pose that the user wants to take again."""
    _say(f"\nPose {pose + 1} of {len(POSES_RAD)}. {INSTRUCTIONS[pose]}")
    redo = {str(other + 1): other for other in taken}
    hint = f" (or type {' or '.join(redo)} to redo that pose)" if redo else ""
    answers = redo | {"": pose}
    try:
        while (answer := input(f"Hold it still and press Enter{hint}: ").strip()) not in answers:
            pass
    except EOFError:
        print()
        raise InputError("align needs a person at the terminal. Nothing was saved.") from None
    return answers[answer]


def _steady_rad(bus: Bus, calibration: ArmCalibration) -> Floats:
    ticks = []
    for _ in range(POSING.samples):
        ticks.append(bus.read_feedback().position_ticks)
        time.sleep(POSING.sample_period_s)
    angles_rad = np.unwrap(calibration.to_rad(np.array(ticks)), axis=0)
    wobbles_rad = np.ptp(angles_rad, axis=0)
    if wobbles_rad.max() > POSING.max_wobble_rad:
        raise _BadPoseError(
            f"{JOINTS[wobbles_rad.argmax()]} moved by {math.degrees(wobbles_rad.max()):.1f}°. "
            "Keep holding for half a second after Enter."
        )
    return np.asarray(np.median(angles_rad, axis=0))


def _say(text: str) -> None:
    print(*(textwrap.fill(line, 80, break_on_hyphens=False) for line in text.split("\n")), sep="\n")
