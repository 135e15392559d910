"""Measures how long a checkpoint holds training up, and memory over a long run.

./dev exec python bench/checkpointing.py [FOLDER]

The checkpoints go under FOLDER, whose disk sets the time that a write takes.
"""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from measure import MEBIBYTE, troupe, verdict

JOB = """
variable { name: "w" shape: [SIZE] sbp: "S(0)" init { constant: 1 } }
op { output: "square" input: ["w", "w"] mul {} }
op { output: "loss" input: "square" mean {} }
train { loss: "loss" adamw { lr: 0.001 } }
"""
EVERY = 20
CHECKPOINTS = 3


def write_job(folder: Path, elements: int) -> Path:
    path = folder / f"{elements}.txtpb"
    path.write_text(JOB.replace("SIZE", str(elements)))
    return path


def time_of_appearing(paths: list[Path], run: subprocess.Popen[bytes]) -> float:
    while not any(path.exists() for path in paths):
        if run.poll() is not None:
            sys.exit(f"the run ended without {paths[0]}")
        time.sleep(0.005)
    return time.perf_counter()


def stall_and_write_seconds(folder: Path) -> tuple[float, float]:
    """Medians, for 500 MB of a variable and its two moments."""
    store, metrics = folder / "store", folder / "metrics"
    command = ["troupe", "run", str(write_job(folder, 500_000_000 // 12)), "--device=cpu"]
    command += ["--threads=1", f"--steps={EVERY * (CHECKPOINTS + 1)}", f"--metrics={metrics}"]
    command += [f"--checkpoint_dir={store}", f"--checkpoint_every={EVERY}"]
    steps = [EVERY * number for number in range(1, CHECKPOINTS + 1)]
    writes = []
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as run:
        for step in steps:
            published = store / f"step-{step:09}"
            began = time_of_appearing([published, published.with_suffix(".partial")], run)
            writes.append(time_of_appearing([published], run) - began)
    seconds = [json.loads(line)["step_ms"] / 1000 for line in metrics.read_text().splitlines()]
    usual = statistics.median(seconds)
    return statistics.median(seconds[step] - usual for step in steps), statistics.median(writes)


def peak_bytes(folder: Path, steps: int) -> int:
    """Of a run that writes metrics and checkpoints."""
    flags = [f"--steps={steps}", f"--metrics={folder / 'long'}", "--checkpoint_every=500"]
    flags.append(f"--checkpoint_dir={folder / str(steps)}")
    job = write_job(folder, 1000)
    return troupe("run", job, "--device=cpu", "--ranks=2", *flags, repeats=1).peak_bytes


def main() -> int:
    with tempfile.TemporaryDirectory(dir=sys.argv[1] if len(sys.argv) > 1 else None) as name:
        stall, write = stall_and_write_seconds(Path(name))
        growth = peak_bytes(Path(name), 100_000) - peak_bytes(Path(name), 10_000)
    print(f"a write takes {write:.3f} s, and holds training up for {stall:.3f} s")
    met = [
        verdict("stall over write", stall / write, 0.2),
        verdict("memory growth from 10,000 to 100,000 steps", growth / MEBIBYTE, 1, " MiB"),
    ]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
