"""Runs transformers' mixtures of experts with Troupe's routed product."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from troupe.importing.tracer import Tracer


def _project(tracer: Tracer, experts: Any, name: str, x: Tensor, ids: Tensor) -> Tensor:
    weights = getattr(experts, name)
    columns = weights.shape[2 if experts.is_transposed else 1]
    inputs = [tracer.read(each) for each in (x, weights, ids)]
    shape = inputs[0].with_size(-1, columns)
    value = tracer.writer.op("routed_matmul", inputs, shape, transpose_b=not experts.is_transposed)
    y = tracer.tensor(value, x.new_empty(*ids.shape, columns))
    return y + torch.embedding(getattr(experts, f"{name}_bias"), ids) if experts.has_bias else y


def _forward(tracer: Tracer, experts: Any, *given: Tensor, **named: Tensor) -> Tensor:
    """Takes x [tokens, width], and the ids and the weights [tokens, k] of the chosen experts."""
    x, ids, weights = (*given, *named.values())
    rows = x[:, None].expand(-1, ids.shape[1], -1)
    if experts.has_gate:
        inner = experts._apply_gate(_project(tracer, experts, "gate_up_proj", rows, ids))
    else:
        inner = experts.act_fn(_project(tracer, experts, "up_proj", rows, ids))
    return (
        (_project(tracer, experts, "down_proj", inner, ids) * weights[..., None]).sum(1).to(x.dtype)
    )


@contextmanager
def routed_experts(tracer: Tracer) -> Iterator[None]:
    """Whichever of its own implementations a model is set to."""
    if (moe := sys.modules.get("transformers.integrations.moe")) is None:
        yield
        return
    forward = partial(_forward, tracer)
    with mock.patch.object(moe.ALL_EXPERTS_FUNCTIONS, "get_interface", lambda *_: forward):
        yield
