"""Turns a PyTorch model into a job: trace it, write its graph as a job, and check a step."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from troupe.data import FileName
from troupe.errors import RefusedError
from troupe.importing.call import Call, call_with_loss, unwrapped
from troupe.importing.capture import Program, capture, types_of
from troupe.importing.check import check_step
from troupe.importing.emit import write_model
from troupe.importing.meta import fill_unsaved_buffers
from troupe.importing.module_state import ModuleState, preserved
from troupe.job import Job
from troupe.model import Mode, Model
from troupe.snapshot import snapshot
from troupe.weights import WeightFiles, adapter_names

MOST_CHECKED_PARAMETERS = 2 * 10**9


def from_torch(
    model: torch.nn.Module,
    example_inputs: Any,
    loss: Callable[..., torch.Tensor] | None = None,
    *,
    check: bool = True,
    weights: FileName | None = None,
) -> Job:
    """Captures a model, with the weights that it has now.

    Args:
        model: is captured in the mode that it is in.
        example_inputs: a batch, as a tensor, a tuple or a mapping of keywords. Each tensor has the
            batch on axis 0. Other values are constants.
        loss: takes the model's output, and returns a scalar. Its further parameters take the last
            of the example's values, which the model then does not get. By default, the output's
            `loss`, or the output itself if that is a scalar.
        check: runs a training step of the job on the example, and compares it with the model's.
        weights: for a model on the meta device, a safetensors file, an index or a model's folder.
    """
    call, examples = call_with_loss(model, example_inputs, loss)
    fill_unsaved_buffers(unwrapped(model), call.stored)
    program = capture(call, types_of(examples))
    imported = write_model(call, program, examples)
    if not model.training and imported.loss is not None:
        warnings.warn(
            "the model is in eval mode, as from_pretrained returns it, so the job trains with no "
            "dropout and with batch norm frozen. Call model.train() first to have them",
            stacklevel=2,
        )
    if check and can_be_checked(call):
        check_step(call, program, imported)
    imported.files = WeightFiles.of(unwrapped(model), imported.weights, weights)
    imported.weights, imported.counters = snapshot(imported.weights), snapshot(imported.counters)
    imported.saved_names = adapter_names(unwrapped(model), imported.changing)
    return Job(imported, _Variants(call, program, imported).find)


def can_be_checked(call: Call) -> bool:
    """Warns if a model that has weights is not."""
    parameters = call.stored.parameters.values()
    if any(each.is_meta for each in parameters):
        return False
    if sum(each.numel() for each in parameters) <= MOST_CHECKED_PARAMETERS:
        return True
    warnings.warn(
        "the model is too large to compare a step with PyTorch's on this host. To have that "
        "check, import its configuration once with fewer layers",
        stacklevel=3,
    )
    return False


class _Variants:
    """The same model for other shapes and modes. One is traced only if none so far will do."""

    def __init__(self, call: Call, program: Program, model: Model) -> None:
        self._call, self._first = call, model
        self._state = ModuleState(call.paths)
        self._known: list[tuple[Mode, Program, Model]] = [(Mode.TRAIN, program, model)]

    def find(self, mode: Mode, shapes: Mapping[str, Sequence[int]]) -> Model:
        for own, program, model in self._known:
            if own == mode and program.sizes_for(shapes) is not None:
                return model
        first = self._first
        examples = {
            name: torch.empty(shapes[name], dtype=each.dtype, device="meta")
            for name, each in first.examples.items()
        }
        with preserved(self._call.paths):
            self._state.restore()
            program = capture(self._call, types_of(examples), mode.value)
        model = write_model(self._call, program, examples)
        # Only the buffers that the first graph did not read are taken as they are now.
        model.weights = {
            name: first.weights.get(name, each) for name, each in model.weights.items()
        }
        if model.counters.keys() - first.counters.keys():
            raise RefusedError("the model has other batch norms for these shapes; import it again")
        model.counters = {name: first.counters[name] for name in model.counters}
        model.examples, model.files, model.saved_names = (
            first.examples,
            first.files,
            first.saved_names,
        )
        self._known.append((mode, program, model))
        return model
