"""Converts the ops that move elements about."""

import math
from collections.abc import Sequence
from typing import Any

from troupe.importing.elementwise import Converters
from troupe.importing.graph import CannotConvertError
from troupe.importing.writer import Value, Writer, has_batch, number


def _reshape(writer: Writer, result: Value, x: Value, *_: Any) -> Value:
    return writer.reshape(x, result.shape)


def _expand(writer: Writer, result: Value, x: Value, *_: Any, **__: Any) -> Value:
    return writer.expand(x, result.shape)


def _slice(
    writer: Writer,
    result: Value,
    x: Value,
    dim: int = 0,
    start: int | None = None,
    end: int | None = None,
    step: int = 1,
) -> Value:
    dim %= len(x.shape)
    first, stop, _ = slice(start, end).indices(x.shape[dim])
    part = writer.slice(x, dim, first, max(first, stop))
    if step == 1:
        return part
    count = result.shape[dim]
    whole = _pad_axis(writer, part, dim, 0, count * step - part.shape[dim], 0)
    groups = writer.reshape(whole, (*x.shape[:dim], count, step, *x.shape[dim + 1 :]))
    return writer.reshape(writer.slice(groups, dim + 1, 0, 1), result.shape)


def _select(writer: Writer, result: Value, x: Value, dim: int, index: int) -> Value:
    index %= x.shape[dim]
    return writer.reshape(writer.slice(x, dim, index, index + 1), result.shape)


def _narrow(writer: Writer, result: Value, x: Value, dim: int, start: int, length: int) -> Value:
    start %= x.shape[dim]
    return writer.slice(x, dim, start, start + length)


def _split(writer: Writer, results: list[Value], x: Value, _: Any, dim: int = 0) -> list[Value]:
    parts = []
    start = 0
    for result in results:
        parts.append(writer.slice(x, dim, start, start + result.shape[dim]))
        start += result.shape[dim]
    return parts


def _unbind(writer: Writer, results: list[Value], x: Value, dim: int = 0) -> list[Value]:
    return [_select(writer, result, x, dim, index) for index, result in enumerate(results)]


def _cat(writer: Writer, result: Value, parts: Sequence[Value], dim: int = 0) -> Value:
    kept = [writer.cast(part, result.dtype) for part in parts if math.prod(part.shape)]
    return kept[0] if len(kept) == 1 else writer.concat(kept, dim)


def _stack(writer: Writer, result: Value, parts: Sequence[Value], dim: int = 0) -> Value:
    return _cat(writer, result, [writer.reshape(x, result.with_size(dim, 1)) for x in parts], dim)


def _slice_scatter(
    writer: Writer,
    result: Value,
    x: Value,
    part: Value,
    dim: int = 0,
    start: int | None = None,
    end: int | None = None,
    step: int = 1,
) -> Value:
    if step != 1:
        raise CannotConvertError("it writes with a step")
    first, stop, _ = slice(start, end).indices(x.shape[dim])
    if stop - first == x.shape[dim]:
        return part
    around = writer.slice(x, dim, 0, first), writer.slice(x, dim, stop, x.shape[dim])
    return _cat(writer, result, [around[0], part, around[1]], dim)


def _select_scatter(
    writer: Writer, result: Value, x: Value, part: Value, dim: int, at: int
) -> Value:
    at %= x.shape[dim]
    return _slice_scatter(
        writer, result, x, writer.reshape(part, x.with_size(dim, 1)), dim, at, at + 1
    )


def _pad_axis(writer: Writer, x: Value, axis: int, before: int, after: int, value: float) -> Value:
    x = writer.slice(x, axis, max(0, -before), x.shape[axis] + min(0, after))
    before, after = max(0, before), max(0, after)
    if before == after == 0:
        return x
    shape = x.with_size(axis, before + x.shape[axis] + after)
    return writer.op("pad", [x], shape, axis=axis, before=before, after=after, value=number(value))


