"""Runs checks one after another, whatever becomes of each, and keeps their results."""

import contextlib
import enum
import json
import os
import re
import shlex
import signal
import subprocess
import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

GRACE_SECONDS = 5  # For a process to end once it is told to.
STAGE_SECONDS = 8 * 60 - 2 * GRACE_SECONDS


class Verdict(enum.Enum):
    PASSED = "ok"
    FAILED = "FAIL"
    SKIPPED = "skip"


@dataclass(frozen=True)
class Outcome:
    verdict: Verdict
    detail: str = ""


@dataclass(frozen=True)
class Process:
    outcome: Outcome
    output: str


@dataclass(frozen=True)
class Check:
    name: str
    run: Callable[["Runner"], Outcome]


def _end(process: subprocess.Popen[bytes]) -> None:
    """Ends the process's group. SIGTERM comes first, which mpirun passes on to its ranks."""
    for number in (signal.SIGTERM, signal.SIGKILL):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, number)
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(GRACE_SECONDS)


class Runner:
    def __init__(self, results: Path) -> None:
        results.mkdir(parents=True, exist_ok=True)
        self._results = results
        self._rows: list[tuple[Verdict, str]] = []
        self._log = results / "log"
        self._deadline = 0.0

    def execute(
        self, command: Sequence[str | Path], variables: Mapping[str, str], seconds: float
    ) -> Process:
        """Runs a command of the current check, and adds its output to that check's log."""
        seconds = min(seconds, self._deadline - time.monotonic())
        if seconds <= 0:
            return Process(Outcome(Verdict.FAILED, "not run: the stage's time is up"), "")
        with self._log.open("a+b") as log:
            log.write(f"$ {shlex.join(map(str, command))}\n".encode())
            log.flush()
            start = log.tell()
            try:
                process = subprocess.Popen(
                    command,
                    env=variables,
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    start_new_session=True,
                )
            except OSError as error:
                return Process(Outcome(Verdict.FAILED, str(error)), "")
            try:
                status = process.wait(seconds)
            except subprocess.TimeoutExpired:
                status = None
            finally:
                _end(process)
            log.seek(start)
            output = log.read().decode(errors="replace")
        if status == 0:
            return Process(Outcome(Verdict.PASSED), output)
        last_line = output.strip().rpartition("\n")[2]
        reason = f"no end in {seconds:.0f} s" if status is None else f"status {status}: {last_line}"
        return Process(Outcome(Verdict.FAILED, reason), output)

    def run_stage(self, checks: Iterable[Check], seconds: float = STAGE_SECONDS) -> None:
        self._deadline = time.monotonic() + seconds
        for check in checks:
            self._log = self._results / (re.sub(r"[^\w.=]+", "-", check.name).strip("-") + ".log")
            start = time.monotonic()
            outcome = check.run(self)
            took = time.monotonic() - start
            row = f"{outcome.verdict.value:<5}{took:6.1f} s  {check.name}"
            row += f": {outcome.detail}" if outcome.detail else ""
            self._rows.append((outcome.verdict, row))
            print(row, flush=True)
            record = {
                "check": check.name,
                "verdict": outcome.verdict.name.lower(),
                "seconds": round(took, 2),
                "detail": outcome.detail,
            }
            with (self._results / "results.jsonl").open("a") as results:
                results.write(json.dumps(record) + "\n")

    def succeeded(self) -> bool:
        """A run in which nothing passed has checked nothing, as on a host with no GPU."""
        verdicts = {verdict for verdict, _ in self._rows}
        return Verdict.PASSED in verdicts and Verdict.FAILED not in verdicts

    def table(self) -> str:
        """Failures come last, where they are seen."""
        order = [Verdict.PASSED, Verdict.SKIPPED, Verdict.FAILED]
        rows = [row for _, row in sorted(self._rows, key=lambda each: order.index(each[0]))]
        counts = Counter(verdict for verdict, _ in self._rows)
        total = f"{counts[Verdict.PASSED]} passed, {counts[Verdict.FAILED]} failed"
        total += f", {counts[Verdict.SKIPPED]} skipped" if counts[Verdict.SKIPPED] else ""
        plugin = os.environ.get("TROUPE_CUDA_PLUGIN")
        note = [f"These ran on {plugin}, not on the kit's own plug-in."] if plugin else []
        return "\n".join(["", f"Results, with logs in {self._results}:", *rows, *note, total])
