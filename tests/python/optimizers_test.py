"""Twenty steps of each optimiser against PyTorch's, and then in every layout."""

import copy
import math
from fnmatch import fnmatchcase

import pytest
import torch
from torch import nn

import troupe

STEPS = 20
BATCH = 12
MATRICES = ["blocks.*.weight"]

# Every rule at once. The blocks have tall and wide matrices, which two or three ranks cut unevenly.
MIXED = {
    "optimizer": troupe.SGD(0.05, momentum=0.8, weight_decay=0.01, nesterov=True),
    "groups": [
        troupe.Group(MATRICES, troupe.Muon(0.02)),
        troupe.Group("head.*", troupe.Adam(0.01, weight_decay=0.1), troupe.Schedule(5)),
    ],
    "schedule": troupe.Schedule(warmup_steps=3, stable_steps=8, decay="sqrt", final_lr=0.001),
    "clip_norm": 0.5,
    "average_decay": 0.9,
}


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Linear(10, hidden), nn.Tanh(), nn.Linear(hidden, 10))
            for hidden in (16, 14, 10)
        )
        self.head = nn.Linear(10, 10)

    def forward(self, x):
        for block in self.blocks:
            x = x + block(x)
        return self.head(x)


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(1)
    return Network()


@pytest.fixture(scope="module")
def data():
    x = torch.randn(STEPS * BATCH, 10, generator=torch.Generator().manual_seed(2))
    return x, x.roll(1, dims=1).sin()


@pytest.fixture(scope="module")
def job(model, data):
    return troupe.from_torch(model, (data[0][:BATCH], data[1][:BATCH]), nn.MSELoss(), check=False)


@pytest.fixture
def float32_muon(monkeypatch):
    """PyTorch's own Muon, but without its conversion to BF16."""
    monkeypatch.setattr(torch.Tensor, "bfloat16", torch.Tensor.clone)
    monkeypatch.setattr(torch, "bfloat16", torch.float32)


def rate(lr, schedule, number):
    start = schedule.warmup_steps + schedule.stable_steps
    if number <= schedule.warmup_steps:
        return lr * number / schedule.warmup_steps
    if number <= start or schedule.decay == "none":
        return lr
    x = min(1, (number - start) / ((schedule.decay_steps or STEPS) - start))
    left = {"linear": 1 - x, "cosine": (1 + math.cos(math.pi * x)) / 2, "sqrt": 1 - math.sqrt(x)}
    return schedule.final_lr + (lr - schedule.final_lr) * left[schedule.decay]


def in_pytorch(model, data, optimizer, groups=(), schedule=None, clip_norm=0, average_decay=0.5):
    """Returns the weights and their average. Steps whose loss is not finite are skipped."""
    peer = copy.deepcopy(model)
    left = dict(peer.named_parameters())
    optimizers = []
    for group in [*groups, troupe.Group("*", optimizer)]:
        patterns = [group.parameters] if isinstance(group.parameters, str) else group.parameters
        names = [name for name in left if any(fnmatchcase(name, one) for one in patterns)]
        kind = getattr(torch.optim, type(group.optimizer).__name__)
        made = kind([left.pop(name) for name in names], **vars(group.optimizer))
        optimizers.append((made, group.optimizer.lr, group.schedule or schedule))
    average = torch.optim.swa_utils.AveragedModel(
        peer, multi_avg_fn=torch.optim.swa_utils.get_ema_multi_avg_fn(average_decay)
    )
    for number, (x, y) in enumerate(zip(*(rows.split(BATCH) for rows in data), strict=True), 1):
        peer.zero_grad()
        loss = nn.functional.mse_loss(peer(x), y)
        if not loss.isfinite():
            continue
        loss.backward()
        if clip_norm:
            nn.utils.clip_grad_norm_(peer.parameters(), clip_norm)
        for made, lr, own_schedule in optimizers:
            made.param_groups[0]["lr"] = rate(lr, own_schedule or troupe.Schedule(), number)
            made.step()
        average.update_parameters(peer)
    return peer.state_dict(), average.module.state_dict()


def assert_same_change(model, got, wanted, tolerance=2e-4):
    """Against the size of each change, so that a weight that did not move cannot pass."""
    for name, start in model.state_dict().items():
        error = (got[name] - wanted[name]).norm() / (wanted[name] - start).norm()
        assert error <= tolerance, name


def assert_as_in_pytorch(model, data, result, settings, tolerance=2e-4):
    weights, average = in_pytorch(model, data, **settings)
    assert len(result.losses) > 0
    assert_same_change(model, result.weights, weights, tolerance)
    if "average_decay" in settings:
        assert_same_change(model, result.averaged().weights, average, tolerance)


def with_muon(**options):
    return {
        "optimizer": troupe.SGD(0.05),
        "groups": [troupe.Group(MATRICES, troupe.Muon(**options))],
    }


def scheduled(decay):
    schedule = troupe.Schedule(4, decay, final_lr=0.01, decay_steps=18, stable_steps=6)
    return {"optimizer": troupe.SGD(0.1), "schedule": schedule}


