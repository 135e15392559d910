"""Runs a forward pass on tensors that have only shapes, and writes each op that it calls.

Autograd is off, so ops such as `linear` and `layer_norm` arrive whole. One that has no converter is
replaced by its decomposition, whose ops arrive here in turn.
"""

import sys
import traceback
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from torch._decomp import decomposition_table
from torch._dispatch.python import enable_python_dispatcher
from torch._ops import OpOverload as Op
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensor,
    FakeTensorMode,
)
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from troupe.importing import gradients
from troupe.importing.aliasing import Memory, Slot, View
from troupe.importing.complex_numbers import ComplexNumbers, is_complex
from troupe.importing.converters import CONVERTERS
from troupe.importing.converters.shapes import write_through
from troupe.importing.decompositions import DECOMPOSITIONS, FALLBACKS
from troupe.importing.evaluation import untraced
from troupe.importing.graph import CannotConvertError, Source, Type, Value, dtype_of
from troupe.importing.randomness import DRAWS
from troupe.importing.sizes import shape_of, size_of
from troupe.importing.stored import COUNTER, LARGEST_LITERAL, Stored
from troupe.importing.writer import Writer

aten = torch.ops.aten
Keys = torch._C.DispatchKey

Arguments = tuple[Sequence[Any], dict[str, Any]]

CPU = torch.device("cpu")
DATA_DEPENDENT_SIZE = "its size depends on the data"
# They answer from a tensor's shape or dtype, or only check something.
QUERIES = frozenset(
    "device sym_size sym_stride sym_numel sym_storage_offset sym_is_contiguous size stride dim "
    "numel is_contiguous is_same_size is_floating_point is_complex is_conj is_neg is_signed "
    "result_type promote_types can_cast layout _has_compatible_shallow_copy_type is_pinned".split()
)
NUMBERS = frozenset(["is_nonzero", "item", "_local_scalar_dense"])  # They give one to Python.
CHECKS = frozenset(["_assert_async", "_assert_scalar", "_assert_tensor_metadata"])
# By an op that works in place, the one that does not, where their names differ by more than "_".
OUT_OF_PLACE = {
    "normal_": "normal_functional",
    "_index_put_impl_": "_index_put_impl",
    **{f"__i{name}__": f"__{name}__" for name in ("and", "or", "xor", "lshift", "rshift")},
}


class SizesFixed(BaseException):
    """The model needs a value for some named size. Nothing in the model may catch this."""


class StoppedError(Exception):
    """The trace cannot go on, and its tracer's `refusals` say why."""


def user_line() -> str:
    """The innermost line of the stack that is neither PyTorch's nor this package's."""
    return line_among(traceback.walk_stack(sys._getframe()))


def line_among(frames: Any) -> str:
    own = tuple(str(Path(file).parent) + "/" for file in (torch.__file__, Path(__file__).parent))
    for frame, line in frames:
        if not frame.f_code.co_filename.startswith((*own, "<frozen", traceback.__file__)):
            return f"{frame.f_code.co_filename}:{line}"
    return ""


def name_of(op: Op) -> str:
    return str(op._opname)


