"""Sizes, which are numbers or expressions of the job's named sizes.

They compare by form, so `==` tells whether two are equal for every batch and assumes nothing.
"""

import math
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any

import sympy
import torch

Size = Any  # An int, or a SymPy expression.
Shape = tuple[Size, ...]
Symbols = Mapping[sympy.Symbol, Any]

FORMS = {
    "FloorDiv": "({} // {})",
    "CleanDiv": "({} // {})",
    "CeilDiv": "(-(-{} // {}))",
    "Mod": "({} % {})",
    "PythonMod": "({} % {})",
    "Not": "(1 - {})",
    "Identity": "{}",
}
CHAINS = {
    "Add": "{} + {}",
    "Mul": "{} * {}",
    "Min": "min({}, {})",
    "Max": "max({}, {})",
    "And": "min({}, {})",
    "Or": "max({}, {})",
}


class NoFormulaError(Exception):
    """A job cannot state this expression, so its symbols need fixed values."""

    def __init__(self, expression: sympy.Basic) -> None:
        self.symbols = expression.free_symbols


def is_symbolic(size: Any) -> bool:
    return isinstance(size, sympy.Basic)


@lru_cache(maxsize=4096)
def _canonical(expression: sympy.Basic) -> Size:
    expanded = sympy.expand(expression)
    return int(expanded) if expanded.is_Integer else expanded


def size_of(size: Any) -> Size:
    """Of an int, an expression or PyTorch's SymInt."""
    if isinstance(size, torch.SymInt):
        size = size.node.expr
    return _canonical(size) if is_symbolic(size) else size


def shape_of(sizes: Iterable[Any]) -> Shape:
    return tuple(map(size_of, sizes))


def product(sizes: Iterable[Size]) -> Size:
    return size_of(math.prod(sizes))


def broadcast(*shapes: Shape) -> Shape:
    """Of shapes that PyTorch has found to fit."""
    axes = max(map(len, shapes))
    columns = zip(*((1,) * (axes - len(shape)) + shape for shape in shapes), strict=True)
    return tuple(next((size for size in column if size != 1), 1) for column in columns)


def value_of(size: Size, values: Symbols) -> Any:
    if not is_symbolic(size):
        return size
    return int(bool(known) if (known := size.subs(values)).is_Boolean else known)


def formula(size: Size, names: Symbols) -> str:
    """As a job writes it."""
    if not is_symbolic(size) or size.is_Integer:
        return str(int(size))
    if size in names:
        return str(names[size])
    parts = [formula(part, names) for part in size.args]
    kind = type(size).__name__
    if size.is_Relational:
        return f"({parts[0]} {size.rel_op} {parts[1]})"
    if size.is_Pow and size.exp.is_Integer and size.exp > 0:
        kind, parts = "Mul", parts[:1] * int(size.exp)
    if kind in FORMS:
        return FORMS[kind].format(*parts)
    if kind not in CHAINS:
        raise NoFormulaError(size)
    text = parts[0]
    for part in parts[1:]:
        text = CHAINS[kind].format(text, part)
    return f"({text})" if kind in ("Add", "Mul") else text
