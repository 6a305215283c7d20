"""A user's model, the unknowns that they ask to have fitted, and what binds the two."""

import copy
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import mujoco
import numpy as np

from sim2real_calib.arrays import Floats
from sim2real_calib.errors import InputError
from sim2real_calib.estimation.parameters import Parameter, Space, Values
from sim2real_calib.files import read_entries
from sim2real_calib.mjcf_fit.fields import Field, choose, find_fields, flat

DELAYS = ("actuator_delay", "sensor_delay")
_EXAMPLE = "mass: {field: body/pole/mass, min: 0.2, max: 5}"
_KEYS = ("field", "min", "max", "scale", "start", "prior")
_TRUTH = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_OF_IMPACTS = [f"{kind}_{end}" for kind in ("geom", "pair", "jnt") for end in ("solref", "solimp")]
_SIGNED = ("pos", "ref", "range", "gear", "prm", "gravity", "wind")
_LINEAR_INTERPOLATION = 1


@dataclass(frozen=True)
class UnknownConfig:
    """Tuned on the three example rigs."""

    most: int = 200
    spread: float = 1.5  # Of the prior: twenty times the start is two standard deviations away.
    impact_tolerance: float = 0.04  # Impacts last whole steps, so values this near bounce alike.
    inside_share: float = 0.1  # A start on a bound moves this share of the range inside.


UNKNOWNS = UnknownConfig()


@dataclass(frozen=True)
class Unknown:
    """One number to fit, in the model's own units, with angles in radians.

    Attributes:
        field: A path such as ``body/pole/mass`` or ``geom/ball/solref/0``, or several to tie.
        min: The lower bound.
        max: The upper bound.
        scale: The number multiplies the model's values, in place of replacing them.
        start: Where the search begins. By default, at the model's value.
        prior: A value known beforehand, and its standard deviation. The search begins there.
    """

    field: str | Sequence[str]
    min: float
    max: float
    scale: bool = False
    start: float | None = None
    prior: tuple[float, float] | None = None

    def __post_init__(self) -> None:
        if not self.paths:
            raise InputError("it names no field")
        if not -math.inf < self.min < self.max < math.inf:
            raise InputError(f"min must be less than max, but they are {self.min} and {self.max}")
        if self.start is not None and not self.min <= self.start <= self.max:
            raise InputError("start must lie between min and max")
        if self.prior and not (self.min < self.prior[0] < self.max and self.prior[1] > 0):
            raise InputError("a prior needs a value between min and max, and a sigma above 0")

    @property
    def paths(self) -> Sequence[str]:
        return [self.field] if isinstance(self.field, str) else self.field


@dataclass(frozen=True)
class Binding:
    """A parameter, and its fields. Each is set to ``offset + gain × value``."""

    parameter: Parameter
    fields: Sequence[Field]
    gains: Sequence[float]
    offsets: Sequence[float]
    clamp_note: str = ""

    @property
    def is_delay(self) -> bool:
        return self.fields[0].cells[0].array in DELAYS

    @property
    def stock(self) -> float:
        """The value that the model has, or the mean where its fields differ."""
        pairs = zip(self.fields, self.gains, strict=True)
        return float(np.mean([field.value / gain for field, gain in pairs if gain]))


