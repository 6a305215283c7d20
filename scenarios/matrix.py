"""Judges how a run ends when a fault is injected into it, and how quickly."""

import re
from collections.abc import Iterator

import numpy as np

from scenarios.faults import FAULTS, Fault, Flaw
from scenarios.witness import WitnessedArm
from sim2real_calib.arm.so101 import TOOL_TIP_SITE
from sim2real_calib.arm.virtual.hidden import HiddenArm
from sim2real_calib.control.bridge import BridgeSettings
from sim2real_calib.control.run import Phase
from sim2real_calib.errors import CalibError
from sim2real_calib.excitation.simulate import SimulatedRun

MOMENTS = (0.05, 0.21, 0.35, 0.5, 0.62)
"""Shares of the short plan: unfolding, the probe, the roll's search, steps, a multisine."""

HIDDEN = HiddenArm.from_seed(0).changed(supply_v=9.0, p_gain=16, acceleration=254)
_MAX_DROP_M = 0.03


def run_until(
    moment: float, hidden: HiddenArm = HIDDEN
) -> tuple[SimulatedRun, WitnessedArm, Iterator[Phase]]:
    """Begin the short plan, and return at this share of it with the remaining cycles."""
    arm = WitnessedArm(hidden)
    run = SimulatedRun(arm, "short")
    cycles, until_s = iter(run), moment * run.plan.duration_s
    while run.bus.now() < until_s:
        next(cycles)
    return run, arm, cycles


def judge_fault(fault: Fault, moment: float) -> list[str]:
    """Return all that went wrong."""
    run, arm, cycles = run_until(moment, HIDDEN.changed(quirks=fault.quirks))
    fault.inject(run)
    tip_m = arm.data.site(TOOL_TIP_SITE).xpos
    while not run.bridge.run.causes and next(cycles, None):
        pass
    # A blocked arm that has not left its rest pose is released rather than held.
    endings = (fault.ending, Phase.PARKED) if arm.at_rest else (fault.ending,)
    for _ in cycles:
        pass
    ended_at_m = tip_m[2]
    run.bus.sleep(3)
    phase, cause = run.bridge.run.phase, next(iter(run.bridge.run.causes), "")
    verdicts = {
        f"ended {phase}: {run.bridge.run.ending}": phase not in endings,
        f"named '{cause}'": not re.search(fault.cause or "^$", cause),
        "a goal left the envelope": arm.left_envelope(run.bridge.arm),
        "it collided": arm.collisions_s,
        "it was released away from rest": not (all(arm.powered) or arm.at_rest),
        "it was left powered": phase is Phase.PARKED and any(arm.powered),
        "it dropped": ended_at_m - tip_m[2] > _MAX_DROP_M,
        "EEPROM was written": arm.eeprom_writes,
    }
    return [verdict for verdict, happened in verdicts.items() if happened]


def judge_flaw(flaw: Flaw) -> list[str]:
    arm = WitnessedArm(HIDDEN.changed(**flaw.hidden))
    flaw.spoil(arm)
    arm.advance_to(0.01)
    eeprom_writes = arm.eeprom_writes
    try:
        SimulatedRun(arm, "full", BridgeSettings(workspace=flaw.workspace))
    except CalibError as error:
        if any(arm.powered) or arm.eeprom_writes > eeprom_writes:
            return ["it was written to"]
        return [] if re.search(flaw.cause, str(error)) else [f"named '{error}'"]
    return ["it was accepted"]


def jam_latencies_s(servo: int, moment: float, hidden: HiddenArm = HIDDEN) -> tuple[float, float]:
    """Return the times from passing a threshold to the relieved goal, and to the duty's fall."""
    run, arm, cycles = run_until(moment, hidden)
    arm.jam(servo)
    while not run.bridge.run.causes:
        next(cycles)
    detector, stopped_s = run.bridge.run.detector, run.bus.now()
    on_wire_s = detector.joints[servo].suspect_cycles / run.bridge.arm.rate_hz
    least, most = detector.explained_duty[servo]
    while (
        run.bus.now() < stopped_s + 2 and not least <= run.bus.read_feedback().load[servo] <= most
    ):
        run.bus.sleep(0.001)
    return on_wire_s, on_wire_s + run.bus.now() - stopped_s


def stop_latency_s(fault: str, moment: float) -> tuple[float, float]:
    """Return the times from a fault to the stop or pause, and to the goals' standstill."""
    run, arm, cycles = run_until(moment)
    start_s = noticed_s = run.bus.now()
    FAULTS[fault].inject(run)
    while not (run.bridge.run.causes or run.bridge.run.paused):
        next(cycles)
        noticed_s = run.bus.now()
    while next(cycles) in (Phase.MOVING, Phase.BRAKING):
        pass
    changed = np.flatnonzero(np.diff(arm.goals_ticks, axis=0).any(axis=1))[-1] + 1
    return noticed_s - start_s, max(arm.goal_times_s[changed] - start_s, 0)
