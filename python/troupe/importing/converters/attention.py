"""Converts attention, and recovers it where a model writes it out.

No import depends on the recovery: attention that does not fit stays the ops that the model wrote.
"""

import math
from dataclasses import dataclass
from functools import reduce
from typing import Any

from troupe.importing.converters.elementwise import Converters
from troupe.importing.graph import Type, Value, beneath
from troupe.importing.masks import Mask, blind_rule
from troupe.importing.sizes import Shape, product
from troupe.importing.writer import Writer

DENSE = (
    "an attention has a mask or a shape that Troupe's op cannot take, so the job stores its "
    "time-by-time scores"
)
DENSE_MASK = "an attention's mask is not one that Troupe knows, so the job stores it time by time"
DEEPEST = 12  # Ops between the product of queries and keys and the softmax.


@dataclass
class Scores:
    mask: Mask
    scale: float = 1
    soft_cap: float = 0
    added: bool = True  # Whether hiding numbers are added to the scores, or replace them.
    dropout: float = 0
    sinks: Value | None = None


def _before_repeating(writer: Writer, x: Value) -> Value:
    """The keys or values as they were before each head was repeated for its group of queries."""
    batch, _, *rest = x.shape
    spread = beneath(x, "reshape")
    if spread.kind == "expand":
        source = spread.inputs[0]
        if spread is x and source.shape == (batch, 1, *rest):
            return source
        if source.shape[2:] == (1, *rest) and source.shape[:2] == (batch, spread.shape[1]):
            return writer.reshape(source, (batch, source.shape[1], *rest))
    return x


def _attention(writer: Writer, q: Value, k: Value, v: Value, scores: Scores) -> Value | None:
    mask = scores.mask
    batch, heads, _, keys = mask.shape
    if (blind := blind_rule(mask, added=scores.added)) is None:
        return None
    q = writer.expand(q, (batch, heads, *q.shape[2:]))
    k, v = (writer.expand(each, (batch, *each.shape[1:])) for each in (k, v))
    grouped = _before_repeating(writer, k), _before_repeating(writer, v)
    if grouped[0].shape[1] == grouped[1].shape[1]:
        k, v = grouped
    if k.shape[1] != v.shape[1]:
        return None

    inputs = [q, k, v]
    if mask.keys:
        seen = reduce(lambda a, b: writer.binary("logical_and", a, b, "BOOL"), mask.keys)
        inputs.append(writer.reshape(writer.expand(seen, (batch, 1, 1, keys)), (batch, keys)))
    if mask.segments:
        inputs.append(writer.expand(mask.segments, (batch, keys)))
    biases = [*mask.biases, *(writer.where(seen, 0, -math.inf) for seen in mask.dense)]
    if biases:
        unexpanded = [beneath(each, "expand") for each in biases]
        inputs.append(
            writer.with_axes(reduce(lambda a, b: writer.binary("add", a, b), unexpanded), 4)
        )
    if scores.sinks:
        inputs.append(scores.sinks)
    write = writer.distinct_op if scores.dropout else writer.op
    y = write(
        "attention",
        inputs,
        (*q.shape[:3], v.shape[3]),
        causal=mask.right == 0,
        scale=scores.scale,
        dropout=float(scores.dropout),
        key_mask=bool(mask.keys),
        segment_ids=bool(mask.segments),
        window_left=mask.left,
        window_right=mask.right or None,
        soft_cap=scores.soft_cap or None,
        bias=bool(biases) or None,
        sinks=bool(scores.sinks) or None,
        blind=None if blind == "ZEROS" else blind,
    )
    y.note = DENSE_MASK if mask.dense else ""
    return y


def _scaled_dot_product(
    writer: Writer,
    result: Type,
    q: Value,
    k: Value,
    v: Value,
    dense: Value | None = None,
    dropout: float = 0,
    causal: bool = False,
    *,
    scale: Any = None,
    enable_gqa: bool = False,
) -> Any:
    if len(result.shape) > 4:
        return NotImplemented
    q, k, v = (writer.with_axes(each, 4) for each in (q, k, v))
    shape = (*(1, 1, *result.shape)[-4:-1], k.shape[2])
    mask = Mask(writer, shape, right=0 if causal else None)
    if dense and dense.dtype == "BOOL":
        mask.see(dense)
    elif dense:
        mask.add(dense)
    scale = writer.fixed(q.shape[3]) ** -0.5 if scale is None else scale
    if not isinstance(scale, int | float):
        q, scale = writer.binary("mul", q, scale), 1
    y = _attention(writer, q, k, v, Scores(mask, scale, dropout=dropout))
    return writer.reshape(y, result.shape) if y else NotImplemented


def _as_heads(writer: Writer, x: Value, lead: Shape) -> Value | None:
    """With four axes. Some models fold the heads into the batch for their products."""
    if len(x.shape) == 3 and x.shape[0] == product(lead):
        return writer.reshape(x, lead + x.shape[1:])
    fits = len(x.shape) != 3 or x.shape[0] == 1 or x.shape[0] == lead[1]
    return writer.with_axes(x, 4) if fits and len(x.shape) <= 4 else None


def _scalar_factor(writer: Writer, x: Value) -> tuple[Value, float] | None:
    for place in {"mul": (1, 0), "div": (1,)}.get(x.kind, ()):
        if number := writer.scalar(x.inputs[place]):
            return x.inputs[1 - place], number if x.kind == "mul" else 1 / number
    return None


