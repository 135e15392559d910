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
        lambda a, _, ids: F.cross_entropy(a, ids, torch.arange(8) / 4, ignore_index=2),
        lambda a, b, _: F.kl_div(a.log_softmax(1), b.softmax(1), reduction="batchmean"),
        lambda a, b, _: F.logsigmoid(40 * a).mean() + F.huber_loss(a, b) + F.l1_loss(a, b),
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


def test_windows_and_biases_are_recovered_and_other_masks_stay_dense():
    attend = F.scaled_dot_product_attention
    window = torch.ones(6, 6, dtype=torch.bool).tril().triu(-2)
    job = checked(
        [
            lambda _, x, __: attend(x, x, x, window),
            lambda self, x, _: attend(x, x, x, self.scale[:, :, :6]),
        ]
    )
    found = [(a.get("window_left"), bool(a.get("bias"))) for a in attributes(job, "attention")]
    assert found == [(2, False), (None, True)]
    chequered = (torch.arange(6)[:, None] + torch.arange(6)) % 2 == 0
    with pytest.warns(match="time by time"):
        checked([lambda _, x, __: attend(x, x, x, chequered)])


def test_selection_and_scattering():
    def put(_, x, ids):
        y = x[:, 0].clone()
        y[torch.arange(len(x))[:, None], ids, ids] += x[:, 1, :, 0]
        return y

    checked(
        [
            *of_x(
                lambda x: (
                    x.topk(3).values
                    + x.topk(3, largest=False).indices
                    + x.sort(2, True)[0][..., :3]
                ),
                lambda x: (
                    x.median(1).values + x.kthvalue(2, 1).values + x.cumprod(1)[:, 2] + x.prod(1)
                ),
                lambda x: (
                    x.flip(1, 3).roll((1, -2), (1, 2)).tril(1) + x.diagonal(1, 2, 3)[..., None]
                ),
                lambda x: x.unfold(3, 3, 2).sum(-1) + F.pad(x, (1, 2, 0, 0), "reflect")[..., :3],
            ),
            lambda _, x, ids: x[:, 0].scatter_add(1, ids[..., None].expand(-1, -1, 8), x[:, 1]),
            lambda _, x, ids: (
                x[torch.arange(len(x))[:, None], ids % 4, ids] + ((ids - 3) // 2)[..., None]
            ),
            lambda _, x, ids: (
                x[:, 0, :, :6] * F.one_hot(ids, 6) + torch.fmod(ids - 3, 2)[..., None]
            ),
            put,
        ]
    )


def test_rotations_by_complex_numbers():
    stored = torch.polar(torch.ones(9, 4), torch.randn(9, 4))

    def turn(x, turns):
        pairs = torch.view_as_complex(x.reshape(*x.shape[:-1], -1, 2))
        return torch.view_as_real(pairs * turns.to(x.device).view(1, 1, 6, 4)).flatten(3)

    checked(
        [
            lambda _, x, __: turn(x, stored[: x.shape[2]]),
            lambda self, x, _: turn(
                x, torch.polar(self.scale[0, :, :4], self.scale[1, :, :4]).conj() * 2j
            ),
        ]
    )


def test_resampling():
    modules = {
        "up": nn.ConvTranspose2d(4, 2, 3, 2, 1, output_padding=1, groups=2),
        "line": nn.Sequential(nn.Flatten(2), nn.ConvTranspose1d(4, 2, 4, 2)),
        "volume": nn.Sequential(nn.Unflatten(1, (1, 4)), nn.Conv3d(1, 2, 2), nn.MaxPool3d(2)),
        "pool": nn.MaxPool2d(3, 2, ceil_mode=True),
    }
    functions = [lambda self, x, _, name=name: self.parts[name](x) for name in modules]
    functions += of_x(
        lambda x: F.interpolate(x, scale_factor=2),
        lambda x: F.interpolate(x, (5, 11), mode="bilinear"),
        lambda x: F.interpolate(x, (9, 4), mode="bicubic", align_corners=True),
        lambda x: F.pixel_shuffle(x, 2),
        lambda x: F.unfold(x[..., :1], (3, 1), padding=(1, 0)) + F.unfold(x, 2, stride=3)[:, :12],
    )
    checked(functions, **modules)


def test_all_that_is_unsupported_is_listed_at_once():
    class Spectral(nn.Module):
        def forward(self, x):
            return x.lgamma().relu() + x.digamma() + x[x > 0].sum()

    class Gamma(nn.Module):
        def forward(self, x):
            return x.lgamma()

    with pytest.raises(troupe.UnsupportedError) as error:
        troupe.from_torch(nn.Sequential(Gamma(), nn.Sequential(Spectral())), torch.randn(2, 4))
    for part in (
        r"aten\.lgamma, in 0 \(.*ops_test\.py:\d+\), 1\.0 ",
        r"aten\.digamma, in 1\.0 ",
        r"aten\.index \(its size depends on the data\), in 1\.0 ",
    ):
        assert error.match(part)
    assert "relu" not in str(error.value)
