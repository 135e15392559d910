"""Finds the `troupe` binary. This is a package of its own so that the command starts at once."""

import os
import shutil
import subprocess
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
    if folder := _mpi_folder(bundled):
        folders = [str(folder), environment.get("LD_LIBRARY_PATH", "")]
        environment["LD_LIBRARY_PATH"] = ":".join(filter(None, folders))
    return str(bundled), environment


def _mpi_folder(binary: Path) -> Path | None:
    """That of the host's mpirun. The wheel's own library only lets the binary load without one."""
    if mpirun := shutil.which("mpirun"):
        for folder in ("lib", "lib64"):
            if (library := Path(mpirun).resolve().parent.parent / folder / MPI).exists():
                return library.parent
    # The loader is asked about the binary, because conda's Python has a search path of its own.
    asking = os.environ | {"LD_TRACE_LOADED_OBJECTS": "1"}
    listing = subprocess.run([binary], env=asking, capture_output=True, check=False).stdout
    return BUNDLE / "mpi/lib" if f"{MPI} => not found".encode() in listing else None


def main() -> None:
    if not (BUNDLE / "bin/troupe").exists() or not (located := locate()):
        sys.exit("troupe: this installation lacks its binary; install the wheel again")
    binary, environment = located
    os.execve(binary, [binary, *sys.argv[1:]], environment)
