"""What an export says of itself, in export.json and in words."""

from collections.abc import Iterator
from typing import Any

import mujoco
import numpy as np

from sim2real_calib.arm.so101 import JOINTS
from sim2real_calib.export.targets.position import LIFTED_KG
from sim2real_calib.export.targets.source import Source
from sim2real_calib.fit.windows import duration_s
from sim2real_calib.model.parameters import Values
from sim2real_calib.model.priors import stall_torque_nm

STATEMENT_NAME = "export.json"
FORMAT = 1

_ELSEWHERE = {
    "portable": "MJX or an older MuJoCo",
    "mjlab": "mjlab",
    "isaaclab": "Isaac Lab",
    "urdf": "a simulator that reads the URDF",
}
_ACTUATOR = (
    *("stiffness", "speed_gain", "torque_limit", "damping", "friction", "armature"),
    *("goal_scale", "goal_bias"),
)
_WEAKER = 0.8
_NOTABLE_PAYLOAD_KG = 0.005


def state(source: Source, target: str, values: Values, model: mujoco.MjModel) -> dict[str, Any]:
    """Score the refitted ``model`` beside the drop-in, and describe it."""
    signs, offsets_rad = source.calibration.signs, source.calibration.offsets_rad
    limits_rad = source.limits_rad
    if target == "urdf":  # Its joints hold the signs and offsets, so it counts as the arm does.
        bias_rad = signs * (values["goal_bias"] - offsets_rad * (1 - values["goal_scale"]))
        values, limits_rad = values | {"goal_bias": bias_rad}, source.safe_reported_rad
        signs, offsets_rad = np.ones(len(JOINTS)), np.zeros(len(JOINTS))
    names = (*_ACTUATOR, "goal_lag" if "goal_lag" in values else "delay")
    return {
        "format": FORMAT,
        "target": target,
        "timestep_s": model.opt.timestep,
        "held_out": {
            "duration_s": round(duration_s(source.held_out), 1),
            "error_deg": source.errors_deg(model),
            "drop_in_error_deg": source.errors_deg(source.bench.base.model),
            "measured_in": f"MuJoCo {mujoco.__version__}",
            "measured_in_target": target not in _ELSEWHERE,
        },
        "payload_kg": source.calibration.values["payload"].item(),
        "joints": {
            joint: {
                "sign": int(signs[index]),
                "offset": offsets_rad[index],
                "limits_rad": limits_rad[index].tolist(),
                "stops_measured": bool(source.stops_measured[index]),
                "stall_torque_nm": stall_torque_nm(source.full)[index],
                "actuator": {name: values[name][index] for name in names},
            }
            for index, joint in enumerate(JOINTS)
        },
    }


def in_words(statement: dict[str, Any]) -> Iterator[str]:
    """Yield the error first, and then what a user must know to rely on it."""
    target, held_out = statement["target"], statement["held_out"]
    errors, drop_in = held_out["error_deg"], held_out["drop_in_error_deg"]
    yield (
        f"RMS error on {held_out['duration_s']:.0f} s of motion that this export was not fitted "
        f"to: {errors['arm']:.2f}°, against the drop-in's {drop_in['arm']:.2f}°."
    )
    if band := held_out.get("band"):
        yield (
            f"The ensemble's 90% band holds {band['coverage']:.0%} of that motion, and is "
            f"{band['width_deg']:.2f}° wide on average."
        )
    unseen = f", not in {_ELSEWHERE[target]}" if target in _ELSEWHERE else ""
    step_ms = 1000 * statement["timestep_s"]
    yield f"Fitted for a step of {step_ms:.3g} ms. Measured in {held_out['measured_in']}{unseen}."
    arm = [statement["joints"][joint] for joint in JOINTS[:-1]]
    shares = np.array([each["actuator"]["torque_limit"] / each["stall_torque_nm"] for each in arm])
    if shares.min() < _WEAKER:
        yield (
            "Low torque limits imitate the servos' acceleration limit: the weakest joint has "
            f"{shares.min():.0%} of its real strength. Enough is kept to lift "
            f"{1000 * LIFTED_KG:.0f} g, and all of the grip. For heavier work, use the drop-in."
        )
    if target == "urdf":
        yield from _frame(statement["joints"])
        yield (
            "A URDF holds no gains, armature or delay. That error needs them set as in "
            f"{STATEMENT_NAME}."
        )
    if target in ("urdf", "isaaclab") and abs(statement["payload_kg"]) > _NOTABLE_PAYLOAD_KG:
        yield f"Add {1000 * statement['payload_kg']:.0f} g at the tool tip: the fit found that."


def _frame(joints: dict[str, Any]) -> Iterator[str]:
    low_deg, high_deg = np.degrees(joints["gripper"]["limits_rad"])
    yield (
        "The joints' origins hold the offsets, so angles and limits are as the arm reported them "
        f"in the logs. Check that your driver has the same zeros: the gripper runs from "
        f"{low_deg:.0f}° to {high_deg:.0f}°."
    )
    if unmeasured := [name for name, joint in joints.items() if not joint["stops_measured"]]:
        yield (
            f"The logs do not give the stops of {', '.join(unmeasured)}, so those limits are "
            "cautious. A fit with --lerobot-calibration or --alignment widens them."
        )
