"""PyTorch's random ops, in terms of uniform numbers.

The import writes these out with Troupe's `uniform`. The check runs the same formulas on both sides
with every number fixed, so that a random model can still be compared.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def _uniform(like: Tensor) -> Tensor:
    return torch.rand(like.shape, device=like.device)


def _gaussian(like: Tensor) -> Tensor:
    """By the Box-Muller transform."""
    return (_exponential(like) * 2).sqrt() * (_uniform(like) * (2 * math.pi)).cos()


def _exponential(like: Tensor, rate: float = 1, **_: Any) -> Tensor:
    # Half a step up, so that the result is never 0.
    return -(-(_uniform(like) * (1 - 2**-23) + 2**-25)).log1p() / rate


def _bernoulli(x: Tensor, p: Any = None, **_: Any) -> Tensor:
    return (_uniform(x) >= 1 - (x if p is None else p)).to(x.dtype)


def _blank(size: Any, dtype: torch.dtype | None = None, device: Any = None, **_: Any) -> Tensor:
    return torch.zeros(size, dtype=dtype, device=device)


def _like(x: Tensor, dtype: torch.dtype | None = None, **_: Any) -> Tensor:
    return _blank(x.shape, dtype or x.dtype, x.device)


def _integers(like: Tensor, *bounds: Any, **_: Any) -> Tensor:
    low, high = (0, *bounds)[-2:]
    # Two draws, since one has only 24 bits.
    bits = (_uniform(like) * 2**24).long() * 2**24 + (_uniform(like) * 2**24).long()
    return (bits % (high - low) + low).to(like.dtype)


def _normal(mean: Any, std: Any = 1, size: Any = None, **options: Any) -> Tensor:
    tensors = [each for each in (mean, std) if isinstance(each, Tensor)]
    like = torch.broadcast_tensors(*tensors)[0] if tensors else _blank(size, **options)
    return (_gaussian(like) * std + mean).to(like.dtype).detach()


def _multinomial(weights: Tensor, count: int, replacement: bool = False, **_: Any) -> Tensor:
    """The winners of a race in which each class takes an exponential time."""
    if not replacement:
        return (weights / _exponential(weights)).sort(stable=True, descending=True)[1][..., :count]
    each = weights.unsqueeze(-2).expand(*weights.shape[:-1], count, -1)
    return (each / _exponential(each)).argmax(-1)


def _dropout(x: Tensor, rate: float, training: bool | None) -> tuple[Tensor, Tensor]:
    kept = _bernoulli(x, 1 if training is False else 1 - rate).detach()
    return x * kept * (1 if training is False or rate == 1 else 1 / (1 - rate)), kept.bool()


def _permutation(count: Any, dtype: torch.dtype | None = None, **options: Any) -> Tensor:
    return _uniform(_blank([count], **options)).sort(stable=True)[1].to(dtype or torch.int64)


def _scaled(x: Tensor, low: float = 0, high: float = 1, **_: Any) -> Tensor:
    return (_uniform(x) * (high - low) + low).to(x.dtype)


# By the name of an op that changes nothing in place.
DRAWS: dict[str, Callable[..., Any]] = {
    "rand_like": lambda x, **options: _scaled(_like(x, **options)),
    "randn": lambda size, **options: _normal(_blank(size, **options)),
    "randn_like": lambda x, **options: _normal(_like(x, **options)),
    "randint": lambda *given, dtype=None, **options: _integers(
        _blank(given[-1], dtype or torch.int64, **options), *given[:-1]
    ),
    "randint_like": lambda x, *bounds, **options: _integers(_like(x, **options), *bounds),
    "randperm": _permutation,
    "bernoulli": _bernoulli,
    "uniform": _scaled,
    "normal": _normal,
    "normal_functional": lambda x, mean=0, std=1, **_: _normal(_like(x) + mean, std),
    "exponential": lambda x, *rate, **_: _exponential(x, *rate).to(x.dtype),
    "multinomial": _multinomial,
    "native_dropout": _dropout,
}
