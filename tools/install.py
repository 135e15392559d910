"""Installs the troupe command, and the C++ API's library, headers and CMake package."""

import argparse
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from tools.dist import PLUGIN, add_binary, add_schemas, add_toolkit_folders, builds_plugin, patchelf
from tools.notices import add_notices
from tools.workspace import BAZEL_BIN, ENVIRONMENT, ROOT

MPI = "libmpi.so.40"
# The API's statuses and jobs are these libraries' types, at the versions that it was built with.
LIBRARY_HEADERS = ["absl", "google/protobuf", "utf8_range.h", "utf8_validity.h"]

CMAKE_PACKAGE = """\
get_filename_component(_troupe_prefix "${CMAKE_CURRENT_LIST_DIR}/../../.." ABSOLUTE)
if(NOT TARGET Troupe::troupe)
  set(_troupe_libraries "${_troupe_prefix}/lib/troupe/lib")
  # The headers' inline code calls these. The compiler's own libstdc++ may be too old.
  file(GLOB _troupe_needed "${_troupe_libraries}/libabsl_*" "${_troupe_libraries}/libprotobuf.*"
       "${_troupe_libraries}/libstdc++.*")
  add_library(Troupe::troupe SHARED IMPORTED)
  set_target_properties(Troupe::troupe PROPERTIES
    IMPORTED_LOCATION "${_troupe_libraries}/libtroupe.so"
    INTERFACE_COMPILE_FEATURES cxx_std_20
    INTERFACE_INCLUDE_DIRECTORIES "${_troupe_prefix}/include/troupe"
    INTERFACE_LINK_LIBRARIES "${_troupe_needed}")
endif()
"""


def public_headers(roots: list[Path]) -> dict[str, Path]:
    """The project's headers that api/troupe.h includes, directly or not, by their names."""
    headers: dict[str, Path] = {}
    waiting = ["api/troupe.h"]
    while waiting:
        name = waiting.pop()
        path = next((root / name for root in roots if (root / name).is_file()), None)
        if path is not None and name not in headers:
            headers[name] = path
            waiting += re.findall(r'^#include "(.+?)"', path.read_text(), re.MULTILINE)
    return headers


def _add_headers(folder: Path, roots: list[Path], environment: Path) -> None:
    libraries = {name: environment / "include" / name for name in LIBRARY_HEADERS}
    for name, source in (public_headers(roots) | libraries).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        if source.is_dir():
            shutil.copytree(source, folder / name)
        else:
            shutil.copyfile(source, folder / name)


def _host_has_mpi() -> bool:
    return MPI in subprocess.run(["/sbin/ldconfig", "-p"], capture_output=True, text=True).stdout


def install(prefix: Path, binaries: dict[str, Path], roots: list[Path], environment: Path) -> None:
    """Replaces any earlier installation. `binaries` are by their place, as in lib/libtroupe.so."""
    prefix.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=prefix) as folder:
        staged = Path(folder)
        _add_headers(staged / "include/troupe", roots, environment)
        add_schemas(staged / "include/troupe")
        # In a folder of their own, since the libraries include a libstdc++ and a zlib.
        for name, source in binaries.items():
            binary = staged / "lib/troupe" / name
            add_binary(source, binary, environment)
            if binary.name == PLUGIN:
                add_toolkit_folders(source, binary, environment)
            if binary.name != PLUGIN and not _host_has_mpi():
                rpath = f"{patchelf('--print-rpath', binary)}:{environment}/lib"
                patchelf("--force-rpath", "--set-rpath", rpath, binary)
                print(f"install: this host has no Open MPI, so {name} uses that in {environment}")
        add_notices(staged / "lib/troupe", environment)
        (staged / "lib/cmake/Troupe").mkdir(parents=True)
        (staged / "lib/cmake/Troupe/TroupeConfig.cmake").write_text(CMAKE_PACKAGE)

        (prefix / "bin").mkdir(exist_ok=True)
        for name in ("include/troupe", "lib/troupe", "lib/cmake/Troupe"):
            (prefix / name).parent.mkdir(parents=True, exist_ok=True)
            if (prefix / name).exists():
                shutil.rmtree(prefix / name)
            (staged / name).rename(prefix / name)
    for name in binaries:
        if name.startswith("bin/"):
            (prefix / name).unlink(missing_ok=True)
            (prefix / name).symlink_to(f"../lib/troupe/{name}")


def main() -> int:
    parser = argparse.ArgumentParser(prog="./dev install", description=__doc__)
    parser.add_argument("prefix", type=Path, help="gets bin/, include/ and lib/")
    prefix = parser.parse_args().prefix.absolute()
    binaries = {
        "bin/troupe": BAZEL_BIN / "launcher/troupe",
        "lib/libtroupe.so": BAZEL_BIN / "api/libtroupe.so",
    }
    if builds_plugin():
        binaries[f"lib/{PLUGIN}"] = BAZEL_BIN / "runtime/cuda" / PLUGIN
    try:
        install(prefix, binaries, [ROOT, BAZEL_BIN], ENVIRONMENT)
    except OSError as error:
        print(f"install: {error}", file=sys.stderr)
        return 1
    print(f"Installed in {prefix}. Give CMake -DCMAKE_PREFIX_PATH={prefix}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
