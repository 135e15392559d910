"""Writes a model as `from_pretrained` reads it, a shard at a time."""

import copy
import json
import re
import shutil
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

INDEX = "model.safetensors.index.json"
WEIGHTS = re.compile(r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")
# From some of the model's tensors by any names, their present values by the same names.
Fetch = Callable[[Mapping[str, torch.Tensor]], dict[str, torch.Tensor]]


def save_pretrained(
    model: Any, folder: Path, fetch: Fetch, changing: set[torch.Tensor], shard_bytes: int
) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    state = model.state_dict(keep_vars=True)
    # Beside the target, so that a failure leaves an earlier model there whole.
    with tempfile.TemporaryDirectory(dir=folder, prefix=".draft-") as name:
        draft = Path(name)
        if is_adapter := hasattr(model, "peft_config") and not hasattr(
            type(model), "_init_weights"
        ):
            present = fetch({name: each for name, each in state.items() if each in changing})
            model.save_pretrained(
                draft, state_dict={name: each.detach() for name, each in state.items()} | present
            )
        else:
            _write_shards(state, draft, fetch, shard_bytes)
            _write_configuration(model, draft)
        written = sorted(path.relative_to(draft) for path in draft.rglob("*") if path.is_file())
        for path in written:
            (folder / path).parent.mkdir(exist_ok=True)
            shutil.move(draft / path, folder / path)
    for path in () if is_adapter else folder.iterdir():
        if WEIGHTS.fullmatch(path.name) and Path(path.name) not in written:
            path.unlink()


def _write_shards(
    state: Mapping[str, torch.Tensor], folder: Path, fetch: Fetch, shard_bytes: int
) -> None:
    shards: list[dict[str, torch.Tensor]] = [{}]
    seen: set[torch.Tensor] = set()  # Loading ties the other names of a tensor again.
    size = 0
    for name, tensor in state.items():
        if tensor in seen:
            continue
        seen.add(tensor)
        if shards[-1] and size + tensor.nbytes > shard_bytes:
            shards.append({})
            size = 0
        shards[-1][name] = tensor
        size += tensor.nbytes
    files: dict[str, str] = {}
    for number, shard in enumerate(shards, 1):
        file = (
            f"model-{number:05}-of-{len(shards):05}.safetensors"
            if shards[1:]
            else "model.safetensors"
        )
        save_file(fetch(shard), folder / file, metadata={"format": "pt"})
        files |= dict.fromkeys(shard, file)
    if shards[1:]:
        index = {"metadata": {"total_size": sum(each.nbytes for each in seen)}, "weight_map": files}
        (folder / INDEX).write_text(json.dumps(index, indent=2))


def _write_configuration(model: Any, folder: Path) -> None:
    if not hasattr(getattr(model, "config", None), "save_pretrained"):
        return
    config = copy.deepcopy(model.config)
    config.architectures, config.dtype = [type(model).__name__], model.dtype
    config.save_pretrained(folder)
    if model.can_generate():
        model.generation_config.save_pretrained(folder)
