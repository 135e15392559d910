"""Checks or formats sources: all of them, or the files and folders named."""

import argparse
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from tools import clang_tidy
from tools.workspace import ROOT, source_files


@dataclass(frozen=True)
class Linter:
    """A program that takes file names. A kind is a suffix, or the whole name of a file."""

    kinds: tuple[str, ...]
    check: str
    fix: str | None = None
    tests_too: bool = True


BAZEL = ("BUILD", "WORKSPACE", ".bzl")
LINTERS = (
    Linter(
        (".cc", ".h", ".cu", ".cuh", ".proto"), "clang-format --dry-run --Werror", "clang-format -i"
    ),
    Linter(BAZEL, "buildifier -mode=check -lint=warn", "buildifier"),
    Linter((".py",), "ruff check --quiet", "ruff check --quiet --select=I --fix"),
    Linter((".py",), "ruff format --quiet --diff", "ruff format --quiet"),
    Linter((".py",), "mypy --no-error-summary", tests_too=False),
    Linter((".sh", "dev", "run"), "shellcheck"),
)


def _of_kinds(files: Sequence[Path], kinds: Sequence[str]) -> list[Path]:
    return [path for path in files if (path.suffix or path.name) in kinds]


def _expand(parser: argparse.ArgumentParser, paths: Sequence[Path]) -> list[Path]:
    files: list[Path] = []
    for path in map(Path.resolve, paths):
        if not path.exists() or not path.is_relative_to(ROOT):
            parser.error(f"{path} is not in this checkout")
        files += source_files(path) if path.is_dir() else [path]
    return files


def main() -> int:
    parser = argparse.ArgumentParser(prog="./dev lint", description=__doc__)
    parser.add_argument("--format", action="store_true", help="rewrite instead of checking")
    parser.add_argument("paths", nargs="*", type=Path, default=[ROOT], metavar="FILE")
    arguments = parser.parse_args()
    files = _expand(parser, arguments.paths)

    failed = []
    for linter in LINTERS:
        command = linter.fix if arguments.format else linter.check
        names = [path.relative_to(ROOT) for path in _of_kinds(files, linter.kinds)]
        names = [name for name in names if linter.tests_too or name.parts[0] != "tests"]
        if command and names and subprocess.call([*command.split(), *names], cwd=ROOT) != 0:
            failed.append(command.split()[0])
    cxx_files = _of_kinds(files, (".cc", ".h"))
    if cxx_files and not arguments.format and not clang_tidy.check(cxx_files):
        failed.append("clang-tidy")

    if failed:
        print(f"lint failed: {', '.join(dict.fromkeys(failed))}")
    elif not arguments.format:
        print("lint passed")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
