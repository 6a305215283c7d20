"""What every SO-101 has in common."""

import math
from pathlib import Path

JOINTS = ("shoulder_pan", "shoulder_lift", "elbow_flex", "wrist_flex", "wrist_roll", "gripper")
"""LeRobot's joint names, in the order of the servo ids 1 to 6."""

ROLL = JOINTS.index("wrist_roll")

SERVO_IDS = (1, 2, 3, 4, 5, 6)

TICKS_PER_TURN = 4096
RAD_PER_TICK = math.tau / TICKS_PER_TURN

MJCF_PATH = Path(__file__).with_name("so101.xml")
"""The package's mesh-free model, with the makers' stock servo values."""

TOOL_TIP_SITE = "gripperframe"
