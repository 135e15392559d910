"""Converts the ops that move elements about, and writes through those that are views."""

from collections.abc import Callable, Sequence
from typing import Any

from troupe.importing.converters.elementwise import Converters
from troupe.importing.converters.indexing import index, index_put
from troupe.importing.graph import Type, Value
from troupe.importing.recover import recover
from troupe.importing.sizes import Size, product, size_of
from troupe.importing.writer import Writer


def _reshape(writer: Writer, result: Type, x: Value, *_: Any) -> Value:
    return recover(writer, writer.reshape(x, result.shape))


def _broadcast(writer: Writer, result: Type, x: Value, _: Any, axes: Sequence[int]) -> Value:
    sizes = dict(zip(axes, x.shape, strict=True))
    placed = writer.reshape(x, [sizes.get(axis, 1) for axis in range(len(result.shape))])
    return writer.expand(placed, result.shape)


def _start(writer: Writer, size: Size, start: Size | None) -> Size:
    if start is None or not writer.holds(start < 0):
        return start or 0
    return size_of(start + size) if writer.holds(start + size >= 0) else 0


def _slice(
    writer: Writer,
    result: Type,
    x: Value,
    dim: int = 0,
    start: Size | None = None,
    end: Size | None = None,
    step: Size = 1,
) -> Value:
    dim %= len(x.shape)
    count = result.shape[dim]
    first = _start(writer, x.shape[dim], start) if count != 0 else 0
    if step == 1 or count in (0, 1):
        return writer.slice(x, dim, first, first + count)
    # As the first of each group of `step`. Moving the groups back may spare the last one padding.
    excess = size_of(first + count * step - x.shape[dim])
    back = excess if writer.holds(excess > 0) and writer.holds(excess <= first) else 0
    whole = pad_axis(writer, x, dim, back - first, size_of(excess - back), 0)
    groups = writer.reshape(whole, (*x.shape[:dim], count, step, *x.shape[dim + 1 :]))
    return writer.reshape(writer.slice(groups, dim + 1, back, back + 1), result.shape)


def _select(writer: Writer, result: Type, x: Value, dim: int, position: Size) -> Value:
    first = _start(writer, x.shape[dim], position)
    return writer.reshape(writer.slice(x, dim, first, first + 1), result.shape)


def _cat(writer: Writer, result: Type, parts: Sequence[Value], dim: int = 0) -> Value:
    # An empty vector joins anything.
    kept = [writer.cast(part, result.dtype) for part in parts if part.shape != (0,)] or parts[:1]
    return recover(writer, writer.concat(kept, dim))


def _stack(writer: Writer, result: Type, parts: Sequence[Value], dim: int = 0) -> Value:
    return _cat(writer, result, [writer.reshape(x, result.with_size(dim, 1)) for x in parts], dim)


def _slice_scatter(
    writer: Writer,
    result: Type,
    x: Value,
    part: Value,
    dim: int = 0,
    start: Size | None = None,
    end: Size | None = None,
    step: Size = 1,
) -> Value:
    dim, part = dim % len(x.shape), writer.cast(part, x.dtype)
    count = part.shape[dim]
    first = _start(writer, x.shape[dim], start) if count != 0 else 0
    if step != 1:
        at = writer.binary(
            "add", writer.binary("mul", writer.arange(count), step, "I64"), first, "I64"
        )
        return index_put(writer, result, x, [*[None] * dim, at], part)
    around = writer.slice(x, dim, 0, first), writer.slice(x, dim, first + count, x.shape[dim])
    return writer.concat([around[0], part, around[1]], dim)


def _select_scatter(
    writer: Writer, result: Type, x: Value, part: Value, dim: int, position: Size
) -> Value:
    return _slice_scatter(
        writer, result, x, writer.reshape(part, x.with_size(dim, 1)), dim, position
    )


def pad_axis(writer: Writer, x: Value, axis: int, before: Size, after: Size, value: float) -> Value:
    """A negative amount cuts."""
    axis %= len(x.shape)
    cuts = [-amount if writer.holds(amount < 0) else 0 for amount in (before, after)]
    x = writer.slice(x, axis, cuts[0], x.shape[axis] - cuts[1])
    before, after = size_of(before + cuts[0]), size_of(after + cuts[1])
    if before == after == 0:
        return x
    shape = x.with_size(axis, before + x.shape[axis] + after)
    return writer.op("pad", [x], shape, axis=axis, before=before, after=after, value=float(value))


