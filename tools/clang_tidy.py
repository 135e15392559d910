"""Runs clang-tidy with Bazel's flags, on the sources that have changed since they last passed."""

import functools
import hashlib
import json
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import chain
from pathlib import Path

from tools import unity
from tools.workspace import BAZEL_BIN, ENVIRONMENT, ROOT, STATE

# An empty file for each fingerprint that has passed.
PASSED = STATE / "clang-tidy"
TARGET = "x86_64-conda-linux-gnu"
TOOLCHAIN_FLAGS = [
    f"--target={TARGET}",
    f"--sysroot={ENVIRONMENT / TARGET / 'sysroot'}",
    f"--gcc-toolchain={ENVIRONMENT}",
    "-w",  # Warnings are GCC's job.
]
QUOTED_INCLUDE = re.compile(r'^\s*#\s*include\s+"([^"]+)"', re.MULTILINE)


def included_files(source: Path, folders: Sequence[Path]) -> set[Path]:
    """The source, and each header under the folders that it includes, directly or not."""
    found = {source}
    pending = [source]
    while pending:
        for name in _included_names(pending.pop()):
            headers = {folder / name for folder in folders if (folder / name).is_file()} - found
            found |= headers
            pending.extend(headers)
    return found


@functools.cache
def _included_names(path: Path) -> list[str]:
    return QUOTED_INCLUDE.findall(path.read_text())


def fingerprint(files: set[Path], flags: Sequence[str]) -> str:
    """Changes whenever one of the files or flags does."""
    contents = {str(path): hashlib.sha256(path.read_bytes()).hexdigest() for path in files}
    return hashlib.sha256(json.dumps([contents, flags], sort_keys=True).encode()).hexdigest()


def parsing_flags(command: Sequence[str], output_base: Path) -> list[str]:
    """The flags of a GCC command that matter to parsing, with paths that work outside Bazel."""
    flags = []
    arguments = iter(command)
    for argument in arguments:
        if include := re.fullmatch(r"(-isystem|-iquote|-I)(.*)", argument):
            folder = Path(include[2] or next(arguments))
            bases = {"external": output_base, "bazel-out": STATE}
            base = bases.get(folder.parts[0], ROOT) if folder.parts else ROOT
            flags += [include[1], str(base / folder)]
        elif argument.startswith(("-D", "-U", "-std=", "-fopenmp", "-include")):
            flags.append(argument)
    return flags


def _bazel(*arguments: str) -> tuple[bool, str]:
    result = subprocess.run(
        ["bazel", *arguments], cwd=ROOT, capture_output=True, text=True, check=False
    )
    if result.returncode != 0:
        sys.stderr.write(result.stderr)
    return result.returncode == 0, result.stdout


def _compile_flags(files: Sequence[Path]) -> dict[Path, list[str]] | None:
    """The flags of each file that Bazel compiles in the packages of these files."""
    packages = {
        next(folder for folder in path.parents if (folder / "BUILD").is_file()) for path in files
    }
    targets = sorted(f"//{'/'.join(folder.relative_to(ROOT).parts)}:all" for folder in packages)
    # Generates headers, and compiles nothing.
    built, _ = _bazel("build", "--output_groups=compilation_prerequisites_INTERNAL_", *targets)
    if not built:
        return None
    query = f"mnemonic(CppCompile,{'+'.join(targets)})"
    queried, answer = _bazel("aquery", "--output=jsonproto", "--noinclude_artifacts", query)
    if not queried:
        return None
    output_base = (STATE / "bazel-out").resolve().parents[2]
    commands = [action["arguments"] for action in json.loads(answer).get("actions", [])]
    names = [command[command.index("-c") + 1] for command in commands]
    return {
        (STATE if name.endswith(unity.SUFFIX) else ROOT) / name: parsing_flags(command, output_base)
        for name, command in zip(names, commands, strict=True)
    }


def _sources_of(unit: Path) -> list[Path]:
    """Joined sources are checked one by one, which shows that each includes what it needs."""
    if not unit.name.endswith(unity.SUFFIX):
        return [unit]
    return [ROOT / name for name in unity.sources_of(unit)]


def _clashes(unit: Path) -> list[str]:
    sources = _sources_of(unit)
    read = set(chain(*(included_files(source, [ROOT]) for source in sources)))
    return unity.clashes(sources, read - set(sources))


def _precompile(header: str, folder: Path) -> list[str]:
    """The flags that stand for GCC's `-include` of one of the precompiled headers."""
    include = ENVIRONMENT / "include"
    output = folder / f"{header}.pch"
    flags = [*TOOLCHAIN_FLAGS, "-std=c++20", "-DNDEBUG", f"-isystem{include}"]
    flags += ["-fpch-instantiate-templates", "-xc++-header"]
    # Through an include, so that the libraries count as system headers, which are not checked.
    source = folder / header
    source.write_text(f"#include <{header}>\n")
    subprocess.run(["clang-22", *flags, source, "-o", output], check=True)
    return ["-include-pch", str(output)]


def _check_source(source: Path, flags: Sequence[str], mark: Path) -> bool:
    result = subprocess.run(
        ["clang-tidy", "--quiet", source, "--", *TOOLCHAIN_FLAGS, *flags],
        cwd=ROOT,
        capture_output=True,
        text=True,
        check=False,
    )
    if result.returncode == 0:
        mark.touch()
    else:
        print(result.stdout or result.stderr, end="", flush=True)
    return result.returncode == 0


def check(files: Sequence[Path]) -> bool:
    """Checks C++ files. A header is checked through the sources beside it that include it."""
    units = _compile_flags(files)
    if units is None:
        return False
    if clashes := [
        line for unit in units if unit.name.endswith(unity.SUFFIX) for line in _clashes(unit)
    ]:
        print(*clashes, sep="\n")
        return False
    compiled = {source: flags for unit, flags in units.items() for source in _sources_of(unit)}
    if unbuilt := [path for path in files if path.suffix == ".cc" and path not in compiled]:
        names = " ".join(str(path.relative_to(ROOT)) for path in unbuilt)
        print(f"clang-tidy: skips what this machine does not build: {names}")

    PASSED.mkdir(exist_ok=True)
    settings = {ROOT / ".clang-tidy", ROOT / "environment.yml", Path(__file__)}
    jobs = []
    for source, flags in compiled.items():
        if source.suffix != ".cc" or not source.is_file():  # CUDA, or generated.
            continue
        inputs = included_files(source, [ROOT, BAZEL_BIN])
        if not inputs.isdisjoint(files):
            jobs.append((source, flags, PASSED / fingerprint(inputs | settings, flags)))
    changed = [(source, flags, mark) for source, flags, mark in jobs if not mark.exists()]
    print(f"clang-tidy: {len(changed)} of {len(jobs)} sources need checking", flush=True)
    with (
        tempfile.TemporaryDirectory() as folder,
        ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool,
    ):
        precompiled = functools.cache(
            lambda flag: _precompile(flag[len("-include") :], Path(folder))
        )
        results = []
        for source, flags, mark in changed:
            parts = [precompiled(flag) if flag.startswith("-include") else [flag] for flag in flags]
            results.append(pool.submit(_check_source, source, list(chain(*parts)), mark))
        return all(result.result() for result in results)