@dataclass(frozen=True)
class Rig:
    """A model as parsed and as compiled, and what is unknown of it."""

    spec: mujoco.MjSpec
    model: mujoco.MjModel
    bindings: Sequence[Binding] = ()

    def bound(self, unknowns: Mapping[str, Unknown]) -> Self:
        if not 0 < len(unknowns) <= UNKNOWNS.most:
            raise InputError(f"a fit takes 1 to {UNKNOWNS.most} parameters, not {len(unknowns)}")
        if reserved := {"file", "allow_pickle"}.intersection(unknowns):
            raise InputError(f"posterior.npz cannot hold a parameter named {reserved.pop()}")
        bindings, owners = [], dict[tuple[str, int], str]()
        for name, unknown in unknowns.items():
            try:
                bindings.append(self._bind(name, unknown))
            except InputError as error:
                raise InputError(f"parameter {name}: {error}") from error
            for field in bindings[-1].fields:
                if (owner := owners.setdefault(field.own_cell, name)) != name:
                    raise InputError(f"parameters {owner} and {name} both set {field.path}")
        return replace(self, bindings=bindings)

    @property
    def space(self) -> Space:
        return Space(binding.parameter for binding in self.bindings)

    @property
    def nonsmooth(self) -> bool:
        """Whether impacts are fitted, which leave many minima of the cost side by side."""
        return any(binding.parameter.tolerance for binding in self.bindings)

    def arrays(self, values: Values) -> dict[str, Floats]:
        """Return each array that the unknowns touch, flat, with a row for each candidate."""
        writes = [
            (place == 0, cell, cell.gain * (offset + gain * values[b.parameter.name].ravel()))
            for b in self.bindings
            for field, gain, offset in zip(b.fields, b.gains, b.offsets, strict=True)
            for place, cell in enumerate(field.cells)
        ]
        arrays: dict[str, Floats] = {}
        # A cell with a parameter of its own does not follow another.
        for _, cell, column in sorted(writes, key=lambda write: write[0]):
            if cell.array not in arrays:
                arrays[cell.array] = np.tile(flat(self.model, cell.array), (len(column), 1))
            arrays[cell.array][:, cell.index] = column
        return arrays

    def at(self, values: Values) -> Self:
        """Return the model with one candidate's values written into its MJCF, and no unknowns."""
        spec, model, arrays = self.spec.copy(), copy.copy(self.model), self.arrays(values)
        for array, (row,) in arrays.items():
            if array in DELAYS:
                elements = spec.actuators if array == DELAYS[0] else spec.sensors
                for index in np.flatnonzero(row != flat(model, array)).tolist():
                    _set_delay(elements[index], row[index], model.opt.timestep)
            elif array.startswith("opt."):
                setattr(model.opt, array.removeprefix("opt."), row if len(row) > 1 else row.item())
            else:
                flat(model, array)[:] = row
        # A damping ratio in the MJCF would follow the new gains and masses. The fit's did not.
        for actuator, bias in zip(spec.actuators, model.actuator_biasprm, strict=True):
            actuator.biasprm = bias
        try:
            spec.copy_back(model)
            compiled = spec.compile()
        except ValueError as error:
            cause = " ".join(str(error).split())
            raise InputError(f"MuJoCo refuses the parameters' values: {cause}") from error
        for field in (field for binding in self.bindings for field in binding.fields):
            array, index = field.own_cell
            kept = math.isclose(flat(compiled, array)[index], arrays[array][0, index], abs_tol=1e-9)
            if not kept and array not in DELAYS:
                raise InputError(
                    f"the compiler overrides {field.path}, so it cannot be fitted. Look for "
                    "inertiafromgeom, settotalmass, boundmass or springdamper in the model."
                )
        return type(self)(spec, compiled)

    def _bind(self, name: str, unknown: Unknown) -> Binding:
        fields = [
            field
            for path in unknown.paths
            for field in find_fields(self.spec, self.model, path, whole=unknown.scale)
        ]
        gains = [field.value if unknown.scale else 1.0 for field in fields]
        if not any(gains):
            raise InputError(f"{unknown.paths[0]} is zero or absent, so no scale can change it")
        low, clamp_note = self._lower_bound(fields, gains, unknown)
        start = 1.0 if unknown.scale else float(np.mean([field.value for field in fields]))
        start = start if unknown.start is None else unknown.start
        start = unknown.prior[0] if unknown.prior else start
        if not low < start < unknown.max:  # No slope leads away from a bound.
            room = UNKNOWNS.inside_share * (unknown.max - low)
            start = float(np.clip(start, low + room, unknown.max - room))
        unit = "1" if unknown.scale else fields[0].unit
        parameter = Parameter(name, unit, start, low, unknown.max, UNKNOWNS.spread)
        if any(field.cells[0].array in _OF_IMPACTS for field in fields):
            parameter = replace(parameter, tolerance=UNKNOWNS.impact_tolerance)
        if unknown.prior:
            spread = np.minimum(parameter.to_spread(start, unknown.prior[1]), UNKNOWNS.spread)
            parameter = replace(parameter, spread=spread)
        return Binding(parameter, fields, gains, [0.0] * len(fields), clamp_note)

    def _lower_bound(
        self, fields: Sequence[Field], gains: Sequence[float], unknown: Unknown
    ) -> tuple[float, str]:
        """Raise the lower bound to where MuJoCo stops clamping, since the cost is flat below."""
        for field in fields:
            attribute = field.path.rstrip("/0123456789")
            if unknown.min < 0 and not attribute.endswith(_SIGNED):
                raise InputError(f"{field.path} cannot be negative, but min is {unknown.min}")
        least_s = 2 * self.model.opt.timestep
        clamped = [
            least_s / gain
            for field, gain in zip(fields, gains, strict=True)
            if field.is_time_constant and gain > 0
        ]
        unclamped = self.model.opt.disableflags & mujoco.mjtDisableBit.mjDSBL_REFSAFE
        direct = unknown.min < 0  # A negative solref is a stiffness, which is not clamped.
        if unclamped or direct or (low := min(clamped, default=-math.inf)) <= unknown.min:
            return unknown.min, ""
        cause = f"MuJoCo raises a time constant under two steps to {least_s:g} s"
        if low >= unknown.max:
            raise InputError(f"{cause}. Raise max, or shorten the model's timestep.")
        return low, f"{cause}, so that became its lower bound. A stiffer one needs a shorter step."


