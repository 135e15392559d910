"""Compares a plan's peak with how much more memory its run takes than a tiny job's does.

./dev examples && ./dev exec python bench/planned_memory.py
"""

import json
import sys
import tempfile
from pathlib import Path

from measure import MEBIBYTE, troupe, verdict, write_llama


def planned_and_measured(job: Path) -> tuple[int, int]:
    planned = json.loads(troupe("plan", job, "--device=cpu", "--json").output)["peak_bytes"][0]
    return planned, troupe("run", job, "--device=cpu", "--steps=2").peak_bytes


def main() -> int:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "input.txt").write_text("To be, or not to be. " * 1000)
        tiny = write_llama(folder / "tiny.txtpb", layers=1, batch=1, held_out=0)
        large = write_llama(
            folder / "large.txtpb", layers=6, width=1024, heads=8, hidden=2816, batch=4, held_out=0
        )
        tiny_planned, tiny_measured = planned_and_measured(tiny)
        planned, measured = planned_and_measured(large)
    growth = measured - (tiny_measured - tiny_planned)
    print(f"planned {planned / MEBIBYTE:.0f} MiB, measured growth {growth / MEBIBYTE:.0f} MiB")
    print(f"the process itself: {(tiny_measured - tiny_planned) / MEBIBYTE:.0f} MiB")
    return 0 if verdict("difference", 100 * abs(planned / growth - 1), 5, "%") else 1


if __name__ == "__main__":
    sys.exit(main())
