"""Turns a PyTorch model into a job: capture it, recover its fused ops, convert it and check it."""

import warnings
from collections.abc import Callable
from typing import Any

import torch

from troupe.errors import MismatchError
from troupe.importing.attention import recover_attention
from troupe.importing.capture import Call, capture
from troupe.importing.convert import convert
from troupe.importing.recover import recover_functions, remove_copies
from troupe.job import Job


def from_torch(
    model: torch.nn.Module,
    example_inputs: Any,
    loss: Callable[..., torch.Tensor] | None = None,
    *,
    check: bool = True,
) -> Job:
    """Captures a model, with a copy of its weights.

    Args:
        model: is captured in the mode that it is in.
        example_inputs: a batch, as a tensor, a tuple or a mapping of keywords. Each tensor has the
            batch on axis 0, whose size stays free. Other values are constants.
        loss: takes the model's output, and returns a scalar. Its further parameters take the last
            of the example's values, which the model then does not get. By default, the output's
            `loss`, or the output itself if that is a scalar.
        check: runs the job once on the example, and compares it with the model.
    """
    call = Call(model, example_inputs, loss)
    graph = capture(call)
    remove_copies(graph)
    recover_functions(graph)
    recover_attention(graph)
    job = Job(convert(graph, call))
    if not model.training and job.model.loss is not None:
        warnings.warn(
            "the model is in eval mode, as from_pretrained returns it, so the job trains with no "
            "dropout and with batch norm frozen. Call model.train() first to have them",
            stacklevel=2,
        )
    if check:
        _check(job, call)
    return job


def _check(job: Job, call: Call) -> None:
    modes = {module: module.training for module in call.model.modules()}
    call.model.eval()
    try:
        expected = call(*call.examples.values())
    finally:
        for module, training in modes.items():
            module.training = training
    computed = job.forward(device="cpu")
    # Outputs at padded positions mean nothing, and may differ. A loss leaves those out.
    for name in ["loss"] if "loss" in computed else computed:
        wanted = expected[name].detach().cpu().double()
        got = computed[name].double()
        tolerance = 1e-3 * wanted.nan_to_num(0, 0, 0).abs().max().item() + 1e-5
        if not torch.allclose(got, wanted, rtol=0, atol=tolerance, equal_nan=True):
            raise MismatchError(
                f"on the example, the job's '{name}' is off by {(got - wanted).abs().max():.3g} "
                "from that of the model in eval mode. If the model rightly computes something "
                "else in training, pass check=False; otherwise this is a fault in the import"
            )
