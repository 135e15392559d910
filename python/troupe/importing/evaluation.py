"""Computes small parts of a graph with PyTorch, to learn what a constant is or what some ops do."""

import operator
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import _disable_current_modes

from troupe.importing.graph import DTYPES, Value
from troupe.importing.sizes import Symbols, value_of

SAME_NAME = (
    "add sub mul div pow neg less less_equal greater greater_equal not_equal logical_and "
    "logical_or logical_not where relu tanh sigmoid exp log sqrt rsqrt sin cos erf log1p floor "
    "floor_divide"
)
# They need no attribute, and take tensors of any shapes that broadcast.
ELEMENTWISE: dict[str, Callable[..., torch.Tensor]] = {
    **{name: getattr(torch, name) for name in SAME_NAME.split()},
    "equal": operator.eq,
    "silu": F.silu,
    "softplus": F.softplus,
    "cast": lambda x: x,  # Every result is converted to its dtype.
    "stop_gradient": lambda x: x,
}


def _pad(x: torch.Tensor, axis: int, before: int, after: int, value: float) -> torch.Tensor:
    return F.pad(x, [0, 0] * (x.dim() - 1 - axis) + [before, after], value=value)


def _matmul(a: torch.Tensor, b: torch.Tensor, transpose_b: bool) -> torch.Tensor:
    return a @ (b.mT if transpose_b else b)


OTHERS: dict[str, Callable[..., torch.Tensor]] = {
    "constant": lambda value, shape, dtype: torch.full(shape, value, dtype=torch.float64),
    "arange": lambda start, stop, step, dtype: torch.arange(start, stop, step),
    "reshape": torch.reshape,
    "expand": lambda x, shape: x.expand(shape),
    "transpose": lambda x, perm: x.permute(perm),
    "slice": lambda x, axis, start, stop: x.narrow(axis, start, stop - start),
    "concat": lambda *parts, axis: torch.cat(parts, axis),
    "pad": _pad,
    "sum": lambda x, axes, keep_dims: x.sum(axes, keep_dims),
    "mean": lambda x, axes, keep_dims: x.mean(axes, keep_dims),
    "max": lambda x, axes, keep_dims: x.amax(axes, keep_dims),
    "cumsum": lambda x, axis: x.cumsum(axis),
    "gather": lambda x, ids, axis: x.gather(axis, ids.long()),
    "embedding": lambda table, ids, padding_index=None: table[ids],
    "matmul": _matmul,
}


class NotEvaluatedError(Exception):
    """The value needs something unknown, or the probe is no valid input."""


@contextmanager
def untraced() -> Iterator[None]:
    """Lets PyTorch compute on real tensors in the middle of a trace."""
    with _disable_current_modes(), torch._C.DisableTorchFunction(), torch.no_grad():
        yield


def apply(value: Value, operands: list[torch.Tensor], sizes: Symbols) -> torch.Tensor:
    try:
        if value.kind in ELEMENTWISE:
            result = ELEMENTWISE[value.kind](*operands)
        else:
            fields = {
                name: [value_of(each, sizes) for each in field]
                if isinstance(field, list | tuple)
                else value_of(field, sizes)
                for name, field in value.attributes.items()
            }
            result = OTHERS[value.kind](*operands, **fields)
    except (KeyError, IndexError, RuntimeError) as error:
        raise NotEvaluatedError from error
    return result.to(DTYPES[value.dtype])


def evaluate(
    root: Value, sizes: Symbols, given: Mapping[Value, torch.Tensor] | None = None
) -> torch.Tensor:
    """Call it `untraced`."""
    known = dict(given or {})
    pending = [root]
    while pending:
        value = pending[-1]
        if value in known:
            pending.pop()
        elif value.is_known and value.data is not None and not value.data.is_meta:
            known[value] = value.data.detach().to("cpu", DTYPES[value.dtype])
        elif missing := [each for each in value.inputs if each not in known]:
            pending += missing
        else:
            known[value] = apply(value, [known[each] for each in value.inputs], sizes)
    return known[root]
