"""Runs the `troupe` binary, and turns its failures into exceptions."""

import ctypes
import re
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Mapping, Sequence
from functools import partial
from os import PathLike
from typing import IO, TextIO

import troupe_binary
from troupe.errors import RefusedError, RunError, TroupeError

Flag = str | int | float | bool | PathLike[str] | None
NOTE = "troupe: note: "
PR_SET_PDEATHSIG = 1
# A place in a job that was written only for this run. The op's name that follows says more.
SCRATCH_JOB = r"/troupe-\w+/job\.json[:\d]*: "
# What tells a process that it is one of several tasks.
LAUNCH_VARIABLES = ("OMPI_COMM_WORLD_", "PMI_", "PMIX_", "SLURM_", "WORLD_SIZE")
# In Python, `schedule` is the learning rate's.
FLAG_NAMES = {"pipeline_schedule": "schedule"}


def run(
    arguments: Sequence[str],
    flags: Mapping[str, Flag],
    *,
    launcher: Sequence[str] = (),
    show: bool = False,
    stops_cleanly: bool = False,
) -> str:
    """Returns what the command prints. With `show`, the user sees that and its notes as they come.

    With `stops_cleanly`, a first Ctrl-C stops a run at the end of a step, and a second one at once.
    The run also saves and stops when an exception or a signal ends the script.
    """
    # On a terminal the binary draws its own bar.
    stdout = None if show and sys.stdout.isatty() else subprocess.PIPE
    process = start(
        arguments, flags, launcher, trains=stops_cleanly, stdin=subprocess.DEVNULL, stdout=stdout
    )
    output: list[str] = []
    errors: list[str] = []
    with process:
        pipes = [
            (process.stdout, output, sys.stdout, ""),
            (process.stderr, errors, sys.stderr, NOTE),
        ]
        readers = [
            threading.Thread(target=read_lines, args=(pipe, lines, echo if show else None, prefix))
            for pipe, lines, echo, prefix in pipes
            if pipe
        ]
        for reader in readers:
            reader.start()
        try:
            _wait(process, stops_cleanly=stops_cleanly)
        finally:
            process.terminate()
            for reader in readers:
                reader.join()
    if process.returncode != 0:
        raise failure(process.returncode, errors)
    return "".join(output)


def start(
    arguments: Sequence[str],
    flags: Mapping[str, Flag],
    launcher: Sequence[str],
    *,
    trains: bool,
    stdin: int,
    stdout: int | None,
) -> subprocess.Popen[str]:
    """The process is asked to save and stop when the thread that calls this ends."""
    if not (located := troupe_binary.locate()):
        raise TroupeError("cannot find the troupe binary; in a checkout, use ./dev build and exec")
    binary, environment = located
    if not trains:
        # Only training has a reason to refuse tasks that MPI has not joined.
        environment = {
            name: value
            for name, value in environment.items()
            if not name.startswith(LAUNCH_VARIABLES)
        }
    words = [*launcher, binary, *arguments]
    words += [
        f"--{FLAG_NAMES.get(name, name)}={value}"
        for name, value in flags.items()
        if value is not None
    ]
    try:
        return subprocess.Popen(
            words,
            env=environment,
            stdin=stdin,
            stdout=stdout,
            stderr=subprocess.PIPE,
            encoding="utf-8",
            errors="replace",
            process_group=0,  # Or the terminal's Ctrl-C would have mpirun kill the ranks.
            # Linux tells the run when the script has gone, even if that was killed.
            preexec_fn=partial(ctypes.CDLL(None).prctl, PR_SET_PDEATHSIG, int(signal.SIGUSR1)),
        )
    except OSError as error:
        raise RefusedError(f"cannot start {words[0]}: {error.strerror}") from None


def failure(status: int, errors: Sequence[str]) -> TroupeError:
    """From an exit status, and the lines of standard error."""
    text = "".join(line for line in errors if not line.startswith(NOTE)).strip()
    message = text.removeprefix("troupe: ") or f"troupe ended with status {status}"
    message = re.sub(re.escape(tempfile.gettempdir()) + SCRATCH_JOB, "", message)
    return (RefusedError if status == 2 else RunError)(message)


def read_lines(pipe: IO[str], lines: list[str], echo: TextIO | None, prefix: str) -> None:
    """Also shows those that start with the prefix."""
    for line in pipe:
        lines.append(line)
        if echo and line.startswith(prefix):
            print(line, end="", file=echo, flush=True)


def _wait(process: subprocess.Popen[str], *, stops_cleanly: bool) -> None:
    try:
        process.wait()
    except BaseException as cause:
        if not stops_cleanly:
            raise
        # mpirun passes this one on to the ranks, whereas on SIGTERM it kills them.
        process.send_signal(signal.SIGUSR1)
        process.wait()
        if not isinstance(cause, KeyboardInterrupt):
            raise
