"""Runs a call under the tracer, as often as it takes to be sure that one graph stands for it.

Tracing follows one path through Python. So where a model branches on a tensor, the other path is
traced too, and where it changes its own attributes, so is its next call.
"""

import builtins
import enum
import sys
import time
import traceback
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import torch
from torch._export.utils import _compiling_state_context
from torch.nn.modules import module as modules

from troupe.errors import RefusedError, TroupeError, UnsupportedError
from troupe.importing import gradients
from troupe.importing.call import Call
from troupe.importing.experts import routed_experts
from troupe.importing.graph import CannotConvertError, Source, Value, ancestors
from troupe.importing.module_state import SCALARS, ModuleState, preserved
from troupe.importing.tracer import StoppedError, Tracer, line_among, tensors_in, user_line
from troupe.importing.writer import Writer

MOST_PATHS = 32
SECONDS_BETWEEN_REPORTS = 5


class Layers(enum.Enum):
    """What the module that follows a branch on chance gives."""

    BY_CHANCE = enum.auto()  # Its result or its input.
    BYPASSED = enum.auto()  # Its input.
    AS_CALLED = enum.auto()  # Its result.


@dataclass
class Trace:
    outputs: dict[str, Value]
    effects: list[Value]
    counts: dict[str, int]
    # By line, how each branch on a tensor went, and where it is.
    branches: dict[str, tuple[bool, str]] = field(compare=False)

    def roots(self) -> list[Value]:
        return [*self.outputs.values(), *self.effects]


class ModelFailedError(RefusedError):
    """The model's own code raised an exception."""

    branches: Mapping[str, tuple[bool, str]] = {}


def refusal(found: Mapping[str, Sequence[str]]) -> UnsupportedError:
    def some(places: Sequence[str]) -> str:
        distinct = list(dict.fromkeys(places))
        more = f" and {len(distinct) - 4} more" if len(distinct) > 4 else ""
        return ", ".join(distinct[:4]) + more

    lines = [f"  {what}, in {some(places)}" for what, places in found.items()]
    return UnsupportedError("\n".join(["Troupe cannot run these parts of the model:", *lines]))


