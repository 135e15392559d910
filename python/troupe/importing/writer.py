"""Writes Troupe's ops, and keeps track of their shapes."""

import json
import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from troupe.importing.graph import CannotConvertError
from troupe.settings import Message

# Stands for the batch size in shapes. It is a prime, and larger than any real size, so the sizes
# that grow with the batch are just its multiples.
BATCH = 2**31 - 1
DTYPES = {"F32": torch.float32, "I32": torch.int32, "I64": torch.int64, "BOOL": torch.bool}
Shape = tuple[int, ...]


def dtype_of(dtype: torch.dtype) -> str:
    if dtype.is_complex:
        raise CannotConvertError("it uses complex numbers")
    if dtype.is_floating_point:
        return "F32"
    return {torch.bool: "BOOL", torch.int64: "I64"}.get(dtype, "I32")


def has_batch(size: int) -> bool:
    return size > 0 and size % BATCH == 0


def broadcast(*shapes: Shape) -> Shape:
    return tuple(torch.broadcast_shapes(*shapes))


def number(value: float) -> float | str:
    """As JSON can hold it."""
    return float(value) if math.isfinite(value) else json.dumps(value)


@dataclass(frozen=True)
class Value:
    name: str
    shape: Shape
    dtype: str = "F32"

    def with_size(self, axis: int, size: int) -> Shape:
        axis %= len(self.shape)
        return (*self.shape[:axis], size, *self.shape[axis + 1 :])


Operand = Value | float


class Writer:
    def __init__(self, inputs: Sequence[Value], reserved: Iterable[str]) -> None:
        self.ops: list[Message] = []
        self.scope = ""  # The path of the module whose ops are being written.
        self._input = min(inputs, key=lambda value: math.prod(value.shape))
        self._uses = Counter(reserved)
        self._written: dict[str, Value] = {}
        self._before_reshape: dict[Value, Value] = {}

    def name(self, stem: str) -> str:
        name = "/".join(filter(None, [self.scope, stem]))
        self._uses[name] += 1
        return name if self._uses[name] == 1 else f"{name}#{self._uses[name]}"

    def op(
        self, kind: str, inputs: Sequence[Value], result: Shape, of: str = "", /, **attributes: Any
    ) -> Value:
        """The result has dtype `of`, or the first input's. An op is written only once."""
        op = {"input": [value.name for value in inputs], kind: attributes}
        key = json.dumps(op)
        if (
            key not in self._written
            or kind == "batch_norm"
            or attributes.keys() & {"rate", "dropout"}
        ):
            self._written[key] = Value(self.name(kind), result, of or inputs[0].dtype)
            self.ops.append({"output": [self._written[key].name], **op})
        return self._written[key]

    def map(self, kind: str, x: Value, *others: Value, **attributes: Any) -> Value:
        return self.op(kind, [x, *others], x.shape, **attributes)

    def constant(self, value: float, dtype: str = "F32", shape: Shape = ()) -> Value:
        return self.op("constant", [], shape, dtype, shape=shape, dtype=dtype, value=number(value))

    def cast(self, x: Operand, dtype: str) -> Value:
        if isinstance(x, Value):
            return x if x.dtype == dtype else self.op("cast", [x], x.shape, dtype, to=dtype)
        if isinstance(x, int) and has_batch(x):
            rows = self.op("sum", [self.cast(self.map("logical_not", self._no_rows()), "I64")], ())
            return self.cast(self.binary("mul", rows, x // BATCH, "I64"), dtype)
        return self.constant(x, dtype)

    def binary(self, kind: str, a: Operand, b: Operand, dtype: str = "F32", of: str = "") -> Value:
        x, y = self.cast(a, dtype), self.cast(b, dtype)
        return self.op(kind, [x, y], broadcast(x.shape, y.shape), of)

    def where(self, condition: Value, a: Operand, b: Operand, dtype: str = "F32") -> Value:
        inputs = [self.cast(condition, "BOOL"), self.cast(a, dtype), self.cast(b, dtype)]
        return self.op("where", inputs, broadcast(*(each.shape for each in inputs)), dtype)

    def reshape(self, x: Value, shape: Sequence[int]) -> Value:
        x = self._before_reshape.get(x, x)
        if x.shape == tuple(shape):
            return x
        if sum(map(has_batch, shape)) > 1:
            raise CannotConvertError("two of its axes grow with the batch")
        written = [-1 if has_batch(size) else size for size in shape]
        result = self.op("reshape", [x], tuple(shape), shape=written)
        self._before_reshape[result] = x
        return result

    def transpose(self, x: Value, order: Sequence[int]) -> Value:
        order = [axis % len(order) for axis in order]
        if order == sorted(order):
            return x
        return self.op("transpose", [x], tuple(x.shape[axis] for axis in order), perm=order)

    def swap(self, x: Value, first: int, second: int) -> Value:
        order = list(range(len(x.shape)))
        order[first], order[second] = order[second], order[first]
        return self.transpose(x, order)

    def slice(self, x: Value, axis: int, start: int, stop: int) -> Value:
        if stop - start == x.shape[axis]:
            return x
        if has_batch(x.shape[axis]):
            raise CannotConvertError("it takes a part of the batch")
        result = x.with_size(axis, stop - start)
        return self.op("slice", [x], result, axis=axis, start=start, stop=stop)

    def concat(self, parts: Sequence[Value], axis: int) -> Value:
        size = sum(part.shape[axis] for part in parts)
        return self.op("concat", parts, parts[0].with_size(axis, size), axis=axis)

    def reduce(self, kind: str, x: Value, axes: Sequence[int]) -> Value:
        """Keeps the axes."""
        axes = sorted(axis % len(x.shape) for axis in axes)
        result = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
        return self.op(kind, [x], result, axes=axes, keep_dims=True) if axes else x

    def matmul(self, a: Value, b: Value, *, transpose_b: bool = False) -> Value:
        columns = b.shape[-2 if transpose_b else -1]
        result = (*broadcast(a.shape[:-2], b.shape[:-2]), a.shape[-2], columns)
        return self.op("matmul", [a, b], result, transpose_b=transpose_b)

    def expand(self, x: Value, shape: Shape) -> Value:
        x = self.reshape(x, (1,) * (len(shape) - len(x.shape)) + x.shape)
        for axis, size in enumerate(shape):
            if size != x.shape[axis] and has_batch(size):
                if size != BATCH:
                    raise CannotConvertError("it expands to a multiple of the batch")
                # A job cannot name the batch size, but can broadcast against a tensor that has it.
                rows = [size if each == axis else 1 for each in range(len(shape))]
                x = self.where(self.reshape(self._no_rows(), rows), x, x, x.dtype)
        if x.shape == shape:
            return x
        return self.op("expand", [x], shape, shape=[-1 if has_batch(n) else n for n in shape])

    def _no_rows(self) -> Value:
        """False for each row of the batch."""
        rows = self.reshape(self._input, (BATCH, math.prod(self._input.shape[1:])))
        first = self.cast(self.slice(rows, 1, 0, 1), "F32")
        return self.op("less", [first, first], first.shape, "BOOL")
