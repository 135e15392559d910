"""What is timed, and the ratios to reach."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import nn

from models import Gpt, Llama, Mlp, ResNet50

Batch = tuple[torch.Tensor, torch.Tensor]
RATE = 1e-4
MOMENTUM = 0.9


def random_text(vocabulary: int, context: int, rows: int) -> Batch:
    # Some tokens are common, so that there is something to learn.
    ids = (torch.rand(rows, context + 1) ** 4 * vocabulary).long()
    return ids[:, :-1].contiguous(), ids[:, 1:].contiguous()


def random_images(shape: tuple[int, ...], rows: int) -> Batch:
    images = torch.rand(rows, *shape)
    return images, images.flatten(1)[:, :10].argmax(1)


@dataclass(frozen=True)
class Workload:
    """On the CPU it trains in float32 on two ranks, and on a GPU in mixed precision on one."""

    model: Callable[[], nn.Module]
    data: Callable[[int], Batch]
    batch: int
    steps: int
    target: float  # Over PyTorch's best.
    clip_norm: float = 0
    sgd: bool = False  # With momentum. Otherwise AdamW.
    gpu: bool = False
    over_eager: float = 0  # A further target.
    limits_memory: bool = False  # To the least that PyTorch takes.

    @property
    def untimed_steps(self) -> int:
        return self.steps // 4

    def start(self) -> tuple[nn.Module, Batch]:
        """The same model and data in every process."""
        torch.manual_seed(0)
        return self.model(), self.data(self.batch * self.steps)


def resnet(batch: int, over_eager: float = 0) -> Workload:
    images = partial(random_images, (3, 224, 224))
    return Workload(ResNet50, images, batch, 24, 1, sgd=True, gpu=True, over_eager=over_eager)


WORKLOADS = {
    "gpt": Workload(
        partial(Gpt, 65, 64, 4, 128, 4, bias=False), partial(random_text, 65, 64), 12, 100, 1.6, 1
    ),
    "gpt2": Workload(
        partial(Gpt, 50257, 1024, 12, 768, 12, bias=True),
        partial(random_text, 50257, 64),
        4,
        8,
        1.4,
        1,
    ),
    "mlp": Workload(Mlp, partial(random_images, (784,)), 128, 600, 1.4),
    "gpt2_gpu": Workload(
        partial(Gpt, 50304, 1024, 12, 768, 12, bias=True),
        partial(random_text, 50257, 1024),
        16,
        40,
        1.15,
        1,
        gpu=True,
        limits_memory=True,
    ),
    "llama_gpu": Workload(
        partial(Llama, 128256, 2048, 16, 2048),
        partial(random_text, 128256, 2048),
        4,
        24,
        1.05,
        1,
        gpu=True,
        limits_memory=True,
    ),
    "resnet_1_gpu": resnet(1, over_eager=4),
    "resnet_16_gpu": resnet(16, over_eager=4),
    "resnet_256_gpu": resnet(256),
}
