"""Recovers attention with no time-by-time tensor, from the dense masks that export leaves.

A mask is computed from inputs and constants. So it is run on probes, to find the combination of
causality, padding and segments that gives the same.
"""

import itertools
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from troupe.importing.graph import (
    Graph,
    Source,
    Values,
    arguments_of,
    aten,
    kind_of,
    ops,
    probe_random,
)

HIDDEN = -1e4  # What models add to a score to hide it is this, or less.
REPEATING = ops("view _unsafe_view reshape flatten unsqueeze expand repeat_interleave")
SCORING = ops("mul div add sub masked_fill where")


def attention(*operands: torch.Tensor, **attributes: Any) -> torch.Tensor:
    """Stands for Troupe's op in the graph, and is never called."""
    raise NotImplementedError


@dataclass(frozen=True)
class Mask:
    causal: bool = False
    keys: Node | None = None  # Its zeros are padding, or with `inverted` its other values are.
    inverted: bool = False
    segments: Node | None = None

    def visible(self, values: Values, shape: tuple[int, ...]) -> torch.Tensor:
        batch, _, queries, keys = shape
        seen = torch.ones(batch, 1, queries, keys, dtype=torch.bool)
        if self.keys is not None:
            seen &= (values[self.keys].reshape(batch, 1, 1, keys) == 0) == self.inverted
        if self.segments is not None:
            ids = values[self.segments].reshape(batch, 1, 1, keys)
            seen &= ids == ids.mT
        return seen.tril() if self.causal else seen


def recover_attention(graph: Graph) -> None:
    masks: dict[Node, Mask | None] = {}  # Layers share theirs.
    for node in list(graph.fx.nodes):
        if kind_of(node) == aten.scaled_dot_product_attention:
            _from_sdpa(graph, node, masks)
        elif kind_of(node) == aten.matmul and node.meta["val"].dim() == 4:
            _from_products(graph, node)


def _from_sdpa(graph: Graph, node: Node, masks: dict[Node, Mask | None]) -> None:
    given = arguments_of(node)
    query, key, value, dense = (given[name] for name in ("query", "key", "value", "attn_mask"))
    if any(len(graph.shape(each)) != 4 for each in (query, key, value)):
        return
    if dense is not None and dense not in masks:
        shape = (*graph.shape(query)[:3], graph.shape(key)[2])
        masks[dense] = _explain(graph, dense, {}, shape)
    if mask := Mask(given["is_causal"]) if dense is None else masks[dense]:
        _replace(graph, node, (query, key, value), mask, given["scale"], given["dropout_p"])


def _from_products(graph: Graph, node: Node) -> None:
    """Attention that is written out, as softmax(f(q @ k.mT)) @ v."""
    weights, value = node.args
    dropout = 0.0
    if kind_of(weights) == operator.getitem and kind_of(weights.args[0]) == aten.native_dropout:
        weights, rate, training = weights.args[0].args
        dropout = rate if training else 0
    if kind_of(weights) not in ops("softmax _softmax") or weights.args[1] not in (-1, 3):
        return
    scores = weights.args[0]
    earlier = [scores, *(each for each, _ in graph.chains(scores, SCORING, Source.VARIABLE))]
    product = next((each for each in earlier if kind_of(each) == aten.matmul), None)
    if product is None or kind_of(product.args[1]) != aten.transpose:
        return
    query, (key, *axes) = product.args[0], product.args[1].args
    if {axis % 4 for axis in axes} != {2, 3}:
        return
    if any(len(graph.shape(each)) != 4 for each in (query, key, value)):
        return
    shape = graph.shape(product)
    zeros = {product: torch.zeros(shape)}
    if graph.shape(scores) != shape or not (mask := _explain(graph, scores, zeros, shape)):
        return
    seen = graph.evaluate(scores, zeros) == 0
    probe = 1 + torch.rand(shape, generator=probe_random())
    ratios = (graph.evaluate(scores, {product: probe}).double() / probe)[seen]
    if ratios.numel() and torch.allclose(ratios, ratios.mean()):
        _replace(graph, node, (query, key, value), mask, ratios.mean().item(), dropout)


