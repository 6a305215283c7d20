"""Whole runs on the stepped virtual arm, judged by its registers and its physics."""

import numpy as np
import pytest

from sim2real_calib.arm.so101 import JOINTS
from sim2real_calib.arm.virtual.arm import VirtualArm
from sim2real_calib.arm.virtual.hidden import REST_MODEL_RAD, HiddenArm
from sim2real_calib.excitation.simulate import SimulatedRun
from sim2real_calib.logs.topics import JointSample
from sim2real_calib.safety.monitor import Stop
from sim2real_calib.safety.run import Phase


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
    assert run.bus.arm.model_rad == pytest.approx(REST_MODEL_RAD, abs=0.15)


def assert_holding(run):
    assert run.bridge.run.phase is Phase.HOLDING
    assert torques(run) == {1}
    run.bus.sleep(0.5)
    before_rad = run.bus.arm.model_rad
    run.bus.sleep(3.0)
    assert run.bus.arm.model_rad == pytest.approx(before_rad, abs=0.01)


def test_commands_are_ignored_until_the_user_gives_the_word(run):
    for _ in range(20):
        run.bridge.command(JointSample(0, np.zeros(6)))
        run.bridge.cycle()
        run.bus.sleep(0.01)
    assert run.bridge.run.phase is Phase.WAITING
    assert torques(run) == {0}


def test_an_arm_that_was_moved_after_its_check_is_left_alone(run):
    run.bus.arm.place(np.array(REST_MODEL_RAD) + np.eye(6)[0])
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
    assert run.bus.now() < 7.15
    run.bridge.run.start()
    run.bridge.command(JointSample(0, np.ones(6)))
    run.bridge.cycle()
    assert_holding(run)


@pytest.mark.parametrize("servo", range(6))
def test_a_jam_is_named_and_no_longer_pushed(run, servo):
    play(run, {1.0: lambda run: run.bus.arm.jam(servo)})
    assert run.bridge.run.causes[0].startswith(JOINTS[servo])
    assert_holding(run)
    assert abs(run.bus.read_feedback().load[servo]) < 0.05


def test_a_silent_servo_is_named_and_the_others_hold(run):
    play(run, {7.0: lambda run: run.bus.arm.silent.add(2)})
    assert "elbow_flex" in run.bridge.run.ending
    assert_holding(run)


def test_a_few_lost_readings_do_not_end_the_run(run):
    play(run, {7.0: lambda r: r.bus.arm.silent.add(2), 7.05: lambda r: r.bus.arm.silent.clear()})
    assert not run.bridge.run.causes
    assert run.recording().notes[0].startswith("Gaps in the readings: 1")


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (lambda run: run.bus.arm.drives["temperature_c"].put(1, 67), "shoulder_lift is hot"),
        (lambda run: run.bridge.command(JointSample(0, np.full(6, np.inf))), "not finite"),
        (lambda run: setattr(run.bridge, "command", lambda _: None), "commander fell silent"),
    ],
)
def test_an_arm_that_can_still_move_is_parked(run, fault, cause):
    play(run, {7.0: fault})
    assert cause in run.bridge.run.ending
    assert_parked(run)
