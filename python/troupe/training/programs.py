"""Traces a script's functions as seldom as it can, and writes them as jobs."""

import warnings
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from troupe.errors import RefusedError
from troupe.importing import can_be_checked
from troupe.importing.call import Call, Tensors, named_outputs, require_scalar, without_cache
from troupe.importing.capture import Axis, Program, capture, types_of
from troupe.importing.check import check_step
from troupe.importing.emit import learning, warn_of_notes, write_inputs, write_model, write_ops
from troupe.importing.graph import Value
from troupe.importing.sizes import formula
from troupe.importing.stored import Stored, Version, version_of
from troupe.settings import Message
from troupe.training.batches import Batch
from troupe.training.python_state import PythonState

Function = Callable[[Any, Any], Any]  # Of the model and a batch.
MOST_TRACES = 32
FEW_TRACES = 8


def call_model(model: torch.nn.Module, batch: Any) -> Any:
    if isinstance(batch, Mapping):
        return model(**(without_cache(model) | dict(batch)))
    return model(*(batch if isinstance(batch, tuple | list) else [batch]), **without_cache(model))


def default_loss(model: torch.nn.Module, batch: Any) -> torch.Tensor:
    if (loss := named_outputs(call_model(model, batch)).get("loss")) is None:
        raise RefusedError(
            "the model returns no loss: give it the labels, or the Trainer a `compute_loss`"
        )
    return loss


def loss_and_metrics(result: Any) -> Tensors:
    """Of what `compute_loss` returns."""
    has_metrics = isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping)
    loss, metrics = result if has_metrics else (result, {})
    require_scalar("loss", loss)
    scalars = {"loss": loss}
    for name, metric in metrics.items():
        if name in ("loss", "grad_norm"):
            raise RefusedError(
                f"a reported scalar cannot be named '{name}', which the Trainer's own is"
            )
        scalar = metric if isinstance(metric, torch.Tensor) else torch.full((), metric)
        require_scalar(f"reported '{name}'", scalar)
        scalars[name] = scalar.detach().float()
    return scalars


@dataclass(eq=False)
class Traced:
    """One function, for batches of one form and for the Python values that it then saw."""

    call: Call
    program: Program
    key: tuple[Any, ...]
    shapes: Mapping[str, Sequence[int]]  # Of the batch that it was traced for.
    constants: dict[str, Any]
    literals: dict[torch.Tensor, Version]
    trained: set[str]
    # What its users have worked out from it, which goes when it does.
    derived: dict[Any, Any] = field(default_factory=dict)

    @property
    def outputs(self) -> dict[str, Value]:
        return self.program.traces[0].outputs

    def fits(self, batch: Batch) -> bool:
        shapes = batch.shapes
        # Solving the conditions is too slow for every step.
        known = self.derived.setdefault("fits", {})
        if (key := tuple(shapes.values())) not in known:
            if len(known) > 4096:
                known.clear()
            known[key] = self.program.sizes_for(shapes) is not None
        return bool(known[key])

    def job(self, roots: Sequence[Value]) -> tuple[Message, list[str]]:
        """Its inputs and ops, and the roots' names. The inputs' shapes are for a batch to give."""
        program, stored = self.program, self.call.stored
        taken = [*program.inputs, *(name for names in stored.names.values() for name in names)]
        ops, names = write_ops([*roots, *program.traces[0].effects], program, taken)
        warn_of_notes(names)
        job = {
            "name": self.call.name,
            "input": write_inputs(program, names, program.sizes_for(self.shapes) or {}),
            "op": ops,
            "size_condition": [formula(each, program.names) for each in program.conditions],
        }
        return job, [names[root] for root in roots]


class Traces:
    def __init__(
        self, model: torch.nn.Module, stored: Stored, optimized: Mapping[torch.Tensor, int]
    ) -> None:
        self._model, self._stored, self._optimized = model, stored, optimized
        self._python = PythonState(Call({"": model}, stored, dict).paths)
        self._known: deque[Traced] = deque(maxlen=MOST_TRACES)  # The latest first.
        self._varying: set[Axis] = set()
        self._changes = 0

    def find(
        self, function: Function, read: Callable[[Any], Tensors], batch: Batch, *, trains: bool
    ) -> Traced:
        """`read` names the tensors in the function's result."""
        wanted = [each.requires_grad for each in self._optimized] if trains else None
        key = getattr(function, "__code__", type(function)), read, wanted, batch.form()
        constants = self._python.constants(function)
        if not trains:
            constants = {
                name: each for name, each in constants.items() if not name.endswith(".training")
            }
        alike = [each for each in self._known if each.key == key and each.constants == constants]
        alike = [
            each for each in alike if all(version_of(x) == old for x, old in each.literals.items())
        ]
        if traced := next((each for each in alike if each.fits(batch)), None):
            self._known.remove(traced)
            self._known.appendleft(traced)
            return traced
        for name, shape in batch.shapes.items() if alike else ():
            self._varying.update(
                (name, axis)
                for axis, size in enumerate(shape)
                if size != alike[0].shapes[name][axis]
            )
        self._note_change(key, constants)

        hollow = replace(batch, tensors={})  # The trace must not keep the batch's memory.

        def run(tensors: Tensors) -> Tensors:
            with torch.set_grad_enabled(trains):
                return read(function(self._model, hollow.rebuilt(tensors)))

        call = Call({"": self._model}, self._stored, run)
        varying = [
            (name, axis) for name, axis in self._varying if axis < len(batch.shapes.get(name, ()))
        ]
        self._stored.literals = {}
        with self._only_optimized():
            program = capture(call, types_of(batch.tensors), [not trains], varying)
        trained = learning(program.traces[0].outputs.get("loss")) & self._stored.parameters.keys()
        traced = Traced(call, program, key, batch.shapes, constants, self._stored.literals, trained)
        self._known.appendleft(traced)
        return traced

    def check(self, traced: Traced, batch: Batch) -> None:
        """Compares a training step with PyTorch's."""
        if can_be_checked(traced.call):
            examples = {
                name: each.detach().cpu().contiguous() for name, each in batch.tensors.items()
            }
            with self._only_optimized():
                check_step(
                    traced.call, traced.program, write_model(traced.call, traced.program, examples)
                )

    def _note_change(self, key: tuple[Any, ...], constants: Mapping[str, Any]) -> None:
        last = next((each for each in self._known if each.key[:2] == key[:2]), None)
        self._changes += last is not None
        if last is None or self._changes != FEW_TRACES:
            return
        changed = [
            name.lstrip(".") for name, each in constants.items() if last.constants.get(name) != each
        ]
        if changed:
            cause = f"'{changed[0]}' keeps changing. Put it in the batch, as a tensor with no axis"
        elif last.key != key:
            cause = "the batches differ in values that are not tensors. Leave those out"
        else:
            cause = "it reads a tensor that keeps changing, or is bound to its batch's shapes"
        warnings.warn(
            f"the model has been traced {FEW_TRACES} more times, which is slow: {cause}",
            stacklevel=5,
        )

    @contextmanager
    def _only_optimized(self) -> Iterator[None]:
        others = [
            x
            for x in self._stored.parameters.values()
            if x.requires_grad and x not in self._optimized
        ]
        try:
            for parameter in others:
                parameter.requires_grad = False
            yield
        finally:
            for parameter in others:
                parameter.requires_grad = True
