"""Compares a whole training step of a job with PyTorch's.

Every random number is fixed on both sides, at a value that keeps every element and every layer.
"""

import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode

from troupe.errors import MismatchError, RefusedError, RunError
from troupe.importing.call import Call, Tensors
from troupe.importing.capture import BATCH, Program
from troupe.importing.emit import HALVES
from troupe.importing.module_state import preserved
from troupe.importing.randomness import DRAWS
from troupe.importing.tracer import name_of, out_of_place
from troupe.job import Job
from troupe.model import Model
from troupe.settings import SGD, Message

FIXED_DRAW = 1023 / 1024
# The update is then the gradient to full precision, whatever the weight.
LEARNING_RATE = 2.0**30
MOST_ROWS = 4
MOST_POSITIONS = 32
TOLERANCE = 2e-3


@dataclasses.dataclass
class Step:
    outputs: Tensors
    gradients: Tensors = dataclasses.field(default_factory=dict)  # Of the parameters that get one.
    buffers: Tensors = dataclasses.field(default_factory=dict)


class _FixedDraws(TorchDispatchMode):
    def __torch_dispatch__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.Tag.nondeterministic_seeded not in op.tags:
            return op(*args, **kwargs)
        pure = out_of_place(op) if op._schema.is_mutable else op
        name = getattr(pure, "__name__", "").partition(".")[0]
        if name not in DRAWS:
            result = op(*args, **kwargs)
            return result.fill_(FIXED_DRAW) if name_of(op) == "rand" else result
        with self:
            halves = [0.5] if name_of(op) == "bernoulli_" and len(args) == 1 else []
            result = DRAWS[name](*args, *halves, **kwargs)
        return result if pure is op else args[0].copy_(result)


def _with_fixed_draws(ops: Sequence[Message]) -> Iterator[Message]:
    for op in ops:
        if "uniform" in op:
            constant = op["uniform"] | {"value": FIXED_DRAW}
            yield {key: op[key] for key in op.keys() - {"uniform"}} | {"constant": constant}
            continue
        rate = op.get("dropout", {}).get("rate") or op.get("attention", {}).get("dropout")
        if not rate:
            yield op
            continue
        # Dropout that keeps everything still scales it.
        (name,) = op["output"]
        kept, factor = f"{name}/kept", f"{name}/factor"
        if "attention" in op:
            yield op | {"output": [kept], "attention": op["attention"] | {"dropout": 0}}
        else:
            yield {"output": [kept], "input": op["input"], "identity": {}}
        yield {
            "output": [factor],
            "constant": {"value": 1 / (1 - rate) if rate < FIXED_DRAW else 0},
        }
        yield {"output": [name], "input": [kept, factor], "mul": {}}


def _cropped(program: Program, examples: Tensors) -> Tensors:
    """So that the check's cost does not grow with the example."""
    cropped = {}
    for name, example in examples.items():
        labels = [program.names.get(size) for size in program.inputs[name]]
        limits = [label and (MOST_ROWS if label == BATCH else MOST_POSITIONS) for label in labels]
        cropped[name] = example[tuple(map(slice, limits))]
    fits = program.sizes_for({name: each.shape for name, each in cropped.items()}) is not None
    return cropped if fits else examples


@contextmanager
def _as_in_the_job(call: Call, model: Model, noise: float) -> Iterator[None]:
    """Gives the model float32 tensors with the job's values, and then its own again."""
    rounded = {entry["name"] for entry in model.variables if entry.get("dtype") == "BF16"}
    own = {tensor: tensor.data for tensor in call.stored.names}
    generator = torch.Generator().manual_seed(0)
    try:
        for tensor, (name, *_) in call.stored.names.items():
            data = tensor.data.bfloat16() if name in rounded else tensor.data
            data = data.float() if data.is_floating_point() else data
            if noise and tensor.requires_grad:
                data = data * (
                    1 + noise * torch.randn(data.shape, generator=generator).to(data.device)
                )
            tensor.data = data if name in call.stored.parameters else data.clone()
        yield
    finally:
        for tensor, data in own.items():
            tensor.data = data


def _pytorchs(
    call: Call, model: Model, examples: Tensors, noise: float = 0, trains: bool = True
) -> Step:
    stored = call.stored
    widened = {
        name: each.to(torch.float32 if each.is_floating_point() else each.dtype, copy=True)
        for name, each in examples.items()
    }
    with (
        preserved(call.paths),
        torch.random.fork_rng(),
        _as_in_the_job(call, model, noise),
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.compiler.set_stance("force_eager"),
        sdpa_kernel(SDPBackend.MATH),
        _FixedDraws(),
    ):
        earlier = {each: each.grad for _, each in stored.variables() if each.requires_grad}
        try:
            for parameter in earlier:
                parameter.grad = None
            outputs = call.run(widened)
            if trains and "loss" in outputs and outputs["loss"].requires_grad:
                outputs["loss"].backward()
            found = {
                name: each.grad for name, each in stored.parameters.items() if each.grad is not None
            }
            buffers = {name: each.data for name, each in stored.buffers.items()}
        except Exception as error:
            reason = str(error).strip().partition("\n")[0]
            raise RefusedError(
                f"PyTorch cannot train the model on the example: {reason}"
            ) from error
        finally:
            for parameter in earlier:
                parameter.grad = None
    for parameter, gradient in earlier.items():
        parameter.grad = gradient
    return Step({name: each.detach() for name, each in outputs.items()}, found, buffers)


