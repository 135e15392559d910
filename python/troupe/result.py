"""What a training run leaves."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from safetensors.torch import save_file

from troupe.data import FileName
from troupe.errors import RefusedError


def tensors_of(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    """Its parameters and buffers, under all their names."""
    model = getattr(model, "_orig_mod", model)  # Under torch.compile.
    tensors = dict(model.named_parameters(remove_duplicate=False))
    return tensors | dict(model.named_buffers(remove_duplicate=False))


def copy_into(targets: Mapping[str, torch.Tensor], values: Mapping[str, torch.Tensor]) -> None:
    for name, value in values.items():
        if name not in targets or targets[name].shape != value.shape:
            raise RefusedError(f"the model has no '{name}' of shape {list(value.shape)}")
        if targets[name].is_meta:
            raise RefusedError(f"the model's '{name}' is on the meta device, and can hold no value")
    with torch.no_grad():
        for name, value in values.items():
            targets[name].copy_(value)


@dataclass(frozen=True, repr=False)
class Result:
    # The lines of `troupe run --metrics`.
    metrics: list[dict[str, Any]]
    # What training changes, under its names in the model: trained parameters, and batch norm's
    # running values. A tied parameter is here once.
    weights: Mapping[str, torch.Tensor]
    # The same with each trained parameter's moving average, if the run had an `average_decay`.
    average: Mapping[str, torch.Tensor] | None = None
    # What a file of these weights should say of them, such as how characters were numbered.
    metadata: Mapping[str, str] = field(default_factory=dict)
    # The names that such a file uses where they are not the model's, as a PEFT adapter's does.
    saved_names: Mapping[str, str] = field(default_factory=dict)

    def averaged(self) -> "Result":
        """This result with the moving average as its weights, to load or save."""
        if self.average is None:
            raise RefusedError("the run kept no average; give `train` an `average_decay`")
        return replace(self, weights=self.average, average=None)

    @property
    def losses(self) -> list[float]:
        steps = [line for line in self.metrics if "loss" in line]
        return [float("nan") if line["loss"] is None else line["loss"] for line in steps]

    @property
    def evaluations(self) -> list[dict[str, Any]]:
        return [line for line in self.metrics if "evaluation_loss" in line]

    def load_into(self, model: torch.nn.Module, loss: torch.nn.Module | None = None) -> None:
        """Copies the weights in place, so ties hold. It changes all of them, or none.

        A loss module's own parameters, whose names start with "loss.", go into `loss` if given.
        """
        targets = tensors_of(model)
        if loss is not None:
            targets |= {f"loss.{name}": each for name, each in tensors_of(loss).items()}
        wanted = {
            name: value
            for name, value in self.weights.items()
            if name in targets or loss is not None or not name.startswith("loss.")
        }
        copy_into(targets, wanted)

    def save(self, path: FileName) -> None:
        """Writes the weights as safetensors. With a frozen base, those are only the adapters."""
        named = {self.saved_names.get(name, name): each for name, each in self.weights.items()}
        save_file(named, path, metadata={**self.metadata, "format": "pt"})

    def __repr__(self) -> str:
        return f"<Result of {len(self.losses)} steps, with {len(self.weights)} tensors>"
