"""Injects each fault at several moments, and times the stops."""

import numpy as np

from scenarios.faults import FAULTS, FLAWS
from scenarios.matrix import (
    HIDDEN,
    MOMENTS,
    jam_latencies_s,
    judge_fault,
    judge_flaw,
    stop_latency_s,
)
from sim2real_calib.arm.so101 import JOINTS


def main() -> bool:
    failures = 0
    for name, flaw in FLAWS.items():
        failures += bool(verdicts := judge_flaw(flaw))
        print(f"{name}: {verdicts or 'refused'}")
    for name, fault in FAULTS.items():
        wrong = {moment: found for moment in MOMENTS if (found := judge_fault(fault, moment))}
        failures += len(wrong)
        print(f"{name}: {wrong or fault.ending}")
    print(f"{len(FLAWS)} flaws, {len(FAULTS)} faults × {len(MOMENTS)}: {failures} failed.")

    worst_s = {}
    for name, hidden in ("LeRobot's", HIDDEN), ("factory", HIDDEN.changed(acceleration=50)):
        jams_s = [jam_latencies_s(i, m, hidden) for i in range(len(JOINTS)) for m in MOMENTS]
        on_wire_s, worst_s[name] = np.max(jams_s, axis=0)
        print(
            f"Jam, {name} acceleration: goal in {on_wire_s:.3f} s, duty in {worst_s[name]:.3f} s."
        )
    emergency_s = max(stop_latency_s("the emergency stop", moment)[1] for moment in MOMENTS)
    silence_s = max(stop_latency_s("the commander dies", moment)[1] for moment in MOMENTS)
    print(f"Emergency stop: {emergency_s:.3f} s. Dead commander: {silence_s:.3f} s.")
    return not failures and max(worst_s["LeRobot's"], silence_s) <= 0.2 and emergency_s <= 0.02
