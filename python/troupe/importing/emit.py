"""Writes a captured graph as a job's messages."""

import json
import math
import warnings
from collections import Counter
from collections.abc import Collection, Mapping, Sequence

import torch

from troupe.errors import UnsupportedError
from troupe.importing.call import Call
from troupe.importing.capture import Program
from troupe.importing.graph import Value, ancestors, dtype_of
from troupe.importing.sizes import Symbols, formula, is_symbolic, value_of
from troupe.importing.stored import CAPTURED, Stored
from troupe.model import Model
from troupe.settings import Message

HALVES = (torch.bfloat16, torch.float16)
IN_EVALUATION: Mapping[str, Message] = {
    "attention": {"dropout": 0.0},
    "batch_norm": {"frozen": True},
}


def _fields(value: Value, names: Symbols) -> Message:
    plain: Message = {}
    formulas = []
    for field, setting in value.attributes.items():
        parts = setting if isinstance(setting, tuple) else [setting]
        if any(map(is_symbolic, parts)):
            formulas.append({"field": field, "value": [formula(part, names) for part in parts]})
        elif isinstance(setting, float) and not math.isfinite(setting):
            plain[field] = json.dumps(setting)  # As Protobuf's JSON spells it.
        elif setting is not None:
            plain[field] = list(setting) if isinstance(setting, tuple) else setting
    return {value.kind: plain} | ({"formula": formulas} if formulas else {})


def _recomputed(values: Sequence[Value]) -> set[Value]:
    """What a checkpointed region makes and only that region reads."""
    inner = {value for value in values if value.region and value.inputs and not value.is_known}
    for value in values:
        inner -= {each for each in value.inputs if each.region is not value.region}
    return {value for value in inner if value.kind != "batch_norm"}


def write_ops(
    roots: Sequence[Value], program: Program, taken: Collection[str]
) -> tuple[list[Message], dict[Value, str]]:
    """The ops that the roots need, and the name of each value."""
    values = ancestors(roots)
    recomputed = _recomputed(values) - set(roots)
    uses = Counter(taken)
    names: dict[Value, str] = {}
    ops = []
    for value in values:
        if value.kind in ("input", "variable"):
            names[value] = value.attributes["name"]
            continue
        stem = "/".join(filter(None, [value.scope, value.kind]))
        uses[stem] += 1
        names[value] = stem if uses[stem] == 1 else f"{stem}#{uses[stem]}"
        op = {"output": [names[value]], "input": [names[each] for each in value.inputs]}
        ops.append(
            op
            | _fields(value, program.names)
            | ({"recompute": True} if value in recomputed else {})
        )
    return ops, names


def write_inputs(program: Program, values: Collection[Value], sizes: Symbols) -> list[Message]:
    """Those that the ops read, and any other that alone has a named size. Shapes lack the batch."""
    read = {value.attributes["name"]: value for value in values if value.kind == "input"}
    known = {size for value in read.values() for size in value.shape}
    inputs = []
    for name, shape in program.inputs.items():
        if name in read or not known.issuperset(filter(is_symbolic, shape)) or not known:
            known.update(shape)
            entry: Message = {"name": name, "dtype": program.dtypes[name]}
            entry["shape"] = [value_of(size, sizes) for size in shape[1:]]
            inputs.append(entry | {"axis_names": [program.names.get(size, "") for size in shape]})
    return inputs


def write_variables(
    stored: Stored, names: Collection[str], trained: Collection[str]
) -> list[Message]:
    variables: list[Message] = []
    for name, tensor in stored.variables():
        if name not in names:
            continue
        # Running statistics change, so only parameters stay in 16 bits.
        is_half = tensor.dtype in HALVES and name not in trained and name not in stored.buffers
        dtype = "BF16" if is_half else dtype_of(tensor.dtype)
        shape = list(tensor.shape)
        variables.append(
            {"name": name, "dtype": dtype, "shape": shape, "frozen": name not in trained}
        )
        variables += [{"name": tie, "tied_to": name} for tie in stored.names.get(tensor, [])[1:]]
    return variables


def learning(loss: Value | None) -> set[str]:
    """The parameters that get a gradient. PyTorch does not even decay the others."""
    reached = ancestors([loss], by_gradient=True) if loss and loss.grad else []
    return {value.attributes["name"] for value in reached if value.kind == "variable"}


def warn_of_notes(values: Collection[Value]) -> None:
    for note in dict.fromkeys(value.note for value in values if value.note):
        warnings.warn(note, stacklevel=4)


def _without_training(program: Program, loss: Value) -> Value:
    """What the same ops compute in an evaluation, which has no dropout and keeps statistics."""
    copies: dict[Value, Value] = {}
    for value in ancestors([loss]):
        inputs = [copies[each] for each in value.inputs]
        if value.kind in ("dropout", "custom_gradient", "stop_gradient"):
            copies[value] = inputs[0]
        elif inputs:
            fields = value.attributes | IN_EVALUATION.get(value.kind, {})
            copies[value] = program.writer.op(
                value.kind, inputs, value.shape, value.dtype, **fields
            )
        else:
            copies[value] = value
    return copies[loss]


def write_model(call: Call, program: Program, examples: Mapping[str, torch.Tensor]) -> Model:
    """Of the program's first trace. A second one is in eval mode, and is for the held-out loss."""
    trace, *others = program.traces
    outputs = dict(trace.outputs)
    loss = outputs.get("loss")
    trained = learning(loss)
    if nameless := [name for name in trained if name.startswith(CAPTURED)]:
        raise UnsupportedError(
            f"a tensor of shape {list(call.stored.captured[nameless[0]].shape)} gets a gradient, "
            "but is a parameter of neither the model nor the loss. Register it in one, or detach it"
        )
    for held_out in (other.outputs["loss"] for other in others if loss):
        if _without_training(program, held_out) is not _without_training(program, outputs["loss"]):
            outputs["loss"] = program.writer.map("if_training", outputs["loss"], held_out)

    stored = call.stored
    taken = [*program.inputs, *(name for names in stored.names.values() for name in names)]
    ops, names = write_ops([*outputs.values(), *trace.effects], program, taken)
    read = {name for value, name in names.items() if value.kind == "variable"}
    running = {each.attributes["name"] for effect in trace.effects for each in effect.inputs[3:]}
    kept = {
        name: each for name, each in stored.variables() if name in read or name in stored.parameters
    }
    sizes = program.sizes_for({name: each.shape for name, each in examples.items()}) or {}
    warn_of_notes(names)
    return Model(
        call.name,
        dict(examples),
        inputs=write_inputs(program, names, sizes),
        variables=write_variables(stored, kept, trained),
        ops=ops,
        weights=kept,
        changing=[name for name in kept if name in trained or name in running],
        counters={name: stored.buffers[name] for name in trace.counts if name in stored.buffers},
        counted=dict(trace.counts),
        outputs={name: names[value] for name, value in outputs.items()},
        loss=names[outputs["loss"]] if loss else None,
        conditions=[formula(condition, program.names) for condition in program.conditions],
    )
