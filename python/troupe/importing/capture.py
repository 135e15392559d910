"""Captures a call as a graph, with as many of its sizes free as the model allows."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch._dynamo.source import ConstantSource
from torch.fx.experimental.symbolic_shapes import DimDynamic

from troupe.errors import RefusedError
from troupe.importing.call import Call
from troupe.importing.graph import ancestors, dtype_of
from troupe.importing.passes import ModelFailedError, Passes, Trace
from troupe.importing.sizes import NoFormulaError, Shape, formula, is_symbolic, shape_of, value_of
from troupe.importing.tracer import SizesFixed
from troupe.importing.writer import Writer

Types = Mapping[str, tuple[tuple[int, ...], torch.dtype]]  # Of the inputs, by name.
Axis = tuple[str, int]  # Of an input.
BATCH = "batch"


@dataclass
class Program:
    writer: Writer
    inputs: dict[str, Shape]
    dtypes: dict[str, str]
    names: dict[sympy.Symbol, str]
    conditions: list[sympy.Basic]  # On the named sizes.
    traces: list[Trace]  # One for each mode that was asked for.

    def sizes_for(self, shapes: Mapping[str, Sequence[int]]) -> dict[sympy.Symbol, int] | None:
        """The named sizes of inputs with these shapes, or None if the graph is not for them."""
        sizes: dict[sympy.Symbol, int] = {}
        for name, own in self.inputs.items():
            if len(own) != len(shapes[name]):
                return None
            for size, given in zip(own, shapes[name], strict=True):
                if (sizes.setdefault(size, given) if is_symbolic(size) else size) != given:
                    return None
        with suppress(ZeroDivisionError):
            if all(value_of(condition, sizes) for condition in self.conditions):
                return sizes
        return None


def types_of(tensors: Mapping[str, torch.Tensor]) -> Types:
    return {name: (tuple(each.shape), each.dtype) for name, each in tensors.items()}


def _free_axes(types: Types, varying: Collection[Axis]) -> dict[Axis, str]:
    """Names the batch, the second axis of ids and masks, and the axes that are known to vary.

    Axes of equal size get one name.
    """
    lengths = [
        shape[1] for shape, dtype in types.values() if shape[1:] and not dtype.is_floating_point
    ]
    lengths += [types[name][0][axis] for name, axis in sorted(varying) if axis > 0]
    distinct = [length for length in dict.fromkeys(lengths) if length > 1]
    names = {
        length: f"time{number + 1}" if number else "time" for number, length in enumerate(distinct)
    }
    free = {}
    for name, (shape, _) in types.items():
        free[name, 0] = BATCH
        for axis, size in enumerate(shape):
            if size in names and (axis == 1 or (axis and (name, axis) in varying)):
                free[name, axis] = names[size]
    return free


def capture(
    call: Call, types: Types, evaluating: Sequence[bool] = (False,), varying: Collection[Axis] = ()
) -> Program:
    """Traces once for each entry of `evaluating`: in eval mode, or with the modules as they are."""
    free = _free_axes(types, varying)
    free_len = False
    while True:
        writer = Writer()
        names: dict[sympy.Symbol, str] = {}
        try:
            return _capture(call, writer, names, types, free, evaluating, free_len)
        except SizesFixed:
            fixed = {names[symbol] for symbol in writer.shapes.replacements if symbol in names}
            # Python insists on a plain int from `len()`. Changing that slows the whole process.
            fixed, free_len = fixed if free_len else set(), True
        except NoFormulaError as error:
            fixed = {names.get(symbol, BATCH) for symbol in error.symbols}
        except ModelFailedError:
            # Some code takes only plain ints. If the fault is the model's, it comes again.
            if not free:
                raise
            fixed = set(free.values()) - {BATCH} or {BATCH}
        if fixed and fixed.isdisjoint(free.values()):
            raise RefusedError("a size in the model depends on a tensor's value")
        free = {axis: name for axis, name in free.items() if name not in fixed}


def _capture(
    call: Call,
    writer: Writer,
    names: dict[sympy.Symbol, str],
    types: Types,
    free: Mapping[Axis, str],
    evaluating: Sequence[bool],
    free_len: bool,
) -> Program:
    symbols: dict[str, Any] = {}
    for (name, axis), label in free.items():
        if label not in symbols:
            size = max(2, types[name][0][axis])  # PyTorch takes a size of 1 to be fixed.
            symbol = writer.shapes.create_symbol(size, ConstantSource(label), DimDynamic.DYNAMIC)
            symbols[label] = writer.shapes.create_symintnode(symbol, hint=size)
            names[symbol], writer.example_sizes[symbol] = label, size
    inputs = {
        name: (
            [symbols.get(free.get((name, axis), ""), size) for axis, size in enumerate(shape)],
            dtype,
        )
        for name, (shape, dtype) in types.items()
    }
    passes = Passes(call, writer, inputs, free_len)
    modes = {module: module.training for module in call.paths}
    traces = []
    try:
        for in_eval_mode in evaluating:
            # Not by `eval()`, in which some layers change their weights.
            for module, training in modes.items():
                module.training = training and not in_eval_mode
            traces.append(passes.trace())
    finally:
        for module, training in modes.items():
            module.training = training
    if not names.keys().isdisjoint(writer.shapes.replacements):
        raise SizesFixed

    conditions = list(dict.fromkeys(guard.expr for guard in writer.shapes.guards))
    sizes = set(conditions)
    for value in ancestors(root for trace in traces for root in trace.roots()):
        for field in value.attributes.values():
            sizes.update(filter(is_symbolic, field if isinstance(field, tuple) else [field]))
    for size in sizes:
        formula(size, names)
    shapes = {name: shape_of(shape) for name, (shape, _) in inputs.items()}
    dtypes = {name: dtype_of(dtype) for name, (_, dtype) in types.items()}
    program = Program(writer, shapes, dtypes, names, conditions, traces)
    if program.sizes_for({name: shape for name, (shape, _) in types.items()}) is None:
        raise NoFormulaError(sympy.Tuple(*(symbol for symbol in names if names[symbol] == BATCH)))
    return program
