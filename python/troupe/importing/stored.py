"""The tensors that exist before a forward pass, and the names that a job gives them."""

import ctypes
from collections import defaultdict
from collections.abc import Iterable, Mapping

import torch

from troupe.errors import UnsupportedError
from troupe.importing.evaluation import untraced
from troupe.importing.graph import CannotConvertError, Source, Type, Value, dtype_of
from troupe.importing.writer import Writer

COUNTER = "num_batches_tracked"
CAPTURED = "captured."  # Starts the name of a tensor that belongs to no module.
LARGEST_LITERAL = 1 << 20  # Elements. A larger constant becomes a frozen variable.
WATCHED_BYTES = 256
Version = tuple[int, bytes]


def _extent(tensor: torch.Tensor) -> range:
    """The bytes of its storage that it spans."""
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    first, width = tensor.storage_offset(), tensor.element_size()
    return range(first * width, (first + last + 1) * width if tensor.numel() else 0)


def version_of(tensor: torch.Tensor) -> Version:
    """Changes when the tensor is written. PyTorch does not count writes through `.data`, so the
    first elements are part of it."""
    count = 0 if tensor.is_inference() else tensor._version
    if not tensor.is_cpu or not tensor.is_contiguous():
        return count, b""
    return count, ctypes.string_at(tensor.data_ptr(), min(WATCHED_BYTES, tensor.nbytes))


def unsaved_buffers(module: torch.nn.Module, prefix: str = "") -> set[str]:
    return {
        f"{path}.{name}".lstrip(".")
        for path, part in module.named_modules(prefix=prefix, remove_duplicate=False)
        for name in part._non_persistent_buffers_set
    }


class Stored:
    """Tensors are known by identity, so it does not matter by what route a model reaches one."""

    def __init__(
        self, modules: Mapping[str, torch.nn.Module], extra: Mapping[str, torch.Tensor]
    ) -> None:
        """`modules` are by the prefix of their names. `extra` are further parameters."""
        # A tensor's first name is its own, and the others are ties.
        self.names: dict[torch.Tensor, list[str]] = defaultdict(list)
        self.parameters: dict[str, torch.Tensor] = {}
        self.buffers: dict[str, torch.Tensor] = {}  # Those that a state dict has.
        self.captured: dict[str, torch.Tensor] = {}
        # Values for the unsaved buffers of a model on the meta device.
        self.stand_ins: dict[torch.Tensor, torch.Tensor] = {}
        self.literals: dict[torch.Tensor, Version] = {}  # Those written into a graph, by version.
        for prefix, module in modules.items():
            earlier, unsaved = set(self.names), unsaved_buffers(module, prefix)
            for name, tensor in module.named_parameters(prefix, remove_duplicate=False):
                if tensor not in earlier:
                    self._add(self.parameters, name, tensor)
            for name, tensor in module.named_buffers(prefix, remove_duplicate=False):
                if tensor not in earlier:
                    self._add({} if name in unsaved else self.buffers, name, tensor)
        for name, tensor in extra.items():
            if tensor not in self.names:
                self._add(self.parameters, name, tensor)
        self._by_storage: dict[int, list[torch.Tensor]] = defaultdict(list)
        for name, tensor in self.parameters.items():
            if torch.nn.parameter.is_lazy(tensor):
                raise UnsupportedError(f"'{name}' has no shape yet; run the model once first")
            if other := self._overlapped(tensor):
                raise UnsupportedError(
                    f"'{name}' and '{other}' are two parameters in the same memory. To tie them, "
                    "assign the parameter itself, and not its data"
                )
            if tensor.requires_grad:
                self._by_storage[tensor.untyped_storage()._cdata].append(tensor)

    def _add(self, table: dict[str, torch.Tensor], name: str, tensor: torch.Tensor) -> None:
        self.names[tensor].append(name)
        if len(self.names[tensor]) == 1:
            table[name] = tensor

    def _overlapped(self, tensor: torch.Tensor) -> str | None:
        """The trained parameter whose memory it shares."""
        own = _extent(tensor)
        for other in self._by_storage.get(tensor.untyped_storage()._cdata, ()):
            if max(own.start, (theirs := _extent(other)).start) < min(own.stop, theirs.stop):
                return self.names[other][0]
        return None

    def variables(self) -> Iterable[tuple[str, torch.Tensor]]:
        return (self.parameters | self.buffers | self.captured).items()

    def describe(self, tensor: torch.Tensor) -> str:
        if tensor not in self.names:
            return "a tensor from outside the forward pass"
        name = self.names[tensor][0]
        return f"the {'parameter' if name in self.parameters else 'buffer'} '{name}'"

    def value_of(self, writer: Writer, tensor: torch.Tensor) -> Value:
        if tensor.layout != torch.strided or tensor.is_quantized:
            raise CannotConvertError(f"{self.describe(tensor)} is sparse or quantised")
        name = self.names[tensor][0] if tensor in self.names else ""
        if name not in self.parameters:
            if tensor.grad_fn is not None:
                raise CannotConvertError(
                    "it reads a tensor that was computed from parameters earlier"
                )
            if other := self._overlapped(tensor):
                raise CannotConvertError(
                    f"it reads '{other}' through an alias that was made earlier"
                )
        is_parameter = tensor.requires_grad or isinstance(tensor, torch.nn.Parameter)
        if not is_parameter and name not in self.buffers:
            data = self.stand_ins.get(tensor, tensor)
            if data.is_meta:
                raise CannotConvertError(f"no file has a value for {self.describe(tensor)}")
            if data.numel() <= LARGEST_LITERAL:
                with untraced():
                    self.literals[tensor] = version_of(tensor)
                    return writer.literal(data)
        if name not in self.parameters and name not in self.buffers and name not in self.captured:
            name = name or f"{CAPTURED}{len(self.captured)}"
            self.names[tensor] = [name]
            self.captured[name] = self.stand_ins.get(tensor, tensor)
        type = Type(tuple(tensor.shape), dtype_of(tensor.dtype))
        source = Source.PARAMETER if is_parameter else Source.BUFFER
        value = writer.leaf("variable", name, type, source, grad=tensor.requires_grad)
        value.data = self.stand_ins.get(tensor, tensor)
        return value