def tensors_in(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def out_of_place(op: Op) -> Any:
    name = name_of(op)
    packet = getattr(aten, OUT_OF_PLACE.get(name, name.removesuffix("_")), None)
    return getattr(packet, op._overloadname, packet) if name.endswith("_") else packet


class Tracer(TorchDispatchMode):
    def __init__(self, writer: Writer, stored: Stored, decide: Callable[[Value], bool]) -> None:
        super().__init__()
        self.writer, self.stored, self.decide = writer, stored, decide
        self.fakes = FakeTensorMode(shape_env=writer.shapes, allow_non_fake_inputs=True)
        self.autograd_keys: Any = None  # The dispatcher's settings with autograd on.
        self.begin()

    def begin(self, earlier: dict[int, tuple[torch.Tensor, Slot]] | None = None) -> None:
        """`earlier` are the tensors of the last trace, which the model may have kept."""
        self.writer.begin_trace()
        self.earlier = earlier or {}
        # By id. Each entry holds its tensor, so that the id stays taken.
        self.slots: dict[int, tuple[torch.Tensor, Slot]] = {}
        self.twins: dict[int, FakeTensor] = {}  # Of the real tensors.
        self.real: dict[int, torch.Tensor] = {}  # By the twin's id.
        self.counts: Counter[str] = Counter()  # What the pass adds to batch norm's counters.
        self.refusals: dict[str, list[str]] = defaultdict(list)  # By what, where.
        self.hooked: list[tuple[Value, str]] = []  # The values that have a hook, with its place.
        self._decomposing: list[Op] = []
        self._complex = ComplexNumbers(self)

    @contextmanager
    def running(self) -> Iterator[None]:
        with ExitStack() as stack:
            for context in (self.fakes, enable_python_dispatcher(), self):
                stack.enter_context(context)
            self.autograd_keys = (
                torch._C._dispatch_tls_local_include_set(),
                torch._C._dispatch_tls_local_exclude_set(),
            )
            for key in (Keys.AutogradFunctionality, Keys.AutogradOther, Keys.ADInplaceOrView):
                stack.enter_context(torch._C._SetExcludeDispatchKeyGuard(key, True))
            stack.enter_context(
                torch._C._SetExcludeDispatchKeyGuard(Keys.AutogradNestedTensor, True)
            )
            yield

    def place(self) -> str:
        return f"{self.writer.scope or 'the top level'} ({user_line()})"

    def refuse(self, what: str) -> None:
        self.refusals[what].append(self.place())

    def bind(self, tensor: torch.Tensor, slot: Slot) -> torch.Tensor:
        self.slots[id(tensor)] = tensor, slot
        return tensor

    def slot(self, tensor: torch.Tensor) -> Slot:
        if id(tensor) in self.slots:
            return self.slots[id(tensor)][1]
        if not isinstance(tensor, FakeTensor):
            slot = Slot(
                self.stored.value_of(self.writer, tensor), Memory(self.stored.describe(tensor))
            )
            self.bind(tensor, slot)
            slot.value = gradients.with_parameter_hooks(self, tensor, slot.value)
            return slot
        _, kept = self.earlier.get(id(tensor), (None, None))
        if kept is None or not (kept.memory.owner or kept.read(self.writer).is_known):
            raise CannotConvertError("it reads a tensor that an earlier forward pass left")
        self.bind(tensor, kept)
        return kept

    def twin(self, tensor: torch.Tensor) -> torch.Tensor:
        """The tensor with only shapes that stands for a real one."""
        if isinstance(tensor, FakeTensor):
            return tensor
        if id(tensor) not in self.twins:
            twin = torch.empty_strided(
                tensor.shape, tensor.stride(), dtype=tensor.dtype, device=CPU
            )
            self.twins[id(tensor)] = self.bind(twin, self.slot(tensor))
            self.real[id(twin)] = tensor
        return self.twins[id(tensor)]

    def read(self, tensor: torch.Tensor) -> Value:
        """What an op that takes the tensor now gets."""
        value = self.slot(tensor).read(self.writer)
        real = self.real.get(id(tensor))
        switched_off = real is not None and not real.requires_grad
        return self.writer.detached(value) if switched_off or not torch.is_grad_enabled() else value

    def tensor(self, value: Value, like: torch.Tensor) -> torch.Tensor:
        """A new tensor of another's type that holds the value."""
        with self.unseen():
            return self.bind(torch.empty(like.shape, dtype=like.dtype, device=CPU), Slot(value))

    @contextmanager
    def unseen(self) -> Iterator[None]:
        """Ops only work out shapes."""
        with (
            torch.utils._python_dispatch._disable_current_modes(),
            self.fakes,
            torch._C.DisableTorchFunction(),
        ):
            yield

    def __torch_dispatch__(
        self, op: Op, _: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if name_of(op) in QUERIES:
            return op(*args, **kwargs)
        if name_of(op) in CHECKS or op.namespace == "profiler":
            return None if name_of(op) in CHECKS else self._untraced(op, args, kwargs)
        if is_complex(op, tensors_in(args)):
            return self._on_complex_numbers(op, args, kwargs)
        try:
            args, kwargs = pytree.tree_map(self._prepared, (args, kwargs))
        except CannotConvertError as reason:  # Nothing can stand for that argument.
            self.refuse(self._describe(op, str(reason)))
            raise StoppedError from None
        try:
            result = self._dispatch(op, args, kwargs)
        except CannotConvertError as reason:
            result = self._stand_in(op, (args, kwargs), str(reason))
        except (DataDependentOutputException, DynamicOutputShapeException):
            self.refuse(self._describe(op, DATA_DEPENDENT_SIZE))
            raise StoppedError from None
        if not self.writer.example_sizes.keys().isdisjoint(self.writer.shapes.replacements):
            raise SizesFixed
        return result

    def _on_complex_numbers(self, op: Op, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        try:
            return self._complex.dispatch(op, args, kwargs)
        except CannotConvertError as reason:
            self.refuse(self._describe(op, str(reason)))
            raise StoppedError from None

    def _untraced(self, op: Op, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        with untraced():
            return op(*args, **kwargs)

    def _prepared(self, argument: Any) -> Any:
        """Where the model's tensors lie makes no difference to the job."""
        if isinstance(argument, torch.Tensor):
            return self.twin(argument)
        return CPU if isinstance(argument, torch.device) else argument

    def _describe(self, op: Op, reason: str) -> str:
        name = (self._decomposing or [op])[0].overloadpacket
        return f"{name} ({reason})" if reason else str(name)

    def _stand_in(self, op: Op, arguments: Arguments, reason: str) -> Any:
        """Lets the trace go on, so that one error lists all that the job needs and Troupe lacks."""
        what = self._describe(op, reason)
        if op._schema.is_mutable:
            self.refuse(what)
            return arguments[0][0]
        try:
            result = op(*arguments[0], **arguments[1])
        except (DataDependentOutputException, DynamicOutputShapeException):
            what = self._describe(op, reason or DATA_DEPENDENT_SIZE)
            result = None
        if not tensors_in(result):
            self.refuse(what)
            raise StoppedError
        inputs = [self.read(each) for each in tensors_in(arguments) if id(each) in self.slots]
        for tensor in tensors_in(result):
            dtype = "F32" if tensor.is_complex() else dtype_of(tensor.dtype)
            value = self.writer.distinct_op("unsupported", inputs, shape_of(tensor.shape), dtype)
            value.note, value.attributes = what, {"place": self.place()}
            self.bind(tensor, Slot(value))
        return result

    def _dispatch(self, op: Op, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        name = name_of(op)
        if name in NUMBERS:
            return self._number(args[0], as_bool=name == "is_nonzero")
        if name == "detach":
            view = op(*args)
            return self.bind(view, self.slot(args[0]).child(self._detached(args[0]), None))
        if op._schema.is_mutable:
            return self._mutate(op, args, kwargs)
        if gradients.needs_pytorchs_gradient(op, args, kwargs) and any(
            self.read(each).grad for each in tensors_in((args, kwargs))
        ):
            return gradients.by_pytorchs_formula(self, op, args, kwargs)
        attempts: list[Any] = [
            DRAWS.get(name),
            DECOMPOSITIONS.get(name) if op.namespace in ("aten", "prims") else None,
            self._convert,
            FALLBACKS.get(name),
            op.decompose,
            self._fold,
            None if op.is_view else decomposition_table.get(op),
        ]
        for attempt in filter(None, attempts):
            if attempt in (self._convert, self._fold):
                result = attempt(op, args, kwargs)
            else:
                result = self._decompose(op, attempt, args, kwargs)
            if result is not NotImplemented:
                return result
        raise CannotConvertError

    def _detached(self, tensor: torch.Tensor) -> Value:
        return self.writer.detached(self.slot(tensor).read(self.writer))

    def _decompose(self, op: Op, parts: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if self._decomposing.count(op) > 3:  # Two decompositions are in terms of each other.
            raise CannotConvertError
        self._decomposing.append(op)
        try:
            with self:
                result = parts(*args, **kwargs)
                # Some give an input itself, where PyTorch's kernel would give a copy.
                is_new = not any(each.alias_info for each in op._schema.returns)
                if is_new and parts != op.decompose and isinstance(result, torch.Tensor):
                    return result.clone()
                return result
        finally:
            self._decomposing.pop()

    def _operand(self, argument: Any) -> Any:
        if isinstance(argument, torch.Tensor):
            return self.read(argument)
        if isinstance(argument, torch.SymFloat | torch.SymBool):
            return argument.node.expr
        return size_of(argument)

    def _type(self, result: Any) -> Any:
        if isinstance(result, list | tuple):
            return [self._type(each) for each in result]
        self.writer.dtypes_seen.add(result.dtype)
        type = Type(shape_of(result.shape), dtype_of(result.dtype))
        used = {s for size in type.shape for s in getattr(size, "free_symbols", ())}
        if not used <= self.writer.example_sizes.keys():
            raise DynamicOutputShapeException(None)
        return type

    def _convert(self, op: Op, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        name = name_of(op)
        if name not in CONVERTERS or op.namespace not in ("aten", "prims"):
            return NotImplemented
        result = op(*args, **kwargs)
        if args and result is args[0]:
            return result
        if not self.writer.example_sizes.keys().isdisjoint(self.writer.shapes.replacements):
            raise SizesFixed
        type = self._type(result)
        operands, named = pytree.tree_map(self._operand, (args, kwargs))
        values = CONVERTERS[name](self.writer, type, *operands, **named)
        if values is NotImplemented:
            return values
        if not isinstance(result, torch.Tensor):
            for tensor, value in zip(result, values, strict=True):
                if value is not None:
                    self.bind(tensor, Slot(value))
            return result
        if not (
            args and isinstance(args[0], torch.Tensor) and torch._C._is_alias_of(result, args[0])
        ):
            return self.bind(result, Slot(self._wrapped(values, result.dtype)))

        def read(parent: Value) -> Value:
            value: Value = CONVERTERS[name](
                self.writer, Type(type.shape, parent.dtype), parent, *operands[1:], **named
            )
            return value

        parent = self.slot(args[0])
        if operands[0] is not parent.read(self.writer):
            parent = parent.child(operands[0], None)
        view = View(read, write_through(self.writer, name, operands[1:], read))
        return self.bind(result, parent.child(values, view))

    def _wrapped(self, value: Value, dtype: torch.dtype) -> Value:
        """Troupe's narrowest integers have 32 bits."""
        if value.dtype != "I32" or dtype.itemsize >= 4 or self.writer.scalar(value) in (0, 1):
            return value
        if value.kind == "cast" and value.inputs[0].dtype == "BOOL":
            return value
        writer, span = self.writer, 256**dtype.itemsize
        above = writer.binary("sub", value, torch.iinfo(dtype).min, "I32")
        turns = writer.binary("floor_divide", above, span, "I32")
        return writer.binary("sub", value, writer.binary("mul", turns, span, "I32"), "I32")

    def _fold(self, op: Op, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """PyTorch works out any op on constants."""
        values = [self.read(each) for each in tensors_in((args, kwargs))]
        sized = any(isinstance(each, torch.SymInt) for each in pytree.tree_leaves((args, kwargs)))
        is_random = torch.Tag.nondeterministic_seeded in op.tags
        if sized or is_random or op.is_view or any(value.sources for value in values):
            return NotImplemented
        known: list[Any] = [self.writer.known(value) for value in values]
        if any(each is None for each in known):
            return NotImplemented
        with untraced():
            elements = iter(known)
            real = pytree.tree_map_only(
                torch.Tensor, lambda x: next(elements).to(x.dtype), (args, kwargs)
            )
            result = op(*real[0], **real[1])
            if any(each.numel() > LARGEST_LITERAL for each in tensors_in(result)):
                return NotImplemented
            literals = {id(each): self.writer.literal(each) for each in tensors_in(result)}
        return pytree.tree_map_only(torch.Tensor, lambda x: self.tensor(literals[id(x)], x), result)

    def _number(self, tensor: torch.Tensor, *, as_bool: bool) -> Any:
        writer, value = self.writer, self._detached(tensor)
        if self.real.get(id(tensor)) is not None and self.slot(tensor).memory.writes:
            raise CannotConvertError(f"it reads {self.slot(tensor).memory.owner}, which changes")
        if value.is_known and (known := writer.known(value, fixing_sizes=True)) is not None:
            with untraced():
                return bool(known) if as_bool else known.item()
        if as_bool or value.dtype == "BOOL":
            return self.decide(writer.reshape(writer.cast(value, "BOOL"), ()))
        # A symbol, so that arithmetic on it can go back into the graph, and a branch on it fails.
        shapes = writer.shapes
        with shapes.ignore_fresh_unbacked_symbols():
            is_real = value.dtype == "F32"
            number = (
                shapes.create_unbacked_symfloat() if is_real else shapes.create_unbacked_symint()
            )
        writer.items[number.node.expr] = writer.reshape(value, ())
        return number

    def _mutate(self, op: Op, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        name = name_of(op)
        outs = [each.name for each in op._schema.arguments if each.is_out]
        targets = [kwargs[out] for out in outs] or args[:1]
        real = self.real.get(id(targets[0]))
        owner = self.stored.names.get(real, [""])[0]
        if owner.endswith(COUNTER) and name == "add_" and isinstance(args[1], int):
            self.counts[owner] += args[1]
            self.slot(args[0]).memory.writes += 1
            return args[0]
        pure = out_of_place(op) if outs or name.endswith("_") else None
        if pure is None or name in ("resize_", "set_", "resize_as_"):
            if (result := self._decompose(op, op.decompose, args, kwargs)) is NotImplemented:
                raise CannotConvertError
            return result
        if name == "bernoulli_" and len(args) == 1:
            args = (*args, 0.5)
        with self:
            result = pure(*args, **{key: each for key, each in kwargs.items() if key not in outs})
        if torch.Tag.inplace_view in op.tags or name == "detach_":
            if real is not None:
                raise CannotConvertError(f"it changes {self.stored.describe(real)}")
            return self.bind(op(*args, **kwargs), self.slot(result))
        for target, new in zip(targets, tensors_in(result), strict=True):
            if outs and shape_of(target.shape) != shape_of(new.shape):
                raise CannotConvertError("it resizes its `out`")
            self.write(target, self.read(new))
        return targets[0] if len(targets) == 1 else tuple(targets)

    def write(self, target: torch.Tensor, value: Value) -> None:
        writer, slot = self.writer, self.slot(target)
        old = slot.read(writer)
        value = self._wrapped(writer.expand(writer.cast(value, old.dtype), old.shape), target.dtype)
        if value is not old:
            slot.write(writer, value if torch.is_grad_enabled() else writer.in_place_of(value, old))

    def input(self, name: str, shape: Sequence[Any], dtype: torch.dtype) -> torch.Tensor:
        value = self.writer.leaf(
            "input", name, Type(shape_of(shape), dtype_of(dtype)), Source.INPUT
        )
        with self.unseen():
            return self.bind(torch.empty(shape, dtype=dtype, device=CPU), Slot(value))
