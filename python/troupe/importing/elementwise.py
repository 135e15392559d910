"""Converts arithmetic, logic and reductions.

A converter takes the writer, a nameless value of the result's type, and the ATen op's arguments.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch

from troupe.importing.graph import CannotConvertError
from troupe.importing.writer import DTYPES, Operand, Value, Writer

Converters = Mapping[str, Callable[..., Any]]
Axes = int | Sequence[int] | None


def _function(kind: str, writer: Writer, result: Value, x: Value) -> Value:
    return writer.map(kind, writer.cast(x, result.dtype))


def _arithmetic(
    kind: str, writer: Writer, result: Value, a: Operand, b: Operand, alpha: float = 1
) -> Value:
    if result.dtype == "BOOL":
        kind = "logical_and" if kind == "mul" else "logical_or"
    if alpha != 1:
        b = writer.binary("mul", b, alpha, result.dtype)
    return writer.binary(kind, a, b, result.dtype)


def _subtract_from(
    writer: Writer, result: Value, a: Operand, b: Operand, alpha: float = 1
) -> Value:
    return _arithmetic("sub", writer, result, b, a, alpha)


def _divide(
    writer: Writer, result: Value, a: Operand, b: Operand, rounding_mode: str | None = None
) -> Value:
    if rounding_mode:
        raise CannotConvertError("it rounds")
    return writer.binary("div", a, b)


def _power(writer: Writer, result: Value, a: Operand, b: Operand) -> Value:
    if b == 2:
        return writer.binary("mul", a, a, result.dtype)
    return writer.cast(writer.binary("pow", a, b), result.dtype)


def _compare(kind: str, writer: Writer, result: Value, a: Operand, b: Operand) -> Value:
    def stand_in(x: Operand) -> Any:
        return (
            torch.empty(1 if x.shape else (), dtype=DTYPES[x.dtype]) if isinstance(x, Value) else x
        )

    common = torch.result_type(stand_in(a), stand_in(b))
    dtype = "F32" if common.is_floating_point else "I64"
    return writer.binary(kind, a, b, dtype, of="BOOL")


def _logic(kind: str, writer: Writer, result: Value, *operands: Operand) -> Value:
    if result.dtype != "BOOL":
        raise CannotConvertError("it works on the bits of integers")
    return writer.op(kind, [writer.cast(x, "BOOL") for x in operands], result.shape)


def _extreme(beyond: str, writer: Writer, result: Value, a: Value, b: Operand) -> Value:
    return writer.where(writer.binary(beyond, a, b, result.dtype, "BOOL"), b, a, result.dtype)


def _clamp(
    writer: Writer, result: Value, x: Value, min: Operand | None = None, max: Operand | None = None
) -> Value:
    for beyond, bound in (("less", min), ("greater", max)):
        if bound is not None:
            x = _extreme(beyond, writer, result, x, bound)
    return x


def _leaky_relu(writer: Writer, result: Value, x: Value, slope: float = 0.01) -> Value:
    positive = writer.binary("greater", x, 0, of="BOOL")
    return writer.where(positive, x, writer.binary("mul", x, slope))


def _absolute(writer: Writer, result: Value, x: Value) -> Value:
    above, below = (writer.binary(kind, x, 0, x.dtype, "BOOL") for kind in ("greater", "less"))
    return writer.binary("mul", x, writer.binary("sub", above, below, x.dtype), x.dtype)


def _floor(writer: Writer, result: Value, x: Value) -> Value:
    return writer.map("floor", x) if x.dtype == "F32" else x


def _softplus(
    writer: Writer, result: Value, x: Value, beta: float = 1, threshold: float = 20
) -> Value:
    # From 20 on, softplus(x) rounds to x anyway.
    if beta == 1 and threshold >= 20:
        return writer.map("softplus", x)
    scaled = writer.binary("mul", x, beta)
    curve = writer.binary("div", writer.map("softplus", scaled), beta)
    return writer.where(writer.binary("greater", scaled, threshold, of="BOOL"), x, curve)


def _hard_sigmoid(writer: Writer, result: Value, x: Value) -> Value:
    return writer.binary("div", _clamp(writer, result, writer.binary("add", x, 3), 0, 6), 6)


def _axes(x: Value, axes: Axes) -> Sequence[int]:
    return [axes] if isinstance(axes, int) else axes or range(len(x.shape))


def _reduce(
    kind: str, writer: Writer, result: Value, x: Value, dim: Axes = None, *_: Any, **__: Any
) -> Value:
    # Any of some booleans is the largest of them as numbers.
    x = writer.cast(writer.cast(x, result.dtype), "I32" if result.dtype == "BOOL" else result.dtype)
    return writer.cast(
        writer.reshape(writer.reduce(kind, x, _axes(x, dim)), result.shape), result.dtype
    )


def _all(writer: Writer, result: Value, x: Value, dim: Axes = None, keepdim: bool = False) -> Value:
    false = _logic("logical_not", writer, Value("", x.shape, "BOOL"), x)
    return writer.map("logical_not", _reduce("max", writer, result, false, dim))


def _max(writer: Writer, result: Value | list[Value], x: Value, *rest: Any) -> Any:
    if isinstance(result, list):
        return _reduce("max", writer, result[0], x, rest[0]), _argmax(writer, result[1], x, rest[0])
    return _extreme("less", writer, result, x, *rest) if rest else _reduce("max", writer, result, x)


def _argmax(writer: Writer, result: Value, x: Value, dim: int | None = None, *_: Any) -> Value:
    x = x if dim is not None else writer.reshape(x, [math.prod(x.shape)])
    kept = x.with_size(dim or 0, 1)
    return writer.reshape(
        writer.op("argmax", [x], kept, "I64", axis=dim or 0, keep_dims=True), result.shape
    )


def _variance(
    writer: Writer, result: Value, x: Value, *rest: Any, correction: float | None = None, **_: Any
) -> Value:
    flags = [each for each in rest if isinstance(each, bool)]
    axes = _axes(x, None if not rest or isinstance(rest[0], bool) else rest[0])
    if correction is None:
        correction = flags[0] if flags else 1
    count = math.prod(x.shape[axis] for axis in axes)
    centred = writer.binary("sub", x, writer.reduce("mean", x, axes))
    total = writer.reduce("sum", writer.binary("mul", centred, centred), axes)
    divisor = writer.binary("sub", count, correction)
    return writer.reshape(writer.binary("div", total, divisor), result.shape)


def _vector_norm(
    writer: Writer, result: Value, x: Value, order: float = 2, dim: Axes = None, *_: Any, **__: Any
) -> Value:
    if order != 2:
        raise CannotConvertError("only the norm of order 2 is supported")
    return writer.map("sqrt", _reduce("sum", writer, result, writer.binary("mul", x, x), dim))


def _copy(writer: Writer, result: Value, x: Value, *_: Any, **__: Any) -> Value:
    return writer.cast(x, result.dtype)


SAME_NAME = "neg relu silu tanh sigmoid exp log sqrt rsqrt sin cos erf log1p"
COMPARISONS = {
    "lt": "less",
    "le": "less_equal",
    "gt": "greater",
    "ge": "greater_equal",
    "eq": "equal",
    "ne": "not_equal",
}
CONVERTERS: Converters = {
    **{name: partial(_function, name) for name in SAME_NAME.split()},
    **{name: partial(_arithmetic, name) for name in ("add", "sub", "mul")},
    **{name: partial(_compare, kind) for name, kind in COMPARISONS.items()},
    **{
        spelling: partial(_logic, f"logical_{name}")
        for name in ("and", "or", "not")
        for spelling in (f"logical_{name}", f"bitwise_{name}", f"__{name}__")
    },
    **dict.fromkeys(("clone", "contiguous", "alias", "_to_copy", "to", "type_as"), _copy),
    "copy": lambda writer, result, _, x, *__: writer.expand(
        writer.cast(x, result.dtype), result.shape
    ),
    "detach": partial(_function, "stop_gradient"),
    "rsub": _subtract_from,
    "div": _divide,
    "reciprocal": lambda writer, result, x: writer.binary("div", 1, x),
    "pow": _power,
    "square": partial(_power, b=2),
    "abs": _absolute,
    "floor": _floor,
    "softplus": _softplus,
    "special_erf": partial(_function, "erf"),
    "special_log1p": partial(_function, "log1p"),
    "maximum": partial(_extreme, "less"),
    "minimum": partial(_extreme, "greater"),
    "clamp": _clamp,
    "clamp_min": _clamp,
    "clamp_max": lambda writer, result, x, bound: _clamp(writer, result, x, None, bound),
    "hardtanh": lambda writer, result, x, low=-1, high=1: _clamp(writer, result, x, low, high),
    "relu6": partial(_clamp, min=0, max=6),
    "leaky_relu": _leaky_relu,
    "hardsigmoid": _hard_sigmoid,
    "hardswish": lambda writer, result, x: writer.binary(
        "mul", x, _hard_sigmoid(writer, result, x)
    ),
    "gelu": lambda writer, _, x, approximate="": writer.map("gelu", x, tanh=approximate == "tanh"),
    "where": lambda writer, result, *operands: writer.where(*operands, result.dtype),
    "masked_fill": lambda writer, result, x, mask, value: writer.where(mask, value, x, x.dtype),
    "sum": partial(_reduce, "sum"),
    "mean": partial(_reduce, "mean"),
    "amax": partial(_reduce, "max"),
    "any": partial(_reduce, "max"),
    "all": _all,
    "max": _max,
    "argmax": _argmax,
    "var": _variance,
    "std": lambda writer, *given, **named: writer.map("sqrt", _variance(writer, *given, **named)),
    "linalg_vector_norm": _vector_norm,
    "cumsum": lambda writer, result, x, dim, **_: writer.map(
        "cumsum", writer.cast(x, result.dtype), axis=dim
    ),
}
