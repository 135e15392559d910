"""Times whole training steps in Troupe and in PyTorch, and the GPTs in JAX too.

Troupe gets each model through `troupe.from_torch`, so all contenders have the same model, weights
and batches, and the benchmark fails unless their losses agree. They take turns, so that a change
in the machine's load falls on all of them. Troupe runs with its default flags.

From the tarball: PATH=$PWD/bin:$PATH PYTHONPATH=python python bench/against_pytorch.py
"""

import argparse
import contextlib
import io
import math
import os
import statistics
import sys
import warnings
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch

import troupe
from batches import Batch
from jax_runs import run_jax
from measure import MPIRUN, RANKS
from pytorch_runs import Run, Setup, run_pytorch
from workloads import MOMENTUM, RATE, WORKLOADS, Workload

# Rounding differences grow as training goes on, so only the early losses are compared.
COMPARED_STEPS = 100
LOSS_TOLERANCE = 1e-3
BF16_LOSS_TOLERANCE = 3e-2
JAX = "JAX"


def troupe_setups(workload: Workload) -> dict[str, dict[str, Any]]:
    """Keywords of `Job.train`. The targets apply to the fastest."""
    if not workload.gpu:
        cpu = {"device": "cpu"}
        return {"Troupe": cpu, f"Troupe, {RANKS} ranks": cpu | {"launcher": MPIRUN}}
    mixed = {"device": "cuda", "precision": "bf16"}
    return {"Troupe": mixed, "Troupe, nondeterministic": mixed | {"nondeterministic": True}}


def pytorch_setups(workload: Workload, *, eager_only: bool) -> list[Setup]:
    return [
        setup
        for compiled in ([False] if eager_only else [False, True])
        for setup in (
            Setup(compiled),
            Setup(compiled, graphed=True) if workload.gpu else Setup(compiled, RANKS),
        )
    ]


def run_troupe(job: troupe.Job, data: Batch, workload: Workload, setup: dict[str, Any]) -> Run:
    keywords = setup | {
        "batch_size": workload.batch,
        "optimizer": troupe.SGD(RATE, MOMENTUM) if workload.sgd else troupe.AdamW(RATE),
        "clip_norm": workload.clip_norm,
    }
    with contextlib.redirect_stdout(io.StringIO()):
        result = job.train(data, **keywords)
    peak_bytes = job.plan(**keywords).report["peak_bytes"][0] if workload.gpu else 0
    return Run(result.losses, [line["step_ms"] for line in result.metrics], peak_bytes)


def check_losses(runs: dict[str, Run], tolerance: float) -> None:
    first, reference = next(iter(runs.items()))
    for name, run in runs.items():
        pairs = list(zip(reference.losses, run.losses, strict=True))
        for step, (ours, theirs) in enumerate(pairs[:COMPARED_STEPS], start=1):
            if not math.isclose(ours, theirs, rel_tol=tolerance):
                sys.exit(f"step {step}: loss {ours} in {first}, but {theirs} in {name}")


def verdict(ratio: float, what: str, target: float) -> bool:
    print(f"{ratio:.2f}x {what}, which {'meets' if ratio >= target else 'MISSES'} {target}x")
    return ratio >= target


def compare(name: str, rounds: int, jax: Path | None, *, eager_only: bool) -> bool:
    """Prints each contender's median round, and returns whether the targets are met."""
    workload = WORKLOADS[name]
    model, data = workload.start()
    # Where the losses cannot show that all train the same model, the import's check does.
    job = troupe.from_torch(model, tuple(each[:2] for each in data), check=workload.losses_differ)
    ours = troupe_setups(workload)
    medians = defaultdict(list)
    for _ in range(rounds):
        runs = {label: run_troupe(job, data, workload, setup) for label, setup in ours.items()}
        for theirs in pytorch_setups(workload, eager_only=eager_only):
            runs[str(theirs)] = run_pytorch(name, theirs)
        if jax and workload.over_jax:
            runs[JAX] = run_jax(jax, model, data, workload)
        if not workload.losses_differ:
            check_losses(runs, BF16_LOSS_TOLERANCE if workload.gpu else LOSS_TOLERANCE)
        for contender, run in runs.items():
            medians[contender].append(statistics.median(run.milliseconds[workload.untimed_steps :]))

    times = {contender: statistics.median(values) for contender, values in medians.items()}
    print(f"\n{name:<36}{'ms a step':>10}{'range':>20}")
    for contender, values in medians.items():
        extremes = f"{min(values):.4g} to {max(values):.4g}"
        memory = f"{runs[contender].peak_bytes / 2**30:>8.2f} GiB" if workload.gpu else ""
        print(f"{contender:<36}{times[contender]:>10.4g}{extremes:>20}{memory}")
    fastest = min(ours, key=times.__getitem__)
    peers = times.keys() - {*ours, JAX}
    best = min(times[peer] for peer in peers)
    met = [verdict(best / times[fastest], "the speed of PyTorch's best", workload.target)]
    if workload.over_eager:
        eager = times[str(Setup(compiled=False))]
        met.append(verdict(eager / times[fastest], "that of eager", workload.over_eager))
    if JAX in times:
        met.append(verdict(times[JAX] / times[fastest], "that of JAX", workload.over_jax))
    if workload.limits_memory:
        least = min(runs[peer].peak_bytes for peer in peers)
        met.append(verdict(least / runs[fastest].peak_bytes, "less memory", 1))
    sys.stdout.flush()
    return all(met)


def main() -> int:
    here = [name for name, each in WORKLOADS.items() if each.gpu == torch.cuda.is_available()]
    parser = argparse.ArgumentParser(prog="./dev bench", description=__doc__)
    parser.add_argument("workloads", nargs="*", help=f"default: {' '.join(here)}")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--eager_only", action="store_true", help="leave out torch.compile")
    parser.add_argument("--jax", type=Path, help="a Python with JAX and Optax")
    arguments = parser.parse_args()
    names = arguments.workloads or here
    if arguments.rounds < 1 or not set(names) <= WORKLOADS.keys():
        parser.error(f"needs a round, and workloads among {', '.join(WORKLOADS)}")
    if any(WORKLOADS[name].gpu for name in names) and not torch.cuda.is_available():
        parser.error("those workloads need a GPU, and a PyTorch that was built for it")
    warnings.filterwarnings("ignore", "Job.* starts from the weights of the import")
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    print(f"PyTorch {torch.__version__}, {len(os.sched_getaffinity(0))} logical cores")
    met = [
        compare(name, arguments.rounds, arguments.jax, eager_only=arguments.eager_only)
        for name in names
    ]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
