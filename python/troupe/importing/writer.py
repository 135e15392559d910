"""Writes ops into a graph, and leaves out those that would change nothing."""

import base64
from collections.abc import Callable, Iterable, Sequence
from functools import reduce
from typing import Any

import sympy
import torch
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from troupe.importing.evaluation import NotEvaluatedError, evaluate, untraced
from troupe.importing.graph import DTYPES, Graph, Source, Value, ancestors, beneath, dtype_of
from troupe.importing.sizes import Shape, Size, broadcast, is_symbolic, shape_of, size_of

Operand = Any  # A Value, a number, or an expression of sizes.
# By op, the right operand that changes nothing, and whether it may be the left one too.
NEUTRAL = {
    "add": (0, True),
    "sub": (0, False),
    "mul": (1, True),
    "div": (1, False),
    "floor_divide": (1, False),
    "logical_and": (1, True),
    "logical_or": (0, True),
}
# Arithmetic in Python on sizes, and on the numbers that `item()` gives.
SCALAR_OPS = {
    "Add": "add",
    "Mul": "mul",
    **dict.fromkeys(("Pow", "FloatPow", "PowByNatural"), "pow"),
    **dict.fromkeys(("IntTrueDiv", "FloatTrueDiv"), "div"),
    **{f"OpaqueUnaryFn_{name}": name for name in ("sqrt", "exp", "log")},
}


