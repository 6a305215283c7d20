"""Whether ``check`` finds and names changes: ``python -m benchmarks.changes [real] [virtual]``."""

import argparse
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from benchmarks.data import real_logs
from sim2real_calib.arm.so101 import JOINTS
from sim2real_calib.arm.virtual.hidden import HiddenArm
from sim2real_calib.calibrate import calibrate
from sim2real_calib.drift.check import DriftCheck, Verdict, check_drift
from sim2real_calib.drift.evidence import Baseline
from sim2real_calib.errors import CalibError
from sim2real_calib.excitation.simulate import record_virtual
from sim2real_calib.logs.read import read_log

type Line = tuple[str, str]
type Trial = tuple[str, HiddenArm, tuple[str, str | None] | None]
"""A title, the arm, and the kind and joint of the finding that is due."""

_SEEDS = range(3000, 3011)
_QUIET_DAYS = 7


def real(work: Path) -> Iterator[Line]:
    calibrate(real_logs("arm_a/fit"), work)
    baseline = Baseline.load(work)
    for folder in ("arm_a/check", "arm_a/touching", "arm_a/earlier"):
        logs = [read_log(path) for path in real_logs(folder)]
        for log in logs:
            yield f"{folder}/{Path(log.name).name}", _outcome(check_drift(baseline, [log]))
        if len(logs) > 1:
            yield f"{folder}, together", _outcome(check_drift(baseline, logs))


def _outcome(check: DriftCheck) -> str:
    return " ".join([check.headline, *(finding.text for finding in check.findings)])


def virtual(work: Path) -> Iterator[Line]:
    results = defaultdict[str, list[tuple[bool, ...]]](list)
    for seed in _SEEDS:
        hidden, folder = arm_of(seed), work / str(seed)
        record_virtual(hidden, folder / "bag")
        calibrate([folder / "bag"], folder)
        baseline = Baseline.load(folder)
        for title, arm, due in trials(hidden, seed):
            try:
                probe = record_virtual(arm, plan="probe")
                # The registers would give away the supply and the gain, and a virtual horn too.
                check = check_drift(baseline, [replace(probe, registers={}, supply_v=None)])
            except CalibError as error:  # A probe that is refused or stopped counts as a failure.
                check = DriftCheck(notes=[str(error)])
            named = [(finding.kind, finding.joint) for finding in check.findings]
            right = named == [due] if due else check.verdict is Verdict.UNCHANGED
            results[title].append((check.verdict is Verdict.CHANGED, due in named, right))
            if not right:
                print(f"Arm {seed}, {title} {due}: {check.summary()}", file=sys.stderr)
        print(f"After arm {seed}: {dict(_counts(results))}", file=sys.stderr)
    yield "Change", "Trials | Alarms | Named | Exactly right"
    yield from _counts(results)


def _counts(results: Mapping[str, list[tuple[bool, ...]]]) -> Iterator[Line]:
    for title, rows in results.items():
        yield title, " | ".join(map(str, [len(rows), *np.sum(rows, axis=0)]))


def arm_of(seed: int) -> HiddenArm:
    """Two arms in three have the supply and the gain from which two of the changes start."""
    hidden = HiddenArm.from_seed(seed)
    return hidden.changed(supply_v=7.4, p_gain=16) if seed % 3 else hidden


def trials(hidden: HiddenArm, seed: int) -> Iterator[Trial]:
    random = np.random.default_rng(seed)
    for _ in range(_QUIET_DAYS):
        yield "None", _another_day(hidden, random), None
    arm = _another_day(hidden, random)
    yield "50 g more", arm.changed(payload_kg=arm.payload_kg + 0.05), ("payload", None)
    for joint in JOINTS[seed % 2 :: 2]:
        arm = _another_day(hidden, random)
        rough = {joint: {"friction_nm": 1.3 * arm.joints[joint].friction_nm}}
        yield "30% more friction in one joint", arm.changed(joints=rough), ("friction", joint)
    if (hidden.supply_v, hidden.p_gain) == (7.4, 16):
        yield "7.4 to 5 V", _another_day(hidden, random).changed(supply_v=5.0), ("voltage", None)
        yield "P from 16 to 32", _another_day(hidden, random).changed(p_gain=32), ("gains", None)
    late = {name: {"delay_s": joint.delay_s + 0.01} for name, joint in hidden.joints.items()}
    yield "10 ms more delay", _another_day(hidden, random).changed(joints=late), ("delay", None)
    offset_rad = hidden.joints["elbow_flex"].offset_rad + random.choice([-1, 1]) * np.radians(10)
    arm = _another_day(hidden, random).changed(joints={"elbow_flex": {"offset_rad": offset_rad}})
    yield "The elbow's horn slips by 10°", arm, ("horn", "elbow_flex")


def _another_day(hidden: HiddenArm, random: np.random.Generator) -> HiddenArm:
    """The virtual arm repeats itself exactly, so each trial gets a warmer or a colder one."""
    spreads = {"friction_nm": 0.05, "viscous_nms_rad": 0.1, "strength": 0.02}
    return hidden.changed(
        joints={
            name: {
                field: getattr(joint, field) * random.uniform(1 - spread, 1 + spread)
                for field, spread in spreads.items()
            }
            for name, joint in hidden.joints.items()
        }
    )


def main() -> None:
    parts = {"real": real, "virtual": virtual}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", choices=parts)
    for part in parser.parse_args().parts or parts:
        with tempfile.TemporaryDirectory() as work:
            for title, figure in parts[part](Path(work)):
                print(f"| {title} | {figure} |", flush=True)


if __name__ == "__main__":
    main()
