"""A model and its loss, as one function from named tensors to named tensors."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.utils import _pytree as pytree

from troupe.errors import RefusedError
from troupe.importing.stored import Stored

Tensors = dict[str, torch.Tensor]


def unwrapped(model: torch.nn.Module) -> torch.nn.Module:
    """The module inside what `torch.compile` returns."""
    if not isinstance(model, torch.nn.Module):
        raise RefusedError(f"the model must be a torch.nn.Module, not {type(model)}")
    return getattr(model, "_orig_mod", model)


def without_cache(model: torch.nn.Module) -> dict[str, bool]:
    """The keywords that turn off a key-value cache, which is of no use in training."""
    return (
        {"use_cache": False} if getattr(getattr(model, "config", None), "use_cache", False) else {}
    )


def named_outputs(result: Any) -> Tensors:
    """Each tensor that a model returns, by its place in the result."""
    outputs = {}
    plain = dict(result) if isinstance(result, Mapping) else result
    for path, leaf in pytree.tree_flatten_with_path(plain)[0]:
        if isinstance(leaf, torch.Tensor):
            name = ".".join(str(key).strip(".[]'") for key in path)
            outputs[name or ("output" if leaf.dim() else "loss")] = leaf
    return outputs


def require_scalar(name: str, value: Any) -> None:
    if getattr(value, "shape", None) != ():
        raise RefusedError(
            f"the {name} must be a scalar tensor, not {getattr(value, 'shape', value)}"
        )


def tensors_of(values: Mapping[str, Any], what: str) -> Tensors:
    """The tensors among a batch's values. Other values are constants."""
    tensors = {name: value for name, value in values.items() if isinstance(value, torch.Tensor)}
    for name, value in values.items():
        if name not in tensors and any(hasattr(x, "shape") for x in pytree.tree_leaves(value)):
            raise RefusedError(f"the {what}'s '{name}' must be a tensor, not {type(value)}")
    shapes = {name: list(value.shape) for name, value in tensors.items()}
    batches = {shape[0] if shape else 0 for shape in shapes.values()}
    if len(batches) != 1 or 0 in batches:
        raise RefusedError(f"the {what}'s tensors must share a batch on axis 0: {shapes}")
    return tensors


class Call:
    def __init__(
        self,
        modules: Mapping[str, torch.nn.Module],
        stored: Stored,
        run: Callable[[Tensors], Tensors],
    ) -> None:
        """`modules` are by the prefix of their names, and the model's is empty."""
        self.name = type(modules[""]).__name__
        self.stored, self.run = stored, run
        self.paths: dict[torch.nn.Module, str] = {}
        for prefix, root in modules.items():
            for path, module in root.named_modules(prefix=prefix):
                self.paths.setdefault(module, path)


def call_with_loss(
    model: torch.nn.Module, example: Any, loss: Callable[..., torch.Tensor] | None
) -> tuple[Call, Tensors]:
    """For `from_torch`. Also returns the example's tensors."""
    model = unwrapped(model)
    if loss is not None and not callable(loss):
        raise RefusedError(f"`loss` must be a function of the model's output, not {loss!r}")
    targets = _required_parameters(loss)[1:] if loss else []
    by_keyword = isinstance(example, Mapping)
    values = dict(example) if by_keyword else _named(model, example, targets)
    count = len(values) - len(targets)
    if count <= 0:
        raise RefusedError(f"the example needs the model's inputs, and then the loss's {targets}")

    def run(tensors: Tensors) -> Tensors:
        given = list((values | tensors).items())
        if by_keyword:
            result = model(**(without_cache(model) | dict(given[:count])))
        else:
            result = model(*(value for _, value in given[:count]), **without_cache(model))
        outputs = named_outputs(result)
        if loss:
            outputs["loss"] = loss(result, *(value for _, value in given[count:]))
        if "loss" in outputs:
            require_scalar("loss", outputs["loss"])
        return outputs

    owner = getattr(loss, "__self__", loss)
    modules = {"": model} | ({"loss": owner} if isinstance(owner, torch.nn.Module) else {})
    tensors = {
        name: value.detach().clone() for name, value in tensors_of(values, "example").items()
    }
    return Call(modules, Stored(modules, {}), run), tensors


def _named(model: torch.nn.Module, example: Any, targets: list[str]) -> dict[str, Any]:
    values = list(example) if isinstance(example, tuple | list) else [example]
    count = len(values) - len(targets)
    parameters = inspect.signature(model.forward).parameters.values()
    names = [each.name for each in parameters if each.kind == each.POSITIONAL_OR_KEYWORD]
    names = names[:count] + [f"input_{index}" for index in range(len(names), count)]
    names += [f"{name}_" if name in names else name for name in targets]
    return dict(zip(names, values, strict=False))


def _required_parameters(function: Callable[..., torch.Tensor]) -> list[str]:
    signature = inspect.signature(getattr(function, "forward", function))
    return [
        each.name
        for each in signature.parameters.values()
        if each.default is each.empty and each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
    ]
