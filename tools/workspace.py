"""Where things are in the checkout."""

import os
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
STATE = ROOT / ".dev"
ENVIRONMENT = STATE / "environment"
BAZEL_BIN = STATE / "bazel-bin"


def source_files(folder: Path) -> Iterator[Path]:
    """Yields the files under a folder in a fixed order, without hidden folders or build output."""
    for parent, folders, names in os.walk(folder):
        folders[:] = sorted(
            name
            for name in folders
            if name == ".ci" or not (name.startswith(".") or name in ("__pycache__", "dist"))
        )
        yield from (Path(parent, name) for name in sorted(names))
