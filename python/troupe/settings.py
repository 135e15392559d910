"""How to train. Names and defaults are PyTorch's."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

Message = dict[str, Any]  # Part of a job, in Protobuf's JSON mapping.


@dataclass(frozen=True)
class SGD:
    lr: float
    momentum: float = 0
    weight_decay: float = 0

    def message(self) -> Message:
        return {"sgd": vars(self)}


@dataclass(frozen=True)
class AdamW:
    lr: float = 1e-3
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    weight_decay: float = 0.01

    def message(self) -> Message:
        settings = {name: value for name, value in vars(self).items() if name != "betas"}
        return {"adamw": settings | {"beta1": self.betas[0], "beta2": self.betas[1]}}


@dataclass(frozen=True)
class Schedule:
    """A linear warm-up, then a decay that reaches `final_lr` at `decay_steps`, or the last step."""

    warmup_steps: int = 0
    decay: Literal["none", "cosine", "linear"] = "none"
    final_lr: float = 0
    decay_steps: int = 0

    def message(self) -> Message:
        return vars(self) | {"decay": self.decay.upper()}


@dataclass(frozen=True)
class Settings:
    """The keywords that belong to the job. Any other is a flag of the command."""

    batch_size: int | None = None  # Of a step, over all ranks. None: the example's.
    steps: int | None = None  # None: one pass over the data.
    optimizer: SGD | AdamW = field(default_factory=AdamW)
    schedule: Schedule = field(default_factory=Schedule)
    clip_norm: float = 0
    shuffle: bool = False
    seed: int = 0
    micro_batches: int | None = None
    zero: int | None = None
    precision: Literal["f32", "bf16", "tf32"] = "f32"
    nondeterministic: bool = False
    evaluation_data: Any = None
    evaluate_every: int = 0
    # `weight_decay` and `lr_scale` by pattern of names, as in {"*.bias": {"weight_decay": 0}}.
    per_parameter: Mapping[str, Mapping[str, float]] = field(default_factory=dict)
