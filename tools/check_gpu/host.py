"""Where things are in the kit, and on the host."""

import os
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
TROUPE = ROOT / "bin/troupe"
TOOLKIT = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"))


def _mpi_folders() -> list[Path]:
    """The loader does not know of an Open MPI in a prefix of its own, such as conda's."""
    if not (mpirun := shutil.which("mpirun")):
        return []
    return [each.parent for each in Path(mpirun).resolve().parents[1].glob("lib*/libmpi.so.40")]


def pytorch_libraries(package: str = "*") -> list[Path]:
    """The folders of NVIDIA's libraries that were installed with PyTorch."""
    return [path for folder in sys.path for path in Path(folder).glob(f"nvidia/{package}/lib")]


def variables(libraries: Sequence[Path] = ()) -> dict[str, str]:
    """The environment of a check. The loader looks in `libraries` first, and the toolkit last."""

    def search_path(*folders: Path | str) -> str:
        return ":".join(filter(None, map(str, folders)))

    given = os.environ.get("LD_LIBRARY_PATH", "")
    return os.environ | {
        "LD_LIBRARY_PATH": search_path(*libraries, given, TOOLKIT / "lib64", *_mpi_folders()),
        "PATH": search_path(ROOT / "bin", os.environ.get("PATH", ""), TOOLKIT / "bin"),
        "TROUPE_MPIRUN": "mpirun",
        # Hosts with a GPU are often containers that run as root.
        "OMPI_ALLOW_RUN_AS_ROOT": "1",
        "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    }


def cudnn_versions() -> dict[str, dict[str, str]]:
    """An environment for the host's cuDNN and for PyTorch's, by the suffix of a check's name."""
    versions = {"": variables()}
    if folders := pytorch_libraries("cudnn"):
        versions[" (PyTorch's cuDNN)"] = variables(folders)
    return versions
