"""Times whole training steps in Troupe and in PyTorch, on the CPU.

Troupe gets each model through `troupe.from_torch`, so all contenders have the same model, weights
and batches, and the benchmark fails unless their losses agree. They take turns, so that a change
in the machine's load falls on all of them.
"""

import argparse
import contextlib
import io
import itertools
import json
import math
import os
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import distributed, nn

import troupe
from workloads import WORKLOADS, Batch, Workload

RANKS = 2
RATE = 1e-4
# Rounding differences grow as training goes on, so only the early losses are compared.
COMPARED_STEPS = 100
LOSS_TOLERANCE = 1e-3
TROUPE = f"Troupe, {RANKS} ranks"
MPIRUN = f"mpirun -n {RANKS} --allow-run-as-root --oversubscribe --bind-to none --mca pml ob1"


@dataclass(frozen=True)
class Run:
    losses: list[float]
    milliseconds: list[float]


def start_of(workload: Workload) -> tuple[nn.Module, Batch]:
    torch.manual_seed(0)
    return workload.model(), workload.data(workload.batch * workload.steps)


def train_pytorch_rank(rank: int, ranks: int, compiled: bool, name: str, folder: Path) -> None:
    workload = WORKLOADS[name]
    torch.set_num_threads(max(1, len(os.sched_getaffinity(0)) // ranks))
    model, data = start_of(workload)
    parameters = list(model.parameters())
    optimizer = torch.optim.AdamW(parameters, lr=RATE, fused=True)
    if ranks > 1:
        store = distributed.FileStore(str(folder / "rendezvous"), ranks)
        distributed.init_process_group("gloo", store=store, rank=rank, world_size=ranks)
        model = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    if compiled:
        model = torch.compile(model)
    shares = [each.unflatten(0, (workload.steps, ranks, -1))[:, rank] for each in data]

    losses, ends = torch.zeros(workload.steps), [time.perf_counter()]
    for step, batch in enumerate(zip(*shares, strict=True)):
        loss = model(*batch)
        loss.backward()
        if workload.clip_norm:
            nn.utils.clip_grad_norm_(parameters, workload.clip_norm, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        losses[step] = loss.detach() / ranks
        ends.append(time.perf_counter())
    if ranks > 1:
        distributed.all_reduce(losses)  # Once, and off the clock.
        distributed.destroy_process_group()
    if rank == 0:
        milliseconds = [1000 * (end - start) for start, end in itertools.pairwise(ends)]
        (folder / "run.json").write_text(json.dumps([losses.tolist(), milliseconds]))


def run_pytorch(name: str, ranks: int, *, compiled: bool) -> Run:
    with tempfile.TemporaryDirectory() as folder:
        arguments = (ranks, compiled, name, Path(folder))
        torch.multiprocessing.spawn(train_pytorch_rank, arguments, nprocs=ranks)
        return Run(*json.loads(Path(folder, "run.json").read_text()))


def run_troupe(job: troupe.Job, data: Batch, workload: Workload) -> Run:
    with contextlib.redirect_stdout(io.StringIO()):
        result = job.train(
            data,
            batch_size=workload.batch,
            optimizer=troupe.AdamW(RATE),
            clip_norm=workload.clip_norm,
            zero=workload.zero,
            device="cpu",
            launcher=MPIRUN.split(),
        )
    return Run(result.losses, [line["step_ms"] for line in result.metrics])


def check_losses(runs: dict[str, Run]) -> None:
    for name, run in runs.items():
        pairs = list(zip(runs[TROUPE].losses, run.losses, strict=True))
        for step, (ours, theirs) in enumerate(pairs[:COMPARED_STEPS], start=1):
            if not math.isclose(ours, theirs, rel_tol=LOSS_TOLERANCE):
                sys.exit(f"step {step}: loss {ours} in {TROUPE}, but {theirs} in {name}")


def compare(name: str, rounds: int, *, eager_only: bool) -> bool:
    """Prints each contender's median round, and returns whether the target is met."""
    workload = WORKLOADS[name]
    model, data = start_of(workload)
    job = troupe.from_torch(model, tuple(each[:2] for each in data), check=False)
    medians = defaultdict(list)
    for _ in range(rounds):
        runs = {TROUPE: run_troupe(job, data, workload)}
        for ranks, compiled in itertools.product((1, RANKS), {False, not eager_only}):
            how = f"{'compiled' if compiled else 'eager'}, {'DDP' if ranks > 1 else '1 process'}"
            runs[f"PyTorch {how}"] = run_pytorch(name, ranks, compiled=compiled)
        check_losses(runs)
        for contender, run in runs.items():
            medians[contender].append(statistics.median(run.milliseconds[workload.untimed_steps :]))

    print(f"\n{name + ': the losses agree':<30}{'ms a step':>10}{'range':>20}{'over Troupe':>13}")
    ratios = {}
    for contender, values in medians.items():
        median = statistics.median(values)
        ratios[contender] = median / statistics.median(medians[TROUPE])
        extremes = f"{min(values):.4g} to {max(values):.4g}"
        print(f"{contender:<30}{median:>10.4g}{extremes:>20}{ratios[contender]:>12.2f}x")
    best = min(ratio for contender, ratio in ratios.items() if contender != TROUPE)
    met = best >= workload.target
    print(f"{best:.2f}x the best, which {'meets' if met else 'MISSES'} {workload.target}x", flush=True)
    return met


def main() -> int:
    parser = argparse.ArgumentParser(prog="./dev bench", description=__doc__)
    parser.add_argument("workloads", nargs="*", help=f"of {', '.join(WORKLOADS)}; default: all")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--eager_only", action="store_true", help="leave out torch.compile")
    arguments = parser.parse_args()
    names = arguments.workloads or list(WORKLOADS)
    if arguments.rounds < 1 or not set(names) <= WORKLOADS.keys():
        parser.error(f"needs a round, and workloads among {', '.join(WORKLOADS)}")
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    print(f"PyTorch {torch.__version__}, {len(os.sched_getaffinity(0))} logical cores")
    met = [compare(name, arguments.rounds, eager_only=arguments.eager_only) for name in names]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
