"""The nodes' entry points: `ros2 run sim2real_calib NAME`, or this module and a name."""

import os
import sys
from contextlib import closing
from functools import partial
from importlib import import_module

from sim2real_calib.activity import Activity
from sim2real_calib.control.interrupts import catch_interrupts
from sim2real_calib.nodes import NODES


def main(name: str) -> None:
    """Run a node. It is imported only here, so that a signal during that second is caught too."""
    os.environ.setdefault("ROS_AUTOMATIC_DISCOVERY_RANGE", "LOCALHOST")
    launcher_pid = os.getppid()
    with catch_interrupts() as interrupts:
        with closing(Activity(lambda line: sys.stderr.write(f"{line}\n"))) as activity:
            activity.begin(f"Loading the {name} node")
            from sim2real_calib.nodes.base import run_node

            create = getattr(import_module(f"sim2real_calib.nodes.{name}"), f"{name.title()}Node")
        run_node(create, interrupts, launcher_pid)


bridge, excitation, recorder, calibration = (partial(main, name) for name in NODES)

if __name__ == "__main__":
    main(sys.argv[1])
