"""Times a training step of examples/gpt.txtpb in Troupe and in PyTorch, on the CPU.

    ./dev exec PYTHON bench/gpt_against_pytorch.py [TEXT_FILE]

PYTHON has torch and safetensors. All contenders start from the same weights and see the same
batches, and the benchmark fails unless their losses agree. They take turns, so that a change in
the machine's load falls on all of them. PyTorch runs eagerly, with its fused attention and AdamW.
"""

from __future__ import annotations

import argparse
import json
import math
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import distributed, nn
from torch.nn import functional

ROOT = Path(__file__).resolve().parent.parent

# As in the job. If the two drift apart, the losses disagree.
BLOCKS, HEADS, WIDTH, CONTEXT, BATCH = 4, 4, 128, 64, 12
PEAK_RATE, FINAL_RATE, WARMUP_STEPS, DECAY_STEPS = 1e-3, 1e-4, 100, 2000

UNTIMED_STEPS = 20
# Rounding differences grow as training goes on, so only the early losses are compared.
COMPARED_STEPS = 100
LOSS_TOLERANCE = 1e-3

TROUPE = "Troupe, 2 ranks"


@dataclass(frozen=True)
class Step:
    """A line of a metrics file."""

    loss: float
    milliseconds: float


class Gpt(nn.Module):
    """The job's model. As is usual in PyTorch, one matrix makes the queries, keys and values."""

    def __init__(self, weights: dict[str, torch.Tensor]) -> None:
        super().__init__()
        self.characters = nn.Parameter(weights["characters"].clone())
        self.positions = nn.Parameter(weights["positions"].clone())
        self.blocks = nn.ModuleList()
        for block in range(BLOCKS):
            own = {
                part: weights[f"h{block}.{part}.w"].t().contiguous().clone()
                for part in ("norm1", "q", "k", "v", "out", "norm2", "up", "down")
            }
            qkv = torch.cat([own.pop(part) for part in "qkv"])
            # In the order of use, from which DDP forms its buckets.
            self.blocks.append(nn.ParameterList([own.pop("norm1"), qkv, *own.values()]))
        self.norm = nn.Parameter(weights["norm.w"].clone())

    def forward(self, ids: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        """Returns the mean loss."""
        x = functional.embedding(ids, self.characters) + self.positions
        for norm1, qkv, out, norm2, up, down in self.blocks:
            joined = functional.linear(functional.layer_norm(x, [WIDTH], norm1), qkv)
            q, k, v = (
                part.view(-1, CONTEXT, HEADS, WIDTH // HEADS).transpose(1, 2)
                for part in joined.split(WIDTH, dim=2)
            )
            attended = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
            x = x + functional.linear(attended.transpose(1, 2).reshape(x.shape), out)
            wide = functional.linear(functional.layer_norm(x, [WIDTH], norm2), up)
            x = x + functional.linear(functional.gelu(wide), down)
        logits = functional.linear(functional.layer_norm(x, [WIDTH], self.norm), self.characters)
        return functional.cross_entropy(logits.flatten(0, 1), labels.flatten())


def initial_weights(vocabulary: int) -> dict[str, torch.Tensor]:
    """Draws the job's variables, under its names."""
    torch.manual_seed(0)
    residual = 0.02 / math.sqrt(2 * BLOCKS)
    weights = {
        "characters": 0.02 * torch.randn(vocabulary, WIDTH),
        "positions": 0.02 * torch.randn(CONTEXT, WIDTH),
        "norm.w": torch.ones(WIDTH),
    }
    for block in range(BLOCKS):
        own = {
            **{part: 0.02 * torch.randn(WIDTH, WIDTH) for part in "qkv"},
            "out": residual * torch.randn(WIDTH, WIDTH),
            "up": 0.02 * torch.randn(WIDTH, 4 * WIDTH),
            "down": residual * torch.randn(4 * WIDTH, WIDTH),
            "norm1": torch.ones(WIDTH),
            "norm2": torch.ones(WIDTH),
        }
        weights |= {f"h{block}.{part}.w": value for part, value in own.items()}
    return weights


def prepare(folder: Path, text: str) -> None:
    """Writes the job, unshuffled and without evaluation, and the files that the contenders read."""
    numbers = {character: number for number, character in enumerate(sorted(set(text)))}
    job = (ROOT / "examples/gpt.txtpb").read_text(encoding="utf-8")
    for pattern, replacement in (
        (r'(name: "characters" +shape: \[)\d+', rf"\g<1>{len(numbers)}"),
        (r"shuffle: true", ""),
        (r"evaluation \{.*\}", ""),
    ):
        job, count = re.subn(pattern, replacement, job)
        if count != 1:
            sys.exit(f"examples/gpt.txtpb should match {pattern} once, not {count} times")
    (folder / "gpt.txtpb").write_text(job, encoding="utf-8")
    (folder / "input.txt").write_bytes(text.encode())
    ids = torch.tensor([numbers[character] for character in text])
    save_file({"ids": ids}, folder / "ids.safetensors")
    save_file(initial_weights(len(numbers)), folder / "start.safetensors")


def learning_rate(step: int) -> float:
    """Returns the job's rate at a step counted from 1."""
    if step <= WARMUP_STEPS:
        return PEAK_RATE * step / WARMUP_STEPS
    progress = min(1, (step - WARMUP_STEPS) / (DECAY_STEPS - WARMUP_STEPS))
    return FINAL_RATE + (PEAK_RATE - FINAL_RATE) * (1 + math.cos(math.pi * progress)) / 2


def new_optimizer(model: nn.Module) -> torch.optim.Optimizer:
    """Returns the job's AdamW, which decays only matrices."""
    groups = [
        {"params": [p for p in model.parameters() if p.dim() > 1], "weight_decay": 0.1},
        {"params": [p for p in model.parameters() if p.dim() == 1], "weight_decay": 0.0},
    ]
    return torch.optim.AdamW(groups, betas=(0.9, 0.99), fused=True)


def train_pytorch_rank(rank: int, ranks: int, folder: Path, steps: int) -> None:
    """Trains in one process. Rank 0 writes the metrics as Troupe does."""
    torch.set_num_threads(max(1, torch.get_num_threads() // ranks))
    model: nn.Module = Gpt(load_file(folder / "start.safetensors"))
    if ranks > 1:
        store = distributed.FileStore(str(folder / "rendezvous"), ranks)
        distributed.init_process_group("gloo", store=store, rank=rank, world_size=ranks)
        model = nn.parallel.DistributedDataParallel(
            model, gradient_as_bucket_view=True, static_graph=True
        )
    optimizer = new_optimizer(model)
    parameters = list(model.parameters())
    tokens = load_file(folder / "ids.safetensors")["ids"]
    used = (len(tokens) - 1) // (BATCH * CONTEXT) * BATCH * CONTEXT
    ids, labels = (
        tokens[shift : shift + used].view(-1, ranks, BATCH // ranks, CONTEXT)[:, rank]
        for shift in (0, 1)
    )

    losses, ends = torch.zeros(steps), [time.perf_counter()]
    for step in range(steps):
        for group in optimizer.param_groups:
            group["lr"] = learning_rate(step + 1)
        loss = model(ids[step % len(ids)], labels[step % len(ids)])
        loss.backward()
        nn.utils.clip_grad_norm_(parameters, 1.0, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        losses[step] = loss.detach() / ranks
        ends.append(time.perf_counter())

    if ranks > 1:
        distributed.all_reduce(losses)  # Once, and off the clock.
        distributed.destroy_process_group()
    if rank == 0:
        lines = (
            json.dumps({"loss": loss, "step_ms": 1000 * (ends[step + 1] - ends[step])})
            for step, loss in enumerate(losses.tolist())
        )
        (folder / "metrics.jsonl").write_text("\n".join(lines), encoding="utf-8")


def take_metrics(folder: Path) -> list[Step]:
    """Reads the last run's steps, and removes them so that they cannot pass for the next run's."""
    path = folder / "metrics.jsonl"
    lines = [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]
    path.unlink()
    return [Step(line["loss"], line["step_ms"]) for line in lines if "loss" in line]


def run_pytorch(folder: Path, steps: int, ranks: int) -> list[Step]:
    """Trains in fresh processes."""
    (folder / "rendezvous").unlink(missing_ok=True)
    torch.multiprocessing.spawn(train_pytorch_rank, (ranks, folder, steps), nprocs=ranks)
    return take_metrics(folder)


def run_troupe(folder: Path, steps: int) -> list[Step]:
    """Trains under mpirun."""
    command = [
        *("mpirun", "-n", "2", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none"),
        *("--mca", "pml", "ob1", "--mca", "btl", "^tcp"),
        *("troupe", "run", "gpt.txtpb", "--device=cpu", f"--steps={steps}"),
        *("--load=start.safetensors", "--metrics=metrics.jsonl"),
    ]
    result = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    if result.returncode != 0:
        sys.exit(f"troupe failed:\n{result.stderr}")
    return take_metrics(folder)


def check_losses(runs: dict[str, list[Step]]) -> None:
    """Ends the benchmark unless every contender did the same training as Troupe."""
    for name, run in runs.items():
        pairs = list(zip(runs[TROUPE], run, strict=True))
        for step, (ours, theirs) in enumerate(pairs[:COMPARED_STEPS], start=1):
            if not math.isclose(ours.loss, theirs.loss, rel_tol=LOSS_TOLERANCE):
                sys.exit(f"step {step}: loss {ours.loss} in {TROUPE}, but {theirs.loss} in {name}")


def report(medians: dict[str, list[float]]) -> None:
    """Prints each contender's median round, and its fastest and slowest."""
    cores = len(os.sched_getaffinity(0))
    print(f"\nPyTorch {torch.__version__}, {cores} logical cores. The losses agree.")
    print(f"{'':<22}{'ms a step':>10}{'range':>16}{'over Troupe':>13}")
    for name, rounds in medians.items():
        median = statistics.median(rounds)
        ratio = median / statistics.median(medians[TROUPE])
        extremes = f"{min(rounds):.1f} to {max(rounds):.1f}"
        print(f"{name:<22}{median:>10.1f}{extremes:>16}{ratio:>12.2f}x")


def main() -> None:
    """Runs the rounds."""
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("text", nargs="?", type=Path, help="default: the runtime's source code")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=150, help="in each run")
    arguments = parser.parse_args()
    if arguments.rounds < 1 or arguments.steps <= UNTIMED_STEPS:
        parser.error(f"needs a round, and more steps than the {UNTIMED_STEPS} that are not timed")
    sources = [arguments.text] if arguments.text else sorted(ROOT.glob("runtime/**/*.cc"))
    try:
        text = b"".join(source.read_bytes() for source in sources).decode("utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        parser.error(f"cannot read the text: {error}")
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"

    medians: dict[str, list[float]] = {}
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        prepare(folder, text)
        for number in range(1, arguments.rounds + 1):
            runs = {
                TROUPE: run_troupe(folder, arguments.steps),
                "PyTorch DDP, 2 ranks": run_pytorch(folder, arguments.steps, ranks=2),
                "PyTorch, 1 process": run_pytorch(folder, arguments.steps, ranks=1),
            }
            check_losses(runs)
            for name, run in runs.items():
                median = statistics.median(step.milliseconds for step in run[UNTIMED_STEPS:])
                medians.setdefault(name, []).append(median)
                print(f"round {number}: {name}: {median:.1f} ms, last loss {run[-1].loss:.4f}")
    report(medians)


if __name__ == "__main__":
    main()
