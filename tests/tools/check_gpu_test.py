import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tools.check_gpu.runner import Check, Runner
from tools.dist import add_binary, add_sources

ENVIRONMENT = Path(os.environ["TROUPE_ENVIRONMENT"])
EMULATOR = Path("tests/emulator/libtroupe_emulated_cuda.so").absolute()


def script(name, code, seconds=60):
    command = [sys.executable, "-c", code]
    return Check(name, lambda runner: runner.execute(command, os.environ, seconds).outcome)


def results_in(folder):
    lines = (folder / "results.jsonl").read_text().splitlines()
    return {line["check"]: line for line in map(json.loads, lines)}


def test_a_failure_or_a_hang_stops_no_other_check(tmp_path):
    runner = Runner(tmp_path)
    reads_results = f"assert open('{tmp_path}/results.jsonl').read().count('failed') == 3"
    runner.run_stage(
        [
            script("fails", "raise SystemExit('no luck')"),
            script("hangs", "import time; time.sleep(600)", seconds=0.2),
            Check("missing", lambda runner: runner.execute(["/nowhere"], {}, 1).outcome),
            script("sees the results so far", reads_results),
        ]
    )
    results = results_in(tmp_path)
    assert results["fails"]["detail"] == "status 1: no luck"
    assert results["hangs"]["detail"].startswith("no end in")
    assert "no luck" in (tmp_path / "fails.log").read_text()
    assert runner.table().endswith("1 passed, 3 failed")
    assert not runner.succeeded()


def test_a_stage_out_of_time_fails_the_checks_that_are_left(tmp_path):
    runner = Runner(tmp_path)
    runner.run_stage([Check("slow", lambda _: time.sleep(0.1) or script("", "").run(runner))], 0.05)
    assert results_in(tmp_path)["slow"]["detail"] == "not run: the stage's time is up"


@pytest.fixture(scope="module")
def kit(tmp_path_factory):
    if not EMULATOR.exists():
        pytest.skip("the emulated GPU needs the CUDA toolkit's headers")
    folder = tmp_path_factory.mktemp("kit")
    add_sources(folder, Path.cwd())
    add_binary(Path("launcher/troupe"), folder / "bin/troupe", ENVIRONMENT)
    add_binary(Path("tests/runtime/cuda/cuda_test"), folder / "bin/cuda_test", ENVIRONMENT)
    return folder


def check_gpu(kit, folder, *arguments, **variables):
    variables = {
        "PATH": f"{folder}:{os.environ['PATH']}",
        "LD_LIBRARY_PATH": str(ENVIRONMENT / "lib"),  # For MPI, which a host supplies.
        "TROUPE_CUDA_PLUGIN": str(EMULATOR),
    } | variables
    command = [kit / "tools/check_gpu.sh", "--results=results", *arguments]
    process = subprocess.run(command, cwd=folder, env=variables, capture_output=True, text=True)
    return process, results_in(folder / "results")


def test_the_kit_runs_both_stages_from_anywhere(kit, tmp_path):
    process, results = check_gpu(kit, tmp_path, "2", "--only=SumsInOrder|^mlp|SaysWhy")
    assert process.returncode == 0, process.stdout + process.stderr
    assert process.stdout.endswith("2 passed, 0 failed, 1 skipped\n")
    assert "of the CPU's" in results["mlp F32 --ranks=3 --layout=tensor=3"]["detail"]


def test_a_failed_kernel_test_is_repeated_under_the_sanitizer(kit, tmp_path):
    sanitizer = tmp_path / "compute-sanitizer"
    sanitizer.write_text('#!/bin/sh\necho "========= ERROR SUMMARY: 7 errors in $4"\n')
    sanitizer.chmod(0o755)
    process, results = check_gpu(
        kit, tmp_path, "kernels", "--only=SumsInOrder", TROUPE_EMULATOR="memory_bytes=0"
    )
    assert process.returncode == 1
    ((name, result),) = results.items()
    assert f"memcheck: 7 errors in --gtest_filter={name}" in result["detail"]
