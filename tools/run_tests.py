"""Runs `bazel test`, and ends with the number of test cases that passed, failed and skipped."""

import json
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlparse
from xml.etree import ElementTree

from tools.workspace import ROOT


@dataclass
class Tally:
    passed: int = 0
    failed: list[str] = field(default_factory=list)
    # By target and reason.
    skipped: Counter[str] = field(default_factory=Counter)

    def report(self) -> str:
        lines = [f"skipped {count} in {reason}" for reason, count in sorted(self.skipped.items())]
        lines += [f"FAILED {name}" for name in self.failed]
        skipped = f", {self.skipped.total()} skipped" if self.skipped else ""
        return "\n".join([*lines, f"{self.passed} passed, {len(self.failed)} failed{skipped}"])


def with_default_targets(arguments: Sequence[str]) -> list[str]:
    """Adds every test if none is named, or under ThreadSanitizer those that it can judge."""
    if any(not word.startswith("-") and ("/" in word or ":" in word) for word in arguments):
        return list(arguments)
    if "--config=tsan" in arguments or ("--config", "tsan") in pairwise(arguments):
        return [*arguments, "//tests/actor/...", "//tests/comm/..."]
    return [*arguments, "//..."]


def _read_cases(result: dict[str, Any]) -> list[ElementTree.Element]:
    for output in result.get("testActionOutput", []):
        if output["name"] == "test.xml":
            try:
                path = unquote(urlparse(output["uri"]).path)
                return list(ElementTree.parse(path).iter("testcase"))
            except (OSError, ElementTree.ParseError):  # The test died while writing it.
                break
    return []


def _count_result(tally: Tally, label: str, result: dict[str, Any]) -> None:
    failures_before = len(tally.failed)
    for case in _read_cases(result):
        skip = case.find("skipped")
        if case.find("failure") is not None or case.find("error") is not None:
            tally.failed.append(f"{label} {case.get('classname', '')}.{case.get('name')}")
        elif skip is not None:
            # GoogleTest puts the file and line on a line before the reason.
            reason = skip.get("message", "").strip().rpartition("\n")[2]
            tally.skipped[f"{label}: {reason}"] += 1
        elif case.get("status") == "notrun":
            tally.skipped[f"{label}: disabled"] += 1
        else:
            tally.passed += 1
    # A sanitizer's report or a crash at exit fails the program after all its cases have passed.
    if result["status"] != "PASSED" and len(tally.failed) == failures_before:
        tally.failed.append(f"{label} ({result['status'].lower()})")


def count(events: Iterable[dict[str, Any]], exit_status: int) -> Tally:
    """Counts from Bazel's build events, which cover cached results too."""
    tally = Tally()
    tests = set()
    for event in events:
        ((kind, subject),) = event["id"].items()
        if kind == "targetConfigured" and "testSize" in event.get("configured", {}):
            tests.add(subject["label"])
        elif "testResult" in event:
            _count_result(tally, subject["label"], event["testResult"])
        elif kind == "targetCompleted" and event.get("aborted", {}).get("reason") == "SKIPPED":
            if subject["label"] in tests:
                tally.skipped[f"{subject['label']}: not built on this machine"] += 1
        elif kind == "targetCompleted" and not event.get("completed", {}).get("success"):
            tally.failed.append(f"{subject['label']} (did not build)")
    if exit_status != 0 and not tally.failed:
        tally.failed.append(f"bazel (exit status {exit_status})")
    return tally


def main() -> int:
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "events.json")
        log.touch()
        flags = ["--keep_going", f"--build_event_json_file={log}"]
        exit_status = subprocess.call(
            ["bazel", "test", *flags, *with_default_targets(sys.argv[1:])], cwd=ROOT
        )
        tally = count(map(json.loads, log.read_text().splitlines()), exit_status)
    print(tally.report())
    return 1 if tally.failed else 0


if __name__ == "__main__":
    sys.exit(main())
