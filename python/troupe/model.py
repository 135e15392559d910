"""A model in Troupe's terms, before it has data or settings."""

import enum
from dataclasses import dataclass, field

import torch

from troupe.settings import Message
from troupe.weights import WeightFiles


class Mode(enum.Enum):
    """Each value says, for each trace that the mode needs, whether that is in eval mode."""

    TRAIN = (False,)
    FORWARD = (True,)
    TRAIN_AND_EVALUATE = (False, True)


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
    conditions: list[str] = field(default_factory=list)  # On the named sizes.
    counted: dict[str, int] = field(default_factory=dict)  # What a pass adds to each counter.
    files: WeightFiles | None = None  # For the weights that are on the meta device.
    # The names that a file of trained weights should use, where they are not the model's.
    saved_names: dict[str, str] = field(default_factory=dict)