def _replace(
    graph: Graph,
    node: Node,
    operands: tuple[Node, Node, Node],
    mask: Mask,
    scale: float | None,
    dropout: float,
) -> None:
    query, key, value = operands
    grouped = _before_repeating(graph, key), _before_repeating(graph, value)
    if graph.shape(grouped[0])[1] == graph.shape(grouped[1])[1]:
        key, value = grouped
    settings = {
        "causal": mask.causal,
        "scale": scale,
        "dropout": dropout,
        "inverted": mask.inverted,
    }
    graph.replace(node, attention, query, key, value, mask.keys, mask.segments, **settings)


def _before_repeating(graph: Graph, node: Node) -> Node:
    """The keys or values as they were before each head was repeated for its group of queries."""
    batch, heads, *rest = graph.shape(node)
    for source, _ in graph.chains(node, REPEATING):
        shape = graph.shape(source)
        if len(shape) != 4 or shape[1] >= heads or [shape[0], *shape[2:]] != [batch, *rest]:
            continue
        probe = torch.randn(shape, generator=probe_random())
        repeated = probe.repeat_interleave(heads // shape[1], 1)
        if torch.equal(graph.evaluate(node, {source: probe}), repeated):
            return source
    return node


def _explain(graph: Graph, dense: Node, given: Values, shape: tuple[int, ...]) -> Mask | None:
    """`dense` is true, or 0, for the keys that a query sees."""
    ancestors = graph.ancestors([dense], given)
    if any(Source.VARIABLE in graph.sources(each) for each in ancestors if each in graph.stored):
        return None
    batch, _, queries, keys = shape
    candidates = [
        node
        for node in ancestors
        if graph.sources(node) == Source.INPUT
        and isinstance(node.meta["val"], torch.Tensor)
        and graph.shape(node) in ((batch, keys), (batch, 1, keys), (batch, 1, 1, keys))
    ]
    whole = [node for node in candidates if not node.meta["val"].is_floating_point()]
    paddings = [(None, False), *itertools.product(candidates, (False, True))]
    hypotheses = [
        Mask(causal, padding, inverted, segments)
        for segments in [None, *(whole if queries == keys else [])]
        for padding, inverted in paddings
        for causal in (False, True)
    ]
    for probe in _probes(graph, ancestors):
        try:
            result = graph.evaluate(dense, {**probe, **given})
        except (IndexError, RuntimeError):  # The probe is no valid input.
            return None
        seen = result if result.dtype == torch.bool else result == 0
        if result.dtype != torch.bool and not (seen | (result <= HIDDEN)).all():
            return None
        values = {node: graph.evaluate(node, probe) for node in candidates}
        hypotheses = [mask for mask in hypotheses if (mask.visible(values, shape) == seen).all()]
    return hypotheses[0] if hypotheses else None


def _probes(graph: Graph, ancestors: list[Node]) -> Iterator[Values]:
    """The example, and then values like its own for the inputs that the mask reads."""
    yield {}
    examples = {node: graph.examples[node] for node in ancestors if node in graph.inputs}
    if not examples:
        return
    # Such as the id of the padding token, which the example may lack.
    compared = [node.args[1] for node in ancestors if kind_of(node) in ops("eq ne lt le gt ge")]
    special = torch.tensor([0, 1, *(value for value in compared if isinstance(value, int))])
    random = probe_random()

    def draw(example: torch.Tensor) -> torch.Tensor:
        binary = bool(((example == 0) | (example == 1)).all())
        pool = special[:2] if binary else special
        drawn = pool[torch.randint(len(pool), example.shape, generator=random)].to(example.dtype)
        return drawn.where(torch.rand(example.shape, generator=random) < 0.4, example)

    variations: list[Callable[[torch.Tensor], torch.Tensor]] = [lambda example: example.roll(3, -1)]
    for vary in variations + [draw] * 6:
        yield {node: vary(example) for node, example in examples.items()}
