"""Runs troupe, and measures it from outside."""

import json
import os
import shlex
import statistics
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


def troupe(*arguments: str | Path, repeats: int = 3, status: int = 0) -> Measurement:
    """The fastest of some runs, each confined to one core. They must end with `status`."""
    return min((_run_once(arguments, status) for _ in range(repeats)), key=lambda run: run.seconds)


def _run_once(arguments: tuple[str | Path, ...], expected: int) -> Measurement:
    core = min(os.sched_getaffinity(0))
    command = ["taskset", "-c", str(core), "troupe", *map(str, arguments)]
    with tempfile.TemporaryFile("w+") as output:
        start = time.perf_counter()
        process = subprocess.Popen(command, stdout=output)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
        process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode != expected:
            raise subprocess.CalledProcessError(process.returncode, command)
        output.seek(0)
        return Measurement(output.read(), seconds, usage.ru_maxrss << 10)


def step_seconds(job: Path, steps: int, *flags: str) -> float:
    """The median step of a run on two ranks, without the first quarter."""
    with tempfile.NamedTemporaryFile("r") as metrics:
        options = ["--device=cpu", f"--steps={steps}", f"--metrics={metrics.name}", *flags]
        subprocess.run([*MPIRUN, "troupe", "run", job, *options], check=True, capture_output=True)
        lines = [json.loads(line) for line in Path(metrics.name).read_text().splitlines()]
    times: list[float] = [line["step_ms"] for line in lines if "step_ms" in line]
    return statistics.median(times[steps // 4 :]) / 1000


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
