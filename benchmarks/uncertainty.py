"""Whether the intervals hold: ``python -m benchmarks.uncertainty [virtual] [real]``."""

import argparse
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from benchmarks.data import real_logs
from sim2real_calib.arm.so101 import JOINTS, SO101
from sim2real_calib.arm.virtual.hidden import HiddenArm
from sim2real_calib.arm.virtual.motor import truth
from sim2real_calib.arrays import Floats
from sim2real_calib.calibrate import calibrate
from sim2real_calib.errors import CalibError
from sim2real_calib.excitation.simulate import record_virtual
from sim2real_calib.fit.alignment import POSES_RAD, Alignment
from sim2real_calib.fit.pipeline import ArmFit, fit_recordings
from sim2real_calib.logs.read import read_log
from sim2real_calib.logs.recording import Recording, arm_motion
from sim2real_calib.manifest import load_servo_manifest
from sim2real_calib.model.base import BaseModel
from sim2real_calib.model.replay import predict

type Line = tuple[str, str]

_SEEDS = range(3000, 3100)
_SERVO_FIELDS = {
    "delay": "delay_s",
    "stiffness": "stiffness_nm_rad",
    "damping": "damping_nms_rad",
    "friction": "friction_nm",
    "armature": "armature_kgm2",
    "backlash": "backlash_rad",
}


def virtual() -> Iterator[Line]:
    results, skipped = defaultdict[str, list[Floats]](list), 0
    for seed in _SEEDS:
        try:
            for name, values in _one_arm(seed).items():
                results[name].append(values)
        except CalibError:
            skipped += 1
    yield "Arms fitted", f"{len(_SEEDS) - skipped} of {len(_SEEDS)}"
    for name, rows in results.items():
        if name.endswith("°"):
            yield f"{name}: median, worst", f"{np.median(rows):.2f}, {np.max(rows):.2f}"
        else:
            yield name, f"{np.mean(rows):.1%}"


def _one_arm(seed: int) -> dict[str, Floats]:
    """Fit an arm with random signs, from motion alone and then with poses that are off by ±1°."""
    random, hidden = np.random.default_rng(seed), HiddenArm.from_seed(seed, np.radians(10))
    signs, offsets_rad = (
        np.where(random.random(len(JOINTS)) < 0.1, -1.0, 1.0),
        hidden.column("offset_rad"),
    )
    mounting = {joint: {"sign": int(sign)} for joint, sign in zip(JOINTS, signs, strict=True)}
    recording = record_virtual(hidden.changed(joints=mounting))
    poses_rad = np.nan_to_num(POSES_RAD, nan=1.5) + np.radians(
        random.uniform(-1, 1, POSES_RAD.shape)
    )
    alignment = Alignment.from_readings(signs * (poses_rad - offsets_rad))
    alone, posed = _fit([recording]), _fit([recording], alignment)

    def holds(fit: ArmFit, name: str, true: Floats) -> Floats:
        interval = fit.intervals[name]
        return ((interval.low <= true) & (true <= interval.high)).astype(float)

    def errors_deg(fit: ArmFit) -> Floats:
        return np.degrees(np.abs(fit.calibration.offsets_rad - offsets_rad))

    wrong, joints = alone.signs.values != signs, truth(hidden).values()
    servo = [
        holds(alone, name, np.array([getattr(joint, field) for joint in joints]))
        for name, field in _SERVO_FIELDS.items()
    ]
    return {
        "Intervals that hold: offsets of lift, elbow, wrist": holds(alone, "offset", offsets_rad)[
            SO101.gravity_loaded
        ],
        "Intervals that hold: payload": holds(alone, "payload", np.array([hidden.payload_kg])),
        "Intervals that hold: servo parameters": np.array(servo),
        "Lift offset error, °": errors_deg(alone)[1],
        "Elbow offset error, °": errors_deg(alone)[2],
        "Signs of lift, elbow, wrist that are right": 1.0 * ~wrong[SO101.gravity_loaded],
        "Wrong signs marked identified": 1.0 * (wrong & alone.signs.identified),
        "With poses: signs that are right": 1.0 * (posed.signs.values == signs),
        "With poses: offset intervals that hold": holds(posed, "offset", offsets_rad),
        "With poses: offset error, °": errors_deg(posed),
    }


def real() -> Iterator[Line]:
    logs = real_logs("arm_a/fit")
    recordings, ones = [read_log(path) for path in logs], np.ones(len(JOINTS))
    plain = _fit(recordings)
    yield "Pan's offset claimed", str(plain.intervals["offset"].identified[0])
    for index in SO101.gravity_loaded[:2]:
        name, unit = JOINTS[index], np.eye(len(JOINTS))[index]
        signs = _fit([_mapped(each, ones - 2 * unit) for each in recordings]).signs
        yield f"Signs found with {name} reversed", str(signs.values.astype(int))
        for planted_rad in np.radians([-8, 8]):
            fit = _fit([_mapped(each, ones, -planted_rad * unit) for each in recordings])
            expected_rad = (
                plain.posterior.space.values(plain.posterior.mean)["offset"] + planted_rad
            )
            low, expected, high = np.degrees(
                [
                    each[index]
                    for each in (
                        fit.intervals["offset"].low,
                        expected_rad,
                        fit.intervals["offset"].high,
                    )
                ]
            )
            yield (
                f"{np.degrees(planted_rad):+.0f}° planted in {name}",
                f"{expected:.1f}° expected, {low:.1f}° to {high:.1f}° found",
            )
    with tempfile.TemporaryDirectory() as work:
        whole, half, both = (Path(work) / name for name in ("whole", "half", "both"))
        calibrate(logs, whole)
        calibrate(logs[::2], half)
        calibrate(logs[1::2], both, prior=half)
        yield (
            "Values from two halves inside the whole's intervals",
            f"{_agreement(whole, both):.1%}",
        )
        yield "arm_a/check inside the 90% band", f"{_band_coverage(whole):.1%}"


def _fit(recordings: Sequence[Recording], alignment: Alignment | None = None) -> ArmFit:
    return fit_recordings(recordings, base=BaseModel.load(), alignment=alignment)


def _mapped(recording: Recording, signs: Floats, shifts_rad: Floats | float = 0.0) -> Recording:
    shifts = dict(zip(JOINTS, zip(signs, shifts_rad + 0 * signs, strict=True), strict=True))
    channels = {}
    for name, channel in recording.channels.items():
        sign, shift_rad = shifts[name.rpartition("_")[0]]
        channels[name] = replace(channel, values=sign * channel.values + shift_rad)
    return replace(recording, channels=channels)


def _agreement(folder: Path, other: Path) -> float:
    ours, theirs = (load_servo_manifest(each).all_parameters.values() for each in (folder, other))
    pairs = zip(ours, theirs, strict=True)
    return float(np.mean([a.low <= b.value <= a.high for a, b in pairs if a.low < a.high]))


def _band_coverage(folder: Path) -> float:
    inside = []
    for recording in map(read_log, real_logs("arm_a/check")):
        time_s, columns = predict(folder, recording, band=True)
        low, high = (
            np.column_stack([columns[f"{j}_{end}"] for j in JOINTS]) for end in ("low", "high")
        )
        readings = arm_motion(recording).readings
        inside.append(((low <= readings) & (readings <= high))[time_s - time_s[0] > 1])
    return float(np.concatenate(inside).mean())


def main() -> None:
    parts = {"virtual": virtual, "real": real}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", choices=parts)
    for part in parser.parse_args().parts or parts:
        for title, figure in parts[part]():
            print(f"| {title} | {figure} |", flush=True)


if __name__ == "__main__":
    main()