class Passes:
    def __init__(
        self,
        call: Call,
        writer: Writer,
        inputs: Mapping[str, tuple[Any, torch.dtype]],
        free_len: bool,
    ) -> None:
        """`inputs` are shapes and dtypes. With `free_len`, `len()` of a tensor fixes no size."""
        self.call, self.writer, self.inputs, self.free_len = call, writer, inputs, free_len
        self.tracer = Tracer(writer, call.stored, self._decide)
        self._report_at = time.monotonic() + SECONDS_BETWEEN_REPORTS
        self._begin({}, Layers.BY_CHANCE)

    def _begin(self, answers: Mapping[str, bool], layers: Layers) -> None:
        self._answers, self._layers = answers, layers
        self._branches: dict[str, tuple[bool, str]] = {}
        self._random_branches: set[str] = set()
        self._gate: Value | None = None  # Whether the next module runs, if chance decides that.
        self._open: list[tuple[str, Value | None]] = []  # The scope before each running module.

    def trace(self) -> Trace:
        answers: dict[str, bool] = {}
        failure = None
        while True:  # Finds a path on which the model raises nothing.
            try:
                trace = self._steady(answers)
                break
            except ModelFailedError as error:
                failure = failure or error
                untried = [line for line in error.branches if line not in answers]
                if not untried:
                    raise failure from failure.__cause__
                answers[untried[-1]] = True
        random = self._random_branches
        if random:
            trace, answers = self._dropping_layers(trace, answers, random)
        self._check_other_paths(trace, answers, set(random))
        return trace

    def _dropping_layers(
        self, trace: Trace, answers: dict[str, bool], lines: set[str]
    ) -> tuple[Trace, dict[str, bool]]:
        """LayerDrop: one side of a branch on chance alone skips the module that the other runs."""
        for runs in (False, True):
            running, skipping = (answers | dict.fromkeys(lines, side) for side in (runs, not runs))
            try:
                bypassed = self._steady(running, Layers.BYPASSED)
                if bypassed.outputs == self._steady(skipping, Layers.AS_CALLED).outputs:
                    trace = self._steady(running)
                    if not trace.effects:  # A batch norm would go on counting when skipped.
                        return trace, running
            except ModelFailedError:
                continue
        places = [trace.branches[line][1] for line in lines]
        raise refusal({"a branch on a random number that does more than skip a layer": places})

    def _check_other_paths(self, trace: Trace, answers: dict[str, bool], settled: set[str]) -> None:
        """A branch on data is harmless if its other side raises an error, or computes the same."""
        pending = [(answers, trace.branches, settled)]
        for _ in range(MOST_PATHS):
            if not pending:
                return
            answers, branches, settled = pending.pop()
            for line in branches.keys() - settled:
                answer, place = branches[line]
                other = answers | {line: not answer}
                try:
                    taken = self._steady(other)
                except ModelFailedError:
                    continue
                except UnsupportedError:
                    taken = None
                if taken != trace:
                    raise refusal({"a branch on a tensor's value; use torch.where": [place]})
                if taken is not None and taken.branches.keys() - branches.keys():
                    pending.append((other, taken.branches, settled | branches.keys()))
        raise refusal({f"more than {MOST_PATHS} nested branches on tensors": ["the model"]})

    def _steady(self, answers: Mapping[str, bool], layers: Layers = Layers.BY_CHANCE) -> Trace:
        with preserved(self.call.paths) as before:
            trace = self._once(answers, layers, earlier=None)
            if drawn := before.drawn():
                what = f"a draw from {drawn[0]}, which a job would make only once; use torch.rand"
                raise refusal({what: ["the forward pass"]})
            if not (changes := before.changes()):
                return trace
            between = ModuleState(self.call.paths)
            again = self._once(answers, layers, earlier=self.tracer.slots)
            counting = {
                name for name, value in between.changes().items() if isinstance(value, SCALARS)
            }
            stored = self.call.stored.buffers.keys() | self.call.stored.parameters.keys()
            if (
                lasting := counting
                or changes.keys() & stored
                or (changes if again != trace else ())
            ):
                raise refusal({"state that the forward pass changes": sorted(lasting)})
            return trace

    def _once(self, answers: Mapping[str, bool], layers: Layers, earlier: Any) -> Trace:
        tracer = self.tracer
        self._begin(answers, layers)
        tracer.begin(earlier)
        outputs = None
        try:
            with self._tracing():
                given = {name: tracer.input(name, *type) for name, type in self.inputs.items()}
                outputs = {name: tracer.read(each) for name, each in self.call.run(given).items()}
        except TroupeError:
            raise
        except Exception as error:
            self._explain(error)
        trace = Trace(outputs or {}, self.writer.effects, dict(tracer.counts), self._branches)
        everything = [slot.value for _, slot in tracer.slots.values()]
        needed = ancestors(everything if outputs is None else trace.roots())
        found = defaultdict(list)
        for value in needed:
            if value.kind == "unsupported":
                found[value.note].append(value.attributes["place"])
        for hooked, place in tracer.hooked:
            if any(
                hooked.inputs[2] in each.differentiated for each in needed if each is not hooked
            ):
                found["a hook on a tensor that was used before the hook was registered"].append(
                    place
                )
        if found or tracer.refusals:
            raise refusal(found | tracer.refusals)
        return trace

    def _explain(self, error: Exception) -> None:
        """Raises, or adds to the tracer's refusals."""
        tracer = self.tracer
        if tracer.refusals and not isinstance(error, CannotConvertError):
            return  # Which may be its cause.
        line = line_among(reversed(list(traceback.walk_tb(error.__traceback__))))
        place = f"{self.writer.scope or 'the top level'} ({line})"
        if isinstance(error, CannotConvertError | StoppedError):
            tracer.refusals[str(error)].append(place)
        elif type(error).__name__ == "GuardOnDataDependentSymNode":
            tracer.refusals["a branch or a size that depends on a tensor's value"].append(place)
        else:
            reason = str(error).strip().partition("\n")[0]
            failure = ModelFailedError(
                f"in {place} the model raised {type(error).__name__}: {reason}"
            )
            failure.branches = self._branches
            raise failure from error

    @contextmanager
    def _tracing(self) -> Iterator[None]:
        def length(sized: Any, builtin: Any = len) -> Any:
            has_rows = isinstance(sized, torch.Tensor) and sized.dim()
            return sized.shape[0] if has_rows else builtin(sized)

        contexts = [
            # Libraries ask `torch.compiler.is_compiling` or `is_exporting` before they take a
            # shortcut that depends on the data.
            _compiling_state_context(),
            gradients.traced_functions(self.tracer),
            modules.register_module_forward_pre_hook(self._enter),
            modules.register_module_forward_hook(self._leave),
            routed_experts(self.tracer),
            # Choosing among PyTorch's kernels would bind the job to a range of batch sizes.
            torch.backends.nnpack.flags(enabled=False),
            torch.backends.mkldnn.flags(enabled=False, allow_tf32=None, fp32_precision=None),
            torch.compiler.set_stance("force_eager"),
            torch.inference_mode(False),
            torch.enable_grad(),
        ]
        with ExitStack() as stack:
            for context in contexts:
                stack.enter_context(context)
            if self.free_len:
                stack.enter_context(mock.patch.object(builtins, "len", length))
            stack.enter_context(self.tracer.running())
            stack.enter_context(gradients.AutogradCalls(self.tracer))
            yield

    def _decide(self, condition: Value) -> bool:
        line = user_line()
        answer = self._answers.get(line, False)
        self._branches.setdefault(line, (answer, self.tracer.place()))
        if condition.sources & ~Source.SIZE == Source.RANDOM:
            self._random_branches.add(line)
            if line in self._answers and self._layers != Layers.AS_CALLED:
                self._gate = condition if answer else self.writer.negated(condition)
        return answer

    def _enter(self, module: torch.nn.Module, _: Any) -> None:
        self._open.append((self.writer.scope, self._gate))
        self._gate = None
        self.writer.scope = self.call.paths.get(module, self.writer.scope)
        hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
        self.writer.region = hooks and hooks[0]
        if module._backward_hooks or module._backward_pre_hooks:
            raise CannotConvertError("a module's backward hook; register it on a tensor instead")
        if time.monotonic() > self._report_at:
            self._report_at = time.monotonic() + SECONDS_BETWEEN_REPORTS
            print(f"troupe: importing {self.call.name}, at {self.writer.scope}", file=sys.stderr)

    def _leave(self, module: torch.nn.Module, args: Any, result: Any) -> Any:
        gate = self._open[-1][1]
        inputs, outputs = (tensors_in(each)[:1] if gate else [] for each in (args, result))
        if gate and inputs and outputs and isinstance(result, torch.Tensor | tuple):
            x, y = self.tracer.read(inputs[0]), self.tracer.read(outputs[0])
            if x.shape == y.shape:
                value = (
                    x if self._layers == Layers.BYPASSED else self.writer.where(gate, y, x, y.dtype)
                )
                chosen = self.tracer.tensor(value, outputs[0])
                result = (chosen, *result[1:]) if isinstance(result, tuple) else chosen
        self.writer.scope = self._open.pop()[0]
        return result