def _troupes(call: Call, model: Model, examples: Tensors) -> Step | RunError:
    shapes = {name: list(each.shape[1:]) for name, each in examples.items()}
    inputs = [entry | {"shape": shapes[entry["name"]]} for entry in model.inputs]
    ops = list(_with_fixed_draws(model.ops))
    job = Job(dataclasses.replace(model, examples=examples, inputs=inputs, ops=ops))
    if model.loss is None:
        # Only a training step uses a batch's own statistics.
        names = dict(model.outputs)
        job.model.ops += [{"output": ["check/loss"], "constant": {}}]
        job.model.loss = "check/loss"
    else:
        names = {"loss": model.loss}
    try:
        result, outputs = job.step(names, optimizer=SGD(LEARNING_RATE), device="cpu")
    except RunError as error:
        return error  # If the model fails too, its reason is the one to give.
    step = Step(outputs, buffers=dict(call.stored.buffers))
    for name, after in result.weights.items():
        if name in call.stored.parameters:
            step.gradients[name] = after.sub_(model.weights[name].detach().cpu()).div_(
                -LEARNING_RATE
            )
        else:
            step.buffers[name] = after
    return step


def _gaps(got: Mapping[str, torch.Tensor], wanted: Mapping[str, torch.Tensor]) -> dict[str, float]:
    """The root mean square of each difference. Equal infinities and NaNs count as equal."""
    gaps = {}
    for name in got.keys() & wanted.keys():
        a, b = got[name].detach().cpu().float(), wanted[name].detach().cpu().float()
        gap = float(torch.dist(a, b))
        if not math.isfinite(gap):
            same = (a == b) | (a.isnan() & b.isnan())
            gap = float(
                (a - b)
                .masked_fill(same, 0)
                .nan_to_num(math.inf, math.inf, math.inf)
                .double()
                .norm()
            )
        gaps[name] = gap / math.sqrt(max(1, a.numel()))
    return gaps


def _size(tensor: torch.Tensor) -> float:
    size = float(torch.linalg.vector_norm(tensor.float()))
    if not math.isfinite(size):
        size = float(torch.linalg.vector_norm(tensor.double().nan_to_num(0, 0, 0)))
    return size / math.sqrt(max(1, tensor.numel()))


def _difference(got: Step, wanted: Step, shaken: Step | None, tolerance: float) -> str | None:
    """`shaken` is PyTorch's step again, with its weights changed about as much as rounding does."""
    for part, what in [
        ("outputs", "'{}'"),
        ("gradients", "gradient of '{}'"),
        ("buffers", "buffer '{}'"),
    ]:
        ours, theirs = getattr(got, part), getattr(wanted, part)
        sizes = {name: _size(each) for name, each in theirs.items()}
        # A gradient that is 0 in theory holds only the rounding of the others.
        floor = 1e-2 * max(sizes.values(), default=0) if part == "gradients" else 1e-3
        noise = _gaps(getattr(shaken, part), theirs) if shaken else {}
        for name, gap in sorted(_gaps(ours, theirs).items()):
            if gap > tolerance * (sizes[name] + floor) + 20 * noise.get(name, 0) + 1e-12:
                return (
                    f"{what.format(name)} is off by {gap:.3g}, where its size is {sizes[name]:.3g}"
                )
    return None


def check_step(call: Call, program: Program, model: Model) -> None:
    examples = _cropped(program, model.examples)
    # The job goes first: it needs more memory, and so should not run beside PyTorch's gradients.
    got = _troupes(call, model, examples)
    with _as_in_the_job(call, model, 0):  # So that 16-bit weights are widened only once.
        wanted = _pytorchs(call, model, examples)
        if examples is not model.examples and not all(
            x.isfinite().all() for x in wanted.outputs.values()
        ):
            examples = model.examples  # The part may have had no label that counts.
            got, wanted = _troupes(call, model, examples), _pytorchs(call, model, examples)
        again = _pytorchs(call, model, examples, trains=False)
    if difference := _difference(Step(again.outputs), Step(wanted.outputs), None, TOLERANCE / 100):
        raise MismatchError(
            f"the model gives another result each time that it is called: its {difference}. A job "
            "cannot follow state or randomness outside PyTorch's tensors"
        )
    if isinstance(got, RunError):
        raise MismatchError(f"the job fails on the example, where the model does not: {got}")

    if not all(math.isfinite(each.sum()) for each in wanted.gradients.values()):
        # No update follows from such gradients, so there is only the loss to compare.
        got, wanted = Step(got.outputs), Step(wanted.outputs)
    for name in sorted(got.gradients.keys() ^ wanted.gradients.keys()):
        if not call.stored.parameters[name].numel():
            continue
        has = (
            "gets a gradient in the job, but none"
            if name in got.gradients
            else "gets a gradient only"
        )
        raise MismatchError(f"on the example, '{name}' {has} in PyTorch")
    # A model that rounds its activations to 16 bits itself differs by that rounding.
    tolerance = TOLERANCE * (20 if program.writer.dtypes_seen.intersection(HALVES) else 1)
    if _difference(got, wanted, None, tolerance):
        shaken = _pytorchs(call, model, examples, noise=1e-6)
        if difference := _difference(got, wanted, shaken, tolerance):
            raise MismatchError(
                f"on the example, the job's {difference} in PyTorch. The job would not train as "
                "the model does"
            )
