"""The command ``release``. It is wanted in a hurry, so its module loads nothing but the bus."""

from argparse import Namespace
from contextlib import closing

from sim2real_calib.arm.bus import LeRobotBus
from sim2real_calib.cli.terminal import confirm


def release(arguments: Namespace) -> int:
    # No check comes first: this must work during alarms, and for the servos that still answer.
    with closing(LeRobotBus(arguments.port, check=False)) as bus:
        confirm(arguments, "The arm will go limp and can fall. Are you supporting it?")
        bus.set_torque(False)
    print("The torque is off. Fold the arm into its rest pose.")
    return 0
