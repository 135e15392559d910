"""Finds the ops that models write out in pieces: activations, norms and rotary embeddings.

Models spell each in many ways. So a subgraph is recognised by what it computes on probes, and not
by its form. No import depends on this: what is not recognised stays as the model wrote it.
"""

import math
from collections.abc import Iterator
from functools import partial

import torch
import torch.nn.functional as F

from troupe.importing.evaluation import NotEvaluatedError, evaluate, untraced
from troupe.importing.graph import Source, Value, ancestors
from troupe.importing.sizes import is_symbolic, value_of
from troupe.importing.writer import Writer

ARITHMETIC = frozenset(["add", "sub", "mul", "div", "neg", "pow"])
ACTIVATIONS = frozenset(["tanh", "erf", "sigmoid"])
NORMS = frozenset(["sqrt", "rsqrt", "mean", "sum"])
REARRANGING = frozenset(["reshape", "slice", "concat"])
LONGEST_CHAIN = 24
PROBED_POSITIONS = 64


def recover(writer: Writer, y: Value) -> Value:
    """The value, or one of Troupe's fused ops that computes the same."""
    if y.dtype != "F32" or y.is_known:
        return y
    try:
        if y.kind in ("mul", "div"):
            return _activation(writer, y) or _norm(writer, y) or _norm_weight(writer, y) or y
        if y.kind in ("add", "concat", "reshape") and len(y.shape) == 4:
            return _rotary(writer, y) or y
    except NotEvaluatedError:
        pass
    return y


def _chains(
    end: Value, through: frozenset[str], following: Source
) -> Iterator[tuple[Value, list[Value]]]:
    """Each value of `end`'s type of which it is a function by those ops, with the ops between.

    The nearest comes first. Operands with none of the `following` sources count as constants.
    """
    frontier = {end}
    between: list[Value] = []
    while frontier and len(between) < LONGEST_CHAIN:
        latest = max(frontier, key=lambda value: value.number)
        if latest.kind not in through:
            return
        between.append(latest)
        frontier.remove(latest)
        frontier |= {each for each in latest.inputs if each.sources & following}
        if (
            len(frontier) == 1
            and (x := next(iter(frontier))).shape == end.shape
            and x.dtype == "F32"
        ):
            yield x, list(between)


def _kinds(values: list[Value]) -> set[str]:
    return {value.kind for value in values}


def _only_scalars(x: Value, between: list[Value]) -> bool:
    """Whether the ops take a probe of any shape."""
    others = {each for value in between for each in value.inputs} - {x, *between}
    return all(not each.sources and all(size == 1 for size in each.shape) for each in others)


def _random() -> torch.Generator:
    """Makes imports repeat, and leaves the user's random numbers alone."""
    return torch.Generator().manual_seed(0)


def _activation(writer: Writer, y: Value) -> Value | None:
    for x, between in _chains(y, ARITHMETIC | ACTIVATIONS, ~Source.NONE):
        if ACTIVATIONS.isdisjoint(_kinds(between)) or not _only_scalars(x, between):
            continue
        with untraced():
            probe = torch.linspace(-12, 12, 193)
            matches = partial(torch.allclose, evaluate(y, {}, {x: probe}), rtol=1e-5, atol=1e-5)
            for form in ("tanh", "none"):
                if matches(F.gelu(probe, approximate=form)):
                    return writer.map("gelu", x, tanh=form == "tanh")
            if matches(F.silu(probe)):
                return writer.map("silu", x)
    return None


def _norm(writer: Writer, y: Value) -> Value | None:
    for x, between in _chains(y, ARITHMETIC | NORMS, ~Source.NONE):
        sums = [each for each in between if each.kind in ("mean", "sum")]
        if not sums or any(each.attributes["axes"] != [len(x.shape) - 1] for each in sums):
            continue
        if is_symbolic(width := x.shape[-1]) or not _only_scalars(x, between):
            continue
        numbers = {writer.scalar(each) for value in between for each in value.inputs}
        ones = writer.expand(writer.constant(1), [width])
        with untraced():
            # Eps shows only in the rows that are small.
            rows = torch.logspace(-7, 1, 17)[:, None] * torch.randn(17, width, generator=_random())
            probe = rows.reshape(17, *[1] * (len(x.shape) - 2), width)[: 17 * (len(x.shape) > 1)]
            matches = partial(torch.allclose, evaluate(y, {}, {x: probe}), rtol=1e-4, atol=1e-6)
            for eps in sorted(number for number in numbers if number and 0 < number < 1):
                for kind in ("rms_norm", "layer_norm") if len(probe) else ():
                    if matches(getattr(F, kind)(probe, [width], eps=eps)):
                        return writer.map(kind, x, ones, eps=eps)
    return None


