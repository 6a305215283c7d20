"""The SO-101 follower.

The stops are the angles at which the makers' meshes touch, or for the roll and the gripper the
limits of the makers' model. A full sweep is the widest in 27 owners' LeRobot calibration files.
"""

from math import pi, radians
from pathlib import Path

from sim2real_calib.arm.robot import Joint, Robot

MJCF_PATH = Path(__file__).with_name("so101.xml")
"""The package's mesh-free model, with the makers' stock servo values."""

TOOL_TIP_SITE = "gripperframe"

_GRIPPER_STOPS_RAD = (radians(-10), radians(100))
_FINGERTIPS_MEET_RAD = -0.199  # In the makers' meshes, 1.4° beyond their model's limit.
_SQUARE_ROLL_RAD = 0.0487  # At the model's zero, the gripper is rolled this far out of square.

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
            stops_rad=_GRIPPER_STOPS_RAD,
            full_sweep_rad=radians(128),
            zero_error_rad=0.1,
            jaws_rad=(round(_GRIPPER_STOPS_RAD[0], 4), round(_GRIPPER_STOPS_RAD[1], 4)),
        ),
    ),
    mjcf_path=MJCF_PATH,
    tool_tip_site=TOOL_TIP_SITE,
    # There is no rest pose here, because each arm's is read when a run starts.
    poses_rad={
        "home": (0, -0.45, -0.15, 0.1, 0, 0),
        "reaching out": (0, 0.2, -1.15, -0.35, 0, 0),
        "upright": (0, -0.7, -1.15, 0.95, 0, 0),
        "hand raised": (0, -0.95, 0.15, -0.9, 0, 0),
        "drawn in": (0, -0.95, -0.1, 0.9, 0, 0),
        "elbow forwards": (0, -0.6, 0.3, -0.9, 0, 0),
        "reaching up": (0, -0.3, -1.1, -0.8, 0, 0),
        "hand hanging": (0, -0.45, -0.6, 0.9, 0, 0),
        "leaning back": (0, -0.95, -0.15, -0.1, 0, 0),
        "held-out pose": (0, -0.1, -0.7, 0.25, 0, 0),
    },
    alignment_poses_rad=(
        (0, 0, 0, 0, _SQUARE_ROLL_RAD, _FINGERTIPS_MEET_RAD),
        (-pi / 2, 0, -pi / 2, 0, _SQUARE_ROLL_RAD - pi / 2, None),
        (pi / 2, -pi / 2, 0, pi / 2, _SQUARE_ROLL_RAD + pi / 2, _FINGERTIPS_MEET_RAD),
    ),
)

JOINTS = SO101.joint_names
"""LeRobot's joint names, in the order of the servo ids 1 to 6."""

PAN, LIFT, ELBOW, WRIST, ROLL, GRIPPER = range(len(JOINTS))

SERVO_IDS = (1, 2, 3, 4, 5, 6)
