"""Gradients that are not simply those of the ops that a trace writes.

Each is traced as ops on a stand-in for the incoming gradient, which Troupe's `custom_gradient`
then runs in the backward pass.
"""

from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any
from unittest import mock

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree
from torch.utils.checkpoint import CheckpointFunction

from troupe.importing.converters import CONVERTERS
from troupe.importing.graph import CannotConvertError, Value

if TYPE_CHECKING:
    from troupe.importing.tracer import Tracer

# They have points with no derivative, or parts that overflow where the whole does not.
AWKWARD = frozenset(
    "linalg_vector_norm norm std std_mean renorm logsumexp binary_cross_entropy huber_loss "
    "binary_cross_entropy_with_logits smooth_l1_loss soft_margin_loss _prelu_kernel hardswish "
    "hardsigmoid hardtanh leaky_relu elu celu mish softplus hardshrink softshrink threshold".split()
)


def needs_pytorchs_gradient(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """Whether differentiating the op's parts could give another gradient than PyTorch does."""
    name = op._opname
    if op.namespace != "aten" or op.has_kernel_for_dispatch_key("CompositeImplicitAutograd"):
        return False
    if name == "softplus":
        return len(args) > 1
    if name == "div":
        return bool(kwargs.get("rounding_mode"))
    return name in AWKWARD or (torch.Tag.pointwise in op.tags and name not in CONVERTERS)


def by_pytorchs_formula(tracer: "Tracer", op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Runs the op under autograd, on copies that pass no gradient on, and then its backward."""
    writer = tracer.writer
    values: list[Value] = []
    leaves: list[Tensor] = []

    def as_leaf(tensor: Tensor) -> Tensor:
        if not (value := tracer.read(tensor)).grad:
            return tensor
        values.append(value)
        leaves.append(tracer.tensor(writer.detached(value), tensor).requires_grad_())
        return leaves[-1]

    def backward(output: Tensor, dy: Value) -> Iterator[tuple[Value, Value]]:
        incoming = tracer.tensor(dy, output)
        found = torch.autograd.grad(output, leaves, incoming, retain_graph=True, allow_unused=True)
        for value, gradient in zip(values, found, strict=True):
            if gradient is not None:
                yield value, tracer.read(gradient)

    def with_gradient(output: Tensor) -> Tensor:
        y = tracer.read(output)
        if output.requires_grad:
            y = writer.with_gradient(y, partial(backward, output))
        return tracer.tensor(y, output)

    args, kwargs = pytree.tree_map_only(Tensor, as_leaf, (args, kwargs))
    # A checkpointed region's hooks would take these tensors for the model's.
    plain_saving = torch.autograd.graph.saved_tensors_hooks(lambda x: x, lambda x: x)
    with tracer, torch._C._ForceDispatchKeyGuard(*tracer.autograd_keys), plain_saving:
        return pytree.tree_map_only(Tensor, with_gradient, op(*args, **kwargs))


def _hooked(tracer: "Tracer", tensor: Tensor, value: Value, hook: Callable[..., Any]) -> Value:
    def backward(dy: Value) -> list[tuple[Value, Value]]:
        gradient = tracer.tensor(dy, tensor)
        with torch.no_grad():
            new = hook(gradient)
        dx = tracer.read(gradient if new is None else new)
        if dx is dy:
            dy.note = "a hook on a gradient changes nothing, and does not run in the job"
            return [(value, tracer.writer.map("identity", dy))]
        return [(value, dx)]

    return tracer.writer.with_gradient(value, backward)


def with_parameter_hooks(tracer: "Tracer", tensor: Tensor, value: Value) -> Value:
    if not value.grad:
        return value
    if tensor._post_accumulate_grad_hooks:
        tracer.refuse(f"a hook that runs once {tracer.stored.describe(tensor)} has its gradient")
    # The hook that was registered first sees the gradient first.
    for hook in reversed((tensor._backward_hooks or {}).values()):
        with tracer:
            value = _hooked(tracer, tensor, value, hook)
    return value


class _Context(torch.autograd.function.FunctionCtx):
    to_save: Sequence[Tensor] = ()
    dirty_tensors: Sequence[Tensor] = ()
    non_differentiable: Sequence[Tensor] = ()
    materialize_grads = True
    needs_input_grad: tuple[bool, ...] = ()

    @property
    def saved_tensors(self) -> Sequence[Tensor]:
        return self.to_save


@contextmanager
def traced_functions(tracer: "Tracer") -> Iterator[None]:
    """Hands each call of an `autograd.Function` to `_apply_function`."""
    functions = torch.autograd.function

    def apply(function: Any, *args: Any) -> Any:
        return _apply_function(tracer, function, *args)

    def divert(context: Any) -> None:
        """PyTorch 2.16's `apply` is C++, and a module may have bound it long ago, so it cannot be
        replaced. It makes a context just before it looks up `forward`, and that can be."""
        function, grad_enabled = context._forward_cls, torch.is_grad_enabled()
        takes_context = not functions._is_setup_context_defined(function.setup_context)

        def forward(*args: Any, **kwargs: Any) -> Any:
            once.stop()
            if kwargs:
                tracer.refuse(f"keyword arguments to {function.__name__}.apply")
            with torch.set_grad_enabled(grad_enabled):
                return apply(function, *args[takes_context:])

        once = mock.patch.object(function, "forward", staticmethod(forward))
        once.start()

    with (
        mock.patch.object(functions._SingleLevelFunction, "apply", classmethod(apply)),
        mock.patch.object(functions.BackwardCFunction, "__init__", divert),
    ):
        yield


def _apply_function(tracer: "Tracer", function: Any, *args: Any) -> Any:
    """In place of `torch.autograd.Function.apply`."""
    writer = tracer.writer
    if issubclass(function, CheckpointFunction):
        run, _, *inputs = args
        if not any(tracer.read(each).grad for each in inputs if isinstance(each, Tensor)):
            with torch.no_grad():  # As in PyTorch, which warns of it.
                return run(*inputs)
        with torch.autograd.graph.saved_tensors_hooks(lambda x: x, lambda x: x):
            return run(*inputs)
    values = [tracer.read(each) if isinstance(each, Tensor) else None for each in args]
    context = _Context()
    context.needs_input_grad = tuple(bool(value and value.grad) for value in values)
    with torch.no_grad():
        if torch.autograd.function._is_setup_context_defined(function.setup_context):
            result = function.forward(*args)
            function.setup_context(context, args, result)
        else:
            result = function.forward(context, *args)
    if not any(context.needs_input_grad):
        return result
    outputs = list(result) if isinstance(result, tuple) else [result]

    def backward(position: int, dy: Value) -> Iterator[tuple[Value, Value]]:
        """A backward pass is linear, so each output's share is traced with zeros for the others."""
        with torch.no_grad():
            incoming = [
                torch.zeros_like(each)
                if isinstance(each, Tensor) and context.materialize_grads
                else None
                for each in outputs
            ]
            incoming[position] = tracer.tensor(dy, outputs[position])
            found = function.backward(context, *incoming)
            gradients = found if isinstance(found, tuple) else [found]
            for argument, value, gradient in zip(args, values, gradients, strict=False):
                if value and value.grad and gradient is not None:
                    yield value, tracer.read(gradient.sum_to_size(argument.shape).float())

    results = list(outputs)
    for position, output in enumerate(outputs):
        if isinstance(output, Tensor) and not any(output is x for x in context.non_differentiable):
            y = writer.with_gradient(tracer.read(output), partial(backward, position))
            if any(output is each for each in context.dirty_tensors):
                tracer.write(output, y)
            else:
                results[position] = tracer.tensor(y, output)
    return tuple(results) if isinstance(result, tuple) else results[0]


class AutogradCalls(TorchFunctionMode):
    """Answers what a forward pass asks of autograd, which is off during a trace."""

    def __init__(self, tracer: "Tracer") -> None:
        super().__init__()
        self.tracer = tracer
        self.refused = {
            Tensor.backward: "a backward pass inside the forward pass",
            torch.autograd.backward: "a backward pass inside the forward pass",
            torch.autograd.grad: "torch.autograd.grad, which needs gradients of gradients",
            Tensor.data.__set__: "an assignment to a tensor's data",
            Tensor.numpy: "a tensor that goes to NumPy",
            Tensor.__array__: "a tensor that goes to NumPy",
        }
        self.ignored = {Tensor.requires_grad_, Tensor.requires_grad.__set__, Tensor.retain_grad}

    def __torch_function__(
        self, function: Any, _: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        tracer = self.tracer
        is_traced = bool(args) and isinstance(args[0], torch._subclasses.FakeTensor)
        if function in self.refused:
            if is_traced or not isinstance(args[0], Tensor) or args[0].requires_grad or args[1:]:
                raise CannotConvertError(self.refused[function])
        elif function is Tensor.tolist and not is_traced and args[0].requires_grad:
            raise CannotConvertError("a parameter that becomes a list")
        elif function is Tensor.register_hook:
            return self._register_hook(*args, **(kwargs or {}))
        elif is_traced and function in self.ignored:
            return args[0] if function is Tensor.requires_grad_ else None
        elif is_traced and function == Tensor.requires_grad.__get__:
            return tracer.slot(args[0]).read(tracer.writer).grad
        return function(*args, **(kwargs or {}))

    def _register_hook(self, tensor: Tensor, hook: Callable[..., Any]) -> Any:
        tracer = self.tracer
        slot = tracer.slot(tensor)
        value = slot.read(tracer.writer)
        if value.kind == "custom_gradient" and any(value is each for each, _ in tracer.hooked):
            raise CannotConvertError("a second hook on one tensor's gradient")
        if value.grad:
            hooked = _hooked(tracer, tensor, value, hook)
            tracer.hooked.append((hooked, tracer.place()))
            slot.value = hooked
        return torch.utils.hooks.RemovableHandle(OrderedDict())
