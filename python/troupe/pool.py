"""Submits jobs to a running `troupe serve`, follows them and cancels them."""

import json
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

from troupe import command, scratch
from troupe.data import FileName
from troupe.errors import RefusedError
from troupe.job import JOB
from troupe.weights import INDEX, WEIGHTS


class Pool:
    def __init__(
        self,
        folder: FileName | None = None,
        *,
        connect: str | int | None = None,
        token_file: FileName | None = None,
    ) -> None:
        """By its folder on this host, or over TCP. With neither, the default pool."""
        self.flags: dict[str, command.Flag] = {
            "pool": folder,
            "connect": connect,
            "token_file": token_file,
        }

    def submit(self, job: Any, **flags: command.Flag) -> "Submission":
        """Queues a job: a file, a saved job's folder, a protobuf message or its bytes.

        The flags are those of `troupe submit`. A message's data files are in `data_dir`, which is
        by default the working folder.
        """
        with scratch.folder() as folder:
            if isinstance(job, str | PathLike):
                path = Path(job).absolute()
                if path.is_dir():
                    flags = {
                        "load": path / (WEIGHTS if (path / WEIGHTS).exists() else INDEX)
                    } | flags
                    path /= JOB
            elif isinstance(job, bytes) or hasattr(job, "SerializeToString"):
                path = folder / "job.binpb"
                path.write_bytes(job if isinstance(job, bytes) else job.SerializeToString())
                flags = {"data_dir": Path.cwd()} | flags
            else:
                raise RefusedError(f"a job is a path, a protobuf message or bytes, not {type(job)}")
            return Submission(
                self, int(command.run(["submit", str(path)], self.flags | flags | {"detach": True}))
            )


@dataclass(frozen=True)
class Submission:
    pool: Pool
    id: int

    @property
    def state(self) -> str:
        """As `troupe jobs` shows it, such as "queued", "running" or "succeeded"."""
        return command.run(["jobs", str(self.id)], self.pool.flags).splitlines()[1].split()[1]

    def follow(self) -> list[dict[str, Any]]:
        """Shows the job's output until it ends, and returns its metrics.

        It raises unless the job succeeded. Ctrl-C leaves the job to the pool.
        """
        with scratch.folder() as folder:
            flags = self.pool.flags | {"follow": True, "metrics": folder / "metrics"}
            command.run(["jobs", str(self.id)], flags, show=True)
            return [json.loads(line) for line in (folder / "metrics").read_text().splitlines()]

    def cancel(self) -> None:
        """A job that is running finishes its step, and writes a checkpoint and its files."""
        command.run(["cancel", str(self.id)], self.pool.flags)