def _leads_to_product(x: Value, shape: Shape, depth: int = DEEPEST) -> bool:
    if x.dtype != "F32" or x.shape[-2:] != shape[-2:] or product(x.shape) != product(shape):
        return False
    if x.kind in ("matmul", "einsum"):
        return True
    passes = depth and x.kind in ("add", "sub", "mul", "div", "where", "tanh", "reshape")
    return bool(passes) and any(_leads_to_product(each, shape, depth - 1) for each in x.inputs)


def _peel(writer: Writer, x: Value, scores: Scores) -> Value | None:
    """Goes back from the softmax's input to the product, and notes what it passes."""
    mask = scores.mask
    for _ in range(DEEPEST):
        plain = scores.scale == 1 and not scores.soft_cap
        if x.kind in ("matmul", "einsum"):
            return x
        if x.kind == "reshape":
            x = x.inputs[0]
        elif factor := _scalar_factor(writer, x):
            x, scores.scale = factor[0], scores.scale * factor[1]
        elif x.kind == "tanh" and not scores.soft_cap and scores.scale > 0:
            x, scores.soft_cap = x.inputs[0], scores.scale
        elif x.kind == "add" and not scores.soft_cap:
            place = 0 if _leads_to_product(x.inputs[0], mask.shape) else 1
            term = _as_heads(writer, x.inputs[1 - place], mask.shape[:2])
            if term is None or (not scores.added and mask.fills and not plain):
                return None
            mask.add(writer.binary("mul", term, scores.scale))
            x = x.inputs[place]
        elif x.kind == "where" and plain and (whole := _as_heads(writer, x, mask.shape[:2])):
            scores.added, kept = False, mask.fill(whole, use="scores")
            if kept is whole:
                return None
            x = kept
        else:
            return None
        if not _leads_to_product(x, mask.shape):
            return None
    return None


def _without_sinks(writer: Writer, weights: Value) -> tuple[Value, Value | None]:
    """The scores and the sinks, if the softmax had a last column of sinks that was then cut off."""
    softmax = beneath(weights, "slice")
    x = softmax.inputs[0]
    if x.kind == "sub" and x.inputs[1].shape[-1:] == (1,):  # Some subtract each row's largest.
        x = x.inputs[0]
    if softmax is weights:
        return x, None
    if x.kind == "concat" and len(x.inputs) == 2 and weights.attributes["start"] == 0:
        scores, column = x.inputs[0], beneath(x.inputs[1], "expand")
        if scores.shape == weights.shape and column.shape == (1, scores.shape[1], 1, 1):
            return scores, writer.reshape(column, scores.shape[1:2])
    return weights, None


def _factors(writer: Writer, x: Value) -> tuple[Value, Value] | None:
    """The queries and the keys of a product."""
    if x.kind == "matmul":
        q, k = x.inputs
        return q, k if x.attributes["transpose_b"] else writer.swap(k, -1, -2)
    given, _, result = x.attributes["equation"].partition("->")
    first, _, second = given.partition(",")
    if len(x.inputs) != 2 or "." in given or len(depth := set(first) - set(result)) != 1:
        return None
    orders = result[:-1] + "".join(depth), result[:-2] + result[-1] + "".join(depth)
    if [sorted(order) for order in orders] != [sorted(first), sorted(second)]:
        return None
    q = writer.transpose(x.inputs[0], map(first.index, orders[0]))
    return q, writer.transpose(x.inputs[1], map(second.index, orders[1]))


def recover_attention(writer: Writer, result: Type, weights: Value, v: Value) -> Value | None:
    """`weights @ v` as Troupe's op, if the weights are the softmax of a product."""
    if len(result.shape) not in (3, 4) or len(v.shape) != len(result.shape):
        return None
    dropout, rows = 0.0, weights.shape[-2:]
    if (weights := beneath(weights, "reshape")).kind == "dropout":
        dropout, weights = weights.attributes["rate"], beneath(weights.inputs[0], "reshape")
    softmax = beneath(weights, "slice")
    if softmax.kind != "softmax" or softmax.attributes["axis"] != len(softmax.shape) - 1:
        return None
    if weights.shape[-2:] != rows or not _leads_to_product(
        (found := _without_sinks(writer, weights))[0], weights.shape
    ):
        return None
    lead = weights.shape[:2] if len(weights.shape) == 4 else (weights.shape[0], 1)
    scores = Scores(Mask(writer, lead + rows), dropout=dropout, sinks=found[1])
    peeled = _peel(writer, found[0], scores) if dropout < 1 else None
    factors = peeled and _factors(writer, peeled)
    operands = [_as_heads(writer, each, lead) for each in (*factors, v)] if factors else [None]
    fits = product(lead) == product(result.shape[:-2]) and result.shape[:-2] in (
        lead,
        (product(lead),),
    )
    y = None
    if fits and len(weights.shape) in (3, 4) and all(operands):
        q, k, values = filter(None, operands)
        y = _attention(writer, q, k, values, scores)
    if y is None:
        softmax.note = DENSE
    return y and writer.reshape(y, result.shape)


CONVERTERS: Converters = {"scaled_dot_product_attention": _scaled_dot_product}
