"""Packs the Python package and the built troupe into a wheel."""

import argparse
import base64
import hashlib
import shutil
import subprocess
import sys
import tempfile
import tomllib
import zipfile
from pathlib import Path
from typing import Any

from tools.dist import PLUGIN, add_products, add_toolkit_folders
from tools.notices import add_notices
from tools.workspace import BAZEL_BIN, ENVIRONMENT, ROOT

PLATFORM = "manylinux_2_28_x86_64"
TAG = f"py3-none-{PLATFORM}"


def _metadata(project: dict[str, Any]) -> dict[str, list[str]]:
    return {
        "METADATA": [
            "Metadata-Version: 2.1",
            f"Name: {project['name']}",
            f"Version: {project['version']}",
            f"Summary: {project['description']}",
            f"Requires-Python: {project['requires-python']}",
            *(f"Requires-Dist: {name}" for name in project["dependencies"]),
        ],
        "WHEEL": [
            "Wheel-Version: 1.0",
            "Generator: troupe",
            "Root-Is-Purelib: false",
            f"Tag: {TAG}",
        ],
        "entry_points.txt": [
            "[console_scripts]",
            *(f"{name} = {target}" for name, target in project["scripts"].items()),
        ],
    }


def pack(contents: Path, project: dict[str, Any], folder: Path) -> Path:
    """Makes a wheel in `folder` of the packages in `contents`."""
    stem = f"{project['name']}-{project['version']}"
    (contents / f"{stem}.dist-info").mkdir()
    for name, lines in _metadata(project).items():
        (contents / f"{stem}.dist-info" / name).write_text("\n".join([*lines, ""]))
    folder.mkdir(parents=True, exist_ok=True)
    wheel = folder / f"{stem}-{TAG}.whl"
    record = []
    with zipfile.ZipFile(wheel, "w", zipfile.ZIP_DEFLATED, strict_timestamps=False) as archive:
        for path in sorted(each for each in contents.rglob("*") if each.is_file()):
            archive.write(path, path.relative_to(contents))
            digest = base64.urlsafe_b64encode(hashlib.sha256(path.read_bytes()).digest()).decode()
            size = path.stat().st_size
            record.append(f"{path.relative_to(contents)},sha256={digest.rstrip('=')},{size}\n")
        listing = f"{stem}.dist-info/RECORD"
        archive.writestr(listing, "".join([*record, f"{listing},,\n"]))
    return wheel


def audit(wheel: Path) -> None:
    """Raises if a binary needs more of the host than the wheel's tag promises."""
    # `repair` is the command that can fail, and that can leave NVIDIA's libraries to the host.
    rules = [f"--plat={PLATFORM}", "--only-plat", "--exclude=libcu*", "--exclude=libnccl*"]
    with tempfile.TemporaryDirectory() as folder:
        subprocess.check_call(["auditwheel", "repair", *rules, "-z0", "-w", folder, wheel])
        with zipfile.ZipFile(wheel) as ours, zipfile.ZipFile(next(Path(folder).iterdir())) as whole:
            added = [name for name in {*whole.namelist()} - {*ours.namelist()} if ".so" in name]
    if added:
        raise RuntimeError(f"{wheel} needs libraries that it lacks: {', '.join(sorted(added))}")


def main() -> int:
    parser = argparse.ArgumentParser(prog="./dev wheel", description=__doc__)
    parser.add_argument("folder", type=Path, nargs="?", default=ROOT / "dist")
    folder = parser.parse_args().folder
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    with tempfile.TemporaryDirectory() as name:
        contents = Path(name)
        for package in ("troupe", "troupe_binary"):
            leftovers = shutil.ignore_patterns("__pycache__")
            shutil.copytree(ROOT / "python" / package, contents / package, ignore=leftovers)
        add_products(contents / "troupe_binary")
        # Pip builds a wheel on the machine that will use it.
        if (plugin := contents / "troupe_binary/lib" / PLUGIN).exists():
            add_toolkit_folders(BAZEL_BIN / "runtime/cuda" / PLUGIN, plugin, ENVIRONMENT)
        add_notices(contents / "troupe_binary", ENVIRONMENT)
        wheel = pack(contents, project, folder)
    audit(wheel)
    print(f"{wheel}: {wheel.stat().st_size / 1e6:.1f} MB")
    return 0


if __name__ == "__main__":
    sys.exit(main())
