"""Sixteen floats that numba treats as one number, and that the processor computes at once.

Code written with ``Lanes`` reads like scalar code, and is vectorised by construction, which numba's
own vectoriser does not manage for a loop body as long as the servo law. Inside compiled code, and
only there, this module is an array namespace for ``servo_law``.
"""

# mypy: allow-untyped-defs, allow-untyped-calls, allow-untyped-decorators, allow-subclassing-any
# mypy: disable-error-code="assignment, override"
# ruff: noqa: ANN001, ANN202, ARG001, ARG005

import inspect
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from llvmlite import ir
from numba import extending, njit, types
from numba.core import cgutils
from numba.core.typing.templates import AttributeTemplate
from numpy.typing import NDArray

from sim2real_calib.model import servo_law

WIDTH = 16

type Lanes = Any
type LaneRecord = Any
"""One element of a ``Table``, whose fields read and write as ``Lanes``."""
type Table = NDArray[np.void]

_VECTOR = ir.VectorType(ir.FloatType(), WIDTH)
_FUSED = ("contract",)  # Permits fused multiply-adds, and no reordering.


def table_dtype(names: Sequence[str]) -> np.dtype[np.void]:
    """Return a record with a field of lanes for each name, however often it is given."""
    return np.dtype([(name, np.float32, WIDTH) for name in dict.fromkeys(names)])


class _LanesType(types.Type):
    pass


class _RecordType(types.Type):
    def __init__(self, names: tuple[str, ...]) -> None:
        self.names = names
        super().__init__(f"lane_record{names}")


_LANES = _LanesType("lanes")
for _class, _layout in ((_LanesType, _VECTOR), (_RecordType, _VECTOR.as_pointer())):
    extending.register_model(_class)(
        lambda manager, kind, layout=_layout: extending.models.PrimitiveModel(manager, kind, layout)
    )


@extending.lower_cast(types.Number, _LanesType)
def _broadcast(context, builder, source, target, value):
    index = ir.IntType(32)
    number = context.cast(builder, value, source, types.float32)
    first = builder.insert_element(_VECTOR(None), number, index(0))
    return builder.shuffle_vector(first, first, ir.VectorType(index, WIDTH)(None))


def _define(function: Callable[..., Any], count: int, emit: Callable[..., ir.Value]) -> None:
    """Make ``function`` accept ``Lanes``, with plain numbers as its other operands."""

    def result(*kinds: types.Type) -> types.Type | None:
        known = all(kind == _LANES or isinstance(kind, types.Number) for kind in kinds)
        return _LANES if known and _LANES in kinds else None

    def lower(context, builder, signature, values):
        pairs = zip(values, signature.args, strict=True)
        return emit(builder, *(context.cast(builder, *pair, _LANES) for pair in pairs))

    typer = (lambda a: result(a)) if count == 1 else (lambda a, b: result(a, b))
    extending.type_callable(function)(lambda _: typer)
    mixed = [(_LanesType, _LanesType), (_LanesType, types.Number), (types.Number, _LanesType)]
    for kinds in [(_LanesType,)] if count == 1 else mixed:
        extending.lower_builtin(function, *kinds)(lower)


def _llvm(name: str) -> Callable[..., ir.Value]:
    def emit(builder, value):
        kind, symbol = ir.FunctionType(_VECTOR, [_VECTOR]), f"llvm.{name}.v{WIDTH}f32"
        return builder.call(cgutils.get_or_insert_function(builder.module, kind, symbol), [value])

    return emit


for _name in ("add", "sub", "mul", "truediv"):
    _instruction = getattr(ir.IRBuilder, "f" + _name.removeprefix("true"))
    for _operator in (getattr(operator, _name), getattr(operator, f"i{_name}")):
        _define(_operator, 2, lambda b, x, y, emit=_instruction: emit(b, x, y, flags=_FUSED))
_define(operator.neg, 1, lambda builder, x: builder.fneg(x))
_define(abs, 1, _llvm("fabs"))


def _binary(emit: Callable[..., ir.Value]) -> Callable[[Lanes, Lanes], Lanes]:
    def function(a: Lanes, b: Lanes) -> Lanes:
        raise TypeError("only compiled code can call this")

    _define(function, 2, emit)
    return function


minimum = _binary(lambda builder, x, y: builder.select(builder.fcmp_ordered("<", x, y), x, y))
maximum = _binary(lambda builder, x, y: builder.select(builder.fcmp_ordered(">", x, y), x, y))


@njit(forceinline=True)
def clip(value: Lanes, low: Lanes, high: Lanes) -> Lanes:
    return maximum(minimum(value, high), low)


@extending.intrinsic
def _sqrt(typing, value):
    return _LANES(_LANES), lambda context, builder, _, values: _llvm("sqrt")(builder, *values)


@extending.intrinsic
def _record(typing, table, index):
    def lower(context, builder, signature, values):
        rows = context.make_array(table)(context, builder, values[0]).data
        return builder.bitcast(builder.gep(rows, [values[1]]), _VECTOR.as_pointer())

    if table.ndim == 1 and table.layout == "C":
        return _RecordType(tuple(name for name, _ in table.dtype.members))(table, index), lower
    return None


@extending.intrinsic
def _store_all(typing, row, fields):
    def lower(context, builder, signature, values):
        for index, name in enumerate(fields.fields):
            value = builder.extract_value(values[1], index)
            builder.store(value, _field(builder, row, values[0], name), align=4)
        return context.get_dummy_value()

    return types.none(row, fields), lower


store: Callable[[LaneRecord, tuple[Lanes, ...]], None] = _store_all
"""Writes a named tuple to the record's fields of the same names."""
sqrt: Callable[[Lanes], Lanes] = _sqrt
record: Callable[[Table, int], LaneRecord] = _record


@extending.infer_getattr
class _Fields(AttributeTemplate):
    key = _RecordType

    def generic_resolve(self, kind: _RecordType, name: str) -> types.Type | None:
        return _LANES if name in kind.names else None


def _field(builder, kind, pointer, name):
    return builder.gep(pointer, [ir.IntType(32)(kind.names.index(name))])


@extending.lower_getattr_generic(_RecordType)
def _load(context, builder, kind, pointer, name):
    return builder.load(_field(builder, kind, pointer, name), align=4)


@extending.lower_setattr_generic(_RecordType)
def _store(context, builder, signature, values, name):
    builder.store(values[1], _field(builder, signature.args[0], values[0], name), align=4)


# This lets compiled code call the law's plain functions, and leaves them as they are for Python.
for _, _function in inspect.getmembers(servo_law, inspect.isfunction):
    extending.register_jitable(forceinline=True)(_function)
