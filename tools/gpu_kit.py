"""Packs the tarball's contents and the GPU tests, for a host with no network and no build tools."""

import argparse
import sys
from pathlib import Path

from tools.dist import add_binary, assemble, pack
from tools.workspace import BAZEL_BIN, ENVIRONMENT


def _assemble(kit: Path) -> None:
    assemble(kit)
    add_binary(BAZEL_BIN / "tests/runtime/cuda/cuda_test", kit / "bin/cuda_test", ENVIRONMENT)


def main() -> int:
    argparse.ArgumentParser(prog="./dev gpu-kit", description=__doc__).parse_args()
    return pack("troupe-gpu-kit", _assemble)


if __name__ == "__main__":
    sys.exit(main())
