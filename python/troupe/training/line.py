"""The connection to rank 0. runtime/script/script.proto says what crosses it."""

import ctypes
import json
import math
import mmap
import os
import socket
import struct
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, as_completed
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import torch

from troupe.errors import RunError
from troupe.settings import Message

GREETING = b"troupe 1\n"
LENGTH = struct.Struct("<I")
SECONDS_TO_CONNECT = 20
ALIGNMENT = 64
MFD_CLOEXEC = 1
DTYPES = {
    "F32": torch.float32,
    "BF16": torch.bfloat16,
    "I32": torch.int32,
    "I64": torch.int64,
    "BOOL": torch.bool,
}


@dataclass(frozen=True)
class Box:
    """Some rows of a named tensor, to be sent as `dtype`."""

    name: str
    dtype: str
    values: torch.Tensor
    first_row: int = 0


@dataclass(frozen=True)
class Reply:
    header: Message
    data: memoryview

    def fill(self, tensors: Mapping[str, torch.Tensor]) -> None:
        """Copies each shard to its place in the tensor of its name."""
        for shard in self.header.get("tensor", ()):
            shape, start = ([int(x) for x in shard.get(key, ())] for key in ("shape", "start"))
            values = _view(self.data, shard.get("dtype", "F32"), shape, int(shard.get("offset", 0)))
            place = tuple(slice(at, at + size) for at, size in zip(start, shape, strict=True))
            tensors[shard["name"]].detach()[place].copy_(values)


def _view(memory: object, dtype: str, shape: Sequence[int], offset: int) -> torch.Tensor:
    return torch.frombuffer(
        memory, dtype=DTYPES[dtype], count=math.prod(shape), offset=offset
    ).view(shape)


def lay_out(boxes: Sequence[Box]) -> tuple[list[Message], int]:
    """Their entries in a request, and the bytes that they take."""
    entries, size = [], 0
    for box in boxes:
        shape = list(box.values.shape)
        start = [box.first_row] if shape else []
        entries.append(
            {"name": box.name, "dtype": box.dtype, "shape": shape, "start": start, "offset": size}
        )
        size += math.ceil(box.values.numel() * DTYPES[box.dtype].itemsize / ALIGNMENT) * ALIGNMENT
    return entries, size


def copy_out(boxes: Sequence[Box], entries: Sequence[Message], memory: object) -> None:
    for box, entry in zip(boxes, entries, strict=True):
        if box.values.numel():
            _view(memory, box.dtype, entry["shape"], entry["offset"]).copy_(box.values.detach())


class SharedMemory:
    """A file with no name, so that it goes with the last process that has it open."""

    LEAST_BYTES = 1 << 20

    def __init__(self) -> None:
        # conda's Python is built without `os.memfd_create`.
        self._file = ctypes.CDLL(None, use_errno=True).memfd_create(b"troupe batch", MFD_CLOEXEC)
        if self._file < 0:
            raise OSError(ctypes.get_errno(), "cannot make shared memory for batches")
        self.path = f"/proc/{os.getpid()}/fd/{self._file}"
        self._map: mmap.mmap | None = None

    def room_for(self, size: int) -> mmap.mmap:
        size = max(size, self.LEAST_BYTES)
        if self._map is None or not size <= len(self._map) <= 8 * size:
            os.ftruncate(self._file, size)
            self._map = mmap.mmap(self._file, size)
        return self._map

    def close(self) -> None:
        self._map = None
        os.close(self._file)


def network_identity() -> str:
    """As rank 0 works out its own. If the two agree, it listens only on loopback."""
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return f"{socket.gethostname()} {boot} {os.readlink('/proc/self/ns/net')}"


class Line:
    """One thread may send while another receives."""

    def __init__(self, address: str, token: str) -> None:
        host, _, port = address.rpartition(":")
        self._socket = socket.create_connection((host.strip("[]"), int(port)), SECONDS_TO_CONNECT)
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        greeting = GREETING + token.encode()
        try:
            self._socket.sendall(LENGTH.pack(len(greeting)) + greeting)
            if self._exactly(LENGTH.size) != LENGTH.pack(0):
                raise ConnectionRefusedError("it is not this trainer's rank 0")
        except OSError:
            self._socket.close()
            raise
        self._socket.settimeout(None)

    @staticmethod
    def dial(addresses: Sequence[str], token: str) -> "Line":
        """Rank 0 may have addresses that this host cannot reach, so all are tried at once."""
        callers = ThreadPoolExecutor(len(addresses))
        calls = {callers.submit(Line, address, token): address for address in addresses}
        callers.shutdown(wait=False)
        for call in as_completed(calls):
            if call.exception() is None:
                for other in calls.keys() - {call}:
                    other.add_done_callback(_close_if_open)
                return call.result()
        reasons = "; ".join(f"{address}: {call.exception()}" for call, address in calls.items())
        raise RunError(f"cannot reach rank 0 at {reasons}")

    def send(self, header: Message, data: bytes | bytearray) -> None:
        text = json.dumps(header).encode()
        whole = LENGTH.size + len(text) + len(data)
        self._socket.sendall(LENGTH.pack(whole) + LENGTH.pack(len(text)) + text)
        if data:
            self._socket.sendall(data)

    def receive(self) -> Reply:
        """Raises OSError once the line has closed."""
        whole, length = struct.unpack("<II", self._exactly(2 * LENGTH.size))
        header = json.loads(self._exactly(length))
        return Reply(header, memoryview(self._exactly(whole - LENGTH.size - length)))

    def _exactly(self, count: int) -> bytearray:
        data = bytearray(count)
        rest = memoryview(data)
        while rest:
            if not (read := self._socket.recv_into(rest)):
                raise ConnectionResetError("the line has closed")
            rest = rest[read:]
        return data

    def hang_up(self) -> None:
        """Unlike `close`, this also ends the copies that a DataLoader's workers have inherited."""
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self.hang_up()
        self._socket.close()


def _close_if_open(call: Future[Line]) -> None:
    if call.exception() is None:
        call.result().close()
