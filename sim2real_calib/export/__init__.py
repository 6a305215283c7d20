"""From a calibration folder to what each training simulator accepts."""

TARGETS = {
    "portable": "an MJCF for MJX and MuJoCo 3.3 or later",
    "randomisation": "that, with a distribution of its parameters",
    "mjlab": "actuator settings and their MJCF",
    "isaaclab": "actuator settings",
    "urdf": "yours, with calibrated limits and dynamics",
}
