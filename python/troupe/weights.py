"""A job's first weights: tensors in memory, and for a model on the meta device, its own files."""

import json
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from troupe.data import FileName
from troupe.errors import RefusedError
from troupe.settings import Message

WEIGHTS = "weights.safetensors"
INDEX = "weights.safetensors.index.json"
Tensors = Mapping[str, torch.Tensor]


def link(source: Path, target: Path) -> None:
    """Gives a file a second name with no copy. Only a hard link survives the file's removal."""
    source = source.resolve()
    try:
        os.link(source, target)
    except OSError:
        target.symlink_to(source)


@dataclass(frozen=True)
class WeightFiles:
    source: Path  # A file or an index.
    # By a variable's name, the file that has it and its name there.
    places: Mapping[str, tuple[Path, str]]

    @staticmethod
    def of(model: torch.nn.Module, tensors: Tensors, path: FileName | None) -> "WeightFiles | None":
        """Finds the tensors that are on the meta device."""
        wanted = {name: tensor for name, tensor in tensors.items() if tensor.is_meta}
        if path is None:
            return None
        if not wanted:
            raise RefusedError("`weights` is for a model on the meta device; this one has its own")
        source = Path(path).expanduser().absolute()
        if source.is_dir():
            index = source / "model.safetensors.index.json"
            source = index if index.exists() else source / "model.safetensors"
        held = _contents(source)
        names: dict[torch.Tensor, list[str]] = {}
        for name, tensor in model.state_dict(keep_vars=True).items():
            names.setdefault(tensor, []).append(name)
        prefix = getattr(model, "base_model_prefix", "") + "."
        places = {}
        for name, tensor in wanted.items():
            # PEFT wraps a model and its layers, and a base model's files lack the head's prefix.
            plain = [
                each.removeprefix("base_model.model.").replace(".base_layer.", ".")
                for each in names.get(tensor, [name])
            ]
            spellings = [
                name,
                *plain,
                *(x.removeprefix(prefix) for x in plain),
                *(prefix + x for x in plain),
            ]
            if (found := next((each for each in spellings if each in held), None)) is not None:
                places[name] = held[found], found
        if missing := [name for name in wanted if name not in places]:
            more = f" and {len(missing) - 1} more" if missing[1:] else ""
            raise RefusedError(
                f"{path} has no value for '{missing[0]}'{more}. Give such tensors values in the "
                "model, or save the model with the names that it has in memory"
            )
        return WeightFiles(source, places)

    def with_aliases(self, variables: Sequence[Message]) -> list[Message]:
        """A variable is found in a file under any of its names, so the file's becomes a tie."""
        known = {variable["name"] for variable in variables}
        aliases = [
            {"name": alias, "tied_to": name}
            for name, (_, alias) in self.places.items()
            if name in known and alias not in known
        ]
        return [*variables, *aliases]


def _contents(path: Path) -> dict[str, Path]:
    """The file of each tensor."""
    try:
        if path.suffix == ".json":
            files = json.loads(path.read_bytes())["weight_map"]
            return {name: path.parent / file for name, file in files.items()}
        with safe_open(path, framework="pt") as file:
            return dict.fromkeys(file.keys(), path)
    except (OSError, ValueError, KeyError, SafetensorError) as error:
        raise RefusedError(f"cannot read the weights in {path}: {error}") from None


def write(folder: Path, tensors: Tensors, files: WeightFiles | None) -> Path:
    """Returns the file to load. The model's own files are linked, and not copied."""
    places = {
        name: place for name, place in (files.places if files else {}).items() if name in tensors
    }
    if missing := [name for name, each in tensors.items() if each.is_meta and name not in places]:
        raise RefusedError(
            f"'{missing[0]}' is on the meta device; say where its values are in `weights`"
        )
    own = {
        name: tensor.detach().cpu().contiguous()
        for name, tensor in tensors.items()
        if not tensor.is_meta
    }
    if not places:
        _save(own, folder / WEIGHTS)
        return folder / WEIGHTS
    _save(own, folder / "weights-0.safetensors")
    index = dict.fromkeys(own, "weights-0.safetensors")
    links: dict[Path, str] = {}
    for source, name in places.values():
        if source not in links:
            links[source] = f"weights-{len(links) + 1}.safetensors"
            link(source, folder / links[source])
        index[name] = links[source]
    (folder / INDEX).write_text(json.dumps({"weight_map": index}, indent=1))
    return folder / INDEX


def _save(tensors: Tensors, path: Path) -> None:
    # The library refuses tensors that overlap, as frozen ones may.
    end = 0
    separate = {}
    for name, tensor in sorted(tensors.items(), key=lambda item: item[1].data_ptr()):
        separate[name] = tensor.clone() if tensor.data_ptr() < end else tensor
        end = max(end, tensor.data_ptr() + tensor.nbytes)
    save_file(separate, path)


def adapter_names(model: torch.nn.Module, names: Iterable[str]) -> dict[str, str]:
    """Where they differ, the names that a PEFT model's parameters have in an adapter's file."""
    adapters = getattr(model, "peft_config", None)
    if not adapters or len(adapters) != 1:
        return {}
    adapter = next(iter(adapters))
    renamed = {}
    for name in names:
        parts = [part for part in name.split(".") if part not in (adapter, "modules_to_save")]
        if parts[-2:] == ["lora_magnitude_vector", "weight"]:
            parts.pop()
        renamed[name] = ".".join(parts)
    return renamed
