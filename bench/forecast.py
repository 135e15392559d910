"""Holds the forecast of a calibrated machine against the examples' measured steps.

./dev examples && ./dev exec python bench/forecast.py
"""

import gzip
import json
import random
import statistics
import struct
import subprocess
import sys
import tempfile
from pathlib import Path

from measure import MPIRUN, RANKS, step_seconds, troupe, verdict, write_llama

EXAMPLES = Path(__file__).parent.parent / "examples"
LAYOUTS = (
    ["--layout=data=2"],
    ["--layout=tensor=2"],
    ["--layout=pipeline=2", "--micro_batches=4"],
    ["--layout=data=2", "--zero=3", "--recompute"],
)


def write_data(folder: Path) -> None:
    """Random data in the form of the examples' own."""
    draws = random.Random(0)
    (folder / "input.txt").write_text(
        "".join(chr(48 + draws.randrange(65)) for _ in range(100_000))
    )
    for part, rows in (("train", 4096), ("t10k", 128)):
        images = struct.pack(">4I", 0x803, rows, 28, 28) + draws.randbytes(rows * 784)
        labels = struct.pack(">2I", 0x801, rows) + bytes(draws.randrange(10) for _ in range(rows))
        (folder / f"{part}-images-idx3-ubyte.gz").write_bytes(gzip.compress(images, 1))
        (folder / f"{part}-labels-idx1-ubyte.gz").write_bytes(gzip.compress(labels, 1))


def main() -> int:
    met = []
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_data(folder)
        hardware = folder / "hardware.txtpb"
        subprocess.run([*MPIRUN, "troupe", "calibrate", hardware, "--device=cpu"], check=True)
        jobs = [EXAMPLES / f"{each}.txtpb" for each in ("gpt", "mlp", "convolutional")]
        for job in (*jobs, write_llama(folder / "llama.txtpb", held_out=0)):
            for layout in LAYOUTS:
                flags = [f"--hardware={hardware}", *layout]
                plan = troupe("plan", job, f"--ranks={RANKS}", "--json", *flags, repeats=1)
                forecast = json.loads(plan.output)["step_seconds"]
                steps = max(20, round(0.3 / forecast))
                measured = statistics.median(
                    step_seconds(job, steps, f"--data_dir={folder}", *flags) for _ in range(3)
                )
                times = f"{1000 * forecast:.2f} against {1000 * measured:.2f} ms"
                print(job.stem, *layout, times)
                met.append(verdict("  off by", 100 * abs(forecast / measured - 1), 15, "%"))
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
