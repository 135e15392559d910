"""What a graph of ops does not show: each idiom trains as in PyTorch, or is refused by name."""

import itertools
import random
from collections import Counter

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torchvision
from torch import nn

import random_programs
import troupe
from comparing import ROWS, check


class Around(nn.Module):
    """Puts a function between two layers."""

    def __init__(self, function, **modules):
        super().__init__()
        self.function, self.parts = function, nn.ModuleDict(modules)
        self.first, self.last = nn.Linear(6, 6), nn.Linear(6, 2)

    def forward(self, x):
        return self.last(self.function(self, self.first(x)))


def data():
    return {"x": torch.randn(ROWS, 5, 6), "target": torch.randn(ROWS, 5, 2)}


def imported(model, **keywords):
    return troupe.from_torch(model, data(), F.mse_loss, **keywords)


class Reversal(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return x.round()

    @staticmethod
    def backward(context, gradient):
        return -gradient * context.saved_tensors[0].cos()


class Scaled(torch.autograd.Function):
    @staticmethod
    def forward(x, factor=3):
        return x

    @staticmethod
    def setup_context(context, inputs, output):
        context.factor = inputs[1]

    @staticmethod
    def backward(context, gradient):
        return gradient * context.factor, None


def under(mode):
    def function(self, x):
        with mode():
            wanted = self.parts["teacher"](x)
        return x + wanted

    return function


def hooked(_, x):
    if x.requires_grad:
        x.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))
    return x


def aliased(_, x):
    y = x.clone()
    row = y[:, 1]
    y.mul_(2)
    row.add_(1)
    return y + row[:, None]


IDIOMS = {
    "no_grad": lambda: Around(under(torch.no_grad), teacher=nn.Linear(6, 6)),
    "inference_mode": lambda: Around(under(torch.inference_mode), teacher=nn.Linear(6, 6)),
    "a function's own backward": lambda: Around(lambda _, x: Reversal.apply(x)),
    "a function bound before the import": lambda: Around(lambda _, x, f=Reversal.apply: f(f(x))),
    "a function with setup_context": lambda: Around(lambda _, x: Scaled.apply(x)),
    "a hook on a tensor": lambda: Around(hooked),
    "views of what is written": lambda: Around(aliased),
    "the norm of zero": lambda: Around(
        lambda _, x: x + (x - x.detach()).norm(dim=-1, keepdim=True)
    ),
    "ties": lambda: Around(
        lambda _, x: x.maximum(x.detach()) + (x - x.detach()).abs() + (0 * x).clamp(0, 1)
    ),
    "weight norm": lambda: Around(
        lambda self, x: self.parts["a"](x), a=nn.utils.parametrizations.weight_norm(nn.Linear(6, 6))
    ),
    "lstm": lambda: Around(
        lambda self, x: self.parts["a"](x)[0],
        a=nn.LSTM(6, 3, 2, batch_first=True, bidirectional=True),
    ),
    "gru": lambda: Around(lambda self, x: self.parts["a"](x)[0], a=nn.GRU(6, 6, batch_first=True)),
}


@pytest.mark.parametrize("name", IDIOMS)
def test_idioms(name):
    imported(model := IDIOMS[name]())
    check(model, data(), F.mse_loss)


def test_a_hook_on_a_parameter():
    model = Around(lambda _, x: x)
    model.first.weight.register_hook(lambda gradient: gradient * (torch.arange(6) < 2))
    before = model.first.weight.clone()
    imported(model).train(optimizer=troupe.SGD(1)).load_into(model)
    assert ((model.first.weight != before) == (torch.arange(6) < 2)).all()


def test_parameters_in_the_loss_and_in_a_plain_list():
    class Tempered(nn.Module):
        def __init__(self):
            super().__init__()
            self.scale = nn.Parameter(torch.ones(()))

        def forward(self, output, target):
            return F.mse_loss(output * self.scale, target)

    model = Around(lambda self, x: self.again[0](x))
    model.again = [model.first]
    troupe.from_torch(model, data(), loss := Tempered()).train().load_into(model, loss)
    assert loss.scale != 1
    model.again = [nn.Linear(6, 6)]
    with pytest.raises(
        troupe.UnsupportedError, match="a parameter of neither the model nor the loss"
    ):
        imported(model)


CALLS = itertools.count()


def counting(self, x):
    self.calls = getattr(self, "calls", 0) + 1
    return x * self.calls


def changing_a_buffer(self, x):
    self.parts["norm"].running_mean.add_(1)
    return x


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda _, x: x * random.random(), "Python's random"),
        (lambda _, x: x * np.random.rand(), "numpy.random"),
        (counting, "state that the forward pass changes, in calls"),
        (changing_a_buffer, "changes the buffer 'parts.norm.running_mean'"),
        (
            lambda _, x: x if x.sum() > 0 else -x,
            r"a branch on a tensor's value.*semantics_test\.py:\d+",
        ),
        (lambda _, x: x * next(CALLS), "another result each time"),
    ],
)
def test_what_a_job_cannot_follow_is_refused(function, words):
    with pytest.raises(troupe.TroupeError, match=words) as error:
        imported(Around(function, norm=nn.BatchNorm1d(6)))
    assert "check=False" not in str(error.value)


def test_the_check_compares_gradients_and_leaves_all_as_it_was():
    model = Around(lambda _, x: x.detach() + 0 * x if torch.compiler.is_exporting() else x)
    with pytest.raises(troupe.MismatchError, match=r"gradient of 'first\."):
        imported(model)
    example, model = data(), Around(lambda _, x: F.dropout(x))
    inputs, state = {name: each.clone() for name, each in example.items()}, torch.get_rng_state()
    troupe.from_torch(model, example, F.mse_loss)
    torch.testing.assert_close([example, torch.get_rng_state()], [inputs, state], rtol=0, atol=0)
    assert all(each.grad is None for each in model.parameters())


class Scale(nn.Module):
    def forward(self, x):
        return 2 * x


def layer_drop(self, x):
    return x if torch.rand([]) < 0.25 else self.parts["layer"](x)


@pytest.mark.parametrize(
    ("function", "share"),
    [(layer_drop, 0.75), (lambda _, x: torchvision.ops.stochastic_depth(x, 0.5, "batch"), 0.5)],
)
def test_whole_layers_are_dropped_anew_in_each_step(function, share):
    job = imported(Around(function, layer=Scale()))
    losses = job.train(steps=400, optimizer=troupe.SGD(0), ranks=2).losses
    (_, count), _ = Counter(losses).most_common()
    assert count / 400 == pytest.approx(share, abs=0.08)


@pytest.mark.parametrize(
    ("function", "loss"),
    [
        (lambda self, x: self.parts["attention"](x, x, x)[0], F.mse_loss),
        (
            lambda _, x: x,
            lambda y, t: F.cross_entropy(y.flatten(1) @ t.flatten(1).T, torch.arange(len(y))),
        ),
        (lambda _, x: x, lambda y, t: F.huber_loss(y, t, reduction="sum") / len(y)),
    ],
)
def test_micro_batches_change_nothing(function, loss):
    example = data()
    job = troupe.from_torch(
        Around(function, attention=nn.MultiheadAttention(6, 2, batch_first=True)), example, loss
    )
    whole, parts = (
        job.train(batch_size=4, micro_batches=count, optimizer=troupe.SGD(0.1)).losses
        for count in (1, 2)
    )
    assert parts == pytest.approx(whole, rel=1e-4)


def test_random_programs_have_no_third_outcome():
    outcomes = Counter(map(random_programs.outcome, range(60)))
    assert outcomes["same"] >= 30
    assert outcomes["refused"] <= 3
