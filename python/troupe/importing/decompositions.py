"""Ops in terms of others, where PyTorch has no decomposition or one that does not suit Troupe.

Each takes the op's arguments, and may return NotImplemented. The functions of floats need only be
right in value, since PyTorch's own formulas give their gradients.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from troupe.importing.converters.images import each_axis
from troupe.importing.graph import CannotConvertError
from troupe.importing.recurrent import RECURRENT

aten = torch.ops.aten
where = torch.where


def _real(x: Tensor) -> Tensor:
    return x if x.is_floating_point() else x.float()


def _extreme(larger: bool, a: Tensor, b: Tensor) -> Tensor:
    wins = a > b if larger else a < b
    return where(wins | (a != a) if a.is_floating_point() else wins, a, b)


def _clamp(x: Tensor, min: Any = None, max: Any = None) -> Tensor:
    x = x if min is None else where(x < min, min, x)
    return x if max is None else where(x > max, max, x)


def _round(x: Tensor, decimals: int = 0) -> Tensor:
    """Halves go to the even neighbour."""
    if decimals:
        return _round(x * 10.0**decimals) / 10.0**decimals
    low = x.floor()
    is_odd = low != (low / 2).floor() * 2
    return low + ((x - low > 0.5) | ((x - low == 0.5) & is_odd)).to(x.dtype)


def _divide(a: Tensor, b: Any, rounding_mode: str | None = "floor") -> Any:
    if not rounding_mode or not torch.result_type(a, b).is_floating_point:
        return NotImplemented
    return (a / b).floor() if rounding_mode == "floor" else (a / b).trunc()


def _remainder(mode: str, a: Any, b: Any) -> Tensor:
    return a - torch.div(a, b, rounding_mode=mode) * b


def _arctangent(x: Tensor) -> Tensor:
    x = _clamp(_real(x), -1e18, 1e18)
    angle = x / (1 + x.abs()) * (math.pi / 2)
    for _ in range(2):  # Each step cubes the error, which starts below 0.08.
        cos, sin = angle.cos(), angle.sin()
        angle = angle + (x * cos - sin) / (cos + x * sin)
    return angle


def _angle(y: Tensor, x: Tensor) -> Tensor:
    turned = where(x < 0, where(y < 0, -math.pi, math.pi), 0.0)
    return _arctangent(where(y == 0, 0.0, y / x)) + turned


def _inverse_sinh(x: Tensor) -> Tensor:
    size = _real(x).abs()
    near = (size + size * size / (1 + (1 + size * size).sqrt())).log1p()
    return x.sign() * where(size > 1e9, size.log() + math.log(2), near)


def _halves(x: Tensor, sizes: Sequence[Any], dim: int = 0) -> list[Tensor]:
    """A part's gradient is padded to the whole, so many parts are cut out by repeated halving."""
    if len(sizes) <= 8:
        starts = itertools.accumulate(sizes, initial=0)
        return [aten.slice(x, dim, at, at + size) for at, size in zip(starts, sizes, strict=False)]
    halves = sizes[: len(sizes) // 2], sizes[len(sizes) // 2 :]
    parts = _halves(x, [sum(half) for half in halves], dim)
    return _halves(parts[0], halves[0], dim) + _halves(parts[1], halves[1], dim)


def _split(x: Tensor, size: Any, dim: int = 0) -> list[Tensor]:
    if isinstance(size, Sequence):
        return _halves(x, size, dim)
    full = max(0, int((x.shape[dim] - 1) // size)) if size != 0 else 0
    return _halves(x, [size] * full + [x.shape[dim] - size * full], dim)


def _roll(x: Tensor, shifts: Sequence[Any], dims: Sequence[int] = ()) -> Tensor:
    if not dims:
        return _roll(x.flatten(), shifts, [0]).reshape(x.shape)
    for shift, dim in zip(shifts, dims, strict=True):
        cut = -shift if -x.shape[dim] < shift < x.shape[dim] else -(shift % max(1, x.shape[dim]))
        x = torch.cat([aten.slice(x, dim, cut), aten.slice(x, dim, 0, cut)], dim)
    return x


def _as_strided(x: Tensor, *_: Any) -> Any:
    whole = x.untyped_storage().nbytes() == x.numel() * x.element_size()
    if not (whole and x.is_contiguous()):
        raise CannotConvertError("its input is not contiguous, or is part of a larger tensor")
    return NotImplemented


def _taps(x: Tensor, counts: Sequence[int], *window: Sequence[int]) -> list[Tensor]:
    """For each place in a window over the last axes, that element of every window."""
    parts = [x]
    for axis, (count, size, step, gap) in enumerate(
        zip(counts, *window, strict=True), -len(counts)
    ):
        span = (count - 1) * step + 1
        parts = [
            aten.slice(p, axis, at * gap, at * gap + span, step)
            for p in parts
            for at in range(size)
        ]
    return parts


def _max_pool_with_indices(
    axes: int,
    x: Tensor,
    kernel: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    dilation: Sequence[int] = (1,),
    ceil_mode: bool = False,
) -> tuple[Tensor, Tensor]:
    window = each_axis(kernel, axes), each_axis(stride, axes, kernel), each_axis(dilation, axes)
    sides, counts = x.shape[-axes:], []
    pads: list[int] = []
    for side, pad, size, step, gap in zip(sides, each_axis(padding, axes), *window, strict=True):
        room = side + 2 * pad - gap * (size - 1) - 1
        count = (room + (step - 1 if ceil_mode else 0)) // step + 1
        counts.append(count - 1 if (count - 1) * step >= side + pad else count)
        pads = [pad, pad + step, *pads]
    places = torch.arange(math.prod(sides)).reshape(sides)
    largest, tap = torch.stack(_taps(F.pad(x, pads, value=-math.inf), counts, *window), -1).max(-1)
    places = torch.stack(_taps(F.pad(places, pads), counts, *window), -1)
    return largest, places.expand(*tap.shape, -1).gather(-1, tap[..., None])[..., 0]


def _max_pool_line(
    x: Tensor,
    kernel: Any,
    stride: Any = (),
    padding: Any = (0,),
    dilation: Any = (1,),
    ceil_mode: bool = False,
) -> Tensor:
    window = [1, *kernel], [1, *(stride or kernel)], [0, *padding], [1, *dilation]
    return aten.max_pool2d(x.unsqueeze(-2), *window, ceil_mode).squeeze(-2)


def _adaptive_max_pool(x: Tensor, sizes: Sequence[int]) -> tuple[Tensor, Tensor]:
    sides = x.shape[-len(sizes) :]
    if any(side % size for side, size in zip(sides, sizes, strict=True)):
        raise CannotConvertError("its windows differ in size")
    kernel = [side // size for side, size in zip(sides, sizes, strict=True)]
    if math.prod(sizes) > 1:
        return _max_pool_with_indices(len(sizes), x, kernel)
    largest, place = x.flatten(-len(sizes)).max(-1)
    return largest.reshape(*largest.shape, *sizes), place.reshape(*place.shape, *sizes)


def _convolve_volume(x: Tensor, weight: Tensor, bias: Tensor | None, *rest: Any) -> Any:
    """As a sum of convolutions of its planes, one for each plane of the weight."""
    if weight.dim() != 5:
        return NotImplemented
    *window, transposed, _, groups = rest
    if transposed:
        raise CannotConvertError("it is transposed, in three dimensions")
    stride, padding, dilation = (each_axis(each, 3) for each in window)
    x = F.pad(x.permute(0, 1, 3, 4, 2), [padding[0]] * 2)
    depth = (x.shape[-1] - dilation[0] * (weight.shape[2] - 1) - 1) // stride[0] + 1
    total: Any = 0
    for plane, tap in enumerate(_taps(x, [depth], weight.shape[2:3], stride[:1], dilation[:1])):
        images = tap.permute(0, 4, 1, 2, 3).flatten(0, 1)
        own = None if plane else bias
        total = total + F.conv2d(
            images, weight[:, :, plane], own, stride[1:], padding[1:], dilation[1:], groups
        )
    return total.unflatten(0, (x.shape[0], depth)).transpose(1, 2).contiguous()


def _written_out_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    dropout: float = 0,
    causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    if enable_gqa:
        k, v = (each.repeat_interleave(q.shape[-3] // each.shape[-3], -3) for each in (k, v))
    scores = q @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    if causal:
        mask = torch.ones(scores.shape[-2:], dtype=torch.bool).tril()
    if mask is not None:
        scores = scores + (where(mask, 0.0, -math.inf) if mask.dtype == torch.bool else mask)
    # A query that sees no key gives zeros.
    blind = (scores == -math.inf).all(-1, keepdim=True)
    weights = where(blind, 0.0, where(blind, 0.0, scores).softmax(-1))
    return F.dropout(weights, dropout).to(v.dtype) @ v


def _scatter_reduce(
    x: Tensor, dim: int, ids: Tensor, source: Tensor, reduce: str, include_self: bool = True
) -> Tensor:
    source = source[tuple(map(slice, ids.shape))]
    counts = torch.zeros_like(x).scatter_add(dim, ids, torch.ones_like(source))
    if reduce in ("sum", "mean"):
        total = (x if include_self else where(counts > 0, 0, x)).scatter_add(dim, ids, source)
        divisor = (counts + 1 if include_self else counts.clamp(min=1)) if reduce == "mean" else 1
        return torch.div(total, divisor, rounding_mode=None if x.is_floating_point() else "floor")
    if reduce == "prod" or ids.select(dim, 0).shape != x.select(dim, 0).shape:
        raise CannotConvertError("it multiplies, or its index covers only part of the input")
    # Each position looks at every element of its line.
    limits = torch.finfo(x.dtype) if x.is_floating_point() else torch.iinfo(x.dtype)
    loser = limits.min if reduce == "amax" else limits.max
    own = x if include_self else where(counts > 0, loser, x)
    mine = ids.movedim(dim, -1)[..., None, :] == torch.arange(x.shape[dim])[:, None]
    rivals = where(mine, source.movedim(dim, -1)[..., None, :], loser)
    everyone = torch.cat([own.movedim(dim, -1)[..., None], rivals], -1)
    return getattr(everyone, reduce)(-1).movedim(-1, dim)


def _running(combine: Callable[[Tensor, Tensor], Tensor], x: Tensor, dim: int, **_: Any) -> Tensor:
    """A scan in as many steps as the axis's length has bits."""
    size, reach = int(x.shape[dim]) if x.dim() else 1, 1
    while reach < size:
        later = combine(x.narrow(dim, 0, size - reach), x.narrow(dim, reach, size - reach))
        x, reach = torch.cat([x.narrow(dim, 0, reach), later], dim), 2 * reach
    return x.clone()


def _product(x: Tensor, dim: int | None = None, keepdim: bool = False, dtype: Any = None) -> Tensor:
    x = x.to(dtype or (x.dtype if x.is_floating_point() else torch.int64))
    x, dim = (x.flatten(), 0) if dim is None or not x.dim() else (x, dim)
    last = _running(torch.mul, x, dim).narrow(dim, -1, 1)
    return last if keepdim else last.squeeze(dim)


def _variance(x: Tensor, dim: Any = None, *, correction: Any = None, keepdim: bool = False) -> Any:
    dims = dim or list(range(x.dim()))
    centred = x - x.mean(dims, keepdim=True)
    count = math.prod(x.shape[axis] for axis in dims) - (1 if correction is None else correction)
    return (centred * centred).sum(dims, keepdim) / count


def _vector_norm(
    x: Tensor, order: float = 2, dim: Any = None, keepdim: bool = False, **_: Any
) -> Any:
    dims = dim or list(range(x.dim()))
    if math.isinf(order):
        return x.abs().amax(dims, keepdim) if order > 0 else x.abs().amin(dims, keepdim)
    if order == 2:
        return (x * x).sum(dims, keepdim).sqrt()
    if order == 0:
        return (x != 0).to(x.dtype).sum(dims, keepdim)
    return (x.abs() ** order).sum(dims, keepdim) ** (1 / order)


def _distances(a: Tensor, b: Tensor, p: float = 2, *_: Any) -> Tensor:
    return torch.linalg.vector_norm(a[..., :, None, :] - b[..., None, :, :], p, -1)


def _count(ids: Tensor, weights: Tensor | None = None, minlength: Any = 0) -> Tensor:
    """An id beyond `minlength` would make the result longer, and is an error here."""
    if minlength == 0:
        raise CannotConvertError("its size depends on the data; give it minlength")
    weights = torch.ones_like(ids, dtype=torch.int64) if weights is None else weights
    return weights.new_zeros(minlength).scatter_add(0, ids.long(), weights)


def _one_hot(ids: Tensor, classes: Any = -1) -> Tensor:
    if classes == -1:
        raise CannotConvertError("its size depends on the data; give it num_classes")
    return ids.new_zeros(*ids.shape, classes).scatter(-1, ids[..., None], 1)


def _search(
    bounds: Tensor, x: Any, *, out_int32: bool = False, right: bool = False, **options: Any
) -> Tensor:
    if options.get("sorter") is not None:
        raise CannotConvertError("it has a sorter")
    x, bounds = torch.as_tensor(x)[..., None], bounds if bounds.dim() == 1 else bounds[..., None, :]
    passed = bounds <= x if right or options.get("side") == "right" else bounds < x
    return passed.sum(-1).to(torch.int32 if out_int32 else torch.int64)


def _masked_scatter(x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    x, mask = torch.broadcast_tensors(x, mask)
    at = (mask.flatten().cumsum(0) - 1).clamp(min=0)
    return where(mask, source.flatten()[at].reshape(x.shape), x)


def _median(x: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    if dim is None:
        raise CannotConvertError("it has no axis")
    return _smallest(x, (x.shape[dim] + 1) // 2, dim, keepdim)


def _smallest(x: Tensor, k: Any, dim: int = -1, keepdim: bool = False) -> tuple[Tensor, ...]:
    found = (each.narrow(dim, -1, 1) for each in x.topk(k, dim, largest=False))
    return tuple(each if keepdim else each.squeeze(dim) for each in found)


def _normalized_weight(v: Tensor, g: Tensor, dim: int = 0) -> Tensor:
    others = [axis for axis in range(v.dim()) if axis != dim]
    return v * (g / (v * v).sum(others, keepdim=dim != -1).sqrt()) if others else v.sign() * g


# These come before an op's converter, if it has one.
DECOMPOSITIONS: dict[str, Callable[..., Any]] = {
    "abs": lambda x: where(x < 0, -x, x),
    "sign": lambda x: (x > 0).to(x.dtype) - (x < 0).to(x.dtype),
    "sgn": lambda x: x.sign(),
    "isnan": lambda x: x != x,
    "isinf": lambda x: x.abs() == math.inf,
    "signbit": lambda x: (x < 0) | (1 / x < 0),
    "maximum": partial(_extreme, True),
    "minimum": partial(_extreme, False),
    "fmax": lambda a, b: where((a > b) | (b != b), a, b),
    "fmin": lambda a, b: where((a < b) | (b != b), a, b),
    "max": lambda a, b=None, *_: a.maximum(b) if isinstance(b, Tensor) else NotImplemented,
    "min": lambda a, b=None, *_: a.minimum(b) if isinstance(b, Tensor) else NotImplemented,
    "clamp": _clamp,
    "clamp_min": _clamp,
    "clamp_max": lambda x, bound: _clamp(x, None, bound),
    "hardtanh": lambda x, low=-1, high=1: _clamp(x, low, high),
    "ceil": lambda x: -(-x).floor(),
    "trunc": lambda x: where(x < 0, x.ceil(), x.floor()),
    "round": _round,
    "div": lambda a, b, rounding_mode=None: _divide(a, b, rounding_mode),
    "floor_divide": _divide,
    "remainder": partial(_remainder, "floor"),
    "fmod": partial(_remainder, "trunc"),
    **dict.fromkeys(("__lshift__", "bitwise_left_shift"), lambda x, bits: x * 2**bits),
    **dict.fromkeys(("__rshift__", "bitwise_right_shift"), lambda x, bits: x // 2**bits),
    "exp2": lambda x: 2.0**x,
    "expm1": lambda x: (x / 2).tanh() * (x.exp() + 1),
    "log2": lambda x: x.log() / math.log(2),
    "log10": lambda x: x.log() / math.log(10),
    "erfc": lambda x: 1 - x.erf(),
    "tan": lambda x: x.sin() / x.cos(),
    "sinh": lambda x: x.tanh() * x.cosh(),
    "cosh": lambda x: (x - math.log(2)).exp() + (-x - math.log(2)).exp(),
    "atan": _arctangent,
    "atan2": _angle,
    "asin": lambda x: _arctangent(x / ((1 - x) * (1 + x)).sqrt()),
    "acos": lambda x: 2 * _arctangent(((1 - x) / (1 + x)).sqrt()),
    "asinh": _inverse_sinh,
    "acosh": lambda x: (x + (x - 1).sqrt() * (x + 1).sqrt()).log(),
    "atanh": lambda x: (x.log1p() - (-x).log1p()) / 2,
    "hypot": lambda a, b: (a * a + b * b).sqrt(),
    "log_sigmoid": lambda x: -F.softplus(-x),
    "var": lambda x, *given, **named: (
        NotImplemented if bool in map(type, given) else _variance(x, *given, **named)
    ),
    "std": lambda x, *given, **named: (
        NotImplemented if bool in map(type, given) else _variance(x, *given, **named).sqrt()
    ),
    "linalg_vector_norm": _vector_norm,
    **dict.fromkeys(("cdist", "_cdist_forward"), _distances),
    "prod": _product,
    "cumprod": partial(_running, torch.mul),
    "logcumsumexp": partial(_running, torch.logaddexp),
    "median": _median,
    "kthvalue": _smallest,
    "equal": lambda a, b: a.shape == b.shape and bool((a == b).all()),
    "allclose": lambda *given: bool(torch.isclose(*given).all()),
    "_is_all_true": torch.all,
    "_is_any_true": torch.any,
    "lift_fresh": torch.clone,
    **dict.fromkeys(
        ("split", "unsafe_split", "split_with_sizes", "unsafe_split_with_sizes"), _split
    ),
    "unbind": lambda x, dim=0: [part.squeeze(dim) for part in _halves(x, [1] * x.shape[dim], dim)],
    "roll": _roll,
    "as_strided": _as_strided,
    "one_hot": _one_hot,
    "bincount": _count,
    "searchsorted": _search,
    "bucketize": lambda x, bounds, **options: _search(bounds, x, **options),
    "masked_scatter": _masked_scatter,
    "scatter_reduce": _scatter_reduce,
    "convolution": _convolve_volume,
    "max_pool1d": _max_pool_line,
    **{f"max_pool{n}d_with_indices": partial(_max_pool_with_indices, n) for n in (2, 3)},
    **{f"adaptive_max_pool{n}d": _adaptive_max_pool for n in (2, 3)},
    "_weight_norm": _normalized_weight,
    **RECURRENT,
}
# These come after it.
FALLBACKS: dict[str, Callable[..., Any]] = {"scaled_dot_product_attention": _written_out_attention}
