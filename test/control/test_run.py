"""Whole runs on the stepped virtual arm, judged by its registers and its physics."""

import numpy as np
import pytest

from sim2real_calib.arm.serial_driver import SerialDriver
from sim2real_calib.arm.so101 import JOINTS, TOOL_TIP_SITE
from sim2real_calib.arm.virtual.arm import VirtualArm
from sim2real_calib.arm.virtual.hidden import HiddenArm
from sim2real_calib.control.bridge import Bridge
from sim2real_calib.control.run import Phase
from sim2real_calib.excitation.player import cycles
from sim2real_calib.excitation.simulate import SimulatedRun
from sim2real_calib.logs.rosbag.topics import JointSample
from sim2real_calib.safety.monitor import Stop


@pytest.fixture
def run():
    return SimulatedRun(VirtualArm(HiddenArm.from_seed(0)), "short")


def play(run, faults):
    """Run to the end, and call each fault at its time."""
    for _ in run:
        for time_s in [time_s for time_s in faults if run.bus.now() >= time_s]:
            faults.pop(time_s)(run)
    assert not faults
    assert run.bus.arm.eeprom_writes == 0


def torques(run):
    return {run.bus.arm.get(servo, "Torque_Enable") for servo in range(6)}


def assert_parked(run):
    assert run.bridge.run.phase is Phase.PARKED
    assert torques(run) == {0}
    run.bus.sleep(1.0)
    assert run.bus.arm.model_rad == pytest.approx(run.bus.arm.hidden.rest_model_rad, abs=0.15)


def assert_holding(run):
    assert run.bridge.run.phase is Phase.HOLDING
    assert torques(run) == {1}
    run.bus.sleep(0.5)
    before_rad = run.bus.arm.model_rad
    run.bus.sleep(3.0)
    assert run.bus.arm.model_rad == pytest.approx(before_rad, abs=0.01)


def test_commands_are_ignored_until_the_start_command(run):
    for _ in range(20):
        run.bridge.command(JointSample(0, np.zeros(6)))
        run.bridge.cycle()
        run.bus.sleep(0.01)
    assert run.bridge.run.phase is Phase.WAITING
    assert torques(run) == {0}


def test_an_arm_that_was_moved_after_its_check_is_left_alone(run):
    run.bus.arm.place(run.bus.arm.hidden.rest_model_rad + np.eye(6)[0])
    play(run, {})
    assert run.bridge.run.phase is Phase.CANCELLED
    assert "shoulder_pan was moved" in run.bridge.run.ending
    assert torques(run) == {0}


@pytest.mark.parametrize("time_s", [0.05, 0.8, 2.5, 7.0, 12.0])
def test_an_interrupt_parks_from_anywhere(run, time_s):
    play(run, {time_s: lambda run: run.bridge.run.interrupt(False)})
    assert run.bridge.run.causes == ["The run was interrupted."]
    assert run.bus.now() < time_s + 8
    assert_parked(run)


def test_a_second_interrupt_holds(run):
    interrupt = run.bridge.run.interrupt
    play(run, {7.0: lambda _: interrupt(False), 8.0: lambda _: interrupt(True)})
    assert_holding(run)


def test_an_emergency_stop_holds_and_latches(run):
    play(run, {7.0: lambda run: run.bridge.run.stop(Stop("Emergency."))})
    assert run.bus.now() < 7.5
    run.bridge.run.start()
    run.bridge.command(JointSample(0, np.ones(6)))
    run.bridge.cycle()
    assert_holding(run)


def recover(run):
    bridge = Bridge.for_parking(SerialDriver(run.bus), run.bridge.arm, run.now_ns)
    for _ in cycles(bridge, None, run.now_ns, run.bus.sleep):
        pass
    run.bridge = bridge


