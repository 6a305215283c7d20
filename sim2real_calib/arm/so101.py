"""The SO-101 follower.

The stops are the angles at which the makers' meshes touch, or for the roll and the gripper the
limits of the makers' model. A full sweep is the widest in 27 owners' LeRobot calibration files.
"""

from math import radians
from pathlib import Path

from sim2real_calib.arm.robot import Joint, Robot

MJCF_PATH = Path(__file__).with_name("so101.xml")
"""The package's mesh-free model, with the makers' stock servo values."""

TOOL_TIP_SITE = "gripperframe"

SO101 = Robot(
    name="SO-101",
    joints=(
        Joint(
            "shoulder_pan",
            stops_rad=(radians(-115), radians(123.25)),
            full_sweep_rad=radians(240),
            zero_error_rad=0.2,
        ),
        Joint(
            "shoulder_lift",
            gravity_loaded=True,
            stops_rad=(radians(-105.25), radians(101.75)),
            full_sweep_rad=radians(207),
        ),
        Joint(
            "elbow_flex",
            gravity_loaded=True,
            stops_rad=(radians(-101.75), radians(90.75)),
            full_sweep_rad=radians(194),
        ),
        Joint(
            "wrist_flex",
            gravity_loaded=True,
            stops_rad=(radians(-103.25), radians(101.75)),
            full_sweep_rad=radians(203),
        ),
        Joint("wrist_roll", stops_rad=(radians(-157), radians(162.75)), sweep_optional=True),
        Joint(
            "gripper",
            stops_rad=(radians(-10), radians(100)),
            full_sweep_rad=radians(128),
            zero_error_rad=0.1,
            jaws_rad=(-0.1745, 1.7453),
        ),
    ),
    mjcf_path=MJCF_PATH,
    tool_tip_site=TOOL_TIP_SITE,
)

JOINTS = SO101.joint_names
"""LeRobot's joint names, in the order of the servo ids 1 to 6."""

ROLL = JOINTS.index("wrist_roll")

SERVO_IDS = (1, 2, 3, 4, 5, 6)
