"""Times a while loop that only counts, and watches its memory as the count grows.

./dev exec python bench/loop_overhead.py
"""

import sys
import tempfile
from pathlib import Path

from measure import MEBIBYTE, Measurement, troupe, verdict

JOB = """
op { output: "zero" constant { dtype: I64 } }
op { output: "one" constant { dtype: I64 value: 1 } }
op { output: "trips" constant { dtype: I64 value: TRIPS } }
op {
  input: "zero" output: "count"
  while_loop {
    max_iterations: TRIPS
    condition { input: "i" op { output: "more" input: ["i", "trips"] less {} } output: "more" }
    body { input: "i" op { output: "next" input: ["i", "one"] add {} } output: "next" }
  }
}
output: "count"
"""


def count_to(trips: int) -> Measurement:
    with tempfile.TemporaryDirectory() as name:
        job, outputs = Path(name) / "job.txtpb", Path(name) / "outputs.safetensors"
        job.write_text(JOB.replace("TRIPS", str(trips)))
        run = troupe("run", job, "--device=cpu", f"--outputs={outputs}")
        counted = int.from_bytes(outputs.read_bytes()[-8:], "little")
    if counted != trips:
        sys.exit(f"the loop counted to {counted}, not to {trips}")
    return run


def main() -> int:
    trips = 10_000_000
    short, long = count_to(1), count_to(trips)
    growth = (long.peak_bytes - short.peak_bytes) / MEBIBYTE
    met = [
        verdict("an iteration", (long.seconds - short.seconds) / trips * 1e6, 2, " us"),
        verdict(f"memory growth over {trips:,} iterations", growth, 1, " MiB"),
    ]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
