"""Python modules that hold the actuator settings for Isaac Lab and mjlab.

No text of the user's goes into them, only numbers and this package's own words.
"""

import textwrap
from collections.abc import Mapping, Sequence

from sim2real_calib.arm.so101 import JOINTS
from sim2real_calib.model.parameters import Values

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


def isaaclab_module(values: Values, step_s: float, notes: Sequence[str]) -> str:
    # A group has one delay, so each joint is a group.
    groups = "".join(
        f'    "{joint}": DelayedPDActuatorCfg(\n        joint_names_expr=["{joint}"],\n'
        f"{_arguments(values, index, _ISAACLAB_FIELDS, step_s)}    ),\n"
        for index, joint in enumerate(JOINTS)
    )
    return (
        _docstring("For Isaac Lab 3: ArticulationCfg(actuators=ACTUATORS, ...).", notes)
        + "from isaaclab.actuators import DelayedPDActuatorCfg\n"
        + _constants(values, step_s)
        + f"ACTUATORS = {{\n{groups}}}\n"
    )


def mjlab_module(values: Values, step_s: float, notes: Sequence[str]) -> str:
    groups = "".join(
        f'    BuiltinPositionActuatorCfg(\n        target_names_expr=("{joint}",),\n'
        f"{_arguments(values, index, _MJLAB_FIELDS, step_s)}    ),\n"
        for index, joint in enumerate(JOINTS)
    )
    usage = "EntityCfg(spec_fn=get_spec, articulation=EntityArticulationInfoCfg(ACTUATORS))"
    return (
        _docstring(f"For mjlab 1.6: {usage}.", notes)
        + "from pathlib import Path\n\nimport mujoco\n"
        + "from mjlab.actuator import BuiltinPositionActuatorCfg\n"
        + _constants(values, step_s)
        + f"ACTUATORS = (\n{groups})\n"
        + _MJLAB_SPEC
    )


def _docstring(title: str, notes: Sequence[str]) -> str:
    paragraphs = [title, *(textwrap.fill(note, 99) for note in notes)]
    return '"""' + "\n\n".join(paragraphs) + '\n"""\n\n'


def _constants(values: Values, step_s: float) -> str:
    def by_joint(name: str) -> str:
        rows = zip(JOINTS, values[name], strict=True)
        return "{\n" + "".join(f'    "{joint}": {_number(x)},\n' for joint, x in rows) + "}"

    return (
        f"\nTIMESTEP_S = {step_s!r}  # The delays count physics steps of this length.\n\n"
        "# A joint's position target is scale * command + bias.\n"
        f"COMMAND_SCALE = {by_joint('goal_scale')}\nCOMMAND_BIAS_RAD = {by_joint('goal_bias')}\n\n"
    )


def _arguments(values: Values, index: int, fields: Mapping[str, str], step_s: float) -> str:
    own = {name: _number(values[name][index]) for name in fields.values()}
    own["delay"] = round(values["delay"][index] / step_s)
    return "".join(f"        {field}={own[name]},\n" for field, name in fields.items())


def _number(value: float) -> float:
    return round(float(value), 6)
