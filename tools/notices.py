"""Collects the licence texts of the libraries that a package holds."""

import json
import shutil
from pathlib import Path
from typing import Any

# Their headers are compiled into the binaries.
HEADER_PACKAGES = ("libboost-headers", "nlohmann_json", "xxhash")
CUDNN_FRONTEND = "lib/python*/site-packages/nvidia_cudnn_frontend-*.dist-info/licenses/*"


class MissingNoticeError(Exception):
    pass


def _texts(record: dict[str, Any], environment: Path) -> list[Path]:
    """Conda keeps a package's texts in its cache, and GCC's runtime has its own in share/."""
    cached = Path(record["extracted_package_dir"], "info/licenses").rglob("*")
    installed = (environment / name for name in record["files"] if "share/licenses/" in name)
    return [path for path in (*cached, *installed) if path.is_file()]


def add_notices(package: Path, environment: Path) -> None:
    """Fills the package's licenses/, with a folder for the source of each library in its lib/."""
    records = [json.loads(path.read_text()) for path in (environment / "conda-meta").glob("*.json")]
    owners = {name: record for record in records for name in record["files"]}
    wanted = {record["name"]: record for record in records if record["name"] in HEADER_PACKAGES}
    for library in (package / "lib").iterdir():
        if library.name.startswith("libtroupe"):
            continue
        name = str(
            (environment / "lib" / library.name).resolve().relative_to(environment.resolve())
        )
        if name not in owners:
            raise MissingNoticeError(f"no package of {environment} has {name}")
        wanted[owners[name]["name"]] = owners[name]

    texts = {name: _texts(record, environment) for name, record in wanted.items()}
    lines = [f"{name} {each['version']}: {each['license']}" for name, each in wanted.items()]
    if (package / "lib/libtroupe_cuda.so").exists():
        texts["cudnn-frontend"] = list(environment.glob(CUDNN_FRONTEND))
        lines.append("cudnn-frontend: MIT")
    for name, paths in texts.items():
        if not paths:
            raise MissingNoticeError(
                f"{name} has no licence text; if conda's cache was cleaned, delete {environment}"
            )
        (package / "licenses" / name).mkdir(parents=True)
        for path in paths:
            shutil.copyfile(path, package / "licenses" / name / path.name)
    (package / "licenses/README").write_text("\n".join([*sorted(lines), ""]))
