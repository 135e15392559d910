"""Packs the Python package and the built troupe into a wheel."""

import argparse
import base64
import hashlib
import shutil
import sys
import tempfile
import tomllib
import zipfile
from pathlib import Path
from typing import Any

from auditwheel.wheel_abi import get_wheel_elfdata

from tools.dist import PLUGIN, add_products, add_toolkit_folders
from tools.notices import add_notices
from tools.workspace import BAZEL_BIN, ENVIRONMENT, ROOT

PLATFORM = "manylinux_2_28_x86_64"
TAG = f"py3-none-{PLATFORM}"
NVIDIA_LIBRARIES = frozenset({"libcu*", "libnccl*"})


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


def beyond_the_tag(wheel: Path) -> list[str]:
    """What the wheel's binaries need of a host that its tag does not promise, by auditwheel.

    That tool's command would also count the C++ library's versions, though the wheel has its own.
    """
    with zipfile.ZipFile(wheel) as archive:
        bundled = {Path(name).name for name in archive.namelist()}
    found = get_wheel_elfdata(None, None, wheel, NVIDIA_LIBRARIES)
    promised = found.policies.get_policy_by_name(PLATFORM)
    versions = {
        f"{version} of {library}"
        for library, needed in found.versioned_symbols.items()
        for version in needed
        if library not in bundled
        and found.policies.versioned_symbols_policy({library: {version}}) < promised
    }
    libraries = {name for each in found.full_external_refs.values() for name in each[PLATFORM].libs}
    return sorted(versions | libraries - bundled)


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
    if needs := beyond_the_tag(wheel):
        wheel.unlink()
        print(f"wheel: {PLATFORM} does not promise {', '.join(needs)}", file=sys.stderr)
        return 1
    print(f"{wheel}: {wheel.stat().st_size / 1e6:.1f} MB")
    return 0


if __name__ == "__main__":
    sys.exit(main())
