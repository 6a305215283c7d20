"""Refits a calibration for a target, and writes the result whole or not at all."""

import json
import os
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import mujoco
import numpy as np
from threadpoolctl import threadpool_limits

from sim2real_calib.arm.so101 import JOINTS
from sim2real_calib.errors import CalibError, InputError
from sim2real_calib.estimation.optimiser import Progress
from sim2real_calib.estimation.parameters import Values
from sim2real_calib.export import TARGETS
from sim2real_calib.export.mixture import describe_mixture, fit_mixture, load_spreads, score_band
from sim2real_calib.export.position_actuator import (
    LIFTED_KG,
    Source,
    fit_delayed,
    fit_filtered,
    position_spec,
)
from sim2real_calib.export.trainers import Urdf, isaaclab_module, mjlab_module
from sim2real_calib.logs.windows import duration_s
from sim2real_calib.model.base import write_mjcf
from sim2real_calib.model.calibration import MJCF_NAME
from sim2real_calib.model.priors import stall_torque_nm
from sim2real_calib.randomisation import FILE_NAME, Randomisation
from sim2real_calib.results.folder import check_free

# What an export says of itself, in export.json and in words.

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


_STEPS_S = (0.0005, 0.01)


def export(
    folder: str | os.PathLike[str],
    target: str,
    out: str | os.PathLike[str],
    *,
    timestep_s: float | None = None,
    urdf: str | os.PathLike[str] | None = None,
    progress: Progress = lambda _: None,
) -> dict[str, Any]:
    """Write a calibration for one of ``TARGETS``, and return what its export.json says.

    Args:
        folder: The calibration.
        target: What to write.
        out: A folder that does not exist yet.
        timestep_s: The physics step that you will train with. By default, the drop-in's.
        urdf: The file to start from, for the target ``urdf``.
        progress: Is told of each stage as it begins.

    Raises:
        InputError: A file or an argument cannot be used.
    """
    folder, out = Path(folder), Path(out)
    _check(target, out, timestep_s, has_urdf=bool(urdf))
    robot = Urdf.load(Path(urdf)) if urdf else None
    with threadpool_limits(1), ThreadPoolExecutor(os.cpu_count()) as pool:
        source = Source.load(folder, pool)
        spreads = load_spreads(source.folder) if target == "randomisation" else None
        step_s = timestep_s or float(source.bench.base.model.opt.timestep)
        try:
            out.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(prefix=".writing-", dir=out.parent) as name:
                (draft := Path(name) / "export").mkdir()
                progress("Refitting the actuators")
                if target in ("portable", "randomisation"):
                    statement = _write_filtered(source, target, step_s, draft, spreads, progress)
                else:
                    statement = _write_delayed(source, target, step_s, draft, robot)
                _write_json(draft / STATEMENT_NAME, statement)
                draft.rename(out)
        except OSError as error:
            raise CalibError(f"cannot write to {out}: {error.strerror}") from error
    return statement


def _check(target: str, out: Path, timestep_s: float | None, *, has_urdf: bool) -> None:
    if target not in TARGETS:
        raise InputError(f"there is no target {target}. Choose from {', '.join(TARGETS)}.")
    if (target == "urdf") != has_urdf:
        raise InputError("--to urdf and --urdf FILE go together: the export starts from your URDF")
    if timestep_s is not None and not _STEPS_S[0] <= timestep_s <= _STEPS_S[1]:
        raise InputError(
            f"the timestep must be {_STEPS_S[0]} to {_STEPS_S[1]} seconds, not {timestep_s:g}. "
            "It is the physics step, not the policy's."
        )
    if os.path.lexists(out):
        raise InputError(f"{out} exists, and is never overwritten. Choose another with --out.")
    check_free(out)


def _write_filtered(
    source: Source,
    target: str,
    step_s: float,
    draft: Path,
    spreads: Values | None,
    progress: Progress,
) -> dict[str, Any]:
    estimate = fit_filtered(source, step_s)
    spec = position_spec(source, estimate.values, step_s)
    write_mjcf(spec, draft / MJCF_NAME)
    statement = state(source, target, estimate.values, spec.compile())
    if spreads:
        progress("Fitting the mixture")
        mixture, components = fit_mixture(source, estimate, step_s, spreads)
        arms = Randomisation(spec.compile(), mixture, source.bench.base.tip_in_tool_m)
        _write_json(
            draft / FILE_NAME, describe_mixture(arms, components, estimate.space.parameters)
        )
        progress("Scoring the ensemble in MuJoCo")
        statement["held_out"]["band"] = score_band(source, Randomisation.load(draft))
    return statement


def _write_delayed(
    source: Source, target: str, step_s: float, draft: Path, robot: Urdf | None
) -> dict[str, Any]:
    values = fit_delayed(source, step_s)
    spec = position_spec(source, values, step_s)
    statement = state(source, target, values, spec.compile())
    if robot:
        robot.calibrate(source, values)
        robot.write(draft / "so101.urdf")
        return statement
    if target == "mjlab":  # It adds the actuators itself.
        for actuator in list(spec.actuators):
            spec.delete(actuator)
        for key in spec.keys:
            key.ctrl = []
        write_mjcf(spec, draft / MJCF_NAME)
    module = mjlab_module if target == "mjlab" else isaaclab_module
    text = module(values, step_s, [*in_words(statement)])
    (draft / "so101_actuators.py").write_text(text, encoding="utf-8")
    return statement


def _write_json(path: Path, document: dict[str, Any]) -> None:
    path.write_text(json.dumps(document, indent=1, allow_nan=False), encoding="utf-8")
