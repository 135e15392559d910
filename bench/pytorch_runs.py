"""Trains a workload in PyTorch, in a process of its own for each rank."""

import dataclasses
import json
import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
from torch import distributed, nn

from workloads import MOMENTUM, RATE, WORKLOADS, Workload

Step = Callable[..., torch.Tensor]


@dataclasses.dataclass(frozen=True)
class Run:
    losses: list[float]
    milliseconds: list[float]
    peak_bytes: int = 0  # On a GPU.


@dataclasses.dataclass(frozen=True)
class Setup:
    compiled: bool
    ranks: int = 1
    graphed: bool = False

    def __str__(self) -> str:
        more = ", DDP" if self.ranks > 1 else ", CUDA graph" if self.graphed else ""
        return f"PyTorch {'compiled' if self.compiled else 'eager'}{more}"


def _step_of(model: nn.Module, workload: Workload, setup: Setup) -> Step:
    parameters = [each for each in model.parameters() if each.requires_grad]
    if workload.sgd:
        optimizer = torch.optim.SGD(parameters, RATE, MOMENTUM, fused=True)
    else:
        optimizer = torch.optim.AdamW(parameters, RATE, fused=True, capturable=setup.graphed)
    if setup.ranks > 1:
        model = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    if setup.compiled:
        model = torch.compile(model)

    def step(*batch: torch.Tensor) -> torch.Tensor:
        optimizer.zero_grad()
        with torch.autocast("cuda", torch.bfloat16, workload.gpu, cache_enabled=False):
            loss = model(*batch)
        loss.backward()
        if workload.clip_norm:
            nn.utils.clip_grad_norm_(parameters, workload.clip_norm, foreach=True)
        optimizer.step()
        return loss.detach()

    return step


class _Graphed:
    """Takes a few steps as they are, and from then on replays one."""

    def __init__(self, step: Step) -> None:
        self.step = step
        self.warm_up_steps = 3
        self.graph = torch.cuda.CUDAGraph()
        self.inputs: list[torch.Tensor] = []

    def __call__(self, *batch: torch.Tensor) -> torch.Tensor:
        if self.warm_up_steps > 0:
            self.warm_up_steps -= 1
            return self.step(*batch)
        if not self.inputs:
            self.inputs = [each.clone() for each in batch]
            with torch.cuda.graph(self.graph, stream=torch.cuda.current_stream()):
                self.loss = self.step(*self.inputs)
        for place, each in zip(self.inputs, batch, strict=True):
            place.copy_(each)
        self.graph.replay()
        return self.loss


def _on(device: str, tensor: torch.Tensor) -> torch.Tensor:
    form = torch.channels_last if tensor.dim() == 4 else torch.preserve_format
    return tensor.to(device, memory_format=form)


def _train(rank: int, setup: Setup, name: str, folder: Path) -> None:
    workload = WORKLOADS[name]
    torch.set_num_threads(max(1, len(os.sched_getaffinity(0)) // setup.ranks))
    model, data = workload.start()
    if setup.ranks > 1:
        store = distributed.FileStore(str(folder / "rendezvous"), setup.ranks)
        distributed.init_process_group("gloo", store=store, rank=rank, world_size=setup.ranks)
    if workload.gpu:
        torch.backends.cudnn.benchmark = True
        torch.cuda.set_stream(torch.cuda.Stream())  # The default stream cannot be captured.
    device = "cuda" if workload.gpu else "cpu"
    model = model.to(device, memory_format=torch.channels_last)
    data = tuple(_on(device, each) for each in data)
    step = _step_of(model, workload, setup)
    if setup.graphed:
        step = _Graphed(step)
    shares = [each.unflatten(0, (workload.steps, setup.ranks, -1))[:, rank] for each in data]

    # The host may run ahead of a GPU, so there the steps' ends are events.
    losses = torch.zeros(workload.steps, device=device)
    events = [torch.cuda.Event(True) for _ in range(workload.steps) if workload.gpu]
    ends = []
    for number, batch in enumerate(zip(*shares, strict=True)):
        losses[number] = step(*batch) / setup.ranks
        ends.append(1000 * time.perf_counter())
        if workload.gpu:
            events[number].record()
    peak_bytes = 0
    if workload.gpu:
        torch.cuda.synchronize()
        ends = [events[0].elapsed_time(event) for event in events]
        peak_bytes = torch.cuda.max_memory_allocated() - sum(each.nbytes for each in data)
    if setup.ranks > 1:
        distributed.all_reduce(losses)  # Once, and off the clock.
    if rank == 0:
        milliseconds = [end - start for start, end in zip([ends[0], *ends], ends, strict=False)]
        (folder / "run.json").write_text(json.dumps([losses.tolist(), milliseconds, peak_bytes]))
    if setup.ranks > 1:
        # Gloo can hang while it shuts down.
        store.set(f"done {rank}", "")
        store.wait([f"done {other}" for other in range(setup.ranks)])
        os._exit(0)


def run_pytorch(name: str, setup: Setup) -> Run:
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(_train, (setup, name, Path(folder)), nprocs=setup.ranks)
        return Run(*json.loads(Path(folder, "run.json").read_text()))
