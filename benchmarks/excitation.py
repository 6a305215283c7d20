"""Prints the table of docs/excitation.md: how far fits land from the truth, plan by plan."""

import argparse
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from sim2real_calib.arm.so101 import JOINTS, SO101
from sim2real_calib.arm.virtual.hidden import HiddenArm
from sim2real_calib.arm.virtual.motor import truth
from sim2real_calib.arrays import Floats
from sim2real_calib.excitation.designs import ALTERNATE, DESIGNS, TOGETHER, Script, chirp
from sim2real_calib.excitation.optimal_design import refined_design
from sim2real_calib.excitation.plan import Piece
from sim2real_calib.excitation.simulate import record_virtual
from sim2real_calib.fit.pipeline import ArmFit, fit_recordings
from sim2real_calib.logs.recording import Recording, arm_motion
from sim2real_calib.model.base import BaseModel
from sim2real_calib.results.arm_fit import write_folder
from sim2real_calib.safety.description import ArmDescription

_FIRST_SEED = 200
_CHIRP_S = 164.0
"""With the way out, the held-out motion and the way back, twice the default's time."""
_SECOND_RATE_HZ = 103.0
"""At the same rate, the virtual arm would repeat a run to the last tick."""
_RELATIVE = {
    "stiffness": "stiffness_nm_rad",
    "damping": "damping_nms_rad",
    "friction": "friction_nm",
    "armature": "armature_kgm2",
    "torque_limit": "torque_limit_nm",
}


def _plain_chirp(arm: ArmDescription) -> list[Piece]:
    """Sweep all joints at once, within the same peaks and with the same ending as the default."""
    script = Script(arm)
    chirps_rad = np.column_stack([chirp(own, _CHIRP_S, (0.1, 3.5)) for own in TOGETHER])
    script.add("chirp", chirps_rad * ALTERNATE)
    script.finish()
    return script.pieces


def _cut(arm: ArmDescription) -> list[Piece]:
    return [piece for piece in DESIGNS["full"](arm) if not piece.name.endswith(JOINTS)]


def _fits(hidden: HiddenArm) -> Iterator[tuple[str, ArmFit]]:
    def fit(*recordings: Recording) -> ArmFit:
        return fit_recordings(recordings, base=BaseModel.load())

    yield "Plain chirp", fit(record_virtual(hidden, plan=_plain_chirp))
    yield "Default, less its single joints", fit(record_virtual(hidden, plan=_cut))
    first = record_virtual(hidden)
    yield "Default", (result := fit(first))
    with tempfile.TemporaryDirectory() as folder:
        write_folder(result, Path(folder))
        refined = refined_design(Path(folder))
    for title, design in {
        "Default twice": DESIGNS["full"],
        "Default, then refined": refined,
    }.items():
        yield title, fit(first, record_virtual(hidden, plan=design, rate_hz=_SECOND_RATE_HZ))


def _errors(hidden: HiddenArm, result: ArmFit) -> dict[str, Floats]:
    def true(field: str) -> Floats:
        return np.array([getattr(joint, field) for joint in truth(hidden).values()])

    values, samples = result.calibration.values, result.samples
    return {
        "time, s": np.array([sum(arm_motion(each).duration_s for each in result.recordings)]),
        "offset, °": np.degrees(values["offset"] - true("offset_rad"))[SO101.gravity_loaded],
        "its σ, °": np.degrees(samples["offset"].std(axis=0))[SO101.gravity_loaded],
        "payload, g": 1000 * (values["payload"] - hidden.payload_kg),
        "delay, ms": 1000 * (values["delay"] - true("delay_s")),
        "backlash, °": np.degrees(values["backlash"] - true("backlash_rad")),
    } | {
        f"{name.replace('_', ' ')}, %": 100 * (values[name] / true(field) - 1)
        for name, field in _RELATIVE.items()
    }


def _print_table(errors: dict[str, Sequence[dict[str, Floats]]]) -> None:
    print("| RMS error |", *(f"{title} |" for title in errors))
    print(f"|{'---|' * (len(errors) + 1)}")
    for name in errors["Default"][0]:
        cells = [np.sqrt(np.mean([arm[name] ** 2 for arm in arms])) for arms in errors.values()]
        print(f"| {name} |", *(f"{cell:.3g} |" for cell in cells))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.excitation", description=__doc__)
    parser.add_argument("--arms", type=int, default=8, help="each takes about 35 s of one core")
    errors = defaultdict(list)
    for seed in range(_FIRST_SEED, _FIRST_SEED + max(parser.parse_args().arms, 1)):
        hidden = HiddenArm.from_seed(seed, max_offset_rad=np.radians(10))
        for title, result in _fits(hidden):
            errors[title].append(_errors(hidden, result))
    _print_table(dict(errors))


if __name__ == "__main__":
    main()
