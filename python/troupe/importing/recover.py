"""Finds the ops that reach the exported graph in pieces: activations, RMSNorm and rotary.

Models spell each in many ways. So a subgraph is recognised by what it computes on
probes, and not by its form.
"""

import math
import operator
from functools import partial

import torch
import torch.nn.functional as F
from torch.fx import Node

from troupe.importing.graph import (
    CannotConvertError,
    Graph,
    Source,
    aten,
    kind_of,
    ops,
    probe_random,
)

COPIES = ops("clone contiguous alias lift_fresh_copy _to_copy to type_as")
VIEWS = ops("view _unsafe_view reshape expand slice")
ARITHMETIC = ops("add sub rsub mul div neg pow square reciprocal")
ACTIVATIONS = ops("tanh erf sigmoid")
NORMS = ops("sqrt rsqrt mean sum")
REARRANGING = (
    VIEWS | ops("cat stack chunk split unbind select flatten unflatten") | {operator.getitem}
)


def rms_norm(x: torch.Tensor, eps: float) -> torch.Tensor:
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + eps)


def rotary(
    x: torch.Tensor, positions: torch.Tensor | None, base: float, interleaved: bool
) -> torch.Tensor:
    """Troupe's op, and the node that stands for it. With no positions they count from 0."""
    time, width = x.shape[-2:]
    at = torch.arange(time) if positions is None else positions[:, None]
    angles = at[..., None] * base ** (-torch.arange(0, width, 2, dtype=torch.float64) / width)
    a, b = (x[..., 0::2], x[..., 1::2]) if interleaved else x.chunk(2, -1)
    pairs = [a * angles.cos() - b * angles.sin(), b * angles.cos() + a * angles.sin()]
    return (torch.stack(pairs, -1).flatten(-2) if interleaved else torch.cat(pairs, -1)).to(x.dtype)


def remove_copies(graph: Graph) -> None:
    """Bypasses the nodes that change nothing, so that they break up no pattern."""
    for node in graph.fx.nodes:
        if kind_of(node) in COPIES | VIEWS and _same_type(graph, node, node.args[0]):
            node.replace_all_uses_with(node.args[0])


def _same_type(graph: Graph, a: Node, b: Node) -> bool:
    try:
        same_shape = all(graph.shape(a, batch) == graph.shape(b, batch) for batch in (2, 1 << 20))
    except CannotConvertError:
        return False
    return same_shape and bool(a.meta["val"].dtype == b.meta["val"].dtype)


def recover_functions(graph: Graph) -> None:
    for node in list(graph.fx.nodes):
        if not node.users or not graph.sources(node):
            continue
        if kind_of(node) in (aten.mul, aten.div) and node.meta["val"].is_floating_point():
            _ = _activation(graph, node) or _norm(graph, node) or _norm_weight(graph, node)
        elif kind_of(node) in ops("add cat view flatten") and node.meta["val"].dim() == 4:
            _rotary(graph, node)


def _activation(graph: Graph, node: Node) -> bool:
    known = [(aten.gelu.default, {"approximate": form}) for form in ("tanh", "none")]
    for x, between in graph.chains(node, ARITHMETIC | ACTIVATIONS):
        if ACTIVATIONS.isdisjoint(map(kind_of, between)) or not _same_type(graph, node, x):
            continue
        probe = 3 * torch.randn(graph.shape(x), generator=probe_random())
        result = graph.evaluate(node, {x: probe})
        for function, keywords in [*known, (aten.silu.default, {})]:
            if torch.allclose(result, function(probe, **keywords), rtol=1e-5, atol=1e-5):
                graph.replace(node, function, x, **keywords)
                return True
    return False


def _norm(graph: Graph, node: Node) -> bool:
    for x, between in graph.chains(node, ARITHMETIC | NORMS):
        if ops("mean sum").isdisjoint(map(kind_of, between)) or not _same_type(graph, node, x):
            continue
        shape = graph.shape(x)
        # Eps shows only in the rows that are small.
        scales = torch.logspace(-7, 1, math.prod(shape[:-1])).reshape(*shape[:-1], 1)
        probe = scales * torch.randn(shape, generator=probe_random())
        result = graph.evaluate(node, {x: probe})
        for eps in {value for each in between for value in each.args if isinstance(value, float)}:
            matches = partial(torch.allclose, result, rtol=1e-4, atol=1e-6)
            if matches(rms_norm(probe, eps)):
                graph.replace(node, aten.rms_norm.default, x, [shape[-1]], None, eps)
                return True
            if matches(F.layer_norm(probe, shape[-1:], eps=eps)):
                graph.replace(node, aten.layer_norm.default, x, [shape[-1]], None, None, eps)
                return True
    return False


def _norm_weight(graph: Graph, node: Node) -> bool:
    for norm, weight in (node.args, node.args[::-1]) if kind_of(node) == aten.mul else ():
        if (
            kind_of(norm) in (aten.rms_norm, aten.layer_norm)
            and not any(isinstance(argument, Node) for argument in norm.args[2:4])
            and isinstance(weight, Node)
            and isinstance(weight.meta["val"], torch.Tensor)
            and list(graph.shape(weight)) == list(norm.args[1])
        ):
            graph.replace(node, norm.target, *norm.args[:2], weight, *norm.args[3:])
            return True
    return False


def _rotary(graph: Graph, node: Node) -> None:
    for x, between in graph.chains(node, ARITHMETIC | REARRANGING, Source.VARIABLE):
        kinds = set(map(kind_of, between))
        if aten.mul not in kinds or kinds.isdisjoint(ops("cat stack")) or x.op == "placeholder":
            continue
        if not isinstance(x.meta["val"], torch.Tensor) or not _same_type(graph, node, x):
            continue
        batch, _, time, width = graph.shape(x)
        read = [each for each in graph.ancestors([node], {x: None}) if each in graph.inputs]
        if time < 2 or width % 2 or len(read) > 1:
            return
        if read and (
            graph.shape(read[0]) != (batch, time) or read[0].meta["val"].is_floating_point()
        ):
            return
        positions = torch.randint(4096, (batch, time), generator=probe_random()) if read else None
        if positions is not None:
            positions[:, 1] = 1
        given = dict.fromkeys(read, positions)
        probe = torch.randn(graph.shape(x), generator=probe_random())
        for interleaved in (False, True):
            # At position 1, pair number 1 turns by base ** (-2 / width).
            first, second = (2, 3) if interleaved else (1, 1 + width // 2)
            base = 10000.0
            if width > 2:
                unit = F.one_hot(torch.tensor(first), width).float().expand_as(probe)
                turned = graph.evaluate(node, {**given, x: unit})[0, 0, 1]
                angle = math.atan2(turned[second], turned[first])
                base = float(f"{angle ** (-width / 2):.4g}") if angle > 1e-3 else base
            # Models work the angles out in float32.
            tolerance = 1e-5 + 1e-6 * (4096 if read else time)
            result = graph.evaluate(node, {**given, x: probe})
            if torch.allclose(result, rotary(probe, positions, base, interleaved), 0, tolerance):
                graph.replace(node, rotary, x, read[0] if read else None, base, interleaved)
                return
