"""Walks an exported graph, and writes the model that it is."""

import operator
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch.export.graph_signature import OutputKind
from torch.fx import Node

from troupe.errors import UnsupportedError
from troupe.importing import elementwise, layers, shapes
from troupe.importing.capture import Call
from troupe.importing.graph import CannotConvertError, Graph, kind_of, module_of
from troupe.importing.writer import BATCH, DTYPES, Value, Writer, dtype_of, has_batch
from troupe.model import Model
from troupe.settings import Message

CONVERTERS = {**elementwise.CONVERTERS, **shapes.CONVERTERS, **layers.CONVERTERS}
COUNTER = "num_batches_tracked"


def convert(graph: Graph, call: Call) -> Model:
    return _Converter(graph, call).run()


class _Converter:
    def __init__(self, graph: Graph, call: Call) -> None:
        self.graph = graph
        self.model = Model(type(call.model).__name__, call.examples)
        # The names of each tensor. The first is its root, and the others become ties.
        self.parameters: dict[torch.Tensor, list[str]] = defaultdict(list)
        for name, parameter in call.model.named_parameters(remove_duplicate=False):
            self.parameters[parameter].append(name)
        self.roots = {name: names[0] for names in self.parameters.values() for name in names}
        self.values: dict[Node, Any] = {
            node: self._type(node.meta["val"], name) for node, name in graph.inputs.items()
        }
        self.inputs: list[Value] = list(self.values.values())
        taken = [*graph.inputs.values(), *(name for name, _ in graph.stored.values())]
        self.writer = Writer(self.inputs, taken)
        self.frozen: dict[str, torch.Tensor] = {}  # Buffers and folded constants.
        # By op and reason, the modules where it is.
        self.unsupported: dict[str, list[str]] = defaultdict(list)

    def run(self) -> Model:
        outputs = []
        buffers = {}
        for spec, node in self.graph.results():
            name = (spec.target or "").removeprefix("model.")
            if spec.kind == OutputKind.USER_OUTPUT:
                outputs.append(node)
            elif name.endswith(COUNTER):
                self.model.counters[name] = dict(self.graph.stored.values())[name].clone()
            elif spec.kind != OutputKind.USER_INPUT_MUTATION:
                buffers[name] = node
        for node in self.graph.ancestors([*outputs, *buffers.values()]):
            if self.graph.sources(node) and node.op != "placeholder":
                self._convert(node)
        for name, node in buffers.items():
            if getattr(self._value(node), "name", "") != name:
                self.unsupported["a buffer that the forward pass changes"].append(name)
        for name, node in zip(self.graph.output_names, outputs, strict=True):
            self.model.outputs[name] = self._value(node).name
        self._refuse_unsupported()

        self.model.loss = self.model.outputs.get("loss")
        self.model.ops, read = _needed(self.writer.ops, self.model.outputs.values())
        for value in self.inputs:
            if value.name in read:
                entry = {"name": value.name, "dtype": value.dtype, "shape": value.shape[1:]}
                self.model.inputs.append(entry)
        self._add_variables(read, buffers)
        return self.model

    def _add_variables(self, read: set[str], running: Iterable[str]) -> None:
        model = self.model
        differentiable = [op for op in model.ops if "stop_gradient" not in op]
        _, learning = _needed(differentiable, [model.loss] if model.loss else [])

        def add(name: str, tensor: torch.Tensor, *, trained: bool) -> None:
            dtype = dtype_of(tensor.dtype)
            model.weights[name] = tensor.detach().to(
                "cpu", DTYPES[dtype], copy=True, memory_format=torch.contiguous_format
            )
            shape = list(tensor.shape)
            model.variables.append(
                {"name": name, "dtype": dtype, "shape": shape, "frozen": not trained}
            )
            if trained or name in running:
                model.changing.append(name)

        for parameter, (root, *ties) in self.parameters.items():
            # PyTorch does not even decay a parameter that gets no gradient.
            add(root, parameter, trained=parameter.requires_grad and root in learning)
            model.variables += [{"name": name, "tied_to": root} for name in ties]
        for name, tensor in self.frozen.items():
            if name in read:
                add(name, tensor, trained=False)

    def _refuse_unsupported(self) -> None:
        lines = []
        for what, places in self.unsupported.items():
            lines.append(f"  {what}, in {', '.join(dict.fromkeys(places))}")
        if lines:
            raise UnsupportedError(
                "\n".join(["Troupe cannot run these parts of the model:", *lines])
            )

    def _report(self, node: Node, reason: object) -> None:
        kind = kind_of(node)
        name = str(kind) if hasattr(kind, "overloads") else getattr(kind, "__name__", node.name)
        self.unsupported[f"{name} ({reason})" if reason else name].append(
            module_of(node) or "the top level"
        )

    def _size(self, size: Any) -> int:
        value = self.graph.size(size, BATCH)
        if value != self.graph.size(size) and not has_batch(value):
            raise CannotConvertError("a size is not in proportion to the batch")
        return value

    def _type(self, example: Any, name: str = "") -> Any:
        if isinstance(example, list | tuple):
            return [self._type(each) for each in example]
        if not isinstance(example, torch.Tensor):
            return None
        return Value(name, tuple(map(self._size, example.shape)), dtype_of(example.dtype))

    def _convert(self, node: Node) -> None:
        """After a failure it goes on with a stand-in, so that one error lists them all."""
        self.writer.scope = module_of(node)
        result = None
        try:
            result = self._type(node.meta.get("val"))
            arguments, keywords = torch.fx.map_arg((node.args, node.kwargs), self._value)
            if any(self.values.get(each, True) is None for each in node.all_input_nodes):
                pass  # It reads what has been reported.
            elif node.target is operator.getitem:
                result = arguments[0][arguments[1]]
                if result is None:
                    raise CannotConvertError(
                        f"it reads result {arguments[1]} of {node.args[0].target}"
                    )
            elif converter := CONVERTERS.get(getattr(kind_of(node), "__name__", "")):
                result = converter(self.writer, result, *arguments, **keywords)
            else:
                raise CannotConvertError
        except CannotConvertError as error:
            self._report(node, str(error))
        self.values[node] = result

    def _value(self, node: Node) -> Any:
        if node in self.values:
            return self.values[node]
        example = node.meta.get("val")
        if node in self.graph.stored:
            name, tensor = self.graph.stored[node]
            if name not in self.roots:
                self.frozen[name] = tensor
            self.values[node] = self._type(example, self.roots.get(name, name))
        elif isinstance(example, torch.SymInt):
            self.values[node] = self._size(example)
        elif isinstance(example, torch.Tensor) and not self.graph.sources(node):
            self.values[node] = self._fold(node)
        elif isinstance(example, torch.Tensor):  # Read only for its shape.
            return self._type(example)
        else:
            raise CannotConvertError("it uses a number that is worked out from the batch size")
        return self.values[node]

    def _fold(self, node: Node) -> Value:
        """A constant, which may have a copy for each row of the batch."""
        whole = self._type(node.meta["val"])
        results = [self.graph.evaluate(node, {}, batch) for batch in (2, 3)]
        row = results[0][tuple(slice(1 if has_batch(size) else size) for size in whole.shape)]
        if not all((row == result).all() for result in results):
            raise CannotConvertError("it reads a constant that changes with the batch size")
        if row.numel() and (row == row.flatten()[0]).all():
            value = self.writer.constant(row.flatten()[0].item(), whole.dtype, tuple(row.shape))
        else:
            value = Value(self.writer.name("folded"), tuple(row.shape), whole.dtype)
            self.frozen[value.name] = row
        return self.writer.expand(value, whole.shape)


def _needed(ops: Sequence[Message], results: Iterable[str]) -> tuple[list[Message], set[str]]:
    """The ops that the results come from, and the names of all that those read."""
    names = set(results)
    kept = []
    for op in reversed(ops):
        if op["output"][0] in names:
            kept.append(op)
            names.update(op["input"])
    return kept[::-1], names
