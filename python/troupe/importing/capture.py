"""Exports a model together with its loss."""

import inspect
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.utils import _pytree as pytree

from troupe.errors import RefusedError
from troupe.importing.graph import Graph


class Call(torch.nn.Module):
    """The model and the loss as a function of the example's tensors."""

    def __init__(
        self, model: torch.nn.Module, example: Any, loss: Callable[..., torch.Tensor] | None
    ) -> None:
        super().__init__()
        if not isinstance(model, torch.nn.Module):
            raise RefusedError(f"the model must be a torch.nn.Module, not {type(model)}")
        if loss is not None and not callable(loss):
            raise RefusedError(f"`loss` must be a function of the model's output, not {loss!r}")
        self.model: torch.nn.Module = getattr(model, "_orig_mod", model)  # Under torch.compile.
        self.loss = loss
        self.by_keyword = isinstance(example, Mapping)
        self.target_names = _required_parameters(loss)[1:] if loss else []
        self.values = dict(example) if self.by_keyword else self._name(example)
        self.examples = {
            name: value.detach().clone()  # Or one tensor given twice would become one input.
            for name, value in self.values.items()
            if isinstance(value, torch.Tensor)
        }
        self._check()

    def _name(self, example: Any) -> dict[str, Any]:
        values = list(example) if isinstance(example, tuple | list) else [example]
        count = len(values) - len(self.target_names)
        parameters = inspect.signature(self.model.forward).parameters.values()
        names = [each.name for each in parameters if each.kind == each.POSITIONAL_OR_KEYWORD]
        names = names[:count] + [f"input_{index}" for index in range(len(names), count)]
        names += [f"{name}_" if name in names else name for name in self.target_names]
        return dict(zip(names, values, strict=False))

    def _check(self) -> None:
        if len(self.values) <= len(self.target_names):
            raise RefusedError(
                f"the example needs the model's inputs, and then the loss's {self.target_names}"
            )
        for name, value in self.values.items():
            nested = [leaf for leaf in pytree.tree_leaves(value) if hasattr(leaf, "shape")]
            if nested and name not in self.examples:
                raise RefusedError(f"the example's '{name}' must be a tensor, not {type(value)}")
        shapes = {name: list(value.shape) for name, value in self.examples.items()}
        batches = {shape[0] if shape else 0 for shape in shapes.values()}
        if len(batches) != 1 or 0 in batches:
            raise RefusedError(f"the example's tensors must share a batch on axis 0: {shapes}")
        for name, value in [*self.examples.items(), *self.model.named_parameters()]:
            if value.is_floating_point() and value.dtype != torch.float32:
                raise RefusedError(f"'{name}' is {value.dtype}; convert it with .float()")

    def forward(self, *tensors: torch.Tensor) -> dict[str, torch.Tensor]:
        """Each tensor that the model returns, by its place in the result, and the loss."""
        values = list((self.values | dict(zip(self.examples, tensors, strict=True))).items())
        count = len(values) - len(self.target_names)
        # A key-value cache is of no use in training, and cannot be exported.
        caches = getattr(getattr(self.model, "config", None), "use_cache", False)
        extra = {"use_cache": False} if caches else {}
        if self.by_keyword:
            result = self.model(**(extra | dict(values[:count])))
        else:
            result = self.model(*(value for _, value in values[:count]), **extra)

        plain = dict(result) if isinstance(result, Mapping) else result
        outputs = {}
        for path, leaf in pytree.tree_flatten_with_path(plain)[0]:
            if isinstance(leaf, torch.Tensor):
                name = ".".join(str(key).strip(".[]'") for key in path)
                outputs[name or ("output" if leaf.dim() else "loss")] = leaf
        if self.loss:
            outputs["loss"] = self.loss(result, *(value for _, value in values[count:]))
        if "loss" in outputs and getattr(outputs["loss"], "shape", None) != ():
            found = getattr(outputs["loss"], "shape", outputs["loss"])
            raise RefusedError(f"the loss must be a scalar tensor, not {found}")
        return outputs


def _required_parameters(function: Callable[..., torch.Tensor]) -> list[str]:
    signature = inspect.signature(getattr(function, "forward", function))
    return [
        each.name
        for each in signature.parameters.values()
        if each.default is each.empty and each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
    ]


def capture(call: Call) -> Graph:
    # Export would take a batch of 1 to be a fixed size, and a small one is quicker to probe.
    tensors = tuple(torch.cat([value, value])[:2].contiguous() for value in call.examples.values())
    free_batch = tuple({0: torch.export.Dim.DYNAMIC} for _ in tensors)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)  # PyTorch's about its own code.
            program = torch.export.export(call, tensors, dynamic_shapes=(free_batch,))
            # Decomposes nothing, but rewrites in-place ops.
            program = program.run_decompositions({})
    except RefusedError:
        raise
    except Exception as error:
        reason = str(error).strip().partition("\n\n")[0]
        raise RefusedError(
            f"torch.export cannot capture the model with a free batch size: {reason}"
        ) from error
    return Graph(program, dict(zip(call.examples, tensors, strict=True)))
