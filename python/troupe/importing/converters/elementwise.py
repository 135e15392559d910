"""Converts arithmetic and logic."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from troupe.importing.graph import CannotConvertError, Type, Value
from troupe.importing.recover import recover
from troupe.importing.sizes import is_symbolic
from troupe.importing.writer import Operand, Writer

Converters = Mapping[str, Callable[..., Any]]


def _function(kind: str, writer: Writer, result: Type, x: Value) -> Value:
    return writer.map(kind, writer.cast(x, result.dtype))


def _arithmetic(
    kind: str, writer: Writer, result: Type, a: Operand, b: Operand, alpha: Operand = 1
) -> Value:
    if result.dtype == "BOOL":
        kind = "logical_and" if kind == "mul" else "logical_or"
    if alpha != 1:
        b = writer.binary("mul", b, alpha, result.dtype)
    return recover(writer, writer.binary(kind, a, b, result.dtype))


def _subtract_from(
    writer: Writer, result: Type, a: Operand, b: Operand, alpha: Operand = 1
) -> Value:
    return _arithmetic("sub", writer, result, b, a, alpha)


def _divide(
    writer: Writer, result: Type, a: Operand, b: Operand, rounding_mode: str | None = None
) -> Any:
    if not rounding_mode:
        return recover(writer, writer.binary("div", a, b))
    if result.dtype == "F32":
        return NotImplemented
    dtype = result.dtype
    quotient = writer.binary("floor_divide", a, b, dtype)
    if rounding_mode == "floor":
        return quotient
    inexact = writer.compare("not_equal", writer.binary("mul", quotient, b, dtype), a)
    too_low = writer.binary("logical_and", inexact, writer.compare("less", quotient, 0), "BOOL")
    return writer.binary("add", quotient, too_low, dtype)


def _power(writer: Writer, result: Type, a: Operand, b: Operand) -> Value:
    if b == 2 or (result.dtype != "F32" and isinstance(b, int) and b < 64):
        power = writer.expand(writer.constant(1, result.dtype), result.shape)
        for _ in range(int(b)):
            power = writer.binary("mul", a, power, result.dtype)
        return power
    if result.dtype != "F32":
        raise CannotConvertError("it raises integers to a tensor's power")
    return writer.binary("pow", a, b)


def _is_real(x: Operand) -> bool:
    if isinstance(x, Value):
        return x.dtype == "F32"
    return not x.is_integer if is_symbolic(x) else isinstance(x, float)


def _compare(kind: str, writer: Writer, result: Type, a: Value, b: Operand) -> Value:
    # LayerDrop draws its number even at a rate of 0.
    if a.kind == "uniform" and kind == "less" and isinstance(b, int | float) and b <= 0:
        return writer.expand(writer.constant(0, "BOOL"), result.shape)
    return writer.compare(kind, a, b, "F32" if _is_real(a) or _is_real(b) else "I64")


def _logic(kind: str, writer: Writer, result: Type, *operands: Operand) -> Value:
    if result.dtype != "BOOL":
        raise CannotConvertError("it works on the bits of integers")
    if kind == "logical_not":
        return writer.negated(operands[0])
    return writer.binary(kind, operands[0], operands[1], "BOOL", "BOOL")


def _copy(writer: Writer, result: Type, x: Value, *_: Any, **__: Any) -> Value:
    return writer.expand(writer.cast(x, result.dtype), result.shape)


def _filled(value: Operand, writer: Writer, result: Type, *_: Any, **__: Any) -> Value:
    return _copy(writer, result, value)


def _filled_from(position: int, writer: Writer, result: Type, *given: Any, **_: Any) -> Value:
    return _copy(writer, result, given[position])


def _arange(writer: Writer, result: Type, *bounds: Operand, **_: Any) -> Value:
    start = bounds[0] if len(bounds) > 1 else 0
    step = bounds[2] if len(bounds) > 2 else 1
    dtype = "F32" if _is_real(start) or _is_real(step) else "I64"
    steps = writer.binary("mul", writer.arange(result.shape[0], dtype), step, dtype)
    return writer.cast(writer.binary("add", steps, start, dtype), result.dtype)


SAME_NAME = "neg relu silu tanh sigmoid exp log sqrt rsqrt sin cos erf log1p"
COMPARISONS = {
    "lt": "less",
    "le": "less_equal",
    "gt": "greater",
    "ge": "greater_equal",
    "eq": "equal",
    "ne": "not_equal",
}
ZEROS = "zeros zeros_like new_zeros zero empty empty_like new_empty empty_strided new_empty_strided"
CONVERTERS: Converters = {
    **{name: partial(_function, name) for name in SAME_NAME.split()},
    **{name: partial(_arithmetic, name) for name in ("add", "sub", "mul")},
    **{name: partial(_compare, kind) for name, kind in COMPARISONS.items()},
    **{
        f"{family}_{name}": partial(_logic, kind)
        for family in ("logical", "bitwise")
        for name, kind in [
            ("and", "logical_and"),
            ("or", "logical_or"),
            ("not", "logical_not"),
            ("xor", "not_equal"),
        ]
    },
    **dict.fromkeys(("clone", "_to_copy", "lift_fresh_copy", "convert_element_type"), _copy),
    **dict.fromkeys([*ZEROS.split(), "empty_permuted"], partial(_filled, 0)),
    **dict.fromkeys(("ones", "ones_like", "new_ones"), partial(_filled, 1)),
    **dict.fromkeys(("copy", "fill", "full", "full_like"), partial(_filled_from, 1)),
    "new_full": partial(_filled_from, 2),
    "scalar_tensor": partial(_filled_from, 0),
    "arange": _arange,
    "rand": lambda writer, result, *_, **__: writer.distinct_op(
        "uniform", [], result.shape, "F32", shape=result.shape
    ),
    "rsub": _subtract_from,
    "div": _divide,
    "floor_divide": partial(_divide, rounding_mode="floor"),
    "reciprocal": lambda writer, _, x: writer.binary("div", 1, x),
    "pow": _power,
    "floor": lambda writer, _, x: writer.map("floor", x) if x.dtype == "F32" else x,
    # From 20 on, softplus(x) rounds to x anyway.
    "softplus": lambda writer, _, x, beta=1, threshold=20: (
        writer.map("softplus", x) if beta == 1 and threshold >= 20 else NotImplemented
    ),
    "gelu": lambda writer, _, x, approximate="": writer.map("gelu", x, tanh=approximate == "tanh"),
    "where": lambda writer, result, *operands: writer.where(*operands, result.dtype),
    "masked_fill": lambda writer, _, x, mask, value: writer.where(mask, value, x, x.dtype),
}
