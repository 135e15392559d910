"""PyTorch's recurrent layers, unrolled over time."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from troupe.importing.graph import CannotConvertError

State = list[Tensor]
# From what the input and the hidden state add to the gates, and the state, to the next state.
Cell = Callable[[Tensor, Tensor, State], State]


def _lstm(from_input: Tensor, from_hidden: Tensor, state: State) -> State:
    entering, keeping, candidate, leaving = (from_input + from_hidden).chunk(4, -1)
    memory = keeping.sigmoid() * state[1] + entering.sigmoid() * candidate.tanh()
    return [leaving.sigmoid() * memory.tanh(), memory]


def _gru(from_input: Tensor, from_hidden: Tensor, state: State) -> State:
    x, h = from_input.chunk(3, -1), from_hidden.chunk(3, -1)
    candidate = (x[2] + (x[0] + h[0]).sigmoid() * h[2]).tanh()
    return [candidate + (x[1] + h[1]).sigmoid() * (state[0] - candidate)]


def _sweep(
    cell: Cell, x: Tensor, state: State, weights: Sequence[Tensor], reverse: bool
) -> tuple[Tensor, State]:
    """x is [batch, time, width]. The weights are two matrices, [two biases] and [a projection]."""
    biases = weights[2:4] if len(weights) >= 4 else [None, None]
    order = -1 if reverse else 1
    outputs = []
    for from_input in F.linear(x, weights[0], biases[0]).unbind(1)[::order]:
        state = cell(from_input, F.linear(state[0], weights[1], biases[1]), state)
        if len(weights) % 2:
            state[0] = F.linear(state[0], weights[-1])
        outputs.append(state[0])
    return torch.stack(outputs[::order], 1), state


def _layers(cell: Cell, x: Tensor, first: Any, weights: Any, *rest: Any) -> tuple[Tensor, ...]:
    if not isinstance(rest[0], bool):
        raise CannotConvertError("its input is a packed sequence")
    _, layers, dropout, training, both_ways, batch_first = rest
    first = [first] if isinstance(first, Tensor) else first
    ways = 2 if both_ways else 1
    count = len(weights) // (layers * ways)
    x = x if batch_first else x.transpose(0, 1)
    last = []
    for layer in range(layers):
        x = F.dropout(x, dropout, training) if layer else x
        sweeps = [
            _sweep(
                cell, x, [each[n] for each in first], weights[n * count :][:count], n % ways == 1
            )
            for n in range(layer * ways, (layer + 1) * ways)
        ]
        x = torch.cat([outputs for outputs, _ in sweeps], -1)
        last += [state for _, state in sweeps]
    return x if batch_first else x.transpose(0, 1).contiguous(), *map(
        torch.stack, zip(*last, strict=True)
    )


RECURRENT: dict[str, Callable[..., Any]] = {
    "lstm": partial(_layers, _lstm),
    "gru": partial(_layers, _gru),
    "rnn_tanh": partial(_layers, lambda x, h, _: [(x + h).tanh()]),
    "rnn_relu": partial(_layers, lambda x, h, _: [(x + h).relu()]),
}
