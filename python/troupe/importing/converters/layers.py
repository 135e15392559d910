"""Converts products, norms and losses."""

from collections.abc import Sequence
from typing import Any

import torch

from troupe.importing.converters.attention import recover_attention
from troupe.importing.converters.elementwise import Converters
from troupe.importing.graph import CannotConvertError, Type, Value, beneath
from troupe.importing.sizes import Size, product
from troupe.importing.writer import Operand, Writer

MEAN = 1  # Among ATen's reductions of a loss, where 0 is none.


def _with_rows_apart(writer: Writer, x: Value) -> Value:
    """Undoes the flattening of [time, batch] into rows, which no rank could split by sample."""
    source = beneath(x, "reshape")
    for axis in range(len(x.shape), len(source.shape)):
        if product(source.shape[axis:]) == x.shape[-1]:
            return writer.reshape(source, (*source.shape[:axis], x.shape[-1]))
    return x


def _matmul(
    writer: Writer, result: Type, a: Value, b: Value, *, transpose_b: bool = False
) -> Value:
    if attention := None if transpose_b else recover_attention(writer, result, a, b):
        return attention
    if result.dtype != "F32":
        raise CannotConvertError("it multiplies integers")
    a = writer.with_axes(a, 2)
    if len(b.shape) == 1:
        b, transpose_b = writer.with_axes(b, 2), True
    if len(b.shape) == 2:
        a = _with_rows_apart(writer, a)
        if b.kind == "transpose":
            b, transpose_b = b.inputs[0], not transpose_b
    return writer.reshape(writer.matmul(a, b, transpose_b=transpose_b), result.shape)


def _plus_bias(writer: Writer, y: Value, bias: Value) -> Value:
    """Straight after the product, where the two can be one kernel."""
    source = beneath(y, "reshape")
    if len(bias.shape) == 1 and source.shape[-1:] == y.shape[-1:]:
        return writer.reshape(writer.binary("add", source, bias), y.shape)
    return writer.binary("add", y, bias)


def _linear(
    writer: Writer, result: Type, x: Value, weight: Value, bias: Value | None = None
) -> Value:
    y = _matmul(writer, result, x, weight, transpose_b=True)
    return _plus_bias(writer, y, bias) if bias else y


def _add_product(
    writer: Writer,
    result: Type,
    x: Value,
    a: Value,
    b: Value,
    beta: Operand = 1,
    alpha: Operand = 1,
) -> Value:
    y = writer.binary("mul", _matmul(writer, result, a, b), alpha)
    return y if beta == 0 else _plus_bias(writer, y, writer.binary("mul", x, beta))


def _einsum(writer: Writer, result: Type, equation: str, operands: list[Value], **_: Any) -> Value:
    if result.dtype != "F32":
        raise CannotConvertError("it multiplies integers")
    return writer.op("einsum", operands, result.shape, equation=equation.replace(" ", ""))


def _norm(
    kind: str,
    writer: Writer,
    x: Value,
    shape: Sequence[Size],
    affine: list[Value | None],
    eps: float,
) -> Value:
    width = (product(shape),)
    affine[0] = affine[0] or writer.expand(writer.constant(1), width)
    flat = writer.reshape(x, x.shape[: -len(shape)] + width)
    weights = [writer.reshape(each, width) for each in affine if each]
    return writer.reshape(writer.map(kind, flat, *weights, eps=eps), x.shape)


def _layer_norm(
    writer: Writer,
    result: Type,
    x: Value,
    shape: Sequence[Size],
    weight: Value | None = None,
    bias: Value | None = None,
    eps: float = 1e-5,
    *_: Any,
) -> Value:
    return _norm("layer_norm", writer, x, shape, [weight, bias], eps)


def _rms_norm(
    writer: Writer,
    result: Type,
    x: Value,
    shape: Sequence[Size],
    weight: Value | None = None,
    eps: float | None = None,
) -> Value:
    eps = torch.finfo(torch.float32).eps if eps is None else eps
    return _norm("rms_norm", writer, x, shape, [weight], eps)


def by_channel(writer: Writer, kind: str, x: Value, values: Value | None) -> Value:
    if values is None:
        return x
    return writer.binary(kind, x, writer.reshape(values, values.shape + (1,) * (len(x.shape) - 2)))


