"""Models as people bring them from transformers, PEFT and torchvision, with random weights.

Each function imports its library, so that a host without one can still run the other workloads.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

# Of SmolLM2-135M, with a fifth of its layers and a sixth of its vocabulary.
SMALL_LLAMA = {
    "vocab_size": 8192,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 6,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
}
QWEN = {  # Qwen2.5-0.5B.
    "vocab_size": 151936,
    "hidden_size": 896,
    "intermediate_size": 4864,
    "num_hidden_layers": 24,
    "num_attention_heads": 14,
    "num_key_value_heads": 2,
}
BERT_MINI = {
    "hidden_size": 256,
    "intermediate_size": 1024,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
}


class ByKeywords(nn.Module):
    """Gives a batch to one of transformers' models, and returns its loss."""

    def __init__(self, model: nn.Module, keywords: Sequence[str]) -> None:
        super().__init__()
        self.model, self.keywords = model, keywords

    def forward(self, *batch: torch.Tensor) -> torch.Tensor:
        return self.model(**dict(zip(self.keywords, batch, strict=True))).loss


class Classifier(nn.Module):
    def __init__(self, name: str) -> None:
        import torchvision

        super().__init__()
        self.model = torchvision.models.get_model(name)

    def forward(self, images: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        return F.cross_entropy(self.model(images), labels)


def language_model(
    family: str, sizes: dict[str, Any], more: Sequence[str] = (), *, lora: bool = False
) -> nn.Module:
    """It takes ids, then the keywords in `more`, then labels."""
    import transformers

    config = transformers.AutoConfig.for_model(
        family, **sizes, tie_word_embeddings=True, use_cache=False
    )
    model = transformers.AutoModelForCausalLM.from_config(config)
    if lora:
        import peft

        model = peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules="all-linear"))
    return ByKeywords(model, ["input_ids", *more, "labels"])


def bert(sizes: dict[str, Any]) -> nn.Module:
    import transformers

    model = transformers.BertForSequenceClassification(transformers.BertConfig(**sizes))
    return ByKeywords(model, ["input_ids", "attention_mask", "labels"])