def _pad(writer: Writer, result: Type, x: Value, pads: Sequence[Size], value: float = 0) -> Value:
    for first in range(0, len(pads), 2):
        x = pad_axis(writer, x, -1 - first // 2, pads[first], pads[first + 1], value)
    return x


def _repeat(writer: Writer, result: Type, x: Value, times: Sequence[Size]) -> Value:
    pairs = zip(times, writer.with_axes(x, len(times)).shape, strict=True)
    # Axes of size 1 are left out, since a tensor has at most eight.
    wanted = [(n, place == 0) for pair in pairs for place, n in enumerate(pair) if n != 1]
    spread = writer.reshape(x, [1 if is_count else n for n, is_count in wanted])
    return writer.reshape(writer.expand(spread, (n for n, _ in wanted)), result.shape)


def _repeat_interleave(
    writer: Writer, result: Type, x: Value, times: Any = None, dim: int | None = None, **_: Any
) -> Any:
    if times is None or isinstance(times, Value):
        return NotImplemented
    after = len(x.shape) if dim is None else dim % len(x.shape) + 1
    spread = writer.reshape(x, (*x.shape[:after], 1, *x.shape[after:]))
    return writer.reshape(writer.expand(spread, spread.with_size(after, times)), result.shape)


def _strided(writer: Writer, sizes: Sequence[Size], strides: Sequence[Size], offset: Size) -> Value:
    at = writer.constant(offset, "I64")
    for axis, stride in enumerate(strides):
        steps = writer.binary("mul", writer.positions(tuple(sizes), axis), stride, "I64")
        at = writer.binary("add", at, steps, "I64")
    return at


def _unfold(writer: Writer, result: Type, x: Value, dim: int, size: Size, step: Size) -> Value:
    if not x.shape:
        return writer.reshape(x, result.shape)
    dim %= len(x.shape)
    at = _strided(writer, (result.shape[dim], size), (step, 1), 0)
    windows = index(writer, result, x, [*[None] * dim, at])
    return writer.transpose(windows, [*range(dim + 1), *range(dim + 2, len(x.shape) + 1), dim + 1])


def _diagonal(
    writer: Writer, result: Type, x: Value, offset: int = 0, first: int = 0, second: int = 1
) -> Value:
    pair = [first % len(x.shape), second % len(x.shape)]
    others = [axis for axis in range(len(x.shape)) if axis not in pair]
    x = writer.transpose(x, others + pair)
    at = [_strided(writer, result.shape[-1:], [1], max(0, shift)) for shift in (-offset, offset)]
    return index(writer, result, x, [*[None] * len(others), *at])


def _as_strided(
    writer: Writer, result: Type, x: Value, sizes: Any, strides: Any, offset: Size | None = None
) -> Value:
    flat = writer.reshape(x, [product(x.shape)])
    return index(writer, result, flat, [_strided(writer, sizes, strides, offset or 0)])


def _flip(writer: Writer, result: Type, x: Value, dims: Sequence[int]) -> Value:
    for dim in dims if x.shape else ():
        at = _strided(writer, [x.shape[dim]], [-1], size_of(x.shape[dim] - 1))
        x = index(writer, result, x, [*[None] * (dim % len(x.shape)), at])
    return x


def _triangle(kind: str) -> Callable[..., Value]:
    def convert(writer: Writer, result: Type, x: Value, diagonal: Size = 0) -> Value:
        rows, columns = (writer.positions(x.shape[-2:], axis) for axis in (0, 1))
        kept = writer.compare(kind, columns, writer.binary("add", rows, diagonal, "I64"))
        return writer.where(kept, x, 0, x.dtype)

    return convert


def write_through(
    writer: Writer, name: str, arguments: Sequence[Any], read: Callable[[Value], Value]
) -> Callable[[Value, Value], Value]:
    """The function that puts a view's new elements into its parent."""

    def write(parent: Value, new: Value) -> Value:
        if name in RESHAPES or (name == "expand" and product(new.shape) == product(parent.shape)):
            return writer.reshape(new, parent.shape)
        if name in ("t", "transpose"):
            return read(new)
        if name == "permute":
            order = [axis % len(new.shape) for axis in arguments[0]]
            return writer.transpose(new, map(order.index, range(len(order))))
        if name in ("slice", "select"):
            scatter = CONVERTERS[f"{name}_scatter"]
            written: Value = scatter(writer, parent, parent, new, *arguments)
            return written
        # Any other view tells where its elements lie when it is taken of their positions.
        flat = writer.reshape(parent, [product(parent.shape)])
        at = read(writer.reshape(writer.arange(flat.shape[0]), parent.shape))
        return writer.reshape(index_put(writer, flat, flat, [at], new), parent.shape)

    return write


RESHAPES = (
    *("view", "_unsafe_view", "reshape", "_reshape_alias", "squeeze", "unsqueeze", "alias"),
    *("view_of", "split_dim", "collapse_view", "collapse"),
)
CONVERTERS: Converters = {
    **dict.fromkeys(RESHAPES, _reshape),
    "expand": lambda writer, result, x, *_, **__: writer.expand(x, result.shape),
    "broadcast_in_dim": _broadcast,
    "transpose": lambda writer, _, x, first, second=None: (
        writer.transpose(x, first) if second is None else writer.swap(x, first, second)
    ),
    "t": lambda writer, _, x: writer.swap(x, 0, -1),
    "permute": lambda writer, _, x, order: writer.transpose(x, order),
    "slice": _slice,
    "select": _select,
    "cat": _cat,
    "stack": _stack,
    "slice_scatter": _slice_scatter,
    "select_scatter": _select_scatter,
    "constant_pad_nd": _pad,
    "repeat": _repeat,
    "repeat_interleave": _repeat_interleave,
    "unfold": _unfold,
    "diagonal": _diagonal,
    "as_strided": _as_strided,
    "flip": _flip,
    "tril": _triangle("less_equal"),
    "triu": _triangle("greater_equal"),
}