def _norm_weight(writer: Writer, y: Value) -> Value | None:
    for norm, weight in (y.inputs, y.inputs[::-1]) if y.kind == "mul" else ():
        is_bare = norm.kind in ("rms_norm", "layer_norm") and len(norm.inputs) == 2
        if is_bare and writer.scalar(norm.inputs[1]) == 1 and weight.shape == norm.shape[-1:]:
            return writer.map(norm.kind, norm.inputs[0], weight, **norm.attributes)
    return None


def _turned(x: torch.Tensor, angles: torch.Tensor, interleaved: bool) -> torch.Tensor:
    a, b = (x[..., 0::2], x[..., 1::2]) if interleaved else x.chunk(2, -1)
    pairs = [a * angles.cos() - b * angles.sin(), b * angles.cos() + a * angles.sin()]
    return (torch.stack(pairs, -1).flatten(-2) if interleaved else torch.cat(pairs, -1)).float()


def _rotary(writer: Writer, y: Value) -> Value | None:
    for x, between in _chains(y, ARITHMETIC | REARRANGING, Source.PARAMETER):
        if not {"mul", "concat"} <= _kinds(between) or is_symbolic(x.shape[3]) or x.shape[3] % 2:
            continue
        tables = {each for value in between for each in value.inputs} - {x, *between}
        read = [each for each in ancestors(tables) if each.kind == "input"]
        if len(read) > 1 or any(each.dtype == "F32" or each.shape != x.shape[::2] for each in read):
            return None
        # Every layer has the same ops and tables, and only another x.
        key = (x.shape, frozenset(tables), *(f"{each.kind}{each.attributes}" for each in between))
        if key not in writer.probed:
            with untraced():
                writer.probed[key] = _rotary_settings(writer, x, y, read)
        if settings := writer.probed[key]:
            positions = read[0] if read else writer.arange(x.shape[2], "I32")
            return writer.map("rotary", x, positions, **settings)
    return None


def _rotary_settings(
    writer: Writer, x: Value, y: Value, read: list[Value]
) -> dict[str, float | bool] | None:
    sizes = {symbol: min(size, PROBED_POSITIONS) for symbol, size in writer.example_sizes.items()}
    if x.shape[0] in sizes:
        sizes[x.shape[0]] = 2
    batch, _, time, width = shape = [value_of(size, sizes) for size in x.shape]
    if time < 2:
        return None
    positions = torch.arange(time).expand(batch, time)
    if read:
        positions = torch.randint(4096, (batch, time), generator=_random())
        positions[:, 1] = 1
    given = dict.fromkeys(read, positions)
    probe = torch.randn(shape, generator=_random())
    for interleaved in (False, True):
        # At position 1 each pair turns by its frequency, which a unit vector shows.
        firsts = torch.arange(width) % 2 == 0 if interleaved else torch.arange(width) < width // 2
        unit = evaluate(y, sizes, {**given, x: firsts.float().expand(shape)})[0, 0, 1].double()
        found = torch.atan2(unit[~firsts], unit[firsts])
        if not 0 < found[-1] <= 1 + 1e-6:
            continue
        base = float(f"{math.exp(-math.log(found[-1]) * width / max(1, width - 2)):.4g}")
        frequencies = base ** (-torch.arange(0, width, 2, dtype=torch.float64) / width)
        wanted = _turned(probe, positions[:, None, :, None] * frequencies, interleaved)
        # Models work the angles out in float32.
        tolerance = 1e-5 + 1e-6 * int(positions.max())
        if torch.allclose(found, frequencies, 1e-5, 0) and torch.allclose(
            evaluate(y, sizes, {**given, x: probe}), wanted, 0, tolerance
        ):
            return {"base": base, "interleaved": interleaved}
    return None
