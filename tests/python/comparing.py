"""Holds an imported job to what PyTorch does with the same model."""

import copy
from collections import Counter

import torch

import troupe

STEPS = 3
BATCH = 4
ROWS = STEPS * BATCH


def kinds(job):
    return Counter(
        next(key for key in op if key not in ("input", "output")) for op in job.model.ops
    )


def attributes(job, kind):
    return [op[kind] for op in job.model.ops if kind in op]


def rows(data, first, count):
    return {name: value[first : first + count] for name, value in data.items()}


def call(model, batch, loss):
    """Returns the output and the loss. With `loss`, the last of the batch is its target."""
    if loss is None:
        output = model(**batch)
        return output, output.loss
    *inputs, (_, target) = batch.items()
    output = model(**dict(inputs))
    return output, loss(output, target)


def check(model, data, loss=None, *, layouts=("data=2",), lr=0.1, tolerance=1e-4, example=None):
    """Outputs, losses and weights after three steps on two ranks. Returns the job."""
    job = troupe.from_torch(model, example or rows(data, 0, 2), loss, check=False)
    with torch.no_grad():
        output, _ = call(copy.deepcopy(model).eval(), rows(data, 1, 3), loss)
    wanted = getattr(output, "logits", output)
    got = job.forward(rows(data, 1, 3), ranks=2)["output" if wanted is output else "logits"]
    torch.testing.assert_close(got, wanted, rtol=1e-3, atol=tolerance)

    peer = copy.deepcopy(model)
    settings = {"lr": lr, "momentum": 0.9, "weight_decay": 0.01}
    optimizer = torch.optim.SGD(peer.parameters(), **settings)
    losses = []
    for step in range(STEPS):
        optimizer.zero_grad()
        _, value = call(peer, rows(data, step * BATCH, BATCH), loss)
        value.backward()
        optimizer.step()
        losses.append(value.item())

    for layout in layouts:
        result = job.train(
            data, batch_size=BATCH, optimizer=troupe.SGD(**settings), ranks=2, layout=layout
        )
        torch.testing.assert_close(result.losses, losses, rtol=tolerance, atol=tolerance)
        trained = copy.deepcopy(model)
        result.load_into(trained)
        # Against the size of each change, so that a weight that did not move cannot pass.
        for name, wanted in peer.state_dict().items():
            change = (wanted.double() - model.state_dict()[name].double()).norm()
            error = (trained.state_dict()[name].double() - wanted.double()).norm()
            assert error <= 100 * tolerance * change + 1e-6 * wanted.double().norm() + 1e-8, name
    return job
