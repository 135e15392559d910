"""A model in Troupe's terms, before it has data or settings."""

from dataclasses import dataclass, field

import torch

from troupe.settings import Message


@dataclass
class Model:
    name: str
    # Every tensor of the example, by name. The ops may read only some.
    examples: dict[str, torch.Tensor]
    # Their shapes lack the batch axis.
    inputs: list[Message] = field(default_factory=list)
    variables: list[Message] = field(default_factory=list)
    ops: list[Message] = field(default_factory=list)
    weights: dict[str, torch.Tensor] = field(default_factory=dict)
    # The variables that training changes.
    changing: list[str] = field(default_factory=list)
    # Batch norm's counts of batches, which Troupe has no use for, as they were at the import.
    counters: dict[str, torch.Tensor] = field(default_factory=dict)
    # From the model's names for them to the job's.
    outputs: dict[str, str] = field(default_factory=dict)
    loss: str | None = None