ALONE = {
    "adam": {"optimizer": troupe.Adam(0.01, betas=(0.8, 0.95), weight_decay=0.1)},
    "nesterov": {"optimizer": troupe.SGD(0.05, momentum=0.9, weight_decay=0.1, nesterov=True)},
    "average": {"optimizer": troupe.AdamW(0.01), "average_decay": 0.999},
    "muon": with_muon(lr=0.02),
    "muon with options": with_muon(
        lr=0.01,
        momentum=0.8,
        nesterov=False,
        ns_steps=3,
        ns_coefficients=(2, -1.5, 0.5),
        eps=0.1,
        adjust_lr_fn="match_rms_adamw",
    ),
    **{decay: scheduled(decay) for decay in ("linear", "cosine", "sqrt")},
    "mixed": MIXED,
}


@pytest.mark.parametrize("name", ALONE)
def test_one_rank(model, data, job, float32_muon, name):
    assert_as_in_pytorch(model, data, job.train(data, ranks=1, **ALONE[name]), ALONE[name])


@pytest.mark.parametrize("precision", ["f32", "bf16"])
def test_muon_is_near_pytorchs_bf16_iterations(model, data, job, precision):
    settings = with_muon(lr=0.02) | {"average_decay": 0.9}
    result = job.train(data, ranks=2, zero=1, precision=precision, **settings)
    assert_as_in_pytorch(model, data, result, settings, tolerance=0.05)


LAYOUTS = {
    "data": {"ranks": 2},
    "tensor": {"ranks": 3, "layout": "tensor=3"},
    "pipeline": {"ranks": 2, "layout": "pipeline=2", "micro_batches": 3},
    "zero 1": {"ranks": 3, "zero": 1},
    "zero 2": {"ranks": 3, "zero": 2, "micro_batches": 2},
    "zero 3": {"ranks": 3, "zero": 3},
    "all": {"ranks": 8, "layout": "data=2,tensor=2,pipeline=2", "zero": 3, "micro_batches": 2},
    "unfused": {"ranks": 2, "zero": 1, "one_op_per_actor": True, "communication_thread": True},
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_layouts(model, data, job, float32_muon, name):
    assert_as_in_pytorch(model, data, job.train(data, **MIXED, **LAYOUTS[name]), MIXED)


def test_resumes_in_other_layouts(model, data, job, float32_muon, tmp_path):
    schedule = troupe.Schedule(**vars(MIXED["schedule"]) | {"decay_steps": STEPS})
    settings = MIXED | {"schedule": schedule, "checkpoint_dir": tmp_path / "checkpoints"}
    for part, name in enumerate(["tensor", "zero 3", "pipeline", "zero 1"], 1):
        result = job.train(data, steps=5 * part, **settings, **LAYOUTS[name])
        assert len(result.losses) == 5
    assert_as_in_pytorch(model, data, result, MIXED)


def test_a_skipped_step_changes_no_state(model, data, job, float32_muon):
    x = data[0].clone()
    x[0, 0] = x[7 * BATCH, 0] = math.nan
    # Without Adam, whose bias correction goes by the step's number and so counts skipped steps.
    settings = MIXED | {"groups": MIXED["groups"][:1]}
    result = job.train((x, data[1]), ranks=2, zero=1, **settings)
    assert sum(map(math.isnan, result.losses)) == 2
    assert_as_in_pytorch(model, (x, data[1]), result, settings)
    with pytest.raises(troupe.RefusedError, match="no step has made an update"):
        job.train((x, data[1]), steps=1, average_decay=0.9)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"optimizer": troupe.Muon()}, r"bias': Muon takes only matrices, but its shape is \[1"),
        (with_muon(momentum=1), "group '0': momentum"),
        (with_muon(ns_steps=100), "ns_steps must be from 0 to 99"),
        (with_muon(ns_coefficients=(1, 2)), "three finite numbers"),
        (with_muon(eps=0), "eps must be above 0"),
        ({"optimizer": troupe.SGD(0.1, nesterov=True)}, "nesterov needs a momentum"),
        ({"optimizer": troupe.Adam(betas=(1, 0.9))}, "beta1"),
        ({"average_decay": 1}, "average: decay"),
        ({"schedule": troupe.Schedule(stable_steps=3)}, "stable_steps needs a decay"),
        ({"schedule": troupe.Schedule(5, "sqrt", stable_steps=15)}, "and the 15 stable_steps"),
        ({"groups": [troupe.Group("none", troupe.Muon())]}, "no parameter's name matches 'none'"),
        ({"groups": 2 * [troupe.Group("head.bias", troupe.Adam())]}, "in groups 0 and 1"),
        ({"per_parameter": {"head.bias": {"group": "x"}}}, "has no group 'x'"),
        ({"save_average": "average.safetensors"}, "an `average {}`"),
    ],
)
def test_refusals(data, job, settings, message):
    with pytest.raises(troupe.RefusedError, match=message):
        job.train(data, **settings)
