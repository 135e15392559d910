"""Runs troupe, and measures it from outside."""

import os
import shlex
import subprocess
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

MEBIBYTE = 1 << 20
RANKS = 2
MPIRUN = shlex.split(
    f"mpirun -n {RANKS} --allow-run-as-root --oversubscribe --bind-to none --mca pml ob1"
)


@dataclass(frozen=True)
class Measurement:
    output: str
    seconds: float
    peak_bytes: int  # Resident.


def troupe(*arguments: str | Path, repeats: int = 3) -> Measurement:
    """The fastest of some runs, each confined to one core."""
    return min((_run_once(arguments) for _ in range(repeats)), key=lambda run: run.seconds)


def _run_once(arguments: tuple[str | Path, ...]) -> Measurement:
    core = min(os.sched_getaffinity(0))
    command = ["taskset", "-c", str(core), "troupe", *map(str, arguments)]
    with tempfile.TemporaryFile("w+") as output:
        start = time.perf_counter()
        process = subprocess.Popen(command, stdout=output)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
        process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode != 0:
            raise subprocess.CalledProcessError(process.returncode, command)
        output.seek(0)
        return Measurement(output.read(), seconds, usage.ru_maxrss << 10)


def write_llama(path: Path, **sizes: int | str) -> Path:
    """Writes the job that the `llama` example prints for these sizes."""
    flags = [f"--{name}={value}" for name, value in sizes.items()]
    with path.open("w") as job:
        subprocess.run(["llama", *flags], stdout=job, check=True)
    return path


def verdict(what: str, value: float, limit: float, unit: str = "") -> bool:
    met = value < limit
    print(f"{what}: {value:.3g}{unit} ({'within' if met else 'MISSES'} {limit:g}{unit})")
    return met
