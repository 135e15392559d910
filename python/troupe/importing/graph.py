"""An exported graph, with what the passes ask of it: what a node depends on, and its value."""

import enum
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import Node

aten = torch.ops.aten
Values = Mapping[Node, Any]

# Of their first argument these read only the shape.
SHAPE_READERS = frozenset(
    getattr(aten, name)
    for kind in ("ones", "zeros", "full", "empty")
    for name in (f"{kind}_like", f"new_{kind}")
)
PROBE_BATCH = 2


class CannotConvertError(Exception):
    """Says what about a node Troupe cannot do."""


class Source(enum.Flag):
    NONE = 0
    INPUT = enum.auto()
    VARIABLE = enum.auto()
    RANDOM = enum.auto()


def kind_of(node: Any) -> Any:
    """An op without its overload, as `aten.add`. None for what is not a call."""
    if not isinstance(node, Node) or node.op != "call_function":
        return None
    return getattr(node.target, "overloadpacket", node.target)


def arguments_of(node: Node) -> dict[str, Any]:
    """Of an ATen op, by name, with the defaults."""
    schema = node.target._schema.arguments
    values = {each.name: each.default_value for each in schema}
    return values | dict(zip(values, node.args, strict=False)) | dict(node.kwargs)


def module_of(node: Node) -> str:
    paths = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
    return str(paths[-1]).removeprefix("model").lstrip(".") if paths else ""


class Graph:
    def __init__(self, program: torch.export.ExportedProgram, examples: Mapping[str, Any]) -> None:
        self.fx = program.graph
        signature = program.graph_signature
        nodes = {node.name: node for node in self.fx.nodes}
        results = list(zip(signature.output_specs, self.fx.output_node().args[0], strict=True))
        self.output_names: list[str] = list(program.call_spec.out_spec.context)
        self._output_specs = [spec for spec, _ in results]
        mutated = {spec.target for spec, _ in results if spec.kind == OutputKind.BUFFER_MUTATION}

        self.inputs: dict[Node, str] = {}
        self.examples: dict[Node, torch.Tensor] = {}
        # Parameters, buffers and constants, by their names in the model.
        self.stored: dict[Node, tuple[str, torch.Tensor]] = {}
        self._sources: dict[Node, Source] = {}
        tensors = {**program.constants, **program.state_dict}
        for spec in signature.input_specs:
            node = nodes[spec.arg.name]
            if spec.kind == InputKind.USER_INPUT:
                self.inputs[node] = list(examples)[len(self.inputs)]
                self.examples[node] = examples[self.inputs[node]].cpu()
                self._sources[node] = Source.INPUT
            else:
                tensor = tensors[spec.target].detach().cpu()
                self.stored[node] = (spec.target.removeprefix("model."), tensor)
                varies = spec.kind == InputKind.PARAMETER or spec.target in mutated
                self._sources[node] = Source.VARIABLE if varies else Source.NONE
        self._batch_symbols = {node.meta["val"].shape[0].node.expr for node in self.inputs}
        self.order = {node: index for index, node in enumerate(self.fx.nodes)}
        for node in self.fx.nodes:
            if node not in self._sources:
                self._note_sources(node)

    def results(self) -> Iterator[tuple[Any, Node]]:
        """What the graph returns, each with its `OutputSpec`."""
        return zip(self._output_specs, self.fx.output_node().args[0], strict=True)

    def sources(self, node: Node) -> Source:
        """Where the node's values come from. With none it is a constant, but for the batch size."""
        return self._sources[node]

    def _note_sources(self, node: Node) -> None:
        random = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
        self._sources[node] = Source.RANDOM if random else Source.NONE
        for argument in self.operands(node):
            self._sources[node] |= self._sources[argument]

    def operands(self, node: Node) -> list[Node]:
        """The nodes whose values it reads."""
        size = node.meta.get("val")
        if isinstance(size, torch.SymInt) and size.node.expr.free_symbols <= self._batch_symbols:
            return []
        return list(node.all_input_nodes[1 if kind_of(node) in SHAPE_READERS else 0 :])

    def ancestors(self, roots: list[Node], known: Values | None = None) -> list[Node]:
        """With the roots, in order. The walk stops before the known nodes."""
        found: set[Node] = set()
        pending = list(roots)
        while pending:
            if (node := pending.pop()) not in found and node not in (known or ()):
                found.add(node)
                pending += self.operands(node)
        return sorted(found, key=self.order.__getitem__)

    def size(self, size: Any, batch: int = PROBE_BATCH) -> int:
        if not isinstance(size, torch.SymInt):
            return int(size)
        value = size.node.expr.subs(dict.fromkeys(self._batch_symbols, batch))
        if value.free_symbols:
            raise CannotConvertError("its size depends on the data")
        return int(value)

    def shape(self, node: Node, batch: int = PROBE_BATCH) -> tuple[int, ...]:
        return tuple(self.size(size, batch) for size in node.meta["val"].shape)

    def evaluate(self, root: Node, given: Values, batch: int = PROBE_BATCH) -> Any:
        """With PyTorch, on the CPU. Inputs that are not given have the example's values."""
        values = {**self.examples, **given}
        for node in self.ancestors([root], values):
            if node in self.stored:
                values[node] = self.stored[node][1]
            elif isinstance(size := node.meta.get("val"), torch.SymInt):
                values[node] = self.size(size, batch)
            else:
                if kind_of(node) in SHAPE_READERS and (like := node.args[0]) not in values:
                    zero = torch.zeros((), dtype=like.meta["val"].dtype)
                    read = {**values, like: zero.expand(self.shape(like, batch))}
                else:
                    read = values
                arguments, keywords = torch.fx.map_arg((node.args, node.kwargs), read.__getitem__)
                on_cpu = {"device": torch.device("cpu")} if "device" in keywords else {}
                # Copies may have been removed, and with them the strides that a view needs.
                views = kind_of(node) in (aten.view, aten._unsafe_view)
                function = torch.reshape if views else node.target
                values[node] = function(*arguments, **{**keywords, **on_cpu})
        return values[root]

    def replace(
        self, node: Node, function: Callable[..., Any], *arguments: Any, **keywords: Any
    ) -> None:
        """Has the node's users read a call of `function` instead."""
        with self.fx.inserting_before(node):
            new = self.fx.call_function(function, arguments, keywords)
        new.meta = dict(node.meta)
        self.order[new] = self.order[node]
        self._note_sources(new)
        node.replace_all_uses_with(new)
        self.fx.erase_node(node)

    def chains(
        self, end: Node, through: frozenset[Any], following: Source = ~Source.NONE
    ) -> Iterator[tuple[Node, list[Node]]]:
        """Each node of which `end` is a function by the ops in `through`, with the ops between.

        The nearest comes first. Operands with none of the `following` sources count as constants.
        """
        longest = 24
        frontier = {end}
        between: list[Node] = []
        while frontier and len(between) < longest:
            latest = max(frontier, key=self.order.__getitem__)
            if kind_of(latest) not in through:
                return
            between.append(latest)
            frontier.remove(latest)
            frontier |= {each for each in self.operands(latest) if self.sources(each) & following}
            if len(frontier) == 1:
                yield next(iter(frontier)), list(between)


def probe_random() -> torch.Generator:
    """Makes imports repeat, and leaves the user's random numbers alone."""
    return torch.Generator().manual_seed(0)


def ops(names: str) -> frozenset[Any]:
    return frozenset(getattr(aten, name) for name in names.split())
