"""Times a zero-bubble step against a 1F1B one, on two ranks with four micro-batches.

./dev examples && ./dev exec python bench/pipelines.py
"""

import os
import statistics
import sys
import tempfile
from pathlib import Path

from measure import step_seconds, verdict, write_llama

ROUNDS = 5


def main() -> int:
    with tempfile.TemporaryDirectory() as name:
        (Path(name) / "input.txt").write_bytes(os.urandom(1 << 20))
        job = write_llama(
            Path(name) / "llama.txtpb", layers=4, width=256, hidden=704, batch=16, held_out=0
        )
        flags = ["--layout=pipeline=2", "--micro_batches=4"]
        # The rounds alternate, so that a change in the machine's load falls on both.
        rounds = [
            [
                step_seconds(job, 16, *flags, f"--schedule={each}")
                for each in ("1f1b", "zero_bubble")
            ]
            for _ in range(ROUNDS)
        ]
    plain, deferring = (statistics.median(times) for times in zip(*rounds, strict=True))
    print(f"1F1B: {1000 * plain:.1f} ms, zero bubble: {1000 * deferring:.1f} ms")
    return 0 if verdict("zero bubble over 1F1B", deferring / plain, 0.92, "x") else 1


if __name__ == "__main__":
    sys.exit(main())
