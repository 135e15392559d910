"""Converts reductions, scans and sorts."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from troupe.importing.converters.elementwise import Converters
from troupe.importing.graph import Type, Value
from troupe.importing.sizes import Size, product
from troupe.importing.writer import Writer

Axes = int | Sequence[int] | None


def _axes(x: Value, axes: Axes) -> Sequence[int]:
    return [axes] if isinstance(axes, int) else axes or range(len(x.shape))


def _as_number(writer: Writer, x: Value) -> Value:
    return writer.cast(x, "I32") if x.dtype == "BOOL" else x


def _reversed(writer: Writer, x: Value) -> Value:
    """Turns the order round. Negating would leave the lowest integer where it is."""
    x = _as_number(writer, x)
    return writer.map("neg", x) if x.dtype == "F32" else writer.binary("sub", -1, x, x.dtype)


def _reduce(
    kind: str, writer: Writer, result: Type, x: Value, dim: Axes = None, *_: Any, **__: Any
) -> Value:
    # Any of some booleans is the largest of them as numbers.
    reduced = writer.reduce(kind, _as_number(writer, writer.cast(x, result.dtype)), _axes(x, dim))
    return writer.cast(writer.reshape(reduced, result.shape), result.dtype)


def _least(writer: Writer, result: Type, x: Value, dim: Axes = None, *_: Any) -> Value:
    largest = writer.reduce("max", _reversed(writer, x), _axes(x, dim))
    return writer.cast(writer.reshape(_reversed(writer, largest), result.shape), result.dtype)


def _position(
    largest: bool, writer: Writer, result: Type, x: Value, dim: int | None = None, *_: Any
) -> Value:
    x = _as_number(writer, x) if largest else _reversed(writer, x)
    if dim is None or not x.shape:
        x, dim = writer.reshape(x, [product(x.shape)]), 0
    found = writer.op("argmax", [x], x.with_size(dim, 1), "I64", axis=dim, keep_dims=True)
    return writer.reshape(found, result.shape)


def _extreme(largest: bool, writer: Writer, result: Any, x: Value, *rest: Any) -> Any:
    if not rest:
        return _reduce("max", writer, result, x) if largest else _least(writer, result, x)
    if isinstance(result, Type):  # Of two tensors.
        return NotImplemented
    # The whole gradient goes to the position that is reported.
    x, dim = writer.with_axes(x, 1), rest[0]
    at = _position(largest, writer, Type(x.with_size(dim, 1), "I64"), x, dim)
    picked = writer.op("gather", [x, at], at.shape, axis=dim)
    return [writer.reshape(each, result[0].shape) for each in (picked, at)]


def _top(
    writer: Writer,
    results: list[Type],
    x: Value,
    count: Size,
    dim: int = -1,
    largest: bool = True,
    *_: Any,
) -> list[Value]:
    x = writer.swap(writer.with_axes(x, 1), dim, -1)
    shape = x.with_size(-1, count)
    order = writer.op(
        "argsort", [_as_number(writer, x)], shape, "I64", descending=largest, count=count
    )
    both = writer.op("gather", [x, order], shape, axis=-1), order
    return [writer.reshape(writer.swap(each, dim, -1), results[0].shape) for each in both]


def _sort(
    writer: Writer, results: list[Type], x: Value, dim: int = -1, descending: bool = False, **_: Any
) -> list[Value]:
    return _top(writer, results, x, x.shape[dim] if x.shape else 1, dim, descending)


def _cumsum(writer: Writer, result: Type, x: Value, dim: int, **_: Any) -> Value:
    x = writer.cast(x, result.dtype)
    return writer.map("cumsum", x, axis=dim) if x.shape else x


CONVERTERS: Converters = {
    "sum": partial(_reduce, "sum"),
    "mean": partial(_reduce, "mean"),
    "amax": partial(_reduce, "max"),
    "amin": _least,
    "any": lambda writer, result, x, *rest: _reduce(
        "max", writer, result, writer.cast(x, "BOOL"), *rest
    ),
    "all": lambda writer, result, x, *rest: _least(writer, result, writer.cast(x, "BOOL"), *rest),
    "max": partial(_extreme, True),
    "min": partial(_extreme, False),
    "argmax": partial(_position, True),
    "argmin": partial(_position, False),
    "topk": _top,
    "sort": _sort,
    "cumsum": _cumsum,
}