def _group_norm(
    writer: Writer,
    result: Type,
    x: Value,
    groups: int,
    weight: Value | None = None,
    bias: Value | None = None,
    eps: float = 1e-5,
    *_: Any,
) -> Value:
    width = product([x.shape[1] // groups, *x.shape[2:]])
    grouped = writer.reshape(x, (x.shape[0], groups, width))
    normal = writer.reshape(_norm("layer_norm", writer, grouped, [width], [None], eps), x.shape)
    return by_channel(writer, "add", by_channel(writer, "mul", normal, weight), bias)


def _instance_norm(writer: Writer, result: Type, x: Value, *rest: Any) -> Any:
    weight, bias, mean, _, from_input, _, eps, _ = rest
    if mean or not from_input:
        return NotImplemented
    return _group_norm(writer, result, x, x.shape[1], weight, bias, eps)


def _batch_norm(writer: Writer, result: Type, x: Value, *rest: Any) -> Value:
    weight, bias, mean, variance, training, momentum, eps, _ = rest
    if mean is None:
        axes = [0, *range(2, len(x.shape))]
        centred = writer.binary("sub", x, writer.reduce("mean", x, axes))
        spread = writer.reduce("mean", writer.binary("mul", centred, centred), axes)
        normal = writer.binary(
            "mul", centred, writer.map("rsqrt", writer.binary("add", spread, eps))
        )
        return by_channel(writer, "add", by_channel(writer, "mul", normal, weight), bias)
    if mean.kind != "variable" or variance.kind != "variable":
        raise CannotConvertError("its running statistics are not saved buffers")
    weight = weight or writer.expand(writer.constant(1), mean.shape)
    bias = bias or writer.expand(writer.constant(0), mean.shape)
    inputs = [x, weight, bias, mean, variance]
    if not training:
        return writer.op("batch_norm", inputs, x.shape, eps=eps, momentum=momentum, frozen=True)
    y = writer.distinct_op("batch_norm", inputs, x.shape, eps=eps, momentum=momentum, frozen=False)
    writer.effects.append(y)
    return y


def _dropout(writer: Writer, result: Type, x: Value, rate: float, training: bool) -> Value:
    return writer.distinct_op("dropout", [x], x.shape, rate=rate) if training and rate else x


def _softmax(writer: Writer, result: Type, x: Value, dim: int, *_: Any) -> Value:
    x = writer.with_axes(writer.cast(x, "F32"), 1)
    return writer.reshape(writer.map("softmax", x, axis=dim % len(x.shape)), result.shape)


def _log_softmax(writer: Writer, result: Type, x: Value, dim: int, *_: Any) -> Value:
    x = writer.cast(x, "F32")
    shifted = writer.binary("sub", x, writer.reduce("max", writer.detached(x), [dim]))
    total = writer.reduce("sum", writer.map("exp", shifted), [dim])
    return writer.binary("sub", shifted, writer.map("log", total))


def _reduced(writer: Writer, losses: Value, reduction: int) -> Value:
    if not reduction:
        return losses
    kind = "mean" if reduction == MEAN else "sum"
    return writer.reshape(writer.reduce(kind, losses, range(len(losses.shape))), ())


def _cross_entropy(
    writer: Writer,
    result: Type,
    logits: Value,
    labels: Value,
    weight: Value | None = None,
    reduction: int = MEAN,
    ignore_index: int = -100,
    label_smoothing: float = 0,
) -> Any:
    if weight or labels.dtype == "F32" or len(logits.shape) < 2:
        return NotImplemented
    inputs = [writer.transpose(logits, [0, *range(2, len(logits.shape)), 1]), labels]
    settings = {"ignore_index": ignore_index, "label_smoothing": label_smoothing}
    if reduction == MEAN:
        return writer.op("cross_entropy", inputs, (), **settings)
    losses = writer.op("cross_entropy", inputs, labels.shape, per_token=True, **settings)
    return _reduced(writer, losses, reduction)


def _squared_error(
    writer: Writer, result: Type, a: Value, b: Value, reduction: int = MEAN
) -> Value:
    if reduction == MEAN and a.shape == b.shape:
        return writer.op("mean_squared_error", [writer.cast(x, "F32") for x in (a, b)], ())
    error = writer.binary("sub", a, b)
    return _reduced(writer, writer.binary("mul", error, error), reduction)


CONVERTERS: Converters = {
    **dict.fromkeys(("matmul", "mm", "bmm", "mv", "dot"), _matmul),
    **dict.fromkeys(("addmm", "baddbmm"), _add_product),
    **dict.fromkeys(("softmax", "_softmax"), _softmax),
    **dict.fromkeys(("log_softmax", "_log_softmax"), _log_softmax),
    "linear": _linear,
    "einsum": _einsum,
    "layer_norm": _layer_norm,
    "rms_norm": _rms_norm,
    "group_norm": _group_norm,
    "instance_norm": _instance_norm,
    "batch_norm": _batch_norm,
    "dropout": _dropout,
    "cross_entropy_loss": _cross_entropy,
    "mse_loss": _squared_error,
}