def read_unknowns(path: Path) -> dict[str, Unknown]:
    return dict(read_entries(path, _EXAMPLE, _parse))


def _parse(name: str, entry: Any) -> tuple[str, Unknown]:  # noqa: ANN401
    try:
        if not isinstance(entry, dict):
            raise InputError(f"it must look like '{_EXAMPLE}'")
        for key in entry:
            if str(key)[:1].isdigit():
                raise InputError("a number needs a decimal point, not a comma")
            choose(key, _KEYS, "a key")
        if missing := [key for key in _KEYS[:3] if key not in entry]:
            raise InputError(f"it lacks '{missing[0]}'")
        paths = entry["field"] if isinstance(entry["field"], list) else [entry["field"]]
        prior = entry.get("prior")
        if prior is not None and not (isinstance(prior, dict) and {*prior} == {"value", "sigma"}):
            raise InputError("a prior must look like {value: 1.3, sigma: 0.1}")
        return name, Unknown(
            field=[str(path) for path in paths],
            min=_number(entry["min"]),
            max=_number(entry["max"]),
            scale=_TRUTH[choose(str(entry.get("scale", "no")).lower(), [*_TRUTH], "true or false")],
            start=_number(entry["start"]) if "start" in entry else None,
            prior=(_number(prior["value"]), _number(prior["sigma"])) if prior else None,
        )
    except InputError as error:
        raise InputError(f"{name}: {error}") from error


def _number(text: object) -> float:
    try:
        return float(str(text))
    except ValueError:
        raise InputError(f"'{text}' is not a plain number") from None


def _set_delay(
    element: mujoco.MjsActuator | mujoco.MjsSensor, delay_s: float, step_s: float
) -> None:
    """MuJoCo takes any delay under a step for a whole step, so give it the nearer of 0 and that."""
    element.delay = 0.0 if delay_s < step_s / 2 else max(delay_s, step_s)
    element.nsample = max(element.nsample, math.ceil(element.delay / step_s) + 1)
    element.interp = _LINEAR_INTERPOLATION
