"""Writes each target's files, whole or not at all, and states the export's error.

No text of the user's goes into a Python module, only numbers and this package's own words.
"""

import json
import os
import tempfile
import textwrap
from collections.abc import Iterator, Mapping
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
from sim2real_calib.export.mixture import fit_mixture, load_spreads, score_band
from sim2real_calib.export.position_actuator import (
    ACTUATOR,
    Source,
    fit_delayed,
    fit_filtered,
    position_spec,
)
from sim2real_calib.export.urdf import Urdf
from sim2real_calib.files import PathLike
from sim2real_calib.logs.windows import duration_s
from sim2real_calib.model.base import write_mjcf
from sim2real_calib.model.calibration import MJCF_NAME
from sim2real_calib.model.priors import stall_torque_nm
from sim2real_calib.randomisation import FILE_NAME, Randomisation
from sim2real_calib.results.folder import check_free

STATEMENT_NAME = "export.json"
FORMAT = 1
_STATED_PARAMETERS = (
    *("stiffness", "speed_gain", "torque_limit", "damping", "friction", "armature"),
    *("goal_scale", "goal_bias"),
)
# Each trainer's name for each of our parameters.
_SHARED_FIELDS = {"stiffness": "stiffness", "damping": "speed_gain", "armature": "armature"}
_ISAACLAB_FIELDS = _SHARED_FIELDS | {
    "actuator_effort_limit": "torque_limit",
    **dict.fromkeys(("friction", "dynamic_friction"), "friction"),
    "viscous_friction": "damping",
    **dict.fromkeys(("min_delay", "max_delay"), "delay"),
}
_MJLAB_FIELDS = _SHARED_FIELDS | {
    "effort_limit": "torque_limit",
    "frictionloss": "friction",
    "viscous_damping": "damping",
    **dict.fromkeys(("delay_min_lag", "delay_max_lag"), "delay"),
}
_MJLAB_SPEC = '''

def get_spec() -> mujoco.MjSpec:
    """Return the arm without actuators. Its friction sticks, where MuJoCo's default creeps."""
    return mujoco.MjSpec.from_file(str(Path(__file__).with_name("so101.xml")))
'''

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
    with threadpool_limits(1), ThreadPoolExecutor(os.cpu_count()) as pool:
        source = Source.load(folder, pool)
        step_s = timestep_s or float(source.problem.base.model.opt.timestep)
        try:
            out.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(prefix=".writing-", dir=out.parent) as name:
                (draft := Path(name) / "export").mkdir()
                progress("Refitting the actuators")
                job = ExportJob(source, target, step_s, draft, users_urdf, progress)
                statement = _WRITERS[target](job)
                _write_json(draft / STATEMENT_NAME, statement)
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


def _write_portable(job: ExportJob) -> Statement:
    values = fit_filtered(job.source, job.step_s).values
    write_mjcf(job.spec(values), job.folder / MJCF_NAME)
    return job.statement(values)


def _write_randomisation(job: ExportJob) -> Statement:
    source, spreads = job.source, load_spreads(job.source.folder)
    estimate = fit_filtered(source, job.step_s)
    write_mjcf(job.spec(estimate.values), job.folder / MJCF_NAME)
    job.progress("Fitting the mixture")
    _write_json(job.folder / FILE_NAME, fit_mixture(source, estimate, job.step_s, spreads))
    job.progress("Scoring the ensemble in MuJoCo")
    statement = job.statement(estimate.values)
    statement["held_out"]["band"] = score_band(source, Randomisation.load(job.folder))
    return statement


def _write_mjlab(job: ExportJob) -> Statement:
    values = fit_delayed(job.source, job.step_s)
    spec = job.spec(values)
    for actuator in list(spec.actuators):  # mjlab adds the actuators itself.
        spec.delete(actuator)
    for key in spec.keys:
        key.ctrl = []
    write_mjcf(spec, job.folder / MJCF_NAME)
    usage = "EntityCfg(spec_fn=get_spec, articulation=EntityArticulationInfoCfg(ACTUATORS))"
    imports = "from pathlib import Path\n\nimport mujoco\n"
    imports += "from mjlab.actuator import BuiltinPositionActuatorCfg\n"
    group = '    BuiltinPositionActuatorCfg(\n        target_names_expr=("{0}",),\n{1}    ),\n'
    body = f"ACTUATORS = (\n{_groups(job, values, group, _MJLAB_FIELDS)})\n{_MJLAB_SPEC}"
    return _write_module(job, values, f"For mjlab 1.6: {usage}.", imports, body)


def _write_isaaclab(job: ExportJob) -> Statement:
    values = fit_delayed(job.source, job.step_s)
    title = "For Isaac Lab 3: ArticulationCfg(actuators=ACTUATORS, ...)."
    imports = "from isaaclab.actuators import DelayedPDActuatorCfg\n"
    group = '    "{0}": DelayedPDActuatorCfg(\n        joint_names_expr=["{0}"],\n{1}    ),\n'
    body = f"ACTUATORS = {{\n{_groups(job, values, group, _ISAACLAB_FIELDS)}}}\n"
    return _write_module(job, values, title, imports, body)


def _write_urdf(job: ExportJob) -> Statement:
    assert job.urdf  # ``export`` has checked that.
    values = fit_delayed(job.source, job.step_s)
    job.urdf.calibrated(job.source, values).write(job.folder / "so101.urdf")
    return job.statement(values)


_WRITERS = {
    "portable": _write_portable,
    "randomisation": _write_randomisation,
    "mjlab": _write_mjlab,
    "isaaclab": _write_isaaclab,
    "urdf": _write_urdf,
}


def _groups(job: ExportJob, values: Values, template: str, fields: Mapping[str, str]) -> str:
    """Fill in the template with each joint's name and arguments. A group has only one delay."""
    groups = []
    for index, joint in enumerate(job.source.robot.joint_names):
        own = {name: round(float(values[name][index]), 6) for name in fields.values()}
        own["delay"] = round(values["delay"][index] / job.step_s)
        arguments = "".join(f"        {field}={own[name]},\n" for field, name in fields.items())
        groups.append(template.format(joint, arguments))
    return "".join(groups)


def _write_module(job: ExportJob, values: Values, title: str, imports: str, body: str) -> Statement:
    def by_joint(name: str) -> str:
        rows = zip(job.source.robot.joint_names, values[name].tolist(), strict=True)
        return "{\n" + "".join(f'    "{joint}": {round(x, 6)},\n' for joint, x in rows) + "}"

    statement = job.statement(values)
    docstring = "\n\n".join([title, *(textwrap.fill(note, 99) for note in in_words(statement))])
    text = (
        f'"""{docstring}\n"""\n\n{imports}\n'
        f"TIMESTEP_S = {job.step_s!r}  # The delays count physics steps of this length.\n\n"
        "# A joint's position target is scale * command + bias.\n"
        f"COMMAND_SCALE = {by_joint('goal_scale')}\nCOMMAND_BIAS_RAD = {by_joint('goal_bias')}\n\n"
    )
    (job.folder / "so101_actuators.py").write_text(text + body, encoding="utf-8")
    return statement


def _write_json(path: Path, document: dict[str, Any]) -> None:
    path.write_text(json.dumps(document, indent=1, allow_nan=False), encoding="utf-8")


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
