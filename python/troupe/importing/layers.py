"""Converts products, layers and losses."""

import math
import warnings
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from troupe.importing.elementwise import Converters
from troupe.importing.graph import CannotConvertError
from troupe.importing.writer import Value, Writer

MEAN, SUM = 1, 2  # ATen's reductions of a loss.
Pair = Sequence[int]


def _matmul(
    writer: Writer, result: Value, a: Value, b: Value, *, transpose_b: bool = False
) -> Value:
    a = a if len(a.shape) > 1 else writer.reshape(a, (1, *a.shape))
    if len(b.shape) == 1:
        b, transpose_b = writer.reshape(b, (1, *b.shape)), True
    return writer.reshape(writer.matmul(a, b, transpose_b=transpose_b), result.shape)


def _linear(
    writer: Writer, result: Value, x: Value, weight: Value, bias: Value | None = None
) -> Value:
    product = _matmul(writer, result, x, weight, transpose_b=True)
    return writer.binary("add", product, bias) if bias else product


def _add_product(
    writer: Writer, result: Value, x: Value, a: Value, b: Value, beta: float = 1, alpha: float = 1
) -> Value:
    def scaled(term: Value, factor: float) -> Value:
        return term if factor == 1 else writer.binary("mul", term, factor)

    product = scaled(writer.matmul(a, b), alpha)
    return writer.binary("add", product, scaled(x, beta)) if beta else product


def _norm(
    kind: str,
    writer: Writer,
    x: Value,
    shape: Sequence[int],
    affine: list[Value | None],
    eps: float,
) -> Value:
    width = (math.prod(shape),)
    affine[0] = affine[0] or writer.constant(1, shape=width)
    flat = writer.reshape(x, x.shape[: -len(shape)] + width)
    weights = [writer.reshape(each, width) for each in affine if each]
    return writer.reshape(writer.map(kind, flat, *weights, eps=eps), x.shape)


def _layer_norm(
    writer: Writer,
    result: Value,
    x: Value,
    shape: Sequence[int],
    weight: Value | None = None,
    bias: Value | None = None,
    eps: float = 1e-5,
    *_: Any,
) -> Value:
    return _norm("layer_norm", writer, x, shape, [weight, bias], eps)


def _rms_norm(
    writer: Writer,
    result: Value,
    x: Value,
    shape: Sequence[int],
    weight: Value | None = None,
    eps: float | None = None,
) -> Value:
    eps = torch.finfo(torch.float32).eps if eps is None else eps
    return _norm("rms_norm", writer, x, shape, [weight], eps)


def _by_channel(writer: Writer, kind: str, x: Value, values: Value | None) -> Value:
    if values is None:
        return x
    return writer.binary(kind, x, writer.reshape(values, values.shape + (1,) * (len(x.shape) - 2)))


