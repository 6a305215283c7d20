"""LeRobot's own SerialMotorsBus, talking to the virtual arm over a pseudo-terminal."""

import random
from contextlib import closing
from dataclasses import asdict

import numpy as np
import pytest
from lerobot.motors import SerialMotorsBus

from sim2real_calib.arm.bus import BusError, LeRobotBus
from sim2real_calib.arm.so101 import JOINTS
from sim2real_calib.arm.sts3215 import REGISTERS
from sim2real_calib.arm.virtual.port import threaded_port
from sim2real_calib.arm.virtual.stepped import SteppedBus
from sim2real_calib.arm.virtual.wire import Wire, packet
from sim2real_calib.errors import CalibError, InputError


@pytest.fixture
def port(arm, monkeypatch):
    """Serve the arm with its clock stopped, so that what the bus reads is known."""
    monkeypatch.setattr(arm, "advance_to", lambda _time_s: None)
    monkeypatch.setattr(SerialMotorsBus, "default_timeout", 10_000)  # ms, for a busy machine.
    monkeypatch.setattr("sim2real_calib.arm.bus._QUIET_S", 0)  # No reply comes late here.
    with threaded_port(Wire(arm)) as name:
        yield name


@pytest.fixture
def writes(arm, monkeypatch):
    """The addresses of all bytes that are written to any servo."""
    addresses, write = set(), arm.write

    def spy(servo, address, payload):
        addresses.update(range(address, address + len(payload)))
        write(servo, address, payload)

    monkeypatch.setattr(arm, "write", spy)
    return addresses


def column(arm, name):
    return [arm.get(servo, name) for servo in range(6)]


def test_the_register_map_is_lerobots(port):
    with closing(LeRobotBus(port)) as bus:
        ours = bus.read_registers()["elbow_flex"]
        del ours["Minimum_Startup_Force"]  # LeRobot reads the next register with it.
        theirs = {name: bus._motors.read(name, "elbow_flex", normalize=False) for name in ours}
    assert ours == theirs


def test_the_serial_and_the_stepped_bus_read_the_same(arm, request):
    stepped = SteppedBus(arm)
    stepped.write_goals(np.array([1500, 1500, 2500, 2000, 2500, 3000]))
    stepped.sleep(0.2)
    with closing(LeRobotBus(request.getfixturevalue("port"))) as bus:
        assert bus.read_registers() == stepped.read_registers()
        feedback = bus.read_feedback()
    np.testing.assert_equal(asdict(feedback), asdict(stepped.read_feedback()))
    assert np.sign(feedback.load).tolist() == [-1, 1, -1, -1, 1, 1]
    assert np.sign(feedback.speed_ticks_s).tolist() == [-1, 1, -1, -1, 1, 1]


def test_opening_and_closing_write_nothing(port, writes):
    LeRobotBus(port).close()
    assert not writes


def test_a_whole_run_neither_unlocks_nor_writes_the_eeprom(arm, port, writes):
    goal_ticks = [2001, 902, 3103, 2704, 2005, 1606]
    with closing(LeRobotBus(port)) as bus:
        bus.set_torque(True)
        bus.set_acceleration(40)
        bus.write_goals(np.array(goal_ticks))
        bus.set_torque(False)
    assert column(arm, "Goal_Position") == goal_ticks
    assert column(arm, "Acceleration") == [40] * 6
    assert column(arm, "Torque_Enable") == [0] * 6
    assert REGISTERS["Lock"].address not in writes
    assert arm.eeprom_writes == 0


def test_closing_does_not_drop_the_arm(arm, port):
    with closing(LeRobotBus(port)) as bus:
        bus.set_torque(True)
    assert column(arm, "Torque_Enable") == [1] * 6


