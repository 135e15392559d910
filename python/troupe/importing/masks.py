"""Takes attention's dense masks apart: into padding, segments, a window and a bias.

The parts are found from how the mask is built, and each stands for exactly the ops that it
replaces. What is none of the first three stays in the bias.
"""

import math
from dataclasses import dataclass, field

import torch

from troupe.importing.evaluation import ELEMENTWISE, NotEvaluatedError, apply, evaluate, untraced
from troupe.importing.graph import Value, ancestors, beneath
from troupe.importing.sizes import Shape, Symbols, is_symbolic, value_of
from troupe.importing.writer import Writer

Window = tuple[int | None, int | None]  # How far a query sees to the left and to the right.
ORDERINGS = ("less", "less_equal", "greater", "greater_equal")
MOST_PROBED_ELEMENTS = 1 << 23
LONGEST_PROBE = 1 << 21


def hides(number: float | None) -> bool:
    """Whether a score is lost in rounding beside this number."""
    return number is not None and (number <= -1e9 or number == torch.finfo(torch.float16).min)


@dataclass
class Mask:
    writer: Writer
    shape: Shape  # Of the scores: batch, heads, queries, keys.
    keys: list[Value] = field(default_factory=list)  # Each is true for the keys that count.
    segments: Value | None = None
    left: int | None = None
    right: int | None = None
    dense: list[Value] = field(default_factory=list)  # Each is true where a query sees a key.
    biases: list[Value] = field(default_factory=list)
    # How keys are hidden: each use of a number, with the number.
    fills: dict[object, float] = field(default_factory=dict)

    def add(self, term: Value) -> None:
        """Takes in what is added to the scores."""
        if self.writer.scalar(term) == 0:
            return
        kind, operands = self._opened(term)
        if kind == "add" and self._hides_some(term):
            for operand in operands:
                self.add(operand)
        elif (rest := self.fill(term, use=object())) is not term:
            self.add(rest)
        elif kind == "mul" and (factor := self._hiding_operand(operands)) is not None:
            self.fills[object()] = self.writer.scalar(operands[factor])
            self.see(self.writer.negated(operands[1 - factor]))  # As in (1 - mask) * lowest.
        elif not self._add_constant(term):
            self.biases.append(term)

    def fill(self, term: Value, use: object) -> Value:
        """Takes in the `where`s that put a hiding number into a term. Returns what they keep."""
        while True:
            kind, operands = self._opened(term)
            if kind != "where" or (side := self._hiding_operand(operands[1:])) is None:
                return term
            condition, term = operands[0], operands[2 - side]
            number = self.writer.scalar(operands[1 + side])
            self.fills[use, number] = number
            self.see(condition if side else self.writer.negated(condition))
            if not side and self._opened(condition) == ("cast", [beneath(term, "expand")]):
                return self.writer.constant(0)  # It is kept only where it is 0.

    def see(self, seen: Value) -> None:
        """Takes in a tensor that is true, or not 0, where a query sees a key."""
        writer = self.writer
        seen = writer.with_axes(beneath(writer.cast(seen, "BOOL"), "expand"), 4)
        if parts := self._conjuncts(seen):
            for part in parts:
                self.see(part)
        elif writer.scalar(seen) or self._see_segments(seen) or self._see_window(seen):
            return
        elif seen.shape[1:3] == (1, 1):
            self.keys.append(seen)
        else:
            self.dense.append(seen)

    @property
    def may_blind(self) -> bool:
        """Whether some query may see no key at all."""
        return bool(self.keys or self.dense or (self.left is not None and not self._is_square))

    @property
    def _is_square(self) -> bool:
        return bool(self.shape[2] == self.shape[3])

    def _opened(self, value: Value) -> tuple[str, list[Value]]:
        """The elementwise op beneath any broadcasting, with operands that line up with `value`."""
        shape = (value := beneath(value, "expand")).shape
        source = beneath(value, "reshape")
        if source.kind == "expand" and source is not value:  # Its input lines up just as well.
            kind, operands = "expand", list(source.inputs)
        elif source.kind in ELEMENTWISE and source.kind != "stop_gradient":
            kind, operands = source.kind, list(source.inputs)
        else:
            return "", []
        if source is not value:
            old = [axis for axis, size in enumerate(source.shape) if size != 1]
            new = [axis for axis, size in enumerate(shape) if size != 1]
            if [source.shape[axis] for axis in old] != [shape[axis] for axis in new]:
                return "", []
            for number, operand in enumerate(operands):
                own = self.writer.with_axes(operand, len(source.shape)).shape
                sizes = {target: own[axis] for axis, target in zip(old, new, strict=True)}
                moved = [sizes.get(axis, 1) for axis in range(len(shape))]
                operands[number] = self.writer.reshape(operand, moved)
        return self._opened(operands[0]) if kind == "expand" else (kind, operands)

    def _hiding_operand(self, operands: list[Value]) -> int | None:
        return next((n for n, x in enumerate(operands) if hides(self.writer.scalar(x))), None)

    def _hides_some(self, term: Value, depth: int = 4) -> bool:
        """Otherwise a sum stays whole, so that layers which share it still do."""
        operands = self._opened(term)[1] if depth else []
        found = self._hiding_operand(operands) is not None
        return found or any(self._hides_some(each, depth - 1) for each in operands)

    def _conjuncts(self, seen: Value) -> list[Value]:
        writer = self.writer
        kind, operands = self._opened(seen)
        if kind == "logical_and" or (kind == "where" and writer.scalar(operands[2]) == 0):
            return operands[:2]
        if kind == "not_equal" and writer.scalar(operands[1]) == 0:
            return operands[:1]
        inner, parts = self._opened(operands[0]) if kind in ("cast", "logical_not") else ("", [])
        if kind == "cast" and inner == "mul":
            return parts
        if kind == "cast" and inner == "where" and writer.scalar(parts[2]) == 0:
            return parts[:2]
        if kind == "logical_not" and inner == "logical_or":
            return [writer.negated(part) for part in parts]
        if kind == "logical_not" and inner == "logical_not":
            return parts
        is_zero = kind == "logical_not" and inner == "equal" and writer.scalar(parts[1]) == 0
        return parts[:1] if is_zero else []

    def _see_segments(self, seen: Value) -> bool:
        kind, operands = self._opened(seen)
        if kind != "equal" or not self._is_square or operands[0].dtype == "F32":
            return False
        time = self.shape[3]
        shapes = {self.writer.with_axes(each, 4).shape[1:] for each in operands}
        ids, other = (beneath(each, "reshape") for each in operands)
        if shapes != {(1, time, 1), (1, 1, time)} or ids is not other:
            return False
        if ids.is_known:  # As those that transformers derives from positions that simply count.
            try:
                with untraced():
                    probes = [evaluate(ids, sizes) for sizes in self._probe_sizes(ids)]
                    if all(probe.min() == probe.max() for probe in probes):
                        return True
            except NotEvaluatedError:
                pass
        if self.segments is not None:
            return False
        self.segments = self.writer.reshape(ids, (seen.shape[0], time))
        return True

    def _of_one_sample(self, value: Value) -> Value:
        """Drops a batch axis that comes only from broadcasting, as that of compared positions."""
        writer, source = self.writer, beneath(value, "reshape")
        if value.shape[0] == 1 or source.shape[:1] != value.shape[:1]:
            return value
        if source.kind != "expand" and source.kind not in ORDERINGS:
            return value
        operands = [
            self._of_one_sample(writer.with_axes(each, len(source.shape))) for each in source.inputs
        ]
        if any(each.shape[0] != 1 for each in operands):
            return value
        if source.kind == "expand":
            one = writer.expand(operands[0], (1, *source.shape[1:]))
        else:
            one = writer.compare(source.kind, operands[0], operands[1], operands[0].dtype)
        return writer.reshape(one, (1, *value.shape[1:]))

    def _see_window(self, seen: Value) -> bool:
        seen = self._of_one_sample(seen)
        if not seen.is_known or seen.shape[:2] != (1, 1):
            return False
        try:
            with untraced():
                probes = [self._rows(seen, sizes) for sizes in self._probe_sizes(seen)]
                window = _window_of(probes)
        except NotEvaluatedError:
            return False
        if window is None:
            return False
        self.left, self.right = (
            min((reach for reach in both if reach is not None), default=None)
            for both in zip(window, (self.left, self.right), strict=True)
        )
        return True

    def _add_constant(self, term: Value) -> bool:
        """A stored mask of zeros and one hiding number, or a part of one."""
        source = beneath(term, "expand", "reshape", "slice")
        if (elements := self.writer.known(source)) is None or not elements.is_floating_point():
            return False
        with untraced():
            numbers = set(elements.unique().tolist()) - {0}
        if len(numbers) != 1 or not hides(number := numbers.pop()):
            return False
        self.fills[object()] = number
        self.see(self.writer.negated(term))
        return True

    def _probe_sizes(self, value: Value) -> list[Symbols]:
        """The example's, and lengths past every number in the value's making, where allowed."""
        example = self.writer.example_sizes
        numbers = [0]
        for each in ancestors([value]):
            numbers += [size for size in each.shape if not is_symbolic(size)]
            if each.kind == "constant" and not is_symbolic(each.attributes["value"]):
                numbers.append(abs(each.attributes["value"]))
        reach = 2 * int(max(number for number in numbers if number < LONGEST_PROBE)) + 64
        lengths = {s for size in self.shape[2:] if is_symbolic(size) for s in size.free_symbols}
        longer = {
            symbol: int(min(reach + 7 * number, self.writer.shapes.var_to_range[symbol].upper))
            for number, symbol in enumerate(sorted(lengths, key=str))
        }
        return [example, example | longer] if longer else [example]

    def _rows(self, seen: Value, sizes: Symbols) -> tuple[torch.Tensor, torch.Tensor]:
        """For some queries: each key's distance from the query, and whether it is seen."""
        queries, keys = (value_of(size, sizes) for size in self.shape[2:])
        rows = torch.arange(queries)
        if queries * keys > MOST_PROBED_ELEMENTS // 8:
            count = min(32, max(1, MOST_PROBED_ELEMENTS // keys // 4))
            drawn = torch.randint(queries, (2 * count,), generator=torch.Generator().manual_seed(0))
            rows = torch.cat([rows[:count], drawn, rows[-count:]])

        def rows_of(value: Value) -> torch.Tensor:
            """Elementwise ops run on the chosen rows alone, so no cost grows with time squared."""
            kind, operands = self._opened(value)
            if kind:
                source = beneath(beneath(value, "expand"), "reshape", "expand")
                return apply(source, [rows_of(each) for each in operands], sizes)
            whole = evaluate(beneath(value, "expand"), sizes)
            return whole[..., rows, :] if whole.dim() > 1 and whole.shape[-2] > 1 else whole

        distances = torch.arange(keys) - rows[:, None]
        return distances, rows_of(seen).expand(1, 1, *distances.shape)[0, 0]


def _window_of(probes: list[tuple[torch.Tensor, torch.Tensor]]) -> Window | None:
    distances = torch.cat([each.flatten() for each, _ in probes])
    seen = torch.cat([each.flatten() for _, each in probes])
    if not seen.any():
        return None
    lowest, highest = (int(end) for end in distances[seen].aminmax())
    if lowest > 0 or highest < 0 or ((distances >= lowest) & (distances <= highest) != seen).any():
        return None
    return (
        -lowest if lowest > distances.min() else None,
        highest if highest < distances.max() else None,
    )


def blind_rule(mask: Mask, *, added: bool) -> str | None:
    """What Troupe's op must give for a query that sees no key. None if it cannot match PyTorch."""
    if not mask.may_blind or all(number == -math.inf for number in mask.fills.values()):
        return "ZEROS"
    # With two hiding numbers, such a query prefers the keys that are hidden only once.
    return None if len(mask.fills) > 1 else "ADDED" if added else "FILLED"