def _group_norm(
    writer: Writer,
    result: Value,
    x: Value,
    groups: int,
    weight: Value | None = None,
    bias: Value | None = None,
    eps: float = 1e-5,
    *_: Any,
) -> Value:
    grouped = writer.reshape(x, (x.shape[0], groups, math.prod(x.shape[1:]) // groups))
    normal = _norm("layer_norm", writer, grouped, grouped.shape[2:], [None], eps)
    scaled = _by_channel(writer, "mul", writer.reshape(normal, x.shape), weight)
    return _by_channel(writer, "add", scaled, bias)


def _batch_norm(
    writer: Writer,
    results: list[Value],
    x: Value,
    weight: Value | None,
    bias: Value | None,
    mean: Value,
    variance: Value,
    *rest: Any,
) -> tuple[Value | None, ...]:
    *training, momentum, eps = rest
    weight = weight or writer.constant(1, shape=mean.shape)
    bias = bias or writer.constant(0, shape=mean.shape)
    settings = {"eps": eps, "momentum": momentum, "frozen": not any(training)}
    y = writer.map("batch_norm", x, weight, bias, mean, variance, **settings)
    return y, None, None, mean, variance  # Troupe updates the last two in place.


def _embedding(
    writer: Writer, result: Value, table: Value, ids: Value, padding: int = -1, *flags: bool
) -> Value:
    if any(flags[:1]):
        raise CannotConvertError("it scales its gradient by frequency")
    index = padding if padding >= 0 else None
    return writer.op("embedding", [table, ids], result.shape, padding_index=index)


def _dropout(writer: Writer, result: Any, x: Value, rate: float, training: bool) -> Value:
    return writer.map("dropout", x, rate=rate) if training and rate else x


def _pair(values: Pair, default: Pair = ()) -> list[int]:
    return (list(values or default) * 2)[:2]


def _convolution(
    writer: Writer,
    result: Value,
    x: Value,
    weight: Value,
    bias: Value | None = None,
    stride: Pair = (1,),
    padding: Pair | str = (0,),
    dilation: Pair = (1,),
    groups: int = 1,
) -> Value:
    stride, dilation = _pair(stride), _pair(dilation)
    if isinstance(padding, str):
        reach = [gap * (size - 1) for gap, size in zip(dilation, weight.shape[2:], strict=False)]
        if padding == "same" and any(each % 2 for each in reach):
            raise CannotConvertError("'same' padding needs a kernel of odd size")
        padding = [each // 2 if padding == "same" else 0 for each in reach]
    padding, shape = _pair(padding), result.shape
    if len(weight.shape) == 3:  # As an image of one row.
        x, weight = (writer.reshape(t, (*t.shape[:2], 1, t.shape[2])) for t in (x, weight))
        stride[0], padding[0], dilation[0], shape = 1, 0, 1, (*shape[:2], 1, shape[2])
    settings = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    y = writer.op("conv2d", [x, weight], shape, **settings)
    return _by_channel(writer, "add", writer.reshape(y, result.shape), bias)


def _pool(
    kind: str,
    writer: Writer,
    result: Value,
    x: Value,
    kernel: Pair,
    stride: Pair = (),
    padding: Pair = (0,),
    *rest: Any,
) -> Value:
    kernel, stride, padding = _pair(kernel), _pair(stride, kernel), _pair(padding)
    sides = zip(x.shape[2:], kernel, stride, padding, strict=False)
    if tuple((size + 2 * pad - k) // step + 1 for size, k, step, pad in sides) != result.shape[2:]:
        raise CannotConvertError("it has ceil_mode or a dilation")
    if kind == "max_pool2d" and any(gap != 1 for gaps in rest[:1] for gap in gaps):
        raise CannotConvertError("it has a dilation")
    if kind == "avg_pool2d" and (any(rest[2:]) or (any(padding) and not all(rest[1:2]))):
        raise CannotConvertError("it does not divide by the size of the window")
    return writer.op(kind, [x], result.shape, kernel=kernel, stride=stride, padding=padding)


def _adaptive_average(writer: Writer, result: Value, x: Value, sizes: Pair) -> Value:
    if all(size == 1 for size in sizes):
        return writer.reduce("mean", x, range(2, len(x.shape)))
    if len(sizes) != 2 or any(whole % size for whole, size in zip(x.shape[2:], sizes, strict=True)):
        raise CannotConvertError("its windows differ in size")
    kernel = [whole // size for whole, size in zip(x.shape[2:], sizes, strict=True)]
    return _pool("avg_pool2d", writer, result, x, kernel)


def _softmax(writer: Writer, result: Value, x: Value, dim: int, *_: Any) -> Value:
    return writer.map("softmax", x, axis=dim)


def _log_softmax(writer: Writer, result: Value, x: Value, dim: int, *_: Any) -> Value:
    shifted = writer.binary("sub", x, writer.reduce("max", writer.map("stop_gradient", x), [dim]))
    total = writer.reduce("sum", writer.map("exp", shifted), [dim])
    return writer.binary("sub", shifted, writer.map("log", total))


def _reduced(writer: Writer, losses: Value, reduction: int) -> Value:
    return writer.op("mean" if reduction == MEAN else "sum", [losses], ()) if reduction else losses


def _cross_entropy(
    writer: Writer,
    result: Value,
    logits: Value,
    labels: Value,
    weight: Value | None = None,
    reduction: int = MEAN,
    ignore_index: int = -100,
    label_smoothing: float = 0,
) -> Value:
    if weight or (labels.dtype == "F32" and label_smoothing):
        raise CannotConvertError("it has class weights, or smooths labels that are probabilities")
    if labels.dtype == "F32":
        terms = writer.binary("mul", _log_softmax(writer, logits, logits, 1), labels)
        return writer.reshape(
            _reduced(writer, writer.map("neg", writer.reduce("sum", terms, [1])), reduction),
            result.shape,
        )
    classes_last = writer.transpose(logits, [0, *range(2, len(logits.shape)), 1])
    settings = {"ignore_index": ignore_index, "label_smoothing": label_smoothing}
    if reduction == MEAN:
        return writer.op("cross_entropy", [classes_last, labels], (), **settings)
    losses = writer.op(
        "cross_entropy", [classes_last, labels], labels.shape, per_token=True, **settings
    )
    return _reduced(writer, losses, reduction)


def _negative_log_likelihood(
    writer: Writer,
    result: Value,
    x: Value,
    labels: Value,
    weight: Value | None = None,
    reduction: int = MEAN,
    ignore_index: int = -100,
) -> Value:
    if weight:
        raise CannotConvertError("it has class weights")
    counted = writer.binary("not_equal", labels, ignore_index, "I64", "BOOL")
    ids = writer.reshape(writer.where(counted, labels, 0, "I64"), x.with_size(1, 1))
    picked = writer.reshape(writer.op("gather", [x, ids], ids.shape, axis=1), labels.shape)
    total = _reduced(writer, writer.where(counted, writer.map("neg", picked), 0), reduction and SUM)
    if reduction != MEAN:
        return total
    return writer.binary("div", total, _reduced(writer, writer.cast(counted, "F32"), SUM))


def _squared_error(
    writer: Writer, result: Value, a: Value, b: Value, reduction: int = MEAN
) -> Value:
    if reduction == MEAN and a.shape == b.shape:
        return writer.op("mean_squared_error", [a, writer.cast(b, "F32")], ())
    error = writer.binary("sub", a, b)
    return _reduced(writer, writer.binary("mul", error, error), reduction)


def _binary_cross_entropy(writer: Writer, result: Value, x: Value, y: Value, *rest: Any) -> Value:
    if any(rest[:2]):
        raise CannotConvertError("it has weights")
    # The logits of two classes are x and 0.
    column = writer.reshape(x, (*x.shape, 1))
    logits = writer.op("pad", [column], (*x.shape, 2), axis=-1, after=1)
    logs = _log_softmax(writer, logits, logits, -1)
    log_of_zero = writer.reshape(writer.slice(logs, -1, 1, 2), x.shape)
    losses = writer.map("neg", writer.binary("add", log_of_zero, writer.binary("mul", x, y)))
    return _reduced(writer, losses, rest[2] if len(rest) > 2 else MEAN)


def _attention(
    writer: Writer,
    result: Value,
    query: Value,
    key: Value,
    value: Value,
    padding: Value | None,
    segments: Value | None,
    *,
    inverted: bool,
    **settings: Any,
) -> Value:
    inputs = [query, key, value]
    rows = (key.shape[0], key.shape[2])
    if padding:
        keys = writer.cast(writer.reshape(padding, rows), "BOOL")
        inputs.append(writer.map("logical_not", keys) if inverted else keys)
    if segments:
        inputs.append(writer.cast(writer.reshape(segments, rows), "I64"))
    flags = {"key_mask": bool(padding), "segment_ids": bool(segments)}
    return writer.op("attention", inputs, result.shape, **settings, **flags)


def _dense_attention(
    writer: Writer,
    result: Value,
    query: Value,
    key: Value,
    value: Value,
    mask: Value | None = None,
    dropout: float = 0,
    causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Value:
    if causal or enable_gqa:
        raise CannotConvertError("is_causal and enable_gqa need four axes and a plain mask")
    warnings.warn(
        "an attention has a mask or a shape that Troupe's op cannot take, so the job stores its "
        "time-by-time scores",
        stacklevel=2,
    )
    scores = writer.matmul(query, key, transpose_b=True)
    scores = writer.binary("mul", scores, query.shape[-1] ** -0.5 if scale is None else scale)
    if mask and mask.dtype == "BOOL":
        weights = writer.map("softmax", writer.where(mask, scores, -1e30), axis=-1)
        weights = writer.where(mask, weights, 0)  # For a query that sees no key.
    else:
        weights = writer.map("softmax", writer.binary("add", scores, mask or 0), axis=-1)
    return writer.matmul(_dropout(writer, None, weights, dropout, True), value)


def _rotary(
    writer: Writer, result: Value, x: Value, positions: Value | None, base: float, interleaved: bool
) -> Value:
    time = x.shape[2]
    positions = positions or writer.op("arange", [], (time,), "I32", stop=time, dtype="I32")
    return writer.map("rotary", x, positions, base=base, interleaved=interleaved)


CONVERTERS: Converters = {
    **dict.fromkeys(("matmul", "mm", "bmm"), _matmul),
    **dict.fromkeys(("addmm", "baddbmm"), _add_product),
    **dict.fromkeys(("conv1d", "conv2d"), _convolution),
    **dict.fromkeys(("softmax", "_softmax"), _softmax),
    **dict.fromkeys(("log_softmax", "_log_softmax"), _log_softmax),
    **dict.fromkeys(("adaptive_avg_pool1d", "adaptive_avg_pool2d"), _adaptive_average),
    **{name: partial(_pool, name) for name in ("max_pool2d", "avg_pool2d")},
    "linear": _linear,
    "einsum": lambda writer, result, equation, operands, **_: writer.op(
        "einsum", operands, result.shape, equation=equation
    ),
    "layer_norm": _layer_norm,
    "rms_norm": _rms_norm,
    "group_norm": _group_norm,
    "_native_batch_norm_legit_functional": _batch_norm,
    "_native_batch_norm_legit_no_training": _batch_norm,
    "embedding": _embedding,
    "dropout": _dropout,
    "native_dropout": lambda *arguments: (_dropout(*arguments), None),
    "cross_entropy_loss": _cross_entropy,
    "nll_loss_nd": _negative_log_likelihood,
    "mse_loss": _squared_error,
    "binary_cross_entropy_with_logits": _binary_cross_entropy,
    "attention": _attention,
    "scaled_dot_product_attention": _dense_attention,
    "rotary": _rotary,
}
