"""Runs on the stepped clock in which the commander, the bridge or the whole host stalls."""

import subprocess
import sys
from itertools import pairwise

import numpy as np
import pytest

from sim2real_calib.arm.sts3215 import RAD_PER_TICK
from sim2real_calib.arm.virtual.arm import VirtualArm
from sim2real_calib.arm.virtual.hidden import HiddenArm
from sim2real_calib.control.run import Phase
from sim2real_calib.excitation.plan import STEP_S
from sim2real_calib.excitation.player import Freshness
from sim2real_calib.excitation.simulate import SimulatedRun
from sim2real_calib.logs.recording import arm_motion
from sim2real_calib.logs.rosbag.topics import NS_PER_S, JointSample

PERIOD_S = 0.01


def new_run():
    return SimulatedRun(VirtualArm(HiddenArm.from_seed(0)), "short")


def play_into(run, name, into_s=0.8):
    """Play until this far into the segment of this name."""
    cycles = iter(run)
    while not run.player.activity.endswith(name):
        next(cycles)
    until_s = run.bus.now() + into_s
    while run.bus.now() < until_s:
        next(cycles)


def finish(run):
    for _ in run:
        pass
    return run.recording()


def stall_commander(run, duration_s):
    for _ in range(round(duration_s / PERIOD_S)):
        run.bus.sleep(PERIOD_S)
        run.bridge.cycle()
    run.bus.sleep(PERIOD_S)


def stall_host(run, duration_s):
    run.bus.sleep(duration_s + PERIOD_S)


def goals_rad(recording, name):
    """Return the goals that were sent in the segments of this name."""
    motion = arm_motion(recording)
    parts = [motion.between(s.start_s, s.end_s) for s in recording.segments if s.name == name]
    return np.concatenate([part.commands for part in parts])


@pytest.fixture(scope="module")
def steady():
    return finish(new_run())


@pytest.mark.parametrize("stall", [stall_commander, stall_host])
@pytest.mark.parametrize("duration_s", [0.15, 0.4, 4.0])
def test_a_stall_pauses_the_plan_which_then_goes_on_without_a_jump(steady, stall, duration_s):
    run, name = new_run(), "held out: multisine"
    play_into(run, name)
    stall(run, duration_s)
    recording = finish(run)
    assert not run.bridge.run.causes

    # The goals take the same path, with no leap and nothing left out.
    sent_rad, usual_rad = goals_rad(recording, name), goals_rad(steady, name)
    distances_rad = np.abs(usual_rad[:, None] - sent_rad).max(axis=2)
    assert distances_rad.min(axis=0).max() < 0.02
    motion = arm_motion(recording)
    first, second = (segment for segment in recording.segments if segment.name == name)
    whole_rad = motion.between(first.start_s, second.end_s).commands
    assert np.abs(usual_rad[:, None] - whole_rad).max(axis=2).min(axis=1).max() < 0.02
    assert np.abs(np.diff(whole_rad, axis=0)).max() < 1.5 * np.abs(np.diff(usual_rad, axis=0)).max()

    # The pause is in no segment, so standing still is not scored, and later segments are on time.
    assert second.start_s - first.end_s == pytest.approx(duration_s, abs=0.02)
    last, fold_rad = recording.segments[-1], run.plan.pieces[-1].angles_rad
    expected_rad = fold_rad[round(1 / STEP_S)]
    assert motion.commands_at(np.array([last.start_s + 1]))[0] == pytest.approx(
        expected_rad, abs=0.01
    )


@pytest.mark.parametrize("stall", [stall_commander, stall_host])
def test_a_repeat_that_paused_is_fitted_but_not_compared(stall):
    run = new_run()
    play_into(run, "repeat 2")
    stall(run, 0.5)
    roles = [(s.name, s.role) for s in finish(run).segments if s.name.startswith("repeat")]
    assert roles == [("repeat 1", "repeat"), ("repeat 2", "fit"), ("repeat 2", "fit")]


def test_a_dead_commander_stops_the_goals_and_the_wait_is_not_taken_for_the_plan():
    run = new_run()
    play_into(run, "repeat 2")
    died_s, goals_ticks = run.bus.now(), []
    while run.bridge.run.phase is Phase.MOVING:
        stall_commander(run, PERIOD_S)
        goals_ticks.append(run.bus.arm.drives["goal"].tolist())
    assert len(goals_ticks) * PERIOD_S == pytest.approx(5.18, abs=0.02)
    assert all(goal == goals_ticks[-1] for goal in goals_ticks[round(0.18 / PERIOD_S) :])
    recording = finish(run)
    assert run.bridge.run.phase is Phase.PARKED
    assert "The commander fell silent" in run.bridge.run.ending
    assert recording.segments[-1].end_s < died_s


