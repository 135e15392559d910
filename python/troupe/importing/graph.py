"""The graph of Troupe's ops that an import builds.

Equal ops on equal inputs are one value. So two traces computed the same if their results are the
same objects.
"""

import enum
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from troupe.importing.sizes import Shape, Size, is_symbolic, shape_of

DTYPES = {"F32": torch.float32, "I32": torch.int32, "I64": torch.int64, "BOOL": torch.bool}


class CannotConvertError(Exception):
    """Its text, if any, completes "Troupe cannot run this op, because ..."."""


class Source(enum.Flag):
    """Where a value's elements come from. With none it is a constant."""

    NONE = 0
    INPUT = enum.auto()
    PARAMETER = enum.auto()
    BUFFER = enum.auto()
    RANDOM = enum.auto()
    SIZE = enum.auto()
    # Those that the import cannot work out.
    UNKNOWN = INPUT | PARAMETER | RANDOM


def dtype_of(dtype: torch.dtype) -> str:
    if dtype.is_complex:
        raise CannotConvertError("it uses complex numbers")
    if dtype.is_floating_point:
        return "F32"
    return {torch.bool: "BOOL", torch.int64: "I64"}.get(dtype, "I32")


@dataclass(eq=False)
class Type:
    shape: Shape
    dtype: str

    def with_size(self, axis: int, size: Size) -> Shape:
        axis %= len(self.shape)
        return (*self.shape[:axis], size, *self.shape[axis + 1 :])


@dataclass(eq=False, repr=False)
class Value(Type):
    kind: str
    inputs: tuple["Value", ...] = ()
    attributes: dict[str, Any] = field(default_factory=dict)
    sources: Source = Source.NONE
    grad: bool = False  # Whether a gradient flows from it to some parameter.
    number: int = 0  # In the order of creation, which is one that can run.
    scope: str = ""  # The path of the module that made it.
    region: object = None  # Names the part under `torch.utils.checkpoint` that it is in.
    data: torch.Tensor | None = None  # Of a literal or a variable.
    # A warning for the user if the job needs this value, or for kind "unsupported" an error.
    note: str = ""

    def __repr__(self) -> str:
        return f"<{self.kind} {self.dtype}{list(self.shape)}>"

    @property
    def is_known(self) -> bool:
        return not self.sources & Source.UNKNOWN

    @property
    def differentiated(self) -> Sequence["Value"]:
        """The inputs that get a gradient from it."""
        if self.kind == "custom_gradient":
            return self.inputs[2 : len(self.inputs) // 2 + 1]
        return [each for each in self.inputs if each.grad] if self.grad else []


class Graph:
    def __init__(self) -> None:
        self.scope = ""
        self.region: object = None
        self.effects: list[Value] = []  # The ops that change a buffer.
        self._values: dict[Any, Value] = {}
        self._serials: Counter[Any] = Counter()

    def begin_trace(self) -> None:
        self.scope, self.region, self.effects = "", None, []
        self._serials.clear()

    def op(
        self, kind: str, inputs: Sequence[Value], shape: Shape, dtype: str = "", /, **fields: Any
    ) -> Value:
        """The result has the first input's dtype, unless one is given."""
        return self._intern(kind, inputs, Type(shape, dtype or inputs[0].dtype), fields)

    def distinct_op(
        self, kind: str, inputs: Sequence[Value], shape: Shape, dtype: str = "", /, **fields: Any
    ) -> Value:
        """One that is never merged with an equal op of this trace, as a random op must not be."""
        self._serials[self.scope, kind] += 1
        serial = (self.scope, self._serials[self.scope, kind])
        return self._intern(kind, inputs, Type(shape, dtype or inputs[0].dtype), fields, serial)

    def leaf(
        self, kind: str, name: str, type: Type, source: Source, *, grad: bool = False
    ) -> Value:
        value = self._intern(kind, (), type, {"name": name})
        value.sources, value.grad = source, grad
        return value

    def _intern(
        self,
        kind: str,
        inputs: Sequence[Value],
        type: Type,
        fields: dict[str, Any],
        serial: object = None,
    ) -> Value:
        key = (kind, *inputs, repr(fields), type.dtype, serial)
        if key in self._values:
            return self._values[key]
        value = Value(shape_of(type.shape), type.dtype, kind, tuple(inputs), fields)
        value.number, value.scope, value.region = len(self._values), self.scope, self.region
        for each in inputs:
            value.sources |= each.sources
        if serial and kind != "stop_gradient":
            value.sources |= Source.RANDOM
        if any(map(is_symbolic, [*value.shape, *fields.values()])):
            value.sources |= Source.SIZE
        passes = value.dtype == "F32" and kind != "stop_gradient"
        value.grad = passes and any(each.grad for each in inputs)
        self._values[key] = value
        return value


def ancestors(roots: Iterable[Value], *, by_gradient: bool = False) -> list[Value]:
    """With the roots, in an order that can run."""
    found: set[Value] = set()
    pending = list(roots)
    while pending:
        if (value := pending.pop()) not in found:
            found.add(value)
            pending += value.differentiated if by_gradient else value.inputs
    return sorted(found, key=lambda value: value.number)


def beneath(value: Value, *kinds: str) -> Value:
    while value.kind in kinds:
        value = value.inputs[0]
    return value
