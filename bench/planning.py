"""Times `troupe plan` on one core, for a large cluster and for long jobs.

./dev examples && ./dev exec python bench/planning.py
"""

import statistics
import sys
import tempfile
from pathlib import Path

from measure import troupe, verdict, write_llama


def plan_large_cluster(folder: Path) -> list[bool]:
    job = write_llama(
        folder / "70b.txtpb",
        layers=80,
        width=8192,
        heads=64,
        groups=8,
        hidden=28672,
        vocabulary=32000,
        context=4096,
        batch=1024,
        format="UINT16",
    )
    layout = ["--layout=data=16,tensor=8,pipeline=8", "--micro_batches=64"]
    run = troupe("plan", job, "--ranks=1024", "--device=cuda", *layout)
    met = [
        verdict("Llama 70B on 1,024 ranks", run.seconds, 5, " s"),
        verdict("  its memory", run.peak_bytes / 1e9, 1, " GB"),
    ]
    for limit, status in (("80GiB", 0), ("1GiB", 2)):
        search = ["--layout=auto", f"--memory_limit={limit}"]
        run = troupe(
            "plan", job, "--ranks=1024", "--device=cuda", *search, repeats=1, status=status
        )
        met.append(verdict(f"  --layout=auto within {limit}", run.seconds, 10, " s"))
        met.append(verdict("    its memory", run.peak_bytes / 1e9, 1, " GB"))
    return met


def plan_long_job(folder: Path, ops: int) -> tuple[float, int]:
    """The median seconds and peak bytes for this many ops or more, data parallel on 8 ranks."""

    def count(layers: int) -> int:
        with write_llama(folder / "long.txtpb", layers=layers, batch=16).open() as job:
            return sum(line.startswith("op ") for line in job)

    layers = -(-ops // (count(2) - count(1)))
    print(f"{count(layers):,} ops in {layers:,} layers")
    runs = [troupe("plan", folder / "long.txtpb", "--ranks=8", "--device=cpu") for _ in range(5)]
    return statistics.median(run.seconds for run in runs), max(run.peak_bytes for run in runs)


def main() -> int:
    with tempfile.TemporaryDirectory() as name:
        met = plan_large_cluster(Path(name))
        (long, peak), (short, _) = (plan_long_job(Path(name), ops) for ops in (100_000, 10_000))
    met.append(verdict("100,000 ops", long, 3, " s"))
    met.append(verdict("  its memory", peak / 1e6, 500, " MB"))
    met.append(verdict("  over the time for 10,000", long / short, 15, "x"))
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
