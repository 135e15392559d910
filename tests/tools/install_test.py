"""Installs the library, and builds the program in docs/api.md against it."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from tools.install import install, public_headers
from tools.workspace import ROOT

ENVIRONMENT = Path(os.environ["TROUPE_ENVIRONMENT"])
# Bazel starts a test at the root of its data, whose links lead to the output tree.
LIBRARY = Path("api/libtroupe.so").resolve()
ROOTS = [ROOT, LIBRARY.parent.parent]


def test_the_public_headers_keep_to_the_api() -> None:
    headers = public_headers(ROOTS)
    assert {"api/graph.h", "job/ops.pb.h"} <= headers.keys()
    for name, path in headers.items():
        assert re.fullmatch(r"(api|base)/\w+\.h|job/\w+\.pb\.h", name)
        assert not re.search(r"#include [<\"].*(mpi|cuda|nccl|dnnl|asio|boost)", path.read_text())


def test_the_guides_program_builds_and_learns(tmp_path: Path) -> None:
    if shutil.which("cmake") is None or shutil.which("make") is None:
        pytest.skip("needs cmake and make")
    if re.search("lib[at]san", subprocess.check_output(["ldd", LIBRARY], text=True)):
        pytest.skip("a sanitizer's library needs a program built with it")
    install(tmp_path / "first", {"lib/libtroupe.so": LIBRARY}, ROOTS, ENVIRONMENT)
    prefix = (tmp_path / "first").rename(tmp_path / "moved")

    guide = (ROOT / "docs/api.md").read_text()
    for name, text in re.findall(r"^`(\S+)`:\n\n```\w+\n(.*?)```", guide, re.MULTILINE | re.DOTALL):
        (tmp_path / name).write_text(text)
    compiler = ENVIRONMENT / "bin/x86_64-conda-linux-gnu-g++"
    settings = [f"-DCMAKE_PREFIX_PATH={prefix}", f"-DCMAKE_CXX_COMPILER={compiler}"]
    subprocess.check_call(["cmake", "-S", ".", "-B", "build", *settings], cwd=tmp_path)
    subprocess.check_call(["cmake", "--build", "build"], cwd=tmp_path)

    _, first, _, last = subprocess.check_output([tmp_path / "build/fit"], text=True).split()
    assert float(last) < float(first) / 100
