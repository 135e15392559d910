"""Starts a script's ranks, passes them requests, and sees them off."""

import base64
import re
import secrets
import signal
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress

import torch

from troupe import command
from troupe.errors import RefusedError, RunError, TroupeError
from troupe.settings import Message
from troupe.training.line import Box, Line, Reply, SharedMemory, copy_out, lay_out, network_identity

ANNOUNCEMENT = "listening for the script at "
# One step runs and one waits, while the script writes the next one's batch.
LEAST_QUEUED = 3
# Short steps are queued in bursts. A script that woke for each would find the caches cold, and take
# several times the CPU from ranks on its host.
MOST_QUEUED = 32
MOST_QUEUED_SECONDS = 0.5
MOST_QUEUED_BYTES = 32 << 20
MOST_BYTES_OVER_TCP = 1900 << 20


class Ranks:
    """Only background threads touch the line, so Ctrl-C can never leave half a message on it."""

    def __init__(self, flags: Mapping[str, command.Flag], launcher: Sequence[str]) -> None:
        self._sender = ThreadPoolExecutor(1, "troupe")
        self._line: Line | None = None
        self._lock = threading.Lock()  # Guards the next two.
        self._awaited: deque[Future[Reply]] = deque()
        self.failure: TroupeError | None = None  # Set once the ranks have gone.
        self._errors: list[str] = []
        self._memories: list[SharedMemory] = []
        self._queued: deque[tuple[Future[Reply], SharedMemory | None]] = deque()  # With tensors.
        self._depth = LEAST_QUEUED
        self._shares_memory = True
        # The sender's thread starts them, because they leave when their parent thread ends.
        started = self._sender.submit(
            command.start,
            ["attach"],
            {**flags, "script_network": network_identity()},
            launcher,
            trains=True,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        try:
            self._process = started.result()
        except BaseException:
            self._release()
            raise
        self._threads = [threading.Thread(target=self._watch, daemon=True)]
        self._threads[0].start()

    def connect(self, resume_from: str) -> Message:
        """Returns what the ranks know of the checkpoint that they will resume."""
        token = secrets.token_hex(32)
        assert self._process.stdin and self._process.stdout
        with suppress(BrokenPipeError), self._process.stdin as pipe:
            pipe.write(token + "\n")
        said = next((line for line in self._process.stdout if ANNOUNCEMENT in line), None)
        if said is None:
            raise self._ending()
        self._line = Line.dial(said.partition(ANNOUNCEMENT)[2].split(), token)
        for work in (self._receive, self._process.stdout.read):
            self._threads.append(threading.Thread(target=work, daemon=True))
            self._threads[-1].start()

        proof = secrets.token_bytes(32)
        hello = {"proof": base64.b64encode(proof).decode(), "resume_from": resume_from}
        written = Box("proof", "I64", torch.frombuffer(bytearray(proof), dtype=torch.int64))
        reply = self.request({"hello": hello}, [written]).result().header
        self._shares_memory = reply.get("shares_memory", False)
        return reply

    def request(self, header: Message, boxes: Sequence[Box] = ()) -> Future[Reply]:
        """Copies the boxes before it returns, and waits only while the queue is full."""
        if self.failure:
            raise self.failure
        data, memory = bytearray(), None
        future: Future[Reply] = Future()
        if boxes:
            entries, size = lay_out(boxes)
            header = header | {"tensor": entries}
            self._wait_for_room(size)
            if self._shares_memory:
                memory = self._free_memory()
                copy_out(boxes, entries, memory.room_for(size))
                header["memory"] = memory.path
            elif size <= MOST_BYTES_OVER_TCP:
                copy_out(boxes, entries, data := bytearray(size))
            else:
                raise RefusedError(
                    f"a batch for ranks on other hosts may have {MOST_BYTES_OVER_TCP >> 20} MiB, "
                    f"and this one has {size >> 20}"
                )
        self._sender.submit(self._send, header, data, future)
        if boxes:
            self._queued.append((future, memory))
        return future

    def _wait_for_room(self, size: int) -> None:
        depth = max(LEAST_QUEUED, min(self._depth, MOST_QUEUED_BYTES // max(1, size)))
        if len(self._queued) >= depth and not self._queued[0][0].done():
            start, count = time.monotonic(), len(self._queued) - LEAST_QUEUED + 1
            wait([self._queued[count - 1][0]])
            fitting = MOST_QUEUED_SECONDS * count / max(time.monotonic() - start, 1e-6)
            self._depth = min(int(fitting), 2 * depth, MOST_QUEUED)
        while self._queued and self._queued[0][0].done():
            self._queued.popleft()

    def _free_memory(self) -> SharedMemory:
        """The first that is free, so that large batches enlarge only a few."""
        taken = {memory for _, memory in self._queued}
        if len(taken) == len(self._memories):
            self._memories.append(SharedMemory())
        return next(each for each in self._memories if each not in taken)

    def close(self) -> None:
        """The ranks save their last step and leave. Raises if they fail in that."""
        had_failed = self.failure is not None
        try:
            if self._line:
                self._line.hang_up()
            else:
                self._process.send_signal(signal.SIGUSR1)
            self._process.wait()
            for thread in self._threads:
                thread.join()
        finally:
            self._process.terminate()  # After a second Ctrl-C.
            self._release()
        with self._process:  # Closes the pipes.
            if self._line and self._process.returncode != 0 and not had_failed:
                raise self._ending()

    def _release(self) -> None:
        if self._line:
            self._line.close()
        self._sender.shutdown()
        for memory in self._memories:
            memory.close()

    def _watch(self) -> None:
        assert self._process.stderr
        command.read_lines(self._process.stderr, self._errors, sys.stderr, command.NOTE)
        if self._line:
            self._line.hang_up()  # A host that is lost closes no connection.

    def _ending(self) -> TroupeError:
        status = self._process.wait()
        self._threads[0].join()
        return command.failure(status, self._errors or ["the ranks have left"] * (status == 0))

    def _send(self, header: Message, data: bytearray, future: Future[Reply]) -> None:
        assert self._line
        with self._lock:
            if self.failure:
                return future.set_exception(self.failure)
            self._awaited.append(future)
        with suppress(OSError):  # The receiver finds out why.
            self._line.send(header, data)

    def _receive(self) -> None:
        assert self._line
        with suppress(OSError):
            while True:
                reply = self._line.receive()
                future = self._awaited.popleft()
                if error := reply.header.get("error"):
                    kind = RefusedError if reply.header.get("refused") else RunError
                    future.set_exception(kind(re.sub(r"(^|(?<=: ))job(:\d+)?: ", "", error)))
                else:
                    future.set_result(reply)
        failure = RunError(str(self._ending()))
        with self._lock:
            self.failure = failure
        while self._awaited:
            self._awaited.popleft().set_exception(failure)
