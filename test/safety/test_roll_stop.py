"""A roll that LeRobot stored as a whole turn, whose stops the file does not give."""

import math

import numpy as np
import pytest

from sim2real_calib.arm.so101 import ROLL
from sim2real_calib.arm.sts3215 import RAD_PER_TICK
from sim2real_calib.arm.virtual.arm import VirtualArm
from sim2real_calib.arm.virtual.hidden import STOPS_DEG, HiddenArm
from sim2real_calib.control.run import Phase
from sim2real_calib.excitation.simulate import SimulatedRun

LOW_DEG, HIGH_DEG = STOPS_DEG["wrist_roll"]


def arm_with_roll(rest_deg, reading_deg, **values):
    roll = {
        "range_rad": math.tau,
        "rest_rad": math.radians(rest_deg),
        "offset_rad": math.remainder(math.radians(rest_deg - reading_deg), math.tau),
    }
    return VirtualArm(HiddenArm.from_seed(0).changed(joints={"wrist_roll": roll}, **values))


@pytest.mark.parametrize(
    ("plan", "rest_deg", "reading_deg", "values"),
    [
        ("full", HIGH_DEG - 19, 60, {}),
        ("short", LOW_DEG, 0, {"supply_v": 12, "p_gain": 32}),
        ("short", HIGH_DEG - 5, 0, {"supply_v": 5, "p_gain": 8, "acceleration": 50}),
        ("short", LOW_DEG + 10, 170, {}),
    ],
    ids=["19° off", "stiff, on the stop", "weak and slow", "on the way from the seam to home"],
)
def test_the_run_completes_and_only_leans_on_the_stop(plan, rest_deg, reading_deg, values):
    arm = arm_with_roll(rest_deg, reading_deg, **values)
    run = SimulatedRun(arm, plan)
    pushes_nm, touching = [0], set()
    for _ in run:
        if not LOW_DEG + 0.1 < math.degrees(arm.model_rad[ROLL]) < HIGH_DEG - 0.1:
            pushes_nm.append(abs(arm.data.qfrc_applied[6 + ROLL]))
            touching.add(run.player.activity.split(" ", 1)[1])
    assert (run.bridge.run.phase, run.bridge.run.causes) == (Phase.PARKED, [])
    assert 0.3 < max(pushes_nm) < 1.1  # The D term answers the first touch with a brief kick.
    assert np.sum(np.greater(pushes_nm, 0.7)) < 5
    assert touching <= {piece.name for piece in run.plan.pieces if piece.role == "transit"}


def test_a_roll_that_is_free_makes_all_of_its_planned_motion():
    run = SimulatedRun(arm_with_roll(0, 30), "short")
    pieces = {piece.name: piece for piece in run.plan.pieces if piece.role != "transit"}
    goals_ticks = [
        run.bus.arm.get(ROLL, "Goal_Position")
        for _ in run
        if run.player.activity.split(" ", 1)[1] in pieces
    ]
    planned_rad = np.concatenate([piece.angles_rad[:, ROLL] for piece in pieces.values()])
    assert np.ptp(goals_ticks) * RAD_PER_TICK == pytest.approx(np.ptp(planned_rad), abs=0.01)


def test_a_seized_roll_does_not_pass_for_a_stop():
    run = SimulatedRun(arm_with_roll(0, 30), "short")
    run.bus.arm.jam(ROLL)
    assert list(run)[-1] is Phase.HOLDING
    assert run.bridge.run.causes[0].startswith("wrist_roll stalled")


def test_a_snag_on_one_side_leaves_the_torque_light_at_the_stop_on_the_other():
    arm = arm_with_roll(LOW_DEG + 19, 60)
    run, friction_nm, pushes_nm = SimulatedRun(arm, "full"), arm.drives["friction_nm"], [0]
    usual_nm, search_cycles = friction_nm[ROLL], 0
    for _ in run:
        search_cycles += "feel" in run.player.activity
        friction_nm[ROLL] = 0.7 if 100 < search_cycles < 160 else usual_nm
        if math.degrees(arm.model_rad[ROLL]) < LOW_DEG + 0.1:
            pushes_nm.append(abs(arm.data.qfrc_applied[6 + ROLL]))
    assert max(pushes_nm) > 0.3
    assert np.sum(np.greater(pushes_nm, 0.7)) < 5
    assert run.bridge.run.phase is Phase.PARKED
    assert run.bridge.run.causes[0].startswith("wrist_roll stalled on both sides")


@pytest.mark.parametrize(
    ("rest_deg", "reading_deg", "found", "advised"),
    [(0, 30, False, False), (HIGH_DEG - 19, 60, True, False), (LOW_DEG + 10, 170, True, True)],
)
def test_a_stop_that_was_found_is_reported_with_what_it_cost(rest_deg, reading_deg, found, advised):
    run = SimulatedRun(arm_with_roll(rest_deg, reading_deg), "full")
    assert list(run)[-1] is Phase.PARKED
    for text in run.bridge.run.ending, " ".join(run.recording().notes):
        assert ("wrist_roll met its stop" in text) == found
        assert ("record again" in text) == advised
