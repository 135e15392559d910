"""Gives a job's inputs their files."""

import glob
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch

from troupe.errors import RefusedError
from troupe.settings import Message

FileName = str | os.PathLike[str]


@dataclass(frozen=True)
class Tokens:
    """Files, or glob patterns, read as one run of tokens. `next` reads each window one later."""

    files: FileName | Sequence[FileName]
    format: Literal["uint16", "uint32", "llmc", "bytes", "characters"] = "uint16"
    next: bool = False


@dataclass(frozen=True)
class Source:
    files: list[str]
    shape: tuple[int, ...] | None = None  # Known only for an array.
    tokens: Message | None = None


def by_name(data: Any, names: Sequence[str]) -> dict[str, Any]:
    """From a mapping, a tuple in the order of the example, or the data of the only input."""
    if isinstance(data, Mapping):
        if unknown := [name for name in data if name not in names]:
            raise RefusedError(f"the data has {unknown}, but the example had only {list(names)}")
        return dict(data)
    listed = isinstance(data, tuple) or (isinstance(data, list) and len(names) > 1)
    values = data if listed else [data]
    if len(values) != len(names):
        raise RefusedError(f"the data has {len(values)} parts, but the inputs are {list(names)}")
    return dict(zip(names, values, strict=True))


def write(name: str, data: Any, path: Path) -> Source:
    """Saves an array at `path`. Files stay where they are."""
    if isinstance(data, Tokens):
        tokens = {"format": data.format.upper(), "next": data.next}
        return Source(_absolute(data.files), tokens=tokens)
    first = data[0] if isinstance(data, list) and data else data
    if isinstance(first, str | os.PathLike):
        return Source(_absolute(data))
    try:
        if isinstance(data, torch.Tensor):
            data = (data.float() if data.dtype == torch.bfloat16 else data).numpy(force=True)
        array = np.asarray(data)
    except (TypeError, ValueError) as error:
        raise RefusedError(
            f"'{name}' is not an array; pad its rows to one length: {error}"
        ) from None
    if array.ndim == 0 or len(array) == 0:
        raise RefusedError(f"'{name}' has no rows")
    np.save(path, array, allow_pickle=False)
    return Source([path.name], array.shape)


def linked_into(folder: Path, stem: str, source: Source) -> Source:
    """The source with hard links to its files in the folder, which can then be moved as a whole.

    Files that cannot be linked, as those on another file system, keep their absolute paths.
    """
    if source.shape is not None:
        return source
    files = []
    for number, name in enumerate(source.files):
        paths = [name] if os.path.exists(name) else sorted(glob.glob(name))
        links = [
            f"{stem}-{number}-{index:06}{Path(path).suffix}" for index, path in enumerate(paths)
        ]
        try:
            for path, link in zip(paths, links, strict=True):
                os.link(Path(path).resolve(), folder / link)
        except OSError:
            links = []
        files += links or [name]
    return replace(source, files=files)


def _absolute(files: FileName | Sequence[FileName]) -> list[str]:
    listed = [files] if isinstance(files, str | os.PathLike) else files
    return [str(Path(name).expanduser().absolute()) for name in listed]
