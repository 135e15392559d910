"""Finds the `troupe` binary. This is a package of its own so that the command starts at once."""

import os
import shutil
import sys
from pathlib import Path

BUNDLE = Path(__file__).parent
MPI = "libmpi.so.40"


def locate() -> tuple[str, dict[str, str]] | None:
    """The wheel's binary, or in a checkout the one on PATH, and the environment that it needs."""
    environment = dict(os.environ)
    bundled = BUNDLE / "bin/troupe"
    if not bundled.exists():
        found = shutil.which("troupe")
        return (found, environment) if found else None
    if folder := _mpi_folder():
        folders = [str(folder), environment.get("LD_LIBRARY_PATH", "")]
        environment["LD_LIBRARY_PATH"] = ":".join(filter(None, folders))
    return str(bundled), environment


def _mpi_folder() -> Path | None:
    """That of the host's mpirun, which the loader may not know of."""
    if mpirun := shutil.which("mpirun"):
        for folder in ("lib", "lib64"):
            if (library := Path(mpirun).resolve().parent.parent / folder / MPI).exists():
                return library.parent
    return None


def main() -> None:
    if not (BUNDLE / "bin/troupe").exists() or not (located := locate()):
        sys.exit("troupe: this installation lacks its binary; install the wheel again")
    binary, environment = located
    os.execve(binary, [binary, *sys.argv[1:]], environment)
