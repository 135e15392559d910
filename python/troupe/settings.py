"""How to train. Names and defaults are PyTorch's."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

Message = dict[str, Any]  # Part of a job, in Protobuf's JSON mapping.


@dataclass(frozen=True)
class SGD:
    lr: float
    momentum: float = 0
    weight_decay: float = 0
    nesterov: bool = False

    def message(self) -> Message:
        return {"sgd": vars(self)}


@dataclass(frozen=True)
class AdamW:
    lr: float = 1e-3
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    weight_decay: float = 0.01

    def message(self) -> Message:
        return {"adamw": _with_named_betas(vars(self))}


@dataclass(frozen=True)
class Adam:
    """Its decay is added to the gradient."""

    lr: float = 1e-3
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    weight_decay: float = 0

    def message(self) -> Message:
        return {"adam": _with_named_betas(vars(self))}


def _with_named_betas(settings: Message) -> Message:
    others = {name: value for name, value in settings.items() if name != "betas"}
    return others | {"beta1": settings["betas"][0], "beta2": settings["betas"][1]}


@dataclass(frozen=True)
class Muon:
    """It takes only matrices, so it usually serves a `Group`."""

    lr: float = 1e-3
    weight_decay: float = 0.1
    momentum: float = 0.95
    nesterov: bool = True
    ns_coefficients: tuple[float, float, float] = (3.4445, -4.775, 2.0315)
    eps: float = 1e-7
    ns_steps: int = 5
    adjust_lr_fn: Literal["original", "match_rms_adamw"] | None = None

    def message(self) -> Message:
        settings = dict(vars(self))
        adjust_lr = settings.pop("adjust_lr_fn") or "original"
        return {"muon": settings | {"adjust_lr": adjust_lr.upper()}}


Optimizer = SGD | Adam | AdamW | Muon


@dataclass(frozen=True)
class Schedule:
    """A linear warm-up, `stable_steps` at the full rate, and then a decay.

    The decay reaches `final_lr` at step `decay_steps`, or else at the last.
    """

    warmup_steps: int = 0
    decay: Literal["none", "cosine", "linear", "sqrt"] = "none"
    final_lr: float = 0
    decay_steps: int = 0
    stable_steps: int = 0

    def message(self) -> Message:
        return vars(self) | {"decay": self.decay.upper()}


@dataclass(frozen=True)
class Group:
    """Another optimiser, for the parameters whose names match, as in "*.mlp.*.weight"."""

    parameters: str | Sequence[str]
    optimizer: Optimizer
    schedule: Schedule | None = None  # None: the job's.


@dataclass(frozen=True)
class Settings:
    """The keywords that belong to the job. Any other is a flag of the command."""

    batch_size: int | None = None  # Of a step, over all ranks. None: the example's.
    steps: int | None = None  # None: one pass over the data.
    optimizer: Optimizer = field(default_factory=AdamW)  # For the parameters in no group.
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
    groups: Sequence[Group] = ()
    average_decay: float | None = None  # Of the weights' moving average. None: none is kept.
    bf16_on_the_wire: bool = False
