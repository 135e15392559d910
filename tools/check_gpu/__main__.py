"""Checks Troupe on a GPU host. Each stage ends within eight minutes.

  kernels             the CUDA kernels and NCCL against references; a failure is repeated under
                      compute-sanitizer. Only the GPU kit has these tests
  jobs [STEPS]        whole jobs in every kind of layout, against the CPU; 20 steps by default
  benchmark WORKLOAD  one workload of bench/workloads.py, against PyTorch

With no stage it runs the first two. One GPU is enough, and mpirun must be on PATH.
"""

import argparse
import re
import sys
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path

from tools.check_gpu import host, jobs, kernels
from tools.check_gpu.runner import STAGE_SECONDS, Check, Outcome, Runner


def benchmark(workload: str) -> Check:
    def run(runner: Runner) -> Outcome:
        # Both contenders get the libraries that PyTorch was built for.
        variables = host.variables(host.pytorch_libraries()) | {
            "PYTHONPATH": str(host.ROOT / "python")
        }
        script = host.ROOT / "bench/against_pytorch.py"
        command = [sys.executable, str(script), "--rounds=1", workload]
        process = runner.execute(command, variables, STAGE_SECONDS)
        verdicts = re.findall(r"^\d.*, which .*$", process.output, re.MULTILINE)
        return Outcome(process.outcome.verdict, "; ".join(verdicts) or process.outcome.detail)

    return Check(f"benchmark {workload}", run)


def _stages(words: list[str], scratch: Path) -> list[Iterable[Check]] | None:
    """None if the words name no stage."""
    match words:
        case ["kernels"]:
            return [kernels.checks()]
        case ["benchmark", workload]:
            return [[benchmark(workload)]]
        case ["jobs", *rest]:
            first = []
        case rest:
            first = [kernels.checks()] if kernels.PROGRAM.exists() else []
    if len(rest) > 1 or not all(re.fullmatch(r"[1-9]\d*", word) for word in rest):
        return None
    return [*first, jobs.checks(int(rest[0]) if rest else 20, scratch)]


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="check_gpu.sh", description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("stage", nargs="*")
    parser.add_argument("--only", type=re.compile, default="", help="a pattern for checks' names")
    parser.add_argument(
        "--results",
        type=Path,
        default=Path(time.strftime("gpu-results-%Y%m%d-%H%M%S")),
        help="the folder for results.jsonl and each check's log",
    )
    arguments = parser.parse_args()
    if not host.TROUPE.exists():
        parser.error(f"{host.ROOT} has no bin/troupe; unpack what ./dev gpu-kit makes, and run it")
    with tempfile.TemporaryDirectory() as scratch:
        stages = _stages(arguments.stage, Path(scratch))
        if stages is None:
            parser.error(f"'{' '.join(arguments.stage)}' is no stage")
        try:
            runner = Runner(arguments.results)
        except OSError as error:
            parser.error(f"cannot keep results: {error}; name another folder with --results")
        for checks in stages:
            runner.run_stage(check for check in checks if arguments.only.search(check.name))
    print(runner.table())
    return 0 if runner.succeeded() else 1


if __name__ == "__main__":
    sys.exit(main())
