from pathlib import Path
from typing import Any

from tools.run_tests import count, with_default_targets


def result(folder: Path, status: str, cases: str) -> dict[str, Any]:
    report = folder / "test report.xml"
    report.write_text(f"<testsuites><testsuite>{cases}</testsuite></testsuites>")
    return {
        "id": {"testResult": {"label": "//a"}},
        "testResult": {
            "status": status,
            "testActionOutput": [{"name": "test.xml", "uri": report.as_uri()}],
        },
    }


def test_counts_cases_and_shows_why_they_were_skipped(tmp_path: Path) -> None:
    cases = (
        '<testcase name="One"/><testcase name="Two"/>'
        '<testcase classname="Sum" name="Adds"><failure/><failure/></testcase>'
        '<testcase><skipped message="a.cc:3&#10;no GPU&#10;"/></testcase>'
        '<testcase><skipped message="a.cc:9&#10;no GPU&#10;"/></testcase>'
    )
    assert count([result(tmp_path, "FAILED", cases)], 3).report().splitlines() == [
        "skipped 2 in //a: no GPU",
        "FAILED //a Sum.Adds",
        "2 passed, 1 failed, 2 skipped",
    ]


def test_a_program_can_fail_though_its_cases_pass(tmp_path: Path) -> None:
    assert count([result(tmp_path, "PASSED", "<testcase/>")], 0).report() == "1 passed, 0 failed"
    assert count([result(tmp_path, "FAILED", "<testcase/>")], 3).failed == ["//a (failed)"]
    assert count([result(tmp_path, "TIMEOUT", "<testcase")], 3).failed == ["//a (timeout)"]


def test_a_broken_build_fails() -> None:
    broken = {"id": {"targetCompleted": {"label": "//a"}}, "completed": {}}
    assert count([broken], 1).failed == ["//a (did not build)"]
    assert count([], 2).failed == ["bazel (exit status 2)"]


def test_a_test_that_this_machine_cannot_build_is_skipped() -> None:
    events: list[dict[str, Any]] = [
        {"id": {"targetConfigured": {"label": "//test"}}, "configured": {"testSize": "SMALL"}},
        {"id": {"targetCompleted": {"label": "//test"}}, "aborted": {"reason": "SKIPPED"}},
        {"id": {"targetCompleted": {"label": "//library"}}, "aborted": {"reason": "SKIPPED"}},
    ]
    assert count(events, 0).report().endswith("0 passed, 0 failed, 1 skipped")


def test_chooses_targets_only_when_none_is_named() -> None:
    assert with_default_targets(["--test_filter=A/B:C"])[-1] == "//..."
    assert with_default_targets(["--config=tsan"])[1:] == ["//tests/actor/...", "//tests/comm/..."]
    assert with_default_targets(["--config=tsan", "//a:b"]) == ["--config=tsan", "//a:b"]
