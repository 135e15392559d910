"""The tests of tests/runtime/cuda, each in a process of its own."""

import re
import shutil
import subprocess
from collections.abc import Iterator, Mapping
from functools import partial

from tools.check_gpu import host
from tools.check_gpu.runner import Check, Outcome, Runner, Verdict

PROGRAM = host.ROOT / "bin/cuda_test"
SECONDS = 120
SANITIZER_SECONDS = 60
USES_CUDNN = re.compile("AttendsInBF16|Images|Convolves")


def _names(listing: str) -> Iterator[str]:
    """From --gtest_list_tests, which indents each suite's tests under it."""
    suite = ""
    for indented, name in re.findall(r"^(  )?(\S+)", listing, re.MULTILINE):
        if indented:
            yield suite + name
        else:
            suite = name


def _sanitize(command: list[str], variables: Mapping[str, str], runner: Runner) -> str:
    sanitizer = shutil.which("compute-sanitizer", path=variables["PATH"])
    if sanitizer is None:
        return "this host has no compute-sanitizer"
    summaries = []
    for tool in ("memcheck", "racecheck"):
        process = runner.execute(
            [sanitizer, f"--tool={tool}", "--target-processes=all", *command],
            variables,
            SANITIZER_SECONDS,
        )
        summary = re.search(r"SUMMARY: (.*)", process.output)
        summaries.append(f"{tool}: {summary[1] if summary else process.outcome.detail}")
    return "; ".join(summaries)


def _run(name: str, variables: Mapping[str, str], runner: Runner) -> Outcome:
    command = [str(PROGRAM), f"--gtest_filter={name}"]
    process = runner.execute(command, variables, SECONDS)
    if process.outcome.verdict is Verdict.FAILED:
        detail = f"{process.outcome.detail}; {_sanitize(command, variables, runner)}"
        return Outcome(Verdict.FAILED, detail)
    if skip := re.search(r": Skipped\n(.*)", process.output):
        return Outcome(Verdict.SKIPPED, skip[1])
    return process.outcome


def checks() -> Iterator[Check]:
    command = [str(PROGRAM), "--gtest_list_tests"]
    try:
        listing = subprocess.check_output(command, env=host.variables(), text=True, timeout=SECONDS)
    except (OSError, subprocess.SubprocessError) as error:
        failure = Outcome(Verdict.FAILED, str(error))
        yield Check("listing the tests", lambda _: failure)
        return
    for suffix, variables in host.cudnn_versions().items():
        for name in _names(listing):
            if not suffix or USES_CUDNN.search(name):
                yield Check(name + suffix, partial(_run, name, variables))
