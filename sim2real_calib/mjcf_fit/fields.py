"""Turns a path such as ``body/pole/mass`` into its numbers in a compiled model."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from operator import attrgetter

import mujoco
import numpy as np

from sim2real_calib.arrays import Floats
from sim2real_calib.errors import InputError

_REFERENCE, _IMPEDANCE = ("s", "1"), ("1", "1", "{x}", "1", "1")
FIELDS: dict[str, dict[str, tuple[str, tuple[str, ...]]]] = {
    "body": {
        "mass": ("body_mass", ("kg",)),
        "inertia": ("body_inertia", ("kg·m²",) * 3),
        "ipos": ("body_ipos", ("m",) * 3),
        "pos": ("body_pos", ("m",) * 3),
    },
    "joint": {
        "damping": ("dof_damping", ("{f}·s/{x}",)),
        "frictionloss": ("dof_frictionloss", ("{f}",)),
        "armature": ("dof_armature", ("{m}",)),
        "stiffness": ("jnt_stiffness", ("{f}/{x}",)),
        "springref": ("qpos_spring", ("{x}",)),
        "ref": ("qpos0", ("{x}",)),
        "range": ("jnt_range", ("{x}",) * 2),
        "solreflimit": ("jnt_solref", _REFERENCE),
        "solimplimit": ("jnt_solimp", _IMPEDANCE),
        "solreffriction": ("dof_solref", _REFERENCE),
        "solimpfriction": ("dof_solimp", _IMPEDANCE),
    },
    "actuator": {
        "delay": ("actuator_delay", ("s",)),
        "kp": ("actuator_gainprm", ("{f}/{x}",)),
        "kv": ("actuator_biasprm", ("{f}·s/{x}",)),
        "timeconst": ("actuator_dynprm", ("s",)),
        "gear": ("actuator_gear", ("1",)),
        "forcerange": ("actuator_forcerange", ("{f}",)),
        "gainprm": ("actuator_gainprm", ("1",) * 10),
        "biasprm": ("actuator_biasprm", ("1",) * 10),
        "dynprm": ("actuator_dynprm", ("1",) * 10),
    },
    "geom": {
        "friction": ("geom_friction", ("1", "m", "m")),
        "solref": ("geom_solref", _REFERENCE),
        "solimp": ("geom_solimp", _IMPEDANCE),
    },
    "pair": {
        "friction": ("pair_friction", ("1", "1", "m", "m", "m")),
        "solref": ("pair_solref", _REFERENCE),
        "solimp": ("pair_solimp", _IMPEDANCE),
    },
    "tendon": {
        "stiffness": ("tendon_stiffness", ("N/m",)),
        "damping": ("tendon_damping", ("N·s/m",)),
        "frictionloss": ("tendon_frictionloss", ("N",)),
    },
    "equality": {"solref": ("eq_solref", _REFERENCE), "solimp": ("eq_solimp", _IMPEDANCE)},
    "site": {"pos": ("site_pos", ("m",) * 3)},
    "sensor": {"delay": ("sensor_delay", ("s",))},
    "option": {
        "gravity": ("opt.gravity", ("m/s²",) * 3),
        "wind": ("opt.wind", ("m/s",) * 3),
        "density": ("opt.density", ("kg/m³",)),
        "viscosity": ("opt.viscosity", ("Pa·s",)),
    },
}
"""By kind and MJCF attribute: the compiled array, and the unit of each entry."""

_COUNTS = {"joint": "njnt", "actuator": "nactuator", "equality": "neq"}
_INDEX = re.compile(r"(?:/(\d{1,4})|\[(\d{1,4})\])$")
_MOST_LISTED = 40


@dataclass(frozen=True)
class Cell:
    """One number of a model, which is ``gain`` times a field's value."""

    array: str
    index: int
    gain: float = 1.0


@dataclass(frozen=True)
class Field:
    """One scalar as the MJCF has it. Its first cell is its own, and the others follow it."""

    path: str
    unit: str
    value: float
    cells: tuple[Cell, ...]

    @property
    def own_cell(self) -> tuple[str, int]:
        return self.cells[0].array, self.cells[0].index

    @property
    def is_time_constant(self) -> bool:
        """Whether it is the first of a ``solref``'s two entries."""
        return self.cells[0].array.endswith("solref") and self.cells[0].index % 2 == 0


def flat(model: mujoco.MjModel, array: str) -> Floats:
    return np.ravel(attrgetter(array)(model))


def names(model: mujoco.MjModel, kind: str) -> list[str]:
    count = getattr(model, _COUNTS.get(kind, f"n{kind}"))
    return [getattr(model, kind)(index).name for index in range(count)]