@pytest.mark.parametrize("time_s", [1.0, 7.0, 9.0])
def test_a_holding_arm_is_parked_later_without_a_dip(run, time_s):
    play(run, {time_s: lambda run: run.bridge.run.stop(Stop("Emergency."))})
    held, goals = run.bus.arm.drives["goal"].copy(), []
    write = run.bus.write_goals
    run.bus.write_goals = lambda ticks: (goals.append(ticks), write(ticks))
    recover(run)
    assert goals[0].tolist() == held.tolist()
    assert_parked(run)


def test_parking_stops_again_if_the_jam_is_still_there(run):
    play(run, {7.0: lambda run: run.bus.arm.jam(2)})
    recover(run)
    assert "elbow_flex stalled" in run.bridge.run.ending
    assert "sim2real-calib release --port P" in run.bridge.run.ending_with_advice("P")
    assert_holding(run)


def test_park_refuses_a_joint_that_crossed_its_seam(run):
    play(run, {7.0: lambda run: run.bridge.run.stop(Stop("Emergency."))})
    run.bus.arm.shift_encoder(4, 1200)
    run.bus.sleep(0.001)
    recover(run)
    assert run.bridge.run.phase is Phase.CANCELLED
    assert "wrist_roll reads far from the goal" in run.bridge.run.ending


def test_a_roll_that_was_turned_past_its_seam_by_hand_does_not_make_a_full_turn(run):
    run.bus.arm.shift_encoder(4, 4096)  # It reads the same, but the firmware has counted a turn.
    play(run, {})
    run.bus.sleep(1.0)
    assert "wrist_roll has a tracking error" in run.bridge.run.ending
    assert torques(run) == {0}
    assert abs(run.bus.arm.model_rad[4] - run.bus.arm.hidden.rest_model_rad[4]) < 1.5


def test_a_joint_that_carries_a_load_is_not_left_to_sink(run):
    arm, stopped_m = run.bus.arm, None
    tip_m = arm.data.site(TOOL_TIP_SITE).xpos
    for _ in run:
        if run.player.activity.endswith("probe"):
            force_n = arm.data.body("payload").xfrc_applied
            force_n[2] = max(force_n[2] - 0.2, -5)
        if run.bridge.run.causes:
            stopped_m = tip_m[2]
            break
    play(run, {})
    assert_holding(run)
    assert stopped_m - tip_m[2] < 0.06  # Relief alone lets it sink by 8 cm.


def test_a_few_lost_readings_do_not_end_the_run(run):
    play(run, {7.0: lambda r: r.bus.arm.silent.add(2), 7.03: lambda r: r.bus.arm.silent.clear()})
    assert not run.bridge.run.causes
    assert run.recording().notes[0].startswith("Gaps in the readings: 1")


def test_a_blackout_is_not_sat_out(run):
    silent = run.bus.arm.silent  # The servos may have restarted, and the arm fallen.
    play(run, {7.0: lambda _: silent.update(range(6))})
    assert run.bus.now() < 7.05
    assert "no servo answers" in run.bridge.run.ending


def test_a_slow_bus_parks_in_the_usual_time(run):
    for _ in run:
        if run.bus.now() > 7:
            run.bridge.run.interrupt(False)
            run.bus.sleep(0.025)
    assert run.bus.now() < 7 + 8
    assert_parked(run)


def test_servos_that_a_goal_does_not_power_are_turned_on_after_it(run):
    calls = []
    run.bus.write_goals = lambda _: calls.append("goals")
    run.bus.set_torque = calls.append
    for _ in run:
        if len(calls) >= 4:
            break
    assert calls == ["goals", True, "goals", "goals"]


def test_real_friction_is_no_stall_even_without_the_help_of_gravity():
    sticky = {joint: {"friction_nm": 0.4, "load_friction": 0} for joint in JOINTS}
    arm = VirtualArm(HiddenArm.from_seed(0).changed(supply_v=12, p_gain=16, joints=sticky))
    arm.model.opt.gravity = 0
    run = SimulatedRun(arm, "short")
    play(run, {})
    assert not run.bridge.run.causes
