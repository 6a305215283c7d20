import numpy as np
import pytest

from sim2real_calib.arm.virtual.arm import VirtualArm
from sim2real_calib.arm.virtual.hidden import QUIRKS, HiddenArm
from sim2real_calib.arm.virtual.wire import Wire, packet
from sim2real_calib.errors import InputError

SYNC_READ = packet(0xFE, 0x82, bytes([56, 2, 1, 2, 3, 4, 5, 6]))


def behaviour(*quirks):
    """Return what a host can see of an arm that is enabled, stepped, overloaded and unplugged."""
    arm = VirtualArm(HiddenArm.from_seed(0).changed(quirks=quirks))
    seen = [arm.read(4, 0, 87)]
    arm.put(4, "Torque_Enable", 1)
    arm.put(0, "Goal_Position", 1700)
    arm.jam(5)
    for goal, time_s in (2500, 0.1), (2500, 3.0), (arm.get(5, "Present_Position"), 4.0):
        arm.put(5, "Goal_Position", goal)
        arm.advance_to(time_s)
        seen += [arm.read(servo, 56, 15) for servo in range(6)]
    arm.silent.add(1)
    return [*seen, Wire(arm).exchange(SYNC_READ)]


@pytest.mark.parametrize("quirk", QUIRKS)
def test_each_quirk_shows_on_the_bus(quirk):
    assert behaviour(quirk) != behaviour() == behaviour()


def test_quirks_survive_yaml_and_unknown_ones_are_refused(tmp_path):
    hidden = HiddenArm.from_seed(0).changed(quirks=QUIRKS[:2])
    (path := tmp_path / "arm.yaml").write_text(hidden.to_yaml())
    assert HiddenArm.load(path) == hidden
    with pytest.raises(InputError, match="quirks must be"):
        hidden.changed(quirks=["haunted"])


def test_a_garbled_reply_differs_in_its_checksum_alone(arm):
    wire = Wire(arm)
    arm.garbled = 1
    garbled, sound = wire.exchange(SYNC_READ), wire.exchange(SYNC_READ)
    assert np.flatnonzero(np.not_equal(list(garbled), list(sound))).tolist() == [len(sound) - 1]