def choose(word: str, valid: Sequence[str], what: str) -> str:
    """Return ``word``, or refuse it with the valid ones, the nearest first."""
    if word and word in valid:
        return word
    listed = [name for name in dict.fromkeys([*get_close_matches(word, valid), *valid]) if name]
    more = ", …" * (len(listed) > _MOST_LISTED)
    known = f"Valid: {', '.join(listed[:_MOST_LISTED])}{more}" if listed else "None has a name"
    raise InputError(f"'{word}' is not {what}. {known}.")


def find_fields(spec: mujoco.MjSpec, model: mujoco.MjModel, path: str, whole: bool) -> list[Field]:
    """Return what a path names. ``*`` is every name, and ``whole`` lets a vector go unindexed."""
    index = _INDEX.search(path := path.strip())
    kind, _, rest = path[: index.start() if index else None].partition("/")
    name, _, attribute = rest.rpartition("/")
    attributes = FIELDS[choose(kind, [*FIELDS], "a kind of element, as in body/NAME/mass")]
    if kind == "option":
        elements = {0: "option"}
    else:
        known = names(model, kind)
        if name != "*" or not known:
            choose(name or attribute, known, f"the name of a {kind}, as in {kind}/NAME/FIELD")
        elements = {i: f"{kind}/{each or i}" for i, each in enumerate(known) if name in (each, "*")}
    array, units = attributes[choose(attribute, [*attributes], f"a field of a {kind}")]
    entries = [int(index[1] or index[2])] if index else [*range(len(units))]
    if entries[-1] >= len(units) or (len(entries) > 1 and not whole):
        raise InputError(
            f"{attribute} has {len(units)} entries. End the path in one of "
            f"{', '.join(f'{attribute}/{i}' for i in range(len(units)))}."
        )
    fields = []
    for element, title in elements.items():
        if kind == "body" and name == "*" and model.body_weldid[element] == 0:
            continue  # It is part of the world, where neither mass nor place matter.
        for entry in entries:
            cells = tuple(_cells(spec, model, attribute, array, element, entry))
            value = float(flat(model, array)[cells[0].index] / cells[0].gain)
            unit = units[entry].format(**_dimensions(model, kind, element))
            ending = f"/{entry}" * (len(units) > 1)
            fields.append(Field(f"{title}/{attribute}{ending}", unit, value, cells))
    return fields


def _cells(
    spec: mujoco.MjSpec, model: mujoco.MjModel, attribute: str, array: str, element: int, entry: int
) -> Iterator[Cell]:
    width = int(np.prod(np.shape(attrgetter(array)(model))[1:]))
    if array.startswith("dof_"):
        dofs = np.flatnonzero(model.dof_jntid == element).tolist()
        yield from (Cell(array, dof * width + entry) for dof in dofs)
    elif array.startswith("qpos"):
        if model.jnt_type[element] < mujoco.mjtJoint.mjJNT_SLIDE.value:
            raise InputError(f"only a hinge or a slide has a {attribute}")
        yield Cell(array, model.jnt_qposadr[element])
    elif attribute == "forcerange":
        yield from (Cell(array, 2 * element + 1), Cell(array, 2 * element, -1))
    elif attribute in ("kp", "kv"):
        yield from _servo_cells(model, attribute, element)
    else:
        yield Cell(array, element * width + entry)
    if attribute == "mass" and not spec.bodies[element].explicitinertial:
        # As in the MJCF: an inertia that comes from the geoms grows with their mass.
        gains_m2 = model.body_inertia[element] / (model.body_mass[element] or 1)
        yield from (Cell("body_inertia", 3 * element + i, x) for i, x in enumerate(gains_m2))


def _servo_cells(model: mujoco.MjModel, attribute: str, actuator: int) -> Iterator[Cell]:
    positional, row = model.actuator_biasprm[actuator, 1] != 0, actuator * mujoco.mjNGAIN
    affine = model.actuator_biastype[actuator] == mujoco.mjtBias.mjBIAS_AFFINE
    if not affine or (attribute == "kp" and not positional):
        raise InputError(
            f"actuator {model.actuator(actuator).name} has no {attribute}, which belongs to "
            "position and velocity actuators. Use gear, gainprm or biasprm."
        )
    if attribute == "kp":
        yield from (Cell("actuator_gainprm", row), Cell("actuator_biasprm", row + 1, -1))
    else:
        yield Cell("actuator_biasprm", row + 2, -1)
        if not positional:
            yield Cell("actuator_gainprm", row)


def _dimensions(model: mujoco.MjModel, kind: str, element: int) -> dict[str, str]:
    if kind == "actuator" and model.actuator_trntype[element] == mujoco.mjtTrn.mjTRN_JOINT:
        kind, element = "joint", model.actuator_trnid[element, 0]
    turning = (mujoco.mjtJoint.mjJNT_HINGE, mujoco.mjtJoint.mjJNT_BALL)
    if kind == "joint" and mujoco.mjtJoint(model.jnt_type[element]) in turning:
        return {"x": "rad", "f": "N·m", "m": "kg·m²"}
    return {"x": "m", "f": "N", "m": "kg"}