def _pad(
    writer: Writer,
    result: Value,
    x: Value,
    pads: Sequence[int],
    mode: str = "constant",
    value: float | None = None,
) -> Value:
    if mode != "constant":
        raise CannotConvertError(f"its mode is '{mode}'")
    for index in range(0, len(pads), 2):
        x = _pad_axis(writer, x, -1 - index // 2, pads[index], pads[index + 1], value or 0)
    return x


def _repeat(writer: Writer, result: Value, x: Value, times: Sequence[int]) -> Value:
    sizes = (1,) * (len(times) - len(x.shape)) + x.shape
    pairs = [(count, size) for count, size in zip(times, sizes, strict=True)]
    # Axes of size 1 are left out, since a tensor has at most eight.
    wanted = [(n, index == 0) for pair in pairs for index, n in enumerate(pair) if n != 1]
    spread = writer.reshape(x, [1 if is_count else n for n, is_count in wanted])
    return writer.reshape(writer.expand(spread, tuple(n for n, _ in wanted)), result.shape)


def _repeat_interleave(
    writer: Writer, result: Value, x: Value, times: Any, dim: int | None = None, **_: Any
) -> Value:
    if not isinstance(times, int) or dim is None:
        raise CannotConvertError("it needs one count and an axis")
    after = dim % len(x.shape) + 1
    spread = writer.reshape(x, (*x.shape[:after], 1, *x.shape[after:]))
    return writer.reshape(writer.expand(spread, spread.with_size(after, times)), result.shape)


def _index(writer: Writer, result: Value, x: Value, indices: Sequence[Value | None]) -> Value:
    axis = len(indices) - 1
    ids = indices[axis]
    if any(indices[:axis]) or ids is None or ids.dtype == "BOOL" or has_batch(x.shape[axis]):
        raise CannotConvertError("it needs a single tensor of integers, for an axis of fixed size")
    negative = writer.binary("less", ids, 0, "I64", "BOOL")
    ids = writer.where(negative, writer.binary("add", ids, x.shape[axis], "I64"), ids, "I64")
    count = math.prod(ids.shape)
    if axis == 0 and x.dtype == "F32":
        table = writer.reshape(x, (x.shape[0], math.prod(x.shape[1:])))
        rows = writer.op("embedding", [table, ids], (*ids.shape, table.shape[1]))
        return writer.reshape(rows, result.shape)
    along = writer.reshape(ids, [count if each == axis else 1 for each in range(len(x.shape))])
    spread = writer.expand(along, x.with_size(axis, count))
    return writer.reshape(writer.op("gather", [x, spread], spread.shape, axis=axis), result.shape)


def _difference(
    writer: Writer, result: Value, x: Value, n: int = 1, dim: int = -1, *ends: Value | None
) -> Value:
    x = _cat(writer, result, [part for part in (*ends[:1], x, *ends[1:]) if part], dim)
    for _ in range(n):
        size = x.shape[dim]
        later, earlier = writer.slice(x, dim, 1, size), writer.slice(x, dim, 0, size - 1)
        x = writer.binary("sub", later, earlier, x.dtype)
    return x


RESHAPES = "view _unsafe_view reshape view_as flatten unflatten squeeze unsqueeze"
CONVERTERS: Converters = {
    **dict.fromkeys(RESHAPES.split(), _reshape),
    **dict.fromkeys(("expand", "expand_as"), _expand),
    **dict.fromkeys(("split", "split_with_sizes", "chunk"), _split),
    "broadcast_tensors": lambda writer, results, parts: [
        writer.expand(part, results[0].shape) for part in parts
    ],
    "transpose": lambda writer, _, x, first, second: writer.swap(x, first, second),
    "t": lambda writer, _, x: writer.swap(x, 0, -1),
    "permute": lambda writer, _, x, order: writer.transpose(x, order),
    "slice": _slice,
    "select": _select,
    "narrow": _narrow,
    "unbind": _unbind,
    "cat": _cat,
    "stack": _stack,
    "slice_scatter": _slice_scatter,
    "select_scatter": _select_scatter,
    "pad": _pad,
    "constant_pad_nd": lambda writer, result, x, pads, value=0: _pad(
        writer, result, x, pads, value=value
    ),
    "repeat": _repeat,
    "repeat_interleave": _repeat_interleave,
    "index": _index,
    "index_select": lambda writer, result, x, dim, ids: _index(
        writer, result, x, [None] * (dim % len(x.shape)) + [ids]
    ),
    "gather": lambda writer, result, x, dim, ids, **_: writer.op(
        "gather", [x, ids], result.shape, axis=dim
    ),
    "diff": _difference,
}
