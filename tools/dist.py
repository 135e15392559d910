"""Packs the built troupe into a tarball that runs wherever MPI and NVIDIA's libraries are."""

import argparse
import shutil
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Callable
from pathlib import Path

from tools.notices import add_notices
from tools.workspace import BAZEL_BIN, ENVIRONMENT, ROOT, source_files

MAX_BYTES = 45_000_000
PLUGIN = "libtroupe_cuda.so"
SCHEMAS = ("job/job.proto", "job/ops.proto", "launcher/serve/serve.proto")


def patchelf(*arguments: str | Path) -> str:
    return subprocess.check_output(["patchelf", *arguments], text=True).strip()


def _copy(source: Path, destination: Path) -> None:
    destination.parent.mkdir(parents=True, exist_ok=True)
    shutil.copy(source, destination)
    destination.chmod(0o755 if source.stat().st_mode & 0o100 else 0o644)


def add_binary(source: Path, destination: Path, environment: Path) -> None:
    """Copies a program or library into a package's bin/ or lib/, with the libraries it needs."""
    libraries = destination.parent.parent / "lib"
    _copy(source, destination)
    subprocess.check_call([environment / "bin/x86_64-conda-linux-gnu-strip", destination])
    if source.name == PLUGIN:
        # A RUNPATH, so that LD_LIBRARY_PATH chooses NVIDIA's libraries. The program has loaded the
        # package's own by then.
        patchelf("--remove-rpath", destination)
        patchelf("--set-rpath", "$ORIGIN", destination)
    else:
        # Unlike a RUNPATH, an RPATH outranks an LD_LIBRARY_PATH with an older libstdc++ on it.
        patchelf("--force-rpath", "--set-rpath", "$ORIGIN/../lib", destination)
    for name in patchelf("--print-needed", source).split():
        library = environment / "lib" / name
        if library.exists() and not (libraries / name).exists():
            add_binary(library, libraries / name, environment)


def add_toolkit_folders(source: Path, plugin: Path, environment: Path) -> None:
    """Has a plug-in look for NVIDIA's libraries where the build did, after LD_LIBRARY_PATH."""
    for folder in patchelf("--print-rpath", source).split(":"):
        if folder.startswith("/") and not Path(folder).resolve().is_relative_to(
            environment.resolve()
        ):
            patchelf("--add-rpath", folder, plugin)


def builds_plugin() -> bool:
    """Asks Bazel, since a plug-in on disk may be left from before CUDA was switched off."""
    query = ["bazel", "cquery", "--output=files", f"//runtime/cuda:{PLUGIN}"]
    answer = subprocess.run(query, cwd=ROOT, capture_output=True, text=True, check=True)
    return PLUGIN in answer.stdout


def add_schemas(folder: Path) -> None:
    """The .proto files, at the paths by which they import one another."""
    for name in SCHEMAS:
        _copy(ROOT / name, folder / name)


def add_products(package: Path) -> None:
    """The troupe command, its schemas, and the CUDA plug-in if the build has one."""
    add_schemas(package / "proto")
    add_binary(BAZEL_BIN / "launcher/troupe", package / "bin/troupe", ENVIRONMENT)
    if builds_plugin():
        add_binary(BAZEL_BIN / "runtime/cuda" / PLUGIN, package / "lib" / PLUGIN, ENVIRONMENT)
    else:
        print("The CUDA plug-in is not built, so this package runs on the CPU only")


def add_sources(package: Path, root: Path) -> None:
    """The examples, benchmarks and scripts of the checkout at `root`."""
    extras = ["README.md", "LICENSE", "tools/__init__.py", "tools/check_gpu.sh"]
    folders = ["examples", "bench", "python/troupe", "python/troupe_binary", "tools/check_gpu"]
    paths = [path for name in folders for path in source_files(root / name)]
    for path in [*paths, *(root / name for name in extras)]:
        if path.exists() and path.name != "BUILD" and path.suffix not in (".cc", ".h", ".cu"):
            _copy(path, package / path.relative_to(root))


def assemble(package: Path) -> None:
    add_products(package)
    add_sources(package, ROOT)


def _without_owner(member: tarfile.TarInfo) -> tarfile.TarInfo:
    return member.replace(uid=0, gid=0, uname="", gname="", deep=False)


def pack(name: str, fill: Callable[[Path], None]) -> int:
    """Writes dist/NAME.tar.gz, of a folder with that name, and returns an exit status."""
    tarball = ROOT / f"dist/{name}.tar.gz"
    tarball.parent.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as folder:
        package = Path(folder, name)
        fill(package)
        add_notices(package, ENVIRONMENT)
        with tarfile.open(tarball, "w:gz", compresslevel=6) as archive:
            archive.add(package, arcname=package.name, filter=_without_owner)
    size = tarball.stat().st_size
    print(f"{tarball}: {size / 1e6:.1f} MB")
    if size > MAX_BYTES:
        print(f"dist: that is over the limit of {MAX_BYTES / 1e6:.0f} MB", file=sys.stderr)
        return 1
    return 0


def main() -> int:
    argparse.ArgumentParser(prog="./dev dist", description=__doc__).parse_args()
    return pack("troupe", assemble)


if __name__ == "__main__":
    sys.exit(main())
