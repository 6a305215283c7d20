"""Fold an arm that a stopped run left holding, and turn its torque off."""

import argparse

from sim2real_calib.cli.arm_options import add_port
from sim2real_calib.cli.prompt import add_yes, wait_for_word
from sim2real_calib.errors import CalibError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_port(parser)
    add_yes(parser)


def run(arguments: argparse.Namespace) -> int:
    from contextlib import closing

    from sim2real_calib.arm.bus import LeRobotBus
    from sim2real_calib.cli.driving import drive
    from sim2real_calib.control.bridge import Bridge, steady_clock
    from sim2real_calib.control.interrupts import catch_interrupts
    from sim2real_calib.control.run import Phase
    from sim2real_calib.safety.monitor import Stop
    from sim2real_calib.safety.preflight import recall

    with closing(LeRobotBus(arguments.port)) as bus:
        before, clock = recall(bus.read_registers()), steady_clock()
        wait_for_word(arguments, "The arm will fold slowly; Ctrl+C holds it. Is its way clear?")
        bridge = Bridge.for_parking(bus, before, clock)
        with catch_interrupts() as interrupts:

            def heed_ctrl_c() -> None:
                if interrupts.keyed:
                    bridge.run.stop(Stop("Ctrl+C stopped it from parking."))

            drive(bridge, None, clock, heed_ctrl_c)
    if bridge.run.phase is not Phase.PARKED:
        raise CalibError(bridge.run.ending_with_ways_on(arguments.port))
    print(bridge.run.ending)
    return 0
