"""Copies of tensors that take no memory of their own until the original or the copy is written."""

import os
import re
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path

import torch

# A private mapping of a file in /proc/self/smaps, of which no page has been written.
CLEAN_MAPPING = re.compile(
    rb"^(\w+)-(\w+) r.-p (\w+) \S+ (\d+) +(/.*)\n"
    rb"(?:[A-Z].*\n)*?Anonymous: +0 kB\n(?:[A-Z].*\n)*?Swap: +0 kB",
    re.MULTILINE,
)


class _MappedFiles:
    """`from_pretrained` leaves weights in such mappings, which PyTorch cannot copy lazily."""

    def __init__(self) -> None:
        self._again: dict[bytes, torch.Tensor] = {}  # By path, the file's bytes.

    @cached_property
    def _mappings(self) -> list[tuple[bytes, ...]]:
        return CLEAN_MAPPING.findall(Path("/proc/self/smaps").read_bytes())

    def copy(self, tensor: torch.Tensor) -> torch.Tensor:
        first = tensor.data_ptr()
        for start, end, offset, inode, path in self._mappings if tensor.is_contiguous() else ():
            if int(start, 16) <= first <= int(end, 16) - tensor.nbytes:
                at = int(offset, 16) + first - int(start, 16)
                with suppress(
                    OSError, RuntimeError
                ):  # The file has gone, or the view is not aligned.
                    if os.stat(path).st_ino == int(inode):
                        return (
                            self._bytes_of(path)[at : at + tensor.nbytes]
                            .view(tensor.dtype)
                            .view(tensor.shape)
                        )
        return tensor.clone()

    def _bytes_of(self, path: bytes) -> torch.Tensor:
        if path not in self._again:
            size = os.path.getsize(path)
            self._again[path] = torch.from_file(
                os.fsdecode(path), shared=False, size=size, dtype=torch.uint8
            )
        return self._again[path]


def snapshot(tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    files = _MappedFiles()

    def copy(tensor: torch.Tensor) -> torch.Tensor:
        try:
            return tensor if tensor.is_meta else torch._lazy_clone(tensor)
        except RuntimeError:  # PyTorch does not own the memory.
            return files.copy(tensor)

    return {name: copy(tensor.detach()) for name, tensor in tensors.items()}