class Writer(Graph):
    def __init__(self) -> None:
        super().__init__()
        self.shapes = ShapeEnv(allow_dynamic_output_shape_ops=False)
        self.example_sizes: dict[sympy.Symbol, int] = {}
        self.items: dict[sympy.Symbol, Value] = {}  # The tensors behind the numbers from `item()`.
        self.dtypes_seen: set[torch.dtype] = set()  # Of the results of PyTorch's ops.
        self.probed: dict[Any, Any] = {}  # What `recover` has found out, by subgraph.

    def holds(self, relation: Any) -> bool:
        """For the example. The job is then only for sizes that give the same answer."""
        return bool(self.shapes.evaluate_expr(relation) if is_symbolic(relation) else relation)

    def fixed(self, size: Size) -> int:
        """The example's value, to which the job is then bound."""
        return int(self.shapes.evaluate_expr(size)) if is_symbolic(size) else int(size)

    def known(self, x: Value, *, fixing_sizes: bool = False) -> torch.Tensor | None:
        """Its elements, if they are the same for all data, and for all sizes or the example's."""
        if not x.is_known or (Source.SIZE in x.sources and not fixing_sizes):
            return None
        for value in ancestors([x]) if Source.SIZE in x.sources else ():
            for size in [*value.shape, *value.attributes.values()]:
                for symbol in getattr(size, "free_symbols", ()):
                    self.fixed(symbol)
        try:
            with untraced():
                return evaluate(x, self.example_sizes)
        except NotEvaluatedError:
            return None

    def scalar(self, x: Value) -> Any:
        """The number in every element, or None."""
        x = beneath(x, "reshape", "expand")
        if x.kind == "constant":
            return None if is_symbolic(x.attributes["value"]) else x.attributes["value"]
        if x.sources or any(size != 1 for size in x.shape) or (known := self.known(x)) is None:
            return None
        with untraced():
            return known.item()

    def constant(self, value: Any, dtype: str = "F32") -> Value:
        if is_symbolic(value):
            return self._expression(value, dtype)
        value = float(value) if dtype == "F32" else int(bool(value) if dtype == "BOOL" else value)
        if dtype == "I64" and abs(value) > 2**53:  # A job's constants are doubles.
            with untraced():
                return self.literal(torch.tensor(value))
        return self.op("constant", [], (), dtype, value=value, shape=(), dtype=dtype)

    def _expression(self, value: sympy.Basic, dtype: str) -> Value:
        if value in self.items:
            return self.cast(self.items[value], dtype)
        if value.is_number:
            return self.constant(int(value) if value.is_Integer else float(value), dtype)
        if value.is_integer and value.free_symbols.isdisjoint(self.items):
            return self.op("constant", [], (), dtype, value=value, shape=(), dtype=dtype)
        if (name := type(value).__name__) == "ToFloat":
            return self._expression(value.args[0], dtype)
        if name not in SCALAR_OPS:
            return self.constant(self.shapes.evaluate_expr(value), dtype)
        kind = SCALAR_OPS[name]
        within = "I64" if value.is_integer and kind in ("add", "mul") else "F32"
        parts = [self._expression(part, within) for part in value.args]
        if len(parts) == 1:
            return self.cast(self.map(kind, parts[0]), dtype)
        return self.cast(reduce(lambda a, b: self.binary(kind, a, b, within), parts), dtype)

    def literal(self, tensor: torch.Tensor) -> Value:
        """Call it `untraced`."""
        dtype = dtype_of(tensor.dtype)
        data = tensor.detach().to("cpu", DTYPES[dtype], copy=True).contiguous()
        shape = tuple(data.shape)
        first = data.flatten()[0].item() if data.numel() else 0
        if abs(first) <= 2**53 or dtype == "F32":
            if (data == first).all():
                return self.expand(self.constant(first, dtype), shape)
            # As a buffer of position ids does. Indexing by that is only a slice.
            if dtype != "F32" and torch.equal(data.flatten().long(), torch.arange(data.numel())):
                return self.reshape(self.arange(data.numel(), dtype), shape)
        text = base64.b64encode(data.numpy().tobytes()).decode()
        value = self.op("literal", [], shape, dtype, shape=shape, dtype=dtype, data=text)
        value.data = data
        return value

    def arange(self, count: Size, dtype: str = "I64") -> Value:
        return self.op("arange", [], (count,), dtype, start=0, stop=count, step=1, dtype=dtype)

    def positions(self, shape: Shape, axis: int) -> Value:
        """Each element's position along the axis, with size 1 on the others."""
        axis %= len(shape)
        along = [size if each == axis else 1 for each, size in enumerate(shape)]
        return self.reshape(self.arange(shape[axis]), along)

    def map(self, kind: str, x: Value, *others: Value, **fields: Any) -> Value:
        return self.op(kind, [x, *others], x.shape, **fields)

    def cast(self, operand: Operand, dtype: str) -> Value:
        if not isinstance(operand, Value):
            return self.constant(operand, dtype)
        x: Value = operand
        if x.kind == "cast" and x.inputs[0].dtype == "BOOL":
            x = x.inputs[0]
        if x.dtype == dtype:
            return x
        if (number := self.scalar(x)) is not None and abs(number) < 2**31:
            return self.expand(self.constant(number, dtype), x.shape)
        return self.op("cast", [x], x.shape, dtype, to=dtype)

    def binary(self, kind: str, a: Operand, b: Operand, dtype: str = "F32", of: str = "") -> Value:
        x, y = self.cast(a, dtype), self.cast(b, dtype)
        shape = broadcast(x.shape, y.shape)
        neutral, commutes = NEUTRAL.get(kind, (None, False))
        for kept, other in [(x, y), (y, x)][: 1 + commutes] if kind in NEUTRAL else ():
            if self.scalar(other) == neutral:
                return self.expand(kept, shape)
        return self.op(kind, [x, y], shape, of)

    def compare(self, kind: str, a: Operand, b: Operand, dtype: str = "I64") -> Value:
        return self.binary(kind, a, b, dtype, "BOOL")

    def negated(self, x: Value) -> Value:
        x = self.cast(x, "BOOL")
        return x.inputs[0] if x.kind == "logical_not" else self.map("logical_not", x)

    def where(self, condition: Value, a: Operand, b: Operand, dtype: str = "F32") -> Value:
        inputs = [self.cast(condition, "BOOL"), self.cast(a, dtype), self.cast(b, dtype)]
        return self.op("where", inputs, broadcast(*(each.shape for each in inputs)), dtype)

    def reshape(self, x: Value, shape: Iterable[Size]) -> Value:
        x, shape = beneath(x, "reshape"), shape_of(shape)
        return x if x.shape == shape else self.op("reshape", [x], shape, shape=shape)

    def with_axes(self, x: Value, count: int) -> Value:
        return self.reshape(x, (1,) * (count - len(x.shape)) + x.shape)

    def expand(self, x: Value, shape: Iterable[Size]) -> Value:
        shape = shape_of(shape)
        x = self.with_axes(x, len(shape))
        if x.shape == shape:
            return x
        return self.op("expand", [beneath(x, "expand")], shape, shape=shape)

    def transpose(self, x: Value, order: Iterable[int]) -> Value:
        order = [axis % len(x.shape) for axis in order]
        shape = tuple(x.shape[axis] for axis in order)
        if x.kind == "transpose":
            x, order = x.inputs[0], [x.attributes["perm"][axis] for axis in order]
        if order == sorted(order):
            return x
        moved = [axis for axis in order if x.shape[axis] != 1]
        if moved == sorted(moved) and not x.grad:  # As in masks, whose analysis reads reshapes.
            return self.reshape(x, shape)
        return self.op("transpose", [x], shape, perm=order)

    def swap(self, x: Value, first: int, second: int) -> Value:
        order = list(range(len(x.shape)))
        if order:
            order[first], order[second] = order[second], order[first]
        return self.transpose(x, order)

    def slice(self, x: Value, axis: int, start: Size, stop: Size) -> Value:
        axis, start, stop = axis % len(x.shape), size_of(start), size_of(stop)
        shape = x.with_size(axis, size_of(stop - start))
        if shape == x.shape:
            return x
        source = beneath(x, "reshape")
        if source.kind == "arange" and source.shape == (x.shape[axis],) and start == 0:
            return self.reshape(self.arange(stop, x.dtype), shape)
        return self.op("slice", [x], shape, axis=axis, start=start, stop=stop)

    def concat(self, parts: Sequence[Value], axis: int) -> Value:
        kept = [part for part in parts if part.shape[axis] != 0] or parts[:1]
        shape = kept[0].with_size(axis, sum(part.shape[axis] for part in kept))
        return kept[0] if len(kept) == 1 else self.op("concat", kept, shape, axis=axis)

    def reduce(self, kind: str, x: Value, axes: Iterable[int]) -> Value:
        """Keeps the axes."""
        axes = sorted(axis % len(x.shape) for axis in axes if x.shape)
        shape = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
        return self.op(kind, [x], shape, axes=axes, keep_dims=True) if shape != x.shape else x

    def matmul(self, a: Value, b: Value, *, transpose_b: bool = False) -> Value:
        columns = b.shape[-2 if transpose_b else -1]
        shape = (*broadcast(a.shape[:-2], b.shape[:-2]), a.shape[-2], columns)
        return self.op("matmul", [a, b], shape, transpose_b=transpose_b)

    def detached(self, x: Value) -> Value:
        return self.map("stop_gradient", x) if x.grad else x

    def with_gradient(
        self, y: Value, backward: Callable[[Value], Iterable[tuple[Value, Value]]]
    ) -> Value:
        """`backward` takes y's gradient, and gives pairs of a value and its gradient."""
        y = self.detached(y)
        if y.dtype != "F32":
            return y
        dy = self.distinct_op("stop_gradient", [y], y.shape)
        dy.sources |= Source.PARAMETER
        pairs = [(x, dx) for x, dx in backward(dy) if x.grad]
        if not pairs:
            return y
        xs, gradients = zip(*pairs, strict=True)
        return self.map("custom_gradient", y, dy, *xs, *gradients)

    def in_place_of(self, y: Value, x: Value) -> Value:
        """y's elements with x's gradient, which is what a write that autograd misses leaves."""
        return self.with_gradient(y, lambda dy: [(x, dy)]) if x.grad else self.detached(y)
