"""Computes scalars over many batches as if those were one.

The graph is cut where it sums over the rows. The ranks give each batch's terms of those sums, and
the little that follows them is computed here, from the totals.
"""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import sympy
import torch

from troupe.errors import RefusedError
from troupe.importing.capture import BATCH
from troupe.importing.evaluation import ELEMENTWISE, OTHERS, evaluate
from troupe.importing.graph import DTYPES, Value, ancestors
from troupe.importing.sizes import is_symbolic, product
from troupe.training.batches import Batch
from troupe.training.programs import Traced

Run = Callable[[Traced, Sequence[Value], Batch], list[torch.Tensor]]
# With how its values for several batches combine: "sum", "max", or "same" if they must be equal.
Term = tuple[Value, str]


class MixesRowsError(Exception):
    """The scalars do not follow from sums over the rows."""


class Cut:
    def __init__(self, traced: Traced) -> None:
        self._traced, self._writer = traced, traced.program.writer
        self._batch = next((x for x, name in traced.program.names.items() if name == BATCH), None)
        if self._batch is None:
            raise MixesRowsError
        parts: dict[Value, list[Term]] = {}  # A value is one term, or a mean's total and count.
        totals: set[Value] = set()
        for value in ancestors(traced.outputs.values()):
            reads_rows = any(self._has_rows(each.shape) for each in value.inputs)
            if not totals.isdisjoint(value.inputs):
                if (
                    reads_rows
                    or self._has_rows(value.shape)
                    or value.kind not in ELEMENTWISE | OTHERS
                ):
                    raise MixesRowsError
                for each in set(value.inputs) - totals:
                    parts[each] = [(each, "same")]
            elif self._has_rows(value.shape):
                continue
            elif reads_rows or self._has_rows(value.attributes.values()):
                parts[value] = self._terms_of(value)
            else:
                continue
            totals.add(value)
        for value in set(traced.outputs.values()) - totals:
            parts[value] = [(value, "same")]
        self._parts = dict(sorted(parts.items(), key=lambda item: item[0].number))
        self.terms = [term for terms in self._parts.values() for term in terms]

    def _has_rows(self, sizes: Iterable[Any]) -> bool:
        return any(is_symbolic(size) and self._batch in size.free_symbols for size in sizes)

    def _count(self, size: Any) -> Term:
        if self._batch in sympy.expand(size / self._batch).free_symbols:
            raise MixesRowsError
        return self._writer.constant(size, "I64"), "sum"

    def _terms_of(self, value: Value) -> list[Term]:
        writer = self._writer

        def total(x: Value) -> Term:
            return writer.reshape(writer.reduce("sum", x, range(len(x.shape))), ()), "sum"

        match value.kind:
            case "sum" | "matmul":
                return [(value, "sum")]
            case "max":
                return [(value, "max")]
            case "constant":
                return [self._count(value.attributes["value"])]
            case "mean":
                count = product(value.inputs[0].shape[axis] for axis in value.attributes["axes"])
                return [
                    (writer.op("sum", value.inputs, value.shape, **value.attributes), "sum"),
                    self._count(count),
                ]
            case "mean_squared_error":
                error = writer.binary("sub", value.inputs[0], value.inputs[1])
                return [
                    total(writer.binary("mul", error, error)),
                    self._count(product(error.shape)),
                ]
            case "cross_entropy":
                labels = value.inputs[1]
                losses = writer.op(
                    value.kind, value.inputs, labels.shape, per_token=True, **value.attributes
                )
                counted = writer.compare("not_equal", labels, value.attributes["ignore_index"])
                return [total(losses), total(writer.cast(counted, "I64"))]
        raise MixesRowsError

    def combine(
        self, totals: Sequence[torch.Tensor], terms: Sequence[torch.Tensor]
    ) -> list[torch.Tensor]:
        if [each.shape for each in totals] != [each.shape for each in terms]:
            raise MixesRowsError
        combined = []
        for (_, how), a, b in zip(self.terms, totals, terms, strict=True):
            if how == "same" and not torch.allclose(a, b, equal_nan=True):
                raise MixesRowsError
            combined.append(a + b if how == "sum" else torch.maximum(a, b))
        return combined

    def finish(self, totals: Sequence[torch.Tensor]) -> dict[str, float]:
        rest = iter(totals)
        given = {}
        for value, terms in self._parts.items():
            total = next(rest) / next(rest) if len(terms) == 2 else next(rest)
            given[value] = total.to(DTYPES[value.dtype])
        sizes = self._traced.program.sizes_for(self._traced.shapes) or {}
        return {
            name: float(evaluate(value, sizes, given))
            for name, value in self._traced.outputs.items()
        }


def _terms(traced: Traced, batch: Batch, run: Run) -> list[torch.Tensor]:
    """A single row is doubled, because a trace for one row cannot tell rows from other axes."""
    cut: Cut = traced.derived["cut"]
    doubled = _with_rows(batch)
    values = run(traced, [value for value, _ in cut.terms], doubled)
    share = batch.rows / doubled.rows
    return [
        x.double() * (share if how == "sum" else 1)
        for x, (_, how) in zip(values, cut.terms, strict=True)
    ]


def _with_rows(batch: Batch) -> Batch:
    return batch if batch.rows > 1 else Batch.joined([batch, batch]) or batch


def _cut(find: Callable[[Batch], Traced], batch: Batch) -> Traced:
    traced = find(_with_rows(batch))
    if "cut" not in traced.derived:
        traced.derived["cut"] = Cut(traced)
    return traced


def _agree(a: Mapping[str, float], b: Mapping[str, float], tolerance: float) -> bool:
    first, second = (torch.tensor(list(each.values())) for each in (a, b))
    return bool(torch.allclose(first, second, tolerance, tolerance / 100, equal_nan=True))


def evaluate_as_one(
    given: Iterable[Any], find: Callable[[Batch], Traced], run: Run, tolerance: float
) -> dict[str, float]:
    """`tolerance` is for the rounding of the ranks' precision."""

    def summed(batches: Iterable[Batch]) -> dict[str, float]:
        totals = None
        for batch in batches:
            traced = _cut(find, batch)
            terms = _terms(traced, batch, run)
            totals = traced.derived["cut"].combine(totals, terms) if totals else terms
        return dict(traced.derived["cut"].finish(totals))

    batches = map(Batch.of, given)
    if (first := next(batches, None)) is None:
        raise RefusedError("there are no batches to evaluate")
    try:
        # Shapes do not show all mixing, as by a softmax over the rows. Halving a batch does.
        if first.rows > 1 and "separable" not in (derived := _cut(find, first).derived):
            halves = first.part(slice(first.rows // 2)), first.part(slice(first.rows // 2, None))
            derived["separable"] = _agree(summed([first]), summed(halves), tolerance)
        separable = _cut(find, first).derived.get("separable", True)
    except MixesRowsError:
        separable = False
    with contextlib.suppress(MixesRowsError):
        if separable:
            return summed(itertools.chain([first], batches))
    if separable or (whole := Batch.joined([first, *batches])) is None:
        raise RefusedError(
            "the loss or a reported scalar is not made of sums over rows, so the batches must be "
            "joined, and they differ in shape. Pad them to one length"
        )
    traced = find(whole)
    values = run(traced, list(traced.outputs.values()), whole)
    return {name: float(value) for name, value in zip(traced.outputs, values, strict=True)}
