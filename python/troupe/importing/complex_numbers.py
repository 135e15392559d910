"""Complex tensors as pairs of real ones, as far as rotary embeddings use them."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from troupe.importing.evaluation import untraced
from troupe.importing.graph import CannotConvertError

if TYPE_CHECKING:
    from troupe.importing.tracer import Tracer

Pair = tuple[Any, Any]
# Each only moves its first argument's elements.
MOVES = frozenset(
    "view reshape _unsafe_view unsqueeze squeeze expand transpose permute slice narrow select "
    "index index_select flatten contiguous clone alias detach repeat".split()
)
CASTS = frozenset(["to", "_to_copy"])


def _times(a: Pair, b: Pair) -> Pair:
    return a[0] * b[0] - a[1] * b[1], a[0] * b[1] + a[1] * b[0]


class ComplexNumbers:
    def __init__(self, tracer: "Tracer") -> None:
        self._tracer = tracer
        self._pairs: dict[int, tuple[Tensor, Pair]] = {}  # By id. Each holds its tensor.

    def _pair(self, x: Any) -> Pair:
        if not isinstance(x, Tensor):
            return (x.real, x.imag) if isinstance(x, complex) else (x, 0)
        if not x.is_complex():
            return x, 0
        if id(x) not in self._pairs:
            if isinstance(x, torch._subclasses.FakeTensor) or x.requires_grad or x.is_meta:
                raise CannotConvertError("it uses complex numbers")
            with untraced():
                constant = torch.view_as_real(x.resolve_conj())
            self._pairs[id(x)] = x, (constant[..., 0], constant[..., 1])
        return self._pairs[id(x)][1]

    def dispatch(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor:
        name, pair = op._opname, self._pair
        rules: dict[str, Callable[..., Any]] = {
            "view_as_complex": lambda x: (x[..., 0], x[..., 1]),
            "complex": torch.broadcast_tensors,
            "polar": lambda size, angle: (size * angle.cos(), size * angle.sin()),
            "mul": lambda a, b: _times(pair(a), pair(b)),
            **dict.fromkeys(("conj", "_conj"), lambda x: (pair(x)[0], -pair(x)[1])),
            "view_as_real": lambda x: torch.stack(pair(x), -1),
            "real": lambda x: pair(x)[0],
            "imag": lambda x: pair(x)[1],
        }
        with self._tracer:
            if name in MOVES:
                result = tuple(op(part, *args[1:], **kwargs) for part in pair(args[0]))
            elif (
                name in CASTS
                and args[0].is_complex()
                and _stays_complex(*args[1:], *kwargs.values())
            ):
                result = pair(args[0])
            elif name in rules:
                result = rules[name](*args, **kwargs)
            else:
                raise CannotConvertError("it uses complex numbers")
        if isinstance(result, Tensor):
            return result
        with self._tracer.unseen():
            dtype = torch.promote_types(result[0].dtype, torch.complex64)
            whole = torch.empty(result[0].shape, dtype=dtype, device="cpu")
        self._pairs[id(whole)] = whole, (result[0], result[1])
        return whole


def _stays_complex(*options: Any) -> bool:
    dtypes = [each.dtype if isinstance(each, Tensor) else each for each in options]
    return all(each.is_complex for each in dtypes if isinstance(each, torch.dtype))


def is_complex(op: Any, tensors: Sequence[Tensor]) -> bool:
    return op._opname in ("view_as_complex", "complex", "polar") or any(
        x.is_complex() for x in tensors
    )
