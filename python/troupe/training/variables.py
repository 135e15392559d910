"""A model's tensors as the ranks' variables, and their way there and back."""

import math
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from concurrent.futures import Future
from typing import Any

import torch

from troupe.errors import RefusedError
from troupe.importing.emit import write_variables
from troupe.importing.stored import COUNTER, Stored, version_of
from troupe.settings import Message
from troupe.training.line import Box, Reply
from troupe.training.ranks import Ranks
from troupe.weights import WeightFiles

Tensors = Mapping[str, torch.Tensor]
Rows = tuple[str, int, torch.Tensor]  # A name, a first row, and the rows from there.
ELEMENTS_AT_A_TIME = 1 << 23


def _in_pieces(tensors: Tensors) -> Iterator[list[Rows]]:
    """So that no message holds a large part of the model."""
    piece: list[Rows] = []
    size = 0
    for name, tensor in tensors.items():
        step = max(1, ELEMENTS_AT_A_TIME // max(1, math.prod(tensor.shape[1:])))
        for first in range(0, len(tensor) if tensor.dim() else 1, step):
            rows = tensor.detach()[first : first + step] if tensor.dim() else tensor
            if piece and size + rows.numel() > ELEMENTS_AT_A_TIME:
                yield piece
                piece, size = [], 0
            piece.append((name, first, rows))
            size += rows.numel()
    if piece:
        yield piece


class Variables:
    def __init__(
        self, stored: Stored, group_of: Mapping[torch.Tensor, int], files: WeightFiles | None
    ) -> None:
        self.stored, self._group_of, self._files = stored, group_of, files
        self.trained: set[str] | None = None  # Known from the first step, or from a checkpoint.
        self.running: set[str] = set()  # The buffers that steps change.
        self.counts: Counter[str] = Counter()  # What steps have added to batch norm's counters.
        self._first_counts = {
            name: each.clone() for name, each in stored.buffers.items() if name.endswith(COUNTER)
        }
        self._dtypes: dict[str, str] = {}  # Of those that the ranks have.
        self._uploaded_as_trained: Collection[str] = ()
        self._watched: list[tuple[str, torch.Tensor, object]] = []  # Each with its version.
        self._replaced: set[str] = set()  # By `load_state_dict`, on the ranks alone.

    def state_dict(self) -> Mapping[str, Any]:
        return {
            "trained": sorted(self.trained or ()),
            "running": sorted(self.running),
            "counts": self.counts,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.trained, self.running, self.counts = (
            set(state["trained"]),
            set(state["running"]),
            state["counts"],
        )

    def own(self) -> dict[str, torch.Tensor]:
        return {
            name: each for name, each in self.stored.variables() if name not in self._first_counts
        }

    def optimized(self) -> set[str]:
        return {
            name
            for name, each in self.stored.parameters.items()
            if each.requires_grad and each in self._group_of
        }

    def messages(self, trained: Collection[str]) -> list[Message]:
        """Every job lists all of them, so that all lay them out alike."""
        variables = write_variables(self.stored, self.own(), trained)
        for variable in variables:
            if variable["name"] in trained:
                variable["group"] = str(self._group_of[self.stored.parameters[variable["name"]]])
        return self._files.with_aliases(variables) if self._files else variables

    def require_values(self) -> None:
        in_files = self._files.places if self._files else {}
        if missing := [
            name for name, each in self.own().items() if each.is_meta and name not in in_files
        ]:
            raise RefusedError(
                f"'{missing[0]}' is on the meta device; say where its values are in `weights`"
            )

    def are_on_ranks(self) -> bool:
        return self._dtypes.keys() == self.own().keys()

    def upload(self, ranks: Ranks, trained: Collection[str]) -> None:
        self._dtypes = {
            each["name"]: each["dtype"] for each in self.messages(trained) if "dtype" in each
        }
        self._uploaded_as_trained = trained
        self.write(ranks, {name: each for name, each in self.own().items() if not each.is_meta})
        self.note_versions()

    def note_versions(self) -> None:
        self._watched = [
            (name, each, self._version(name, each)) for name, each in self.own().items()
        ]

    def _version(self, name: str, tensor: torch.Tensor) -> object:
        """A write to a trained one only earns a warning, so the quick way will do."""
        return tensor._version if name in self._uploaded_as_trained else version_of(tensor)

    def edited(self) -> dict[str, torch.Tensor]:
        """The script's tensors that it has changed since this was last asked."""
        edited = {
            name: each for name, each, old in self._watched if self._version(name, each) != old
        }
        if edited:
            self.note_versions()
        return edited

    def changing(self) -> set[str]:
        """Those whose present values only the ranks have."""
        return (self.trained or set()) | self.running | self._replaced

    def replace(self, ranks: Ranks, tensors: Tensors) -> None:
        self._replaced.update(tensors)
        self.write(ranks, tensors)

    def write(self, ranks: Ranks, tensors: Tensors) -> None:
        sent: list[Future[Reply]] = [
            ranks.request(
                {"write": True},
                [Box(name, self._dtypes[name], rows, first) for name, first, rows in piece],
            )
            for piece in _in_pieces(tensors)
        ]
        for future in sent:
            future.result()

    def read(self, ranks: Ranks, targets: Tensors, *, average: bool) -> None:
        """Gives each target the present value of the variable or counter of its name."""
        own, changing = self.own(), self.changing()
        remote = {
            name: each
            for name, each in targets.items()
            if name in own and (name in changing or own[name].is_meta)
        }
        with torch.no_grad():
            for name, target in targets.items():
                if name in self._first_counts:
                    first = self._first_counts[name]
                    target.fill_((0 if first.is_meta else int(first)) + self.counts[name])
                elif name not in remote and target is not own[name]:
                    target.copy_(own[name])
        for piece in _in_pieces(remote):
            boxes = [
                {"name": name, "shape": list(rows.shape), "start": [first] * min(1, rows.dim())}
                for name, first, rows in piece
            ]
            ranks.request({"read": {"average": average}, "tensor": boxes}).result().fill(remote)
