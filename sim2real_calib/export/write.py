"""Runs an export, whole or not at all, and states its error in export.json and in words."""

import json
import os
import pkgutil
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import mujoco
import numpy as np
from threadpoolctl import threadpool_limits

from sim2real_calib.errors import CalibError, InputError
from sim2real_calib.estimation.optimiser import Progress
from sim2real_calib.estimation.parameters import Values
from sim2real_calib.export import TARGETS
from sim2real_calib.export.position_actuator import ACTUATOR, Source, position_spec
from sim2real_calib.export.urdf import Urdf
from sim2real_calib.files import PathLike
from sim2real_calib.logs.windows import duration_s
from sim2real_calib.model.priors import stall_torque_nm
from sim2real_calib.results.folder import check_free

STATEMENT_NAME = "export.json"
FORMAT = 1
_STATED_PARAMETERS = (
    *("stiffness", "speed_gain", "torque_limit", "damping", "friction", "armature"),
    *("goal_scale", "goal_bias"),
)

type Statement = dict[str, Any]
"""The content of export.json."""


@dataclass(frozen=True)
class ExportConfig:
    """What an export accepts and mentions. Tuned by judgement."""

    step_range_s: tuple[float, float] = (0.0005, 0.01)
    weak_share: float = 0.8  # A torque limit under this share of the real one gets a note,
    notable_payload_kg: float = 0.005  # and so does a payload over this that the user must add.


EXPORT = ExportConfig()


@dataclass(frozen=True)
class ExportJob:
    """What a target's function is given. It writes into ``folder``, which is a draft."""

    source: Source
    target: str
    step_s: float
    folder: Path
    urdf: Urdf | None = None
    progress: Progress = lambda _: None

    def spec(self, values: Values) -> mujoco.MjSpec:
        return position_spec(self.source, values, self.step_s, TARGETS[self.target].lag)

    def statement(self, values: Values) -> Statement:
        """Score the refitted actuators in MuJoCo beside the drop-in, and describe them."""
        source, target, model = self.source, TARGETS[self.target], self.spec(values).compile()
        signs, offsets_rad = source.calibration.signs, source.calibration.offsets_rad
        limits_rad = source.limits_rad
        if target.from_urdf:  # Its joints hold the signs and offsets.
            bias_rad = signs * (values["goal_bias"] - offsets_rad * (1 - values["goal_scale"]))
            values, limits_rad = values | {"goal_bias": bias_rad}, source.safe_reported_rad
            signs, offsets_rad = np.ones_like(signs), np.zeros_like(offsets_rad)
        names = (*_STATED_PARAMETERS, target.lag)
        return {
            "format": FORMAT,
            "target": self.target,
            "timestep_s": model.opt.timestep,
            "held_out": {
                "duration_s": round(duration_s(source.held_out), 1),
                "error_deg": source.errors_deg(model),
                "drop_in_error_deg": source.errors_deg(source.problem.base.model),
                "measured_in": f"MuJoCo {mujoco.__version__}",
                "measured_in_target": not target.unmeasured_in,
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
                for index, joint in enumerate(source.robot.joint_names)
            },
        }


def export(
    folder: PathLike,
    target: str,
    out: PathLike,
    *,
    timestep_s: float | None = None,
    urdf: PathLike | None = None,
    progress: Progress = lambda _: None,
) -> Statement:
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
    users_urdf = Urdf.load(Path(urdf)) if urdf else None
    writer = pkgutil.resolve_name(f"sim2real_calib.export.targets:{TARGETS[target].writer}")
    with threadpool_limits(1), ThreadPoolExecutor(os.cpu_count()) as pool:
        source = Source.load(folder, pool)
        step_s = timestep_s or float(source.problem.base.model.opt.timestep)
        try:
            out.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(prefix=".writing-", dir=out.parent) as name:
                (draft := Path(name) / "export").mkdir()
                progress("Refitting the actuators")
                job = ExportJob(source, target, step_s, draft, users_urdf, progress)
                statement: Statement = writer(job)
                write_json(draft / STATEMENT_NAME, statement)
                draft.rename(out)
        except OSError as error:
            raise CalibError(f"cannot write to {out}: {error.strerror}") from error
    return statement


def in_words(statement: Statement) -> Iterator[str]:
    """Yield the error first, and then what a user must know to rely on it."""
    target, held_out = TARGETS[statement["target"]], statement["held_out"]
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
    unseen = f", not in {target.unmeasured_in}" if target.unmeasured_in else ""
    step_ms = 1000 * statement["timestep_s"]
    yield f"Fitted for a step of {step_ms:.3g} ms. Measured in {held_out['measured_in']}{unseen}."
    joints = statement["joints"].values()
    weakest = min(each["actuator"]["torque_limit"] / each["stall_torque_nm"] for each in joints)
    if weakest < EXPORT.weak_share:
        lifted_g = 1000 * ACTUATOR.lifted_kg
        yield (
            "Low torque limits imitate the servos' acceleration limit: the weakest joint has "
            f"{weakest:.0%} of its real strength. Enough is kept to lift {lifted_g:.0f} g, and "
            "all of the grip. For heavier work, use the drop-in."
        )
    if target.from_urdf:
        yield from _urdf_notes(statement["joints"])
    if not target.holds_payload and abs(statement["payload_kg"]) > EXPORT.notable_payload_kg:
        yield f"Add {1000 * statement['payload_kg']:.0f} g at the tool tip: the fit found that."


def write_json(path: Path, document: dict[str, Any]) -> None:
    path.write_text(json.dumps(document, indent=1, allow_nan=False), encoding="utf-8")


def _check(target: str, out: Path, timestep_s: float | None, *, has_urdf: bool) -> None:
    if target not in TARGETS:
        raise InputError(f"there is no target {target}. Choose from {', '.join(TARGETS)}.")
    if TARGETS[target].from_urdf != has_urdf:
        raise InputError("--to urdf and --urdf FILE go together: the export starts from your URDF")
    least_s, most_s = EXPORT.step_range_s
    if timestep_s is not None and not least_s <= timestep_s <= most_s:
        raise InputError(
            f"the timestep must be {least_s} to {most_s} seconds, not {timestep_s:g}. "
            "It is the physics step, not the policy's."
        )
    if os.path.lexists(out):
        raise InputError(f"{out} exists, and is never overwritten. Choose another with --out.")
    check_free(out)


def _urdf_notes(joints: dict[str, Any]) -> Iterator[str]:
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
    yield "A URDF holds no gains, armature or delay. That error needs them set as in export.json."
