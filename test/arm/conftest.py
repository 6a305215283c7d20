import numpy as np
import pytest

from sim2real_calib.arm.virtual.arm import VirtualArm
from sim2real_calib.arm.virtual.hidden import HiddenArm


@pytest.fixture
def arm():
    """A virtual arm as it is found: limp, in its rest pose."""
    return VirtualArm(HiddenArm.from_seed(0))


@pytest.fixture
def raised_arm():
    """Makes an arm that holds the model's zero pose, clear of everything, without delay."""

    def make(joint="wrist_roll", joint_values=None, **arm_values):
        defaults = {"supply_v": 7.4, "p_gain": 16, "acceleration": 254, "payload_kg": 0}
        joints = {joint: {"delay_s": 0} | (joint_values or {})}
        arm = VirtualArm(HiddenArm.from_seed(0).changed(**defaults | arm_values, joints=joints))
        arm.place(np.zeros(6))
        for servo in range(6):
            arm.put(servo, "Torque_Enable", 1)
        arm.advance_to(1.0)
        return arm

    return make