def test_a_silent_servo_is_named_and_the_others_still_obey(arm, port, monkeypatch):
    with closing(LeRobotBus(port)) as bus:
        serial, read, write = bus._motors._connected_bus, bus._read_blocks, bus._motors.write

        def timed(call, silent, *arguments, **options):
            serial.set_timeout(0.01 if silent else 10)  # Only an answer is worth waiting for.
            return call(*arguments, **options)

        monkeypatch.setattr(bus, "_read_blocks", lambda *a: timed(read, a[0] == [3], *a))
        monkeypatch.setattr(
            bus._motors, "write", lambda *a, **o: timed(write, a[1] == "elbow_flex", *a, **o)
        )
        arm.silent.add(2)
        with pytest.raises(BusError, match="elbow_flex"):
            bus.read_feedback()
        with pytest.raises(BusError, match="no answer from elbow_flex"):
            bus.set_torque(True)
    assert column(arm, "Torque_Enable") == [1, 1, 0, 1, 1, 1]


def test_an_arm_without_power_is_told_from_a_loose_cable(arm, port, monkeypatch):
    monkeypatch.setattr(SerialMotorsBus, "default_timeout", 10)
    arm.silent.update(range(6))
    with pytest.raises(BusError, match="power supply") as caught:
        LeRobotBus(port)
    assert caught.value.silent_joints == JOINTS


def test_a_late_reply_that_answers_the_next_request_costs_one_reading(port, monkeypatch):
    with closing(LeRobotBus(port)) as bus:
        # The first request fails, and the second gets a reply of the first one's length.
        wrong = [packet(1, 0, bytes(15)), b"".join(packet(i, 0) for i in range(1, 7))]
        exchange = Wire.exchange
        monkeypatch.setattr(Wire, "exchange", lambda *_: wrong.pop() if wrong else exchange(*_))
        with pytest.raises(BusError):
            bus.read_feedback()
        assert bus.read_feedback().position_ticks.all()


@pytest.mark.parametrize(
    "spoil",
    [lambda reply: reply[:-1] + bytes([reply[-1] ^ 1]), lambda reply: packet(3, 0, reply[5:-2])],
    ids=["checksum", "length"],
)
def test_corrupt_replies_are_told_from_silence(port, monkeypatch, spoil):
    reply = Wire._reply

    def spoilt(wire, servo_id, *rest):
        return (spoil if servo_id == 3 else bytes)(reply(wire, servo_id, *rest))

    with closing(LeRobotBus(port)) as bus:
        monkeypatch.setattr(Wire, "_reply", spoilt)
        with pytest.raises(BusError, match="the replies of elbow_flex are corrupt"):
            bus.read_feedback()


def test_spoilt_replies_give_a_reading_or_a_bus_error(port, monkeypatch):
    rng, exchange, failures = random.Random(0), Wire.exchange, 0

    def spoilt(wire, received):
        replies = exchange(wire, received)
        if not replies or rng.random() < 0.5:
            return replies
        start, size = rng.randrange(min(len(replies), rng.choice([5, 200]))), rng.choice([1, 8])
        part = rng.choice([b"", rng.randbytes(size), bytes([rng.randrange(4)]), b"\xff" * size])
        well_framed = packet(rng.randrange(1, 7), rng.randrange(256), rng.randbytes(start))
        return rng.choice([replies[:start] + part + replies[start + size :], well_framed])

    with closing(LeRobotBus(port)) as bus:
        bus._motors._connected_bus.set_timeout(0.001)
        monkeypatch.setattr(Wire, "exchange", spoilt)
        for call in [bus.read_feedback, bus.read_registers, lambda: bus.set_torque(False)] * 15:
            try:
                call()
            except BusError:
                failures += 1
    assert failures


def test_a_rustypot_without_block_reads_is_named(monkeypatch, tmp_path):
    monkeypatch.setattr("rustypot.Bus", object)
    with pytest.raises(CalibError, match=r"rustypot is older than 1\.16"):
        LeRobotBus(str(tmp_path / "ttyACM0"))


def test_a_missing_port_is_bad_input(tmp_path):
    with pytest.raises(InputError, match="cannot open the port"):
        LeRobotBus(str(tmp_path / "ttyACM0"))
