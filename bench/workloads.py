"""The models that are timed, written as a PyTorch user would for speed."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn

Batch = tuple[torch.Tensor, torch.Tensor]


class Block(nn.Module):
    def __init__(self, width: int, heads: int, *, bias: bool) -> None:
        super().__init__()
        self.heads = heads
        self.norm1 = nn.LayerNorm(width, bias=bias)
        self.qkv = nn.Linear(width, 3 * width, bias)
        self.out = nn.Linear(width, width, bias)
        self.norm2 = nn.LayerNorm(width, bias=bias)
        self.up = nn.Linear(width, 4 * width, bias)
        self.down = nn.Linear(4 * width, width, bias)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        parts = self.qkv(self.norm1(x)).chunk(3, dim=2)
        q, k, v = (part.unflatten(2, (self.heads, -1)).transpose(1, 2) for part in parts)
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.norm2(x))))


class Gpt(nn.Module):
    def __init__(self, vocabulary: int, context: int, layers: int, width: int, heads: int, *, bias: bool) -> None:
        super().__init__()
        self.tokens = nn.Embedding(vocabulary, width)
        self.positions = nn.Parameter(torch.empty(context, width))
        self.blocks = nn.Sequential(*(Block(width, heads, bias=bias) for _ in range(layers)))
        self.norm = nn.LayerNorm(width, bias=bias)
        for parameter in self.parameters():
            if parameter.dim() > 1:
                nn.init.normal_(parameter, std=0.02)

    def forward(self, ids: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        x = self.norm(self.blocks(self.tokens(ids) + self.positions[: ids.shape[1]]))
        return F.cross_entropy(F.linear(x, self.tokens.weight).flatten(0, 1), labels.flatten())


class Mlp(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(784, 512), nn.ReLU(), nn.Linear(512, 10))

    def forward(self, x: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        return F.cross_entropy(self.layers(x), labels)


def random_text(vocabulary: int) -> Callable[[int], Batch]:
    def draw(rows: int) -> Batch:
        # Some tokens are common, so that there is something to learn.
        ids = (torch.rand(rows, 65) ** 4 * vocabulary).long()
        return ids[:, :-1].contiguous(), ids[:, 1:].contiguous()

    return draw


def random_images(rows: int) -> Batch:
    images = torch.rand(rows, 784)
    return images, images[:, :10].argmax(1)


@dataclass(frozen=True)
class Workload:
    """Each trains in float32 with AdamW."""

    model: Callable[[], nn.Module]
    data: Callable[[int], Batch]
    batch: int
    clip_norm: float
    untimed_steps: int
    steps: int
    target: float  # Over PyTorch's best.
    zero: int = 1


WORKLOADS = {
    "gpt": Workload(lambda: Gpt(65, 64, 4, 128, 4, bias=False), random_text(65), 12, 1, 20, 100, 1.6),
    "gpt2": Workload(
        lambda: Gpt(50257, 1024, 12, 768, 12, bias=True), random_text(50257), 4, 1, 2, 8, 1.4
    ),
    "mlp": Workload(Mlp, random_images, 128, 0, 100, 600, 1.4),
}
