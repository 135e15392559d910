"""Converts reads and writes at positions that tensors give."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from troupe.importing.converters.elementwise import Converters
from troupe.importing.graph import CannotConvertError, Type, Value, beneath
from troupe.importing.sizes import Size, broadcast, product
from troupe.importing.writer import Operand, Writer

Indices = Sequence[Value | None]


def _counted_axis(ids: Value, size: Size) -> int | None:
    """The axis along which the ids count from 0 to `size` - 1, if that is all that they do."""
    source = beneath(ids, "reshape")
    counts = source.kind == "arange" and source.shape == (size,) and size in ids.shape and size != 1
    return ids.shape.index(size) if counts else None


class Lookup:
    """Indexing by several tensors, as a gather along one axis.

    An axis that is indexed by its own positions, as the batch is in `x[arange(batch), last]`, needs
    no lookup. It stays an axis of the gather, along which ranks and micro-batches can still split.
    So x is arranged as [such axes, the others that are indexed as one, those that are not].
    """

    def __init__(self, writer: Writer, x: Value, indices: Indices) -> None:
        self.writer, self.x = writer, x
        given = {axis: ids for axis, ids in enumerate(indices) if ids is not None}
        if any(ids.dtype == "BOOL" for ids in given.values()):
            raise CannotConvertError("how many elements its mask selects depends on the data")
        grid = broadcast(*(ids.shape for ids in given.values()))
        aligned: dict[int, int] = {}  # From an axis of the grid to that of x.
        looked_up: dict[int, Value] = {}
        for axis, ids in given.items():
            ids = writer.with_axes(ids, len(grid))
            along = _counted_axis(ids, x.shape[axis])
            if along is None or along in aligned:
                looked_up[axis] = ids
            else:
                aligned[along] = axis
        free = [axis for axis in range(len(x.shape)) if axis not in given]
        others = [axis for axis in range(len(grid)) if axis not in aligned]
        lead = tuple(grid[along] for along in sorted(aligned))
        rest = tuple(x.shape[axis] for axis in free)
        count = product(grid[axis] for axis in others)

        self.axis = len(lead)
        self.order = [*(aligned[along] for along in sorted(aligned)), *looked_up, *free]
        self.table_shape = (*lead, product(x.shape[axis] for axis in looked_up), *rest)
        self.rows_shape = (*lead, count, *rest)
        self.ids: Value | None = None
        if looked_up:
            ids = writer.expand(self._joined(looked_up), grid)
            ids = writer.transpose(ids, [*sorted(aligned), *others])
            self.ids = writer.reshape(ids, (*lead, count, *[1] * len(rest)))

        # The grid replaces the indexed axes if they are neighbours, and otherwise comes first.
        before = min(given) if max(given) - min(given) < len(given) else 0
        axes = [
            *(("grid", axis) for axis in [*sorted(aligned), *others]),
            *(("x", a) for a in free),
        ]
        final = [("x", axis) for axis in free]
        final[before:before] = [("grid", axis) for axis in range(len(grid))]
        self.spread_shape = tuple((grid if of == "grid" else x.shape)[axis] for of, axis in axes)
        self.final_order = [axes.index(axis) for axis in final]

    def _joined(self, looked_up: dict[int, Value]) -> Value:
        """Row-major positions. One out of range stays so, for the kernel to report."""
        writer = self.writer
        joined = writer.constant(0, "I64")
        for axis, ids in looked_up.items():
            size = self.x.shape[axis]
            if beneath(ids, "reshape").kind != "arange":
                wrapped = writer.binary("add", ids, size, "I64")
                ids = writer.where(writer.compare("less", ids, 0), wrapped, ids, "I64")
            if len(looked_up) == 1:
                return ids
            outside = writer.compare("less", ids, 0), writer.compare("greater_equal", ids, size)
            bad = writer.binary("logical_or", *outside, "BOOL")
            bad = writer.binary("logical_or", bad, writer.compare("less", joined, 0), "BOOL")
            further = writer.binary("add", writer.binary("mul", joined, size, "I64"), ids, "I64")
            joined = writer.where(bad, -1, further, "I64")
        return joined

    def table(self) -> Value:
        return self.writer.reshape(self.writer.transpose(self.x, self.order), self.table_shape)

    def from_table(self, table: Value) -> Value:
        moved = self.writer.reshape(table, (self.x.shape[axis] for axis in self.order))
        return self.writer.transpose(moved, map(self.order.index, range(len(self.order))))

    def rows(self, selection: Value) -> Value:
        shape = [self.spread_shape[axis] for axis in self.final_order]
        extra = max(0, len(selection.shape) - len(shape))  # Leading axes of size 1.
        whole = self.writer.expand(self.writer.reshape(selection, selection.shape[extra:]), shape)
        moved = self.writer.transpose(whole, map(self.final_order.index, range(len(shape))))
        return self.writer.reshape(moved, self.rows_shape)

    def from_rows(self, rows: Value) -> Value:
        return self.writer.transpose(self.writer.reshape(rows, self.spread_shape), self.final_order)


def index(writer: Writer, result: Type, x: Value, indices: Indices) -> Value:
    if len(indices) == 1 and (ids := indices[0]) and ids.dtype != "BOOL":
        looks_up_rows = x.dtype == "F32" and _counted_axis(ids, x.shape[0]) is None
        if looks_up_rows:  # An embedding needs no index for each element.
            wrapped = writer.binary("add", ids, x.shape[0], "I64")
            ids = writer.where(writer.compare("less", ids, 0), wrapped, ids, "I64")
            table = writer.reshape(x, (x.shape[0], product(x.shape[1:])))
            rows = writer.op("embedding", [table, ids], (*ids.shape, table.shape[1]))
            return writer.reshape(rows, ids.shape + x.shape[1:])
    lookup = Lookup(writer, x, indices)
    if lookup.ids is None:
        return lookup.from_rows(lookup.table())
    spread = writer.expand(lookup.ids, lookup.rows_shape)
    rows = writer.op("gather", [lookup.table(), spread], spread.shape, axis=lookup.axis)
    return lookup.from_rows(rows)


def _scattered(writer: Writer, x: Value, axis: int, ids: Value, part: Value, add: bool) -> Value:
    """The ids have the part's shape, which is x's on the other axes."""
    fields = {"axis": axis, "size": x.shape[axis]}
    if add and x.dtype == "BOOL":
        counts = _scattered(writer, writer.cast(x, "I32"), axis, ids, writer.cast(part, "I32"), add)
        return writer.cast(counts, "BOOL")
    placed = writer.op("scatter", [part, ids], x.shape, **fields, add=add)
    if add:
        return writer.binary("add", x, placed, x.dtype)
    marks = writer.expand(writer.constant(1, "BOOL"), ids.shape)
    written = writer.op("scatter", [marks, ids], x.shape, **fields, add=False)
    return writer.where(written, placed, x, x.dtype)


def index_put(
    writer: Writer, result: Type, x: Value, indices: Indices, values: Value, add: bool = False
) -> Value:
    values = writer.cast(values, x.dtype)
    *skipped, last = indices
    if last and last.dtype == "BOOL" and not any(skipped):
        # A mask writes the same to all that it selects, so their number does not matter.
        after = x.shape[len(skipped) + len(last.shape) :]
        if product(values.shape[: max(0, len(values.shape) - len(after))]) == 1:
            values = writer.reshape(values, values.shape[max(0, len(values.shape) - len(after)) :])
            mask = writer.reshape(last, last.shape + (1,) * len(after))
            new = writer.binary("add", x, values, x.dtype) if add else values
            return writer.where(mask, new, x, x.dtype)
    lookup = Lookup(writer, x, indices)
    rows = lookup.rows(values)
    ids = writer.expand(lookup.ids or writer.constant(0, "I64"), rows.shape)
    return lookup.from_table(_scattered(writer, lookup.table(), lookup.axis, ids, rows, add))


def _gather(writer: Writer, result: Type, x: Value, dim: int, ids: Value, **_: Any) -> Value:
    x, ids = writer.with_axes(x, 1), writer.with_axes(ids, 1)
    return writer.reshape(writer.op("gather", [x, ids], ids.shape, axis=dim), result.shape)


def _scatter(
    writer: Writer,
    result: Type,
    x: Value,
    dim: int,
    ids: Value,
    source: Operand,
    reduce: str | None = None,
) -> Value:
    if reduce not in (None, "add"):
        raise CannotConvertError("it multiplies")
    x, ids, part = writer.with_axes(x, 1), writer.with_axes(ids, 1), writer.cast(source, x.dtype)
    dim %= len(x.shape)
    part = part if part.shape else writer.expand(part, ids.shape)
    # The ids may cover only the start of the source, and of x's other axes.
    heads = [x]
    for axis, size in enumerate(ids.shape):
        part = writer.slice(part, axis, 0, size)
        heads.append(heads[-1] if axis == dim else writer.slice(heads[-1], axis, 0, size))
    y = _scattered(writer, heads.pop(), dim, ids, part, reduce == "add")
    for axis, whole in reversed(list(enumerate(heads))):
        y = writer.concat([y, writer.slice(whole, axis, y.shape[axis], whole.shape[axis])], axis)
    return writer.reshape(y, result.shape)


def _embedding(
    writer: Writer, result: Type, table: Value, ids: Value, padding: int = -1, *flags: bool
) -> Value:
    if any(flags[:1]):
        raise CannotConvertError("it scales its gradient by frequency")
    padding_index = padding if padding >= 0 else None
    return writer.op("embedding", [table, ids], result.shape, padding_index=padding_index)


def _embedding_bag(
    writer: Writer,
    results: list[Type],
    table: Value,
    ids: Value,
    offsets: Value,
    by_frequency: bool = False,
    mode: int = 0,
    sparse: bool = False,
    weights: Value | None = None,
    has_last_offset: bool = False,
    padding: int | None = None,
) -> list[Value | None]:
    """For a matrix of ids, which PyTorch has flattened and given evenly spaced offsets."""
    steps = offsets.inputs if offsets.kind == "mul" else (offsets, writer.constant(1))
    length = writer.scalar(steps[1])
    if steps[0].kind != "arange" or length is None or has_last_offset:
        raise CannotConvertError("its bags differ in size; give it a matrix of ids and padding_idx")
    grid = writer.reshape(ids, (results[0].shape[0], int(length)))
    bags = Type((*grid.shape, table.shape[1]), "F32")
    rows = _embedding(writer, bags, table, grid, -1, by_frequency)
    column = (*grid.shape, 1)
    if weights:
        rows = writer.binary("mul", rows, writer.reshape(weights, column))
    kind = ["sum", "mean", "max"][mode]
    if padding is None or padding < 0:
        return [writer.reshape(writer.reduce(kind, rows, [1]), results[0].shape), None, None, None]
    if kind == "max":
        raise CannotConvertError("it has mode 'max' and padding_idx")
    counted = writer.reshape(writer.compare("not_equal", grid, padding), column)
    total = writer.reduce("sum", writer.where(counted, rows, 0), [1])
    if kind == "mean":
        count = writer.reduce("sum", writer.cast(counted, "F32"), [1])
        total = writer.binary("div", total, writer.where(count, count, 1))
    return [writer.reshape(total, results[0].shape), None, None, None]


def _index_select(writer: Writer, result: Type, x: Value, dim: int, ids: Value) -> Value:
    x = writer.with_axes(x, 1)
    indices = [*[None] * (dim % len(x.shape)), writer.with_axes(ids, 1)]
    return writer.reshape(index(writer, result, x, indices), result.shape)


CONVERTERS: Converters = {
    **dict.fromkeys(("index", "_unsafe_index"), index),
    **dict.fromkeys(("index_put", "_unsafe_index_put"), index_put),
    "_index_put_impl": lambda *arguments: index_put(*arguments[:6]),
    "index_select": _index_select,
    "gather": _gather,
    "scatter": _scatter,
    "scatter_add": partial(_scatter, reduce="add"),
    "embedding": _embedding,
    "embedding_bag": _embedding_bag,
}
