"""Gives values to the buffers that a model on the meta device has and no file does."""

import copy
from typing import Any

import torch

from troupe.importing.stored import Stored

UNSET = -(2**31)


def fill_unsaved_buffers(module: torch.nn.Module, stored: Stored, owner: Any = None) -> None:
    """Asks the nearest transformers model around each, as `from_pretrained` does.

    It works on a copy of the module, whose parameters are still on the meta device. A buffer that
    this leaves unset is refused when a trace reads it.
    """
    owner = module if hasattr(type(module), "_init_weights") else owner
    empty = {
        name: buffer
        for name in module._non_persistent_buffers_set
        if (buffer := module._buffers.get(name)) is not None and buffer.is_meta
    }
    if empty and owner is not None and all(each.is_meta for each in module.parameters()):
        twin = copy.copy(module)
        fresh = {
            name: torch.full(each.shape, UNSET, dtype=torch.float64).to(each.dtype)
            for name, each in empty.items()
        }
        twin._buffers = module._buffers | {name: each.clone() for name, each in fresh.items()}
        with torch.no_grad(), torch.random.fork_rng(), torch.device("cpu"):
            owner._init_weights(twin)
        for name, buffer in empty.items():
            if not torch.equal(twin._buffers[name], fresh[name]):
                stored.stand_ins[buffer] = twin._buffers[name]
    for child in module.children():
        fill_unsaved_buffers(child, stored, owner)
