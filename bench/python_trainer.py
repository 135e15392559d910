"""Measures what a script's own loop costs: in time, in moving batches, and in memory.

./dev build && ./dev python bench/python_trainer.py
"""

import contextlib
import copy
import io
import os
import statistics
import sys
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers

import troupe
from measure import MEBIBYTE, RANKS, verdict

STEPS = 100
ROUNDS = 5


def seconds_each(trainer: troupe.Trainer, batch: Callable[[int], Any], count: int) -> float:
    start = time.perf_counter()
    metrics = [trainer.step(batch(step)) for step in range(count)]
    float(metrics[-1]["loss"])
    return (time.perf_counter() - start) / count


def text(rows: int, length: int) -> dict[str, torch.Tensor]:
    ids = torch.randint(256, (rows, length))
    return {"input_ids": ids, "labels": ids}


def gpt(layers: int, width: int) -> torch.nn.Module:
    config = transformers.GPT2Config(
        vocab_size=256, n_positions=256, n_embd=width, n_layer=layers, n_head=4
    )
    config.attn_pdrop = config.embd_pdrop = config.resid_pdrop = 0
    return transformers.GPT2LMHeadModel(config)


def step_time() -> bool:
    model, batch = gpt(4, 128), text(12, 64)
    job = troupe.from_torch(model, batch)
    ratios = []
    for _ in range(ROUNDS):
        with contextlib.redirect_stdout(io.StringIO()), warnings.catch_warnings(action="ignore"):
            result = job.train(steps=2 * STEPS, ranks=RANKS)
        command = statistics.fmean(line["step_ms"] for line in result.metrics[STEPS:])
        fresh = copy.deepcopy(model)
        with troupe.Trainer(
            fresh, torch.optim.AdamW(fresh.parameters()), ranks=RANKS, check=False
        ) as trainer:
            _, own = (1000 * seconds_each(trainer, lambda _: batch, STEPS) for _ in range(2))
        print(f"ms a step: {command:.2f} in troupe run, {own:.2f} in a Trainer", flush=True)
        ratios.append(own / command)
    return verdict("Trainer over troupe run", statistics.median(ratios), 1.03, "x")


def transfer() -> bool:
    model, images = torch.nn.Linear(3, 1), torch.randn(256, 3, 224, 224)
    optimizer = torch.optim.SGD(model.parameters(), 0)

    def loss(model: torch.nn.Module, x: torch.Tensor) -> torch.Tensor:
        return model(x[:, :, 0, 0]).mean()

    with troupe.Trainer(model, optimizer, compute_loss=loss, ranks=RANKS) as trainer:
        _, seconds = (seconds_each(trainer, lambda _: images, 10) for _ in range(2))
    print(
        f"a batch of {images.nbytes / 1e6:.0f} MB moves at {images.nbytes / seconds / 1e9:.1f} GB/s"
    )
    return verdict("  time for a GB", seconds / images.nbytes * 1e9, 0.5, " s")


def new_length() -> bool:
    model = transformers.AutoModelForCausalLM.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    costs = []
    with troupe.Trainer(
        model.train(), torch.optim.AdamW(model.parameters()), check=False
    ) as trainer:
        for length in (16, 24, 32, 40):
            batches = [text(2, length)]
            first, again = (seconds_each(trainer, batches.__getitem__, 1) for _ in range(2))
            costs.append(first - again)
    return verdict("a new length of SmolLM2-135M", max(costs[1:]), 1, " s")


def resident_bytes() -> int:
    """Of this process and its children."""
    children = " ".join(path.read_text() for path in Path("/proc/self/task").glob("*/children"))
    pages = [
        int(Path(f"/proc/{each}/statm").read_text().split()[1])
        for each in ["self", *children.split()]
    ]
    return sum(pages) * os.sysconf("SC_PAGE_SIZE")


def memory() -> bool:
    model = gpt(1, 16)
    sizes = []
    with troupe.Trainer(model, torch.optim.AdamW(model.parameters())) as trainer:
        for _ in range(10):
            seconds_each(trainer, lambda step: text(2 + step % 200 // 50, 4 + step % 50), 1000)
            sizes.append(resident_bytes() / MEBIBYTE)
    print("MiB after each 1,000 steps of 200 shapes:", *map(round, sizes))
    return verdict("  growth from step 1,000", 100 * (sizes[-1] / sizes[0] - 1), 1, "%")


def main() -> int:
    return 0 if all([memory(), step_time(), transfer(), new_length()]) else 1


if __name__ == "__main__":
    sys.exit(main())
