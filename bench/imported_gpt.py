"""Times transformers' GPT-2, imported, against the example of that size on the C++ API.

./dev examples && ./dev python bench/imported_gpt.py
"""

import contextlib
import io
import statistics
import subprocess
import sys
import time
from pathlib import Path

import torch
import transformers

import troupe
from measure import MPIRUN, verdict

# As in examples/gpt.cc, which prints after step 1 and after every hundredth.
LAYERS, HEADS, WIDTH, CONTEXT, BATCH = 4, 4, 128, 64, 12
STEPS = 100
ROUNDS = 9
TEXT = Path(__file__)


def example_milliseconds() -> float:
    command = [*MPIRUN, "gpt", str(TEXT), str(2 * STEPS)]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        ends = [time.perf_counter() for _ in process.stdout or []]
    if process.returncode != 0:
        raise subprocess.CalledProcessError(process.returncode, command)
    return 1000 * (ends[-1] - ends[-2]) / STEPS


def imported_milliseconds(job: troupe.Job, ids: torch.Tensor) -> float:
    with contextlib.redirect_stdout(io.StringIO()):
        result = job.train(
            {"input_ids": ids, "labels": ids},
            batch_size=BATCH,
            steps=2 * STEPS,
            optimizer=troupe.AdamW(1e-3),
            clip_norm=1,
            launcher=MPIRUN,
        )
    return statistics.fmean(line["step_ms"] for line in result.metrics[STEPS:])


def main() -> int:
    config = transformers.GPT2Config(
        vocab_size=256, n_positions=CONTEXT, n_embd=WIDTH, n_layer=LAYERS, n_head=HEADS
    )
    config.attn_pdrop = config.embd_pdrop = config.resid_pdrop = 0
    ids = torch.tensor(list(TEXT.read_bytes())).unfold(0, CONTEXT, 1).contiguous()
    model = transformers.GPT2LMHeadModel(config)
    job = troupe.from_torch(model, {"input_ids": ids[:2], "labels": ids[:2]})
    ratios = []
    for _ in range(ROUNDS):
        example, imported = example_milliseconds(), imported_milliseconds(job, ids)
        print(f"ms a step: {example:.1f} in the example, {imported:.1f} imported", flush=True)
        ratios.append(imported / example)
    return 0 if verdict("imported over example", statistics.median(ratios), 1.05, "x") else 1


if __name__ == "__main__":
    sys.exit(main())
