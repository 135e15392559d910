"""Takes a script's batch apart into named tensors and constants, and puts it together again."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import numpy as np
import torch
from torch.utils import _pytree as pytree

from troupe.errors import RefusedError
from troupe.importing.call import Tensors, tensors_of


class Texts:
    """Stands for a batch's strings, such as file names, so that new ones need no new trace."""

    def __repr__(self) -> str:
        return "Texts()"

    def _refuse(self, *_: Any) -> NoReturn:
        raise RefusedError("a batch's strings cannot be read in a step; turn them into tensors")

    __getitem__ = __len__ = __eq__ = _refuse


def _plain(value: Any) -> Any:
    """PyTorch's trees do not look into other mappings, such as a tokenizer's result."""
    if isinstance(value, Mapping):
        return {key: _plain(each) for key, each in value.items()}
    if type(value) in (list, tuple):
        if value and all(isinstance(each, str) for each in value):
            return Texts()
        return type(value)(map(_plain, value))
    is_numbers = isinstance(value, np.ndarray) and value.dtype.kind in "biuf"
    return torch.from_numpy(np.array(value)) if is_numbers else value


@dataclass(frozen=True)
class Batch:
    tensors: Tensors
    constants: dict[str, Any]
    names: tuple[str, ...]  # Of both, in the tree's order.
    tree: pytree.TreeSpec
    scalars: frozenset[str]  # The tensors with no axis, which are repeated for each row.

    @staticmethod
    def of(batch: Any) -> "Batch":
        leaves, tree = pytree.tree_flatten_with_path(_plain(batch))
        values = {}
        for path, leaf in leaves:
            name = ".".join(str(key).strip(".[]'") for key in path)
            values[name if name[:1].isalpha() else f"input_{name or 0}"] = leaf
        if len(values) != len(leaves):
            raise RefusedError("two parts of the batch have the same name")
        tensors = {name: each for name, each in values.items() if isinstance(each, torch.Tensor)}
        scalars = frozenset(name for name, each in tensors.items() if not each.dim())
        with_rows = {name: each for name, each in tensors.items() if name not in scalars}
        if not with_rows:
            raise RefusedError(
                f"a batch needs a tensor with rows, but this {type(batch).__name__} has none"
            )
        rows = len(next(iter(tensors_of(with_rows, "batch").values())))
        tensors |= {name: tensors[name].expand(rows) for name in scalars}
        constants = {name: each for name, each in values.items() if name not in tensors}
        return Batch(tensors, constants, tuple(values), tree, scalars)

    @property
    def rows(self) -> int:
        return len(next(iter(self.tensors.values())))

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: tuple(each.shape) for name, each in self.tensors.items()}

    def form(self) -> str:
        """All that a trace depends on, apart from sizes."""
        types = [(each.dtype, each.dim()) for each in self.tensors.values()]
        return repr((self.names, self.tree.num_nodes, types, self.constants, sorted(self.scalars)))

    def rebuilt(self, tensors: Tensors) -> Any:
        """As the script gave it, with these tensors in place of its own."""
        values = self.constants | tensors | {name: tensors[name].amax(0) for name in self.scalars}
        return pytree.tree_unflatten([values[name] for name in self.names], self.tree)

    def part(self, rows: slice) -> "Batch":
        return replace(self, tensors={name: each[rows] for name, each in self.tensors.items()})

    @staticmethod
    def joined(batches: Sequence["Batch"]) -> "Batch | None":
        """None if their rows differ in shape."""
        first = batches[0]
        for batch in batches:
            widths = [
                (each.shape[1:], batch.tensors.get(name, each).shape[1:])
                for name, each in first.tensors.items()
            ]
            if batch.form() != first.form() or any(a != b for a, b in widths):
                return None
        joined = {
            name: torch.cat([each.tensors[name] for each in batches]) for name in first.tensors
        }
        return replace(first, tensors=joined)
