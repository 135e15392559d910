"""Each converter and each recovered pattern, against PyTorch."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import troupe
from comparing import ROWS, attributes, check, kinds


class Apply(nn.Module):
    """Weighs the results of functions of a [batch, 4, 6, 8] tensor that has a gradient."""

    def __init__(self, functions, **modules):
        super().__init__()
        self.functions = functions
        self.scale = nn.Parameter(1 + torch.rand(4, 6, 8))
        self.weight = nn.Parameter(1 + torch.rand(8))
        self.parts = nn.ModuleDict(modules)

    def forward(self, x, ids):
        x = x * self.scale
        return torch.cat([each(self, x, ids).flatten(1).float() for each in self.functions], 1)


def weighed(output, target):
    return (output * torch.arange(output.shape[1]).cos()).mean() * target.mean()


def checked(functions, **modules):
    data = {"x": torch.randn(ROWS, 4, 6, 8), "ids": torch.randint(6, (ROWS, 6))}
    data["ids"][:, 0] = 1
    return check(Apply(functions, **modules), data | {"target": 1 + torch.rand(ROWS)}, weighed)


def of_x(*functions):
    return [lambda _, x, __, each=each: each(x) for each in functions]


def overwritten(x):
    y = x.clone()
    y[:, 1:3] += 1
    y[:, 0] = x[:, 3]
    return y.mul_(2)


def test_arithmetic_and_reductions():
    checked(
        of_x(
            lambda x: (1 - x) / (2 + x.square()) + x.neg().exp().add(x, alpha=2),
            lambda x: (x.abs() + 1).log() + (x * x + 1).sqrt().reciprocal() + x.sin() * x.cos(),
            lambda x: 2**x + x**3 + x.detach() * x.sigmoid(),
            lambda x: torch.maximum(x, x.tanh()) + torch.minimum(x, -x) + x.clamp(-0.5, 1),
            lambda x: F.leaky_relu(x, 0.1) + F.hardswish(x) + F.relu6(4 * x) + F.hardtanh(x),
            lambda x: torch.where((x > 0) & ~(x >= 1) | (x < -1), x, 2).masked_fill(x <= -2, 3),
            lambda x: x.sum(1) + x.mean((1, 2), keepdim=True)[:, 0] + x.amax(1) + x.max(1)[0],
            lambda x: x.var(-1) + x.std(-1, unbiased=False) + x.argmax(-1) + x.norm(dim=-1),
            lambda x: (x > 1).any(-1).int() + (x > -1).all(-1) + (x > 0).sum(-1),
            lambda x: x.cumsum(2) + x.softmax(1) + x.log_softmax(-1) + F.normalize(x, dim=2),
            lambda x: x / x.shape[0] * (x.shape[0] * 2) + torch.ones_like(x),
        )
    )


def test_scalar_functions():
    checked(
        of_x(
            lambda x: x.erf() + torch.special.erf(3 * x),
            lambda x: x.square().log1p() + (1e-9 * x).log1p() * 1e9,
            lambda x: (3 * x).floor() + x * x.floor() + (x > 0).long().floor(),
            lambda x: F.softplus(x) + F.softplus(100 * x) / 100,
            lambda x: F.softplus(x, beta=3) + F.softplus(x, -2, 1) + F.softplus(x, threshold=0.5),
        )
    )


def test_shapes_and_indexing():
    checked(
        [
            *of_x(
                lambda x: x.permute(0, 3, 1, 2)[:, 1::3, -3:].unflatten(-1, (2, 3)),
                lambda x: torch.stack(x.unbind(1)[::2], -1).narrow(2, 1, 3),
                lambda x: torch.cat(x.split([1, 3], 1)[::-1] + x.chunk(2, 1), 1),
                lambda x: F.pad(x, (1, -2, 0, 3), value=2).diff(dim=2),
                lambda x: x[:, :1].expand(-1, 3, -1, -1).repeat(1, 2, 1, 2).repeat_interleave(2, 2),
                lambda x: x[:, :, [0, -1, 2]].index_select(1, torch.tensor([3, 3])),
                overwritten,
            ),
            lambda _, x, ids: x[:, 0, :, :6].gather(2, ids[..., None]),
            lambda self, _, ids: self.scale[0][ids] + self.weight.repeat(ids.shape[0], 1, 1),
        ]
    )


def test_layers():
    modules = {
        "convolution": nn.Conv2d(4, 6, 3, padding="same", dilation=2, groups=2),
        "groups": nn.GroupNorm(2, 4),
        "planes": nn.LayerNorm((6, 8), elementwise_affine=False),
        "rms": nn.RMSNorm(8),
        "frozen": nn.BatchNorm2d(4).eval(),
        "line": nn.Sequential(nn.Flatten(2), nn.Conv1d(4, 3, 5, 2, 1), nn.AdaptiveAvgPool1d(1)),
        "pools": nn.Sequential(
            nn.AvgPool2d(3, 1, 1), nn.MaxPool2d(2), nn.AdaptiveAvgPool2d((3, 2))
        ),
    }
    functions = [lambda self, x, _, name=name: self.parts[name](x) for name in modules]
    functions += [
        lambda self, x, _: x @ self.weight + torch.einsum("bhtd,d->bht", x, self.weight),
        lambda _, x, __: torch.baddbmm(x[:, 0, :, :6], x[:, 1], x[:, 2].mT, beta=2, alpha=0.5),
        lambda self, _, ids: F.embedding(ids, self.scale[1], padding_idx=1),
    ]
    checked(functions, **modules)


def test_losses():
    def by_row(loss):
        return lambda _, x, ids: loss(x[:, 0].mT, x[:, 1].mT, ids).expand(x.shape[0], 6)

    losses = [
        lambda a, _, ids: F.cross_entropy(a, ids, ignore_index=2, label_smoothing=0.1),
        lambda a, _, ids: F.cross_entropy(a, ids, reduction="sum"),
        lambda a, _, ids: F.cross_entropy(a, ids, reduction="none"),
        lambda a, b, _: F.cross_entropy(a, b.softmax(1)),
        lambda a, _, ids: F.nll_loss(a, ids, ignore_index=3),
        lambda a, b, _: F.mse_loss(a, b) + F.mse_loss(a, b, reduction="sum"),
        lambda a, b, _: F.binary_cross_entropy_with_logits(a, b.sigmoid()),
    ]
    checked([by_row(loss) for loss in losses])


def turned(x):
    angles = torch.arange(6)[:, None] * 100 ** (-torch.arange(0, 8, 2) / 8)
    even, odd = x[..., 0::2], x[..., 1::2]
    pairs = (even * angles.cos() - odd * angles.sin(), odd * angles.cos() + even * angles.sin())
    return torch.stack(pairs, -1).flatten(-2)


def test_other_spellings_are_recovered_and_near_misses_are_not():
    job = checked(
        [
            *of_x(
                lambda x: (1 + torch.erf(x / math.sqrt(2))) * x / 2,
                lambda x: 0.5 * x * (1 + torch.tanh(0.7978845608 * x * (1 + 0.044715 * x * x))),
                lambda x: 0.5 * x * (1 + torch.tanh(0.8 * x)),
                lambda x: x.sigmoid() * x,
                lambda x: x * torch.sigmoid(1.702 * x),
                lambda x: x / (x.square().mean(2, keepdim=True) + 1e-3).sqrt(),
                turned,
            ),
            lambda self, x, _: x / ((x * x).sum(-1, True) / 8 + 1e-3).sqrt() * (1 + self.weight),
        ]
    )
    assert attributes(job, "gelu") == [{"tanh": False}, {"tanh": True}]
    assert attributes(job, "rms_norm") == [{"eps": 1e-3}]
    assert attributes(job, "rotary") == [{"base": 100.0, "interleaved": True}]
    assert (kinds(job)["silu"], kinds(job)["tanh"], kinds(job)["sqrt"]) == (1, 1, 1)


def written_out(self, x, ids):
    scores = x @ x.cos().transpose(-2, -1) / 3
    hidden = (torch.ones(6, 6).tril() == 0) | (ids == 5)[:, None, None]
    return scores.masked_fill(hidden, -math.inf).softmax(-1) @ x


def test_masks_are_recovered():
    attend = F.scaled_dot_product_attention
    job = checked(
        [
            written_out,
            lambda _, x, __: attend(x, x[:, :2], x[:, 2:], is_causal=True, enable_gqa=True),
            lambda _, x, ids: attend(x, x, x, (ids[:, :, None] == ids[:, None])[:, None]),
            lambda self, x, ids: self.parts["layer"](x[:, 0], src_key_padding_mask=ids == 0)[:, :1],
        ],
        layer=nn.TransformerEncoderLayer(8, 2, 16, dropout=0, batch_first=True),
    )
    found = [(a["causal"], a["key_mask"], a["segment_ids"]) for a in attributes(job, "attention")]
    assert found == [
        (True, True, False),
        (True, False, False),
        (False, False, True),
        (False, True, False),
    ]
    assert attributes(job, "attention")[0]["scale"] == pytest.approx(1 / 3)


def test_other_masks_stay_dense_with_a_warning():
    window = torch.ones(6, 6, dtype=torch.bool).tril(-1).triu(-2)
    attend = F.scaled_dot_product_attention
    with pytest.warns(match="stores its time-by-time scores"):
        job = checked(
            [
                lambda _, x, __: attend(x, x, x, window),
                lambda self, x, _: attend(x, x, x, self.scale[:, :, :6]),
            ]
        )
    assert not kinds(job)["attention"]


def test_all_that_is_unsupported_is_listed_at_once():
    class Counting(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("calls", torch.zeros(()))

        def forward(self, x):
            self.calls += 1
            return x[x > 0].sum() + x.sort()[0].relu() + x[0].sum() + torch.arange(x.shape[0]).sum()

    model = nn.Sequential(
        nn.Upsample(scale_factor=2),
        nn.Sequential(nn.MaxPool2d(3, ceil_mode=True), nn.ELU()),
        nn.ELU(),
        Counting(),
    )
    with pytest.raises(troupe.UnsupportedError) as error:
        troupe.from_torch(model, torch.randn(2, 1, 4, 4))
    for part in (
        "aten.upsample_nearest2d, in 0",
        "aten.max_pool2d (it has ceil_mode or a dilation), in 1.0",
        "aten.elu, in 1.1, 2",
        "aten.sort, in 3",
        "aten.index (its size depends on the data), in 3",
        "aten.select (it takes a part of the batch), in 3",
        "changes with the batch size",
        "a buffer that the forward pass changes, in 3.calls",
    ):
        assert part in str(error.value)
    assert "relu" not in str(error.value)
