"""Trains the examples on made-up data, in every kind of layout, and compares the losses."""

import gzip
import json
import math
import random
import struct
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from tools.check_gpu import host
from tools.check_gpu.runner import Check, Outcome, Runner, Verdict

SECONDS = 120
TOLERANCES = {"F32": 0.001, "TF32": 0.03, "BF16": 0.03}


@dataclass(frozen=True)
class Run:
    example: str
    flags: str = ""
    processes: int = 1
    precision: str = "F32"
    device: str = "cuda"
    resumes: bool = False  # Half-way, from a checkpoint.

    def __str__(self) -> str:
        launcher = f"mpirun -n {self.processes}" if self.processes > 1 else ""
        words = [self.example, self.precision, launcher, self.flags, "resumed" * self.resumes]
        return " ".join(filter(None, words))


# Those on one rank also run twice, and must repeat bit for bit.
RUNS = [
    Run("gpt"),
    Run("gpt", precision="BF16"),
    Run("convolutional"),
    Run("convolutional", precision="BF16"),
    Run("gpt", "--one_op_per_actor"),
    Run("gpt", "--ranks=2"),
    Run("gpt", "", 2),
    Run("gpt", "--layout=tensor=2", 2),
    Run("gpt", "--layout=pipeline=2 --micro_batches=3", 2),
    Run("gpt", "--layout=pipeline=2 --micro_batches=4 --schedule=zero_bubble --chunks=2", 2),
    Run("gpt", "--layout=context=2", 2, "BF16"),
    Run("gpt", "--layout=context=3 --zero=1", 3),
    Run("gpt", "--zero=1", 2, resumes=True),
    Run("gpt", "--zero=2 --micro_batches=2", 2),
    Run("gpt", "--zero=3 --recompute", 2),
    Run("gpt", "--ranks=8 --layout=data=2,tensor=2,pipeline=2 --micro_batches=2"),
    Run("gpt", "--layout=tensor=2,pipeline=2 --micro_batches=2", 4, "BF16"),
    Run("gpt", "--zero=1", 2, "TF32"),
    Run("convolutional", "--one_op_per_actor"),
    Run("convolutional", "--ranks=2", precision="TF32"),
    Run("convolutional", "", 2),
    Run("mlp", "--ranks=3 --layout=tensor=3"),
]


def _write_data(folder: Path) -> None:
    """Numbers as text, and images of noise."""
    (folder / "input.txt").write_text("\n".join(map(str, range(3000))))
    draw = random.Random(0)
    rows = 256
    for part in ("train", "t10k"):
        images = struct.pack(">4I", 0x803, rows, 28, 28) + draw.randbytes(rows * 28 * 28)
        labels = struct.pack(">2I", 0x801, rows) + bytes(draw.choices(range(10), k=rows))
        (folder / f"{part}-images-idx3-ubyte.gz").write_bytes(gzip.compress(images))
        (folder / f"{part}-labels-idx1-ubyte.gz").write_bytes(gzip.compress(labels))


class Trainings:
    """Makes each run when a check first needs its losses."""

    def __init__(self, steps: int, folder: Path) -> None:
        _write_data(folder)
        self._steps = steps
        self._folder = folder
        self._losses: dict[tuple[Run, str], list[float]] = {}
        self._count = 0

    def _train(self, run: Run, variables: Mapping[str, str], runner: Runner) -> list[float]:
        """Raises RuntimeError if that fails."""
        self._count += 1
        stem = self._folder / str(self._count)
        text = (host.ROOT / f"examples/{run.example}.txtpb").read_text()
        job = stem.with_suffix(".txtpb")
        job.write_text(text.replace("\ntrain {", f"\ntrain {{ precision: {run.precision}"))
        metrics = stem.with_suffix(".jsonl")
        mpirun = ["mpirun", "-n", str(run.processes), "--oversubscribe", "--bind-to", "none"]
        command = [*mpirun * (run.processes > 1), str(host.TROUPE), "run", str(job)]
        command += [f"--device={run.device}", f"--metrics={metrics}", *run.flags.split()]
        command += [f"--checkpoint_dir={stem}"] * run.resumes
        # Nothing in these jobs has a reason to take a slow path.
        strict = {**variables, "TROUPE_FORBID_FALLBACKS": "1"}
        for steps in [math.ceil(self._steps / 2)] * run.resumes + [self._steps]:
            outcome = runner.execute([*command, f"--steps={steps}"], strict, SECONDS).outcome
            if outcome.verdict is Verdict.FAILED:
                raise RuntimeError(f"on {run.device}, {outcome.detail}")
        lines = map(json.loads, metrics.read_text().splitlines())
        losses = [line["loss"] for line in lines if "loss" in line]
        if len(losses) != self._steps or not all(
            isinstance(loss, float | int) and math.isfinite(loss) for loss in losses
        ):
            raise RuntimeError(f"on {run.device}, expected {self._steps} finite losses: {losses}")
        return losses

    def check(self, run: Run, cudnn: str, runner: Runner, *, again: bool) -> Outcome:
        """Compares the run with the CPU's, or with `again` with itself."""
        variables = host.cudnn_versions()[cudnn]
        reference = (run, cudnn) if again else (Run(run.example, device="cpu"), "")
        try:
            if reference not in self._losses:
                self._losses[reference] = self._train(reference[0], variables, runner)
            wanted = self._losses[reference]
            losses = self._losses[run, cudnn] = self._train(run, variables, runner)
        except RuntimeError as error:
            return Outcome(Verdict.FAILED, str(error))
        gap = max(abs(ours - theirs) for ours, theirs in zip(losses, wanted, strict=True))
        within = gap <= (0 if again else TOLERANCES[run.precision])
        detail = f"losses within {gap:.2g} of {'the first run' if again else 'the CPU'}'s"
        return Outcome(Verdict.PASSED if within else Verdict.FAILED, detail)


def checks(steps: int, scratch: Path) -> Iterator[Check]:
    trainings = Trainings(steps, scratch)
    for cudnn in host.cudnn_versions():
        for run in RUNS:
            plain = run == replace(run, flags="", processes=1)
            if cudnn and not (plain and run.precision == "BF16"):
                continue
            yield Check(f"{run}{cudnn}", partial(trainings.check, run, cudnn, again=False))
            if plain:
                yield Check(f"{run} again{cudnn}", partial(trainings.check, run, cudnn, again=True))
