"""What is timed, and the ratios to reach."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn

import batches
from batches import Batch
from library_models import BERT_MINI, QWEN, SMALL_LLAMA, Classifier, bert, language_model
from models import Gpt, Llama, Mlp, ResNet50

RATE = 1e-4
MOMENTUM = 0.9
BERT_VOCABULARY = 30522


@dataclass(frozen=True)
class Workload:
    """On the CPU it trains in float32, and on a GPU in mixed precision."""

    model: Callable[[], nn.Module]
    data: Callable[[int], Batch]
    batch: int
    steps: int
    target: float = 1  # Over PyTorch's best.
    over_eager: float = 0  # Further targets. JAX runs only where it has one.
    over_jax: float = 0
    clip_norm: float = 0
    sgd: bool = False  # With momentum. Otherwise AdamW.
    gpu: bool = False
    limits_memory: bool = False  # To the least that PyTorch takes.
    # Dropout's masks differ between frameworks, and under DDP so do batch norm's statistics.
    losses_differ: bool = False

    @property
    def untimed_steps(self) -> int:
        return self.steps // 4

    def start(self) -> tuple[nn.Module, Batch]:
        """The same model and data in every process."""
        torch.manual_seed(0)
        return self.model(), self.data(self.batch * self.steps)


def gpt2(vocabulary: int, context: int, batch: int, steps: int, **more: Any) -> Workload:
    model = partial(Gpt, vocabulary, 1024, 12, 768, 12, bias=True, gelu="tanh")
    data = partial(batches.shifted_text, 50257, context)
    return Workload(model, data, batch, steps, clip_norm=1, **more)


def small_llama(context: int, batch: int, over_eager: float, *, lora: bool = False) -> Workload:
    model = partial(language_model, "llama", SMALL_LLAMA, lora=lora)
    data = partial(batches.text, SMALL_LLAMA["vocab_size"], context)
    return Workload(model, data, batch, 6, over_eager=over_eager, clip_norm=1)


def qwen(data: Callable[..., Batch], keyword: str, *, lora: bool = False) -> Workload:
    model = partial(language_model, "qwen2", QWEN, [keyword], lora=lora)
    rows = partial(data, QWEN["vocab_size"], 1024)
    return Workload(model, rows, 8, 24, 1.15, clip_norm=1, gpu=True)


def on_images(model: Callable[[], nn.Module], batch: int, steps: int, **more: Any) -> Workload:
    return Workload(model, partial(batches.images, (3, 224, 224)), batch, steps, sgd=True, **more)


WORKLOADS = {
    "gpt": Workload(
        partial(Gpt, 65, 64, 4, 128, 4, bias=False),
        partial(batches.shifted_text, 65, 64),
        batch=12,
        steps=100,
        target=1.6,
        over_eager=1.8,
        over_jax=1,
        clip_norm=1,
    ),
    "gpt2": gpt2(50257, 64, batch=4, steps=8, target=1.4, over_jax=1.25),
    "mlp": Workload(Mlp, partial(batches.images, (784,)), 128, 600, target=1.4, over_eager=1.6),
    "llama_lora": small_llama(128, 4, over_eager=2, lora=True),
    "llama_1024": small_llama(1024, 2, over_eager=1.9),
    "bert": Workload(
        partial(bert, BERT_MINI),
        partial(batches.labelled_text, BERT_VOCABULARY, 128),
        batch=16,
        steps=12,
        over_eager=1.5,
        clip_norm=1,
        losses_differ=True,
    ),
    "resnet18": on_images(
        partial(Classifier, "resnet18"), 8, 8, over_eager=1.5, losses_differ=True
    ),
    "mobilenet": on_images(
        partial(Classifier, "mobilenet_v3_large"), 8, 8, over_eager=1.5, losses_differ=True
    ),
    "gpt2_gpu": gpt2(50304, 1024, batch=16, steps=40, target=1.15, gpu=True, limits_memory=True),
    "llama_gpu": Workload(
        partial(Llama, 128256, 2048, 16, 2048),
        partial(batches.shifted_text, 128256, 2048),
        batch=4,
        steps=24,
        target=1.1,
        clip_norm=1,
        gpu=True,
        limits_memory=True,
    ),
    "qwen_packed_gpu": qwen(batches.packed_text, "position_ids"),
    "qwen_lora_gpu": qwen(batches.padded_text, "attention_mask", lora=True),
    "bert_gpu": Workload(
        partial(bert, {}),
        partial(batches.labelled_text, BERT_VOCABULARY, 512),
        batch=32,
        steps=40,
        target=1.1,
        clip_norm=1,
        gpu=True,
        losses_differ=True,
    ),
    "resnet_1_gpu": on_images(ResNet50, 1, 24, gpu=True, over_eager=4),
    "resnet_16_gpu": on_images(ResNet50, 16, 24, gpu=True, over_eager=4),
    "resnet_256_gpu": on_images(ResNet50, 256, 24, gpu=True),
}