@pytest.mark.parametrize(("moved_on_rad", "phase"), [(0.6, Phase.MOVING), (1.2, Phase.BRAKING)])
def test_a_commander_that_moved_on_is_joined_slowly_or_not_at_all(moved_on_rad, phase):
    run = new_run()
    play_into(run, "repeat 1", 0.0)
    stall_commander(run, 1.0)
    rolls_rad = [(target_rad := run.bus.arm.calibration.to_rad(run.bus.arm.drives["goal"]))[4]]
    target_rad[4] += moved_on_rad
    for _ in range(25):
        run.bridge.command(JointSample(0, target_rad))
        run.bridge.cycle()
        run.bus.sleep(PERIOD_S)
        rolls_rad.append(run.bus.arm.calibration.to_rad(run.bus.arm.drives["goal"])[4])
    assert run.bridge.run.phase is phase
    assert (rolls_rad[-1] - rolls_rad[0] > 0.2) == (phase is Phase.MOVING)
    assert max(after - before for before, after in pairwise(rolls_rad)) <= PERIOD_S + RAD_PER_TICK


def command_pan(run, target_rad, cycles, stamped=False):
    """Act as a user's own commander. Return pan's goals, and check that the run never waits."""
    goals_rad = []
    for _ in range(cycles):
        run.bridge.command(JointSample(run.now_ns() if stamped else 0, target_rad.copy()))
        run.bridge.cycle()
        assert (run.bridge.run.phase, run.bridge.run.paused) == (Phase.MOVING, False)
        run.bus.sleep(PERIOD_S)
        goals_rad.append(run.bus.arm.calibration.to_rad(run.bus.arm.drives["goal"])[0])
    return goals_rad


@pytest.mark.parametrize("stamped", [False, True])
@pytest.mark.parametrize("cycles_before_command", [0, 1])
def test_a_commander_that_moved_on_while_the_bridge_stalled_is_joined_at_once_and_slowly(
    cycles_before_command, stamped
):
    run = new_run()
    play_into(run, "repeat 1", 0.0)
    stall_commander(run, 0.15)
    target_rad = run.bus.arm.calibration.to_rad(run.bus.arm.drives["goal"])
    before_rad = command_pan(run, target_rad, 50, stamped)
    stall_host(run, 2)
    for _ in range(cycles_before_command):
        run.bridge.cycle()
        run.bus.sleep(PERIOD_S)
    target_rad[0] += 0.9
    goals_rad = [before_rad[-1], *command_pan(run, target_rad, 100, stamped)]
    assert goals_rad[-1] == pytest.approx(target_rad[0], abs=RAD_PER_TICK)
    assert np.diff(goals_rad[:80]).max() <= PERIOD_S + RAD_PER_TICK


@pytest.mark.parametrize("parking", [False, True])
def test_after_a_long_stall_of_the_bridge_the_arm_holds_and_does_not_move_again(parking):
    run = new_run()
    play_into(run, "repeat 2")
    if parking:
        run.bridge.run.interrupt(insisted=False)
        stall_commander(run, 0.8)
        assert run.bridge.run.phase is Phase.PARKING
    stalled_s, goals_ticks = run.bus.now(), run.bus.arm.drives["goal"].tolist()
    stall_host(run, 12)
    assert all(run.bus.arm.drives["goal"].tolist() == goals_ticks for _ in run)
    assert run.bridge.run.phase is Phase.HOLDING
    assert "The bridge did not run for 12 s" in run.bridge.run.ending
    assert run.recording().segments[-1].end_s < stalled_s


def test_a_host_that_stalls_in_every_cycle_parks_and_does_not_crawl_on():
    run = new_run()
    for _ in run:
        run.bus.sleep(0.12)
    assert "This host is too busy" in run.bridge.run.ending
    assert run.bridge.run.phase is Phase.PARKED


def test_a_reading_is_not_stamped_before_a_stall_that_held_it_up():
    run = new_run()
    play_into(run, "repeat 1")
    read, stalls_s = run.bus.read_feedback, [2.0]

    def late_read():
        run.bus.sleep(stalls_s.pop() if stalls_s else 0)
        return read()

    run.bus.read_feedback = late_read
    assert run.bridge.cycle().stamp_ns == run.now_ns()


def test_readings_that_piled_up_are_told_from_new_ones_whatever_the_clocks():
    freshness, offset_ns = Freshness(), -1234 * NS_PER_S
    ages_s = [0.02, 0.001, 2.0, 0.3, 0.1, 0.001]
    fresh = [freshness.is_fresh(0, offset_ns + round(age_s * NS_PER_S)) for age_s in ages_s]
    assert fresh == [True, True, False, False, True, True]


WATCHED_RUN = """
import sys
from sim2real_calib.arm.virtual.arm import VirtualArm
from sim2real_calib.arm.virtual.hidden import HiddenArm
from sim2real_calib.excitation.simulate import SimulatedRun

run = SimulatedRun(VirtualArm(HiddenArm.from_seed(0)), "short")
cycles = iter(run)
while next(cycles) != "moving":
    pass
sys.addaudithook(lambda event, _: event in ("import", "compile", "open") and print(event))
for phase in cycles:
    pass
print(phase)
"""


def test_nothing_is_imported_compiled_or_opened_while_the_arm_moves():
    output = subprocess.check_output([sys.executable, "-c", WATCHED_RUN], text=True)
    assert output.split() == ["parked"]
