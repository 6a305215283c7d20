"""One function for each target, which refits the actuators and writes that target's files.

No text of the user's goes into a Python module, only numbers and this package's own words.
"""

import textwrap
from collections.abc import Mapping

from sim2real_calib.estimation.parameters import Values
from sim2real_calib.export.mixture import describe_mixture, fit_mixture, load_spreads, score_band
from sim2real_calib.export.position_actuator import fit_delayed, fit_filtered
from sim2real_calib.export.write import ExportJob, Statement, in_words, write_json
from sim2real_calib.model.base import write_mjcf
from sim2real_calib.model.calibration import MJCF_NAME
from sim2real_calib.randomisation import FILE_NAME, Randomisation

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


def write_portable(job: ExportJob) -> Statement:
    values = fit_filtered(job.source, job.step_s).values
    write_mjcf(job.spec(values), job.folder / MJCF_NAME)
    return job.statement(values)


def write_randomisation(job: ExportJob) -> Statement:
    source, spreads = job.source, load_spreads(job.source.folder)
    estimate = fit_filtered(source, job.step_s)
    write_mjcf(spec := job.spec(estimate.values), job.folder / MJCF_NAME)
    job.progress("Fitting the mixture")
    mixture, components = fit_mixture(source, estimate, job.step_s, spreads)
    arms = Randomisation(spec.compile(), mixture, source.problem.base.tip_in_tool_m)
    write_json(
        job.folder / FILE_NAME, describe_mixture(arms, components, estimate.space.parameters)
    )
    job.progress("Scoring the ensemble in MuJoCo")
    statement = job.statement(estimate.values)
    statement["held_out"]["band"] = score_band(source, Randomisation.load(job.folder))
    return statement


def write_mjlab(job: ExportJob) -> Statement:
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


def write_isaaclab(job: ExportJob) -> Statement:
    values = fit_delayed(job.source, job.step_s)
    title = "For Isaac Lab 3: ArticulationCfg(actuators=ACTUATORS, ...)."
    imports = "from isaaclab.actuators import DelayedPDActuatorCfg\n"
    group = '    "{0}": DelayedPDActuatorCfg(\n        joint_names_expr=["{0}"],\n{1}    ),\n'
    body = f"ACTUATORS = {{\n{_groups(job, values, group, _ISAACLAB_FIELDS)}}}\n"
    return _write_module(job, values, title, imports, body)


def write_urdf(job: ExportJob) -> Statement:
    assert job.urdf  # ``export`` has checked that.
    values = fit_delayed(job.source, job.step_s)
    job.urdf.calibrated(job.source, values).write(job.folder / "so101.urdf")
    return job.statement(values)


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
