import os
import re
import shutil
import subprocess
import tomllib
from pathlib import Path

import pytest

import troupe_binary
from tools.dist import PLUGIN, add_binary, add_toolkit_folders
from tools.notices import MissingNoticeError, add_notices
from tools.wheel import beyond_the_tag, pack
from tools.workspace import ROOT

ENVIRONMENT = Path(os.environ["TROUPE_ENVIRONMENT"])


def pack_a_program(folder):
    (folder / "main.c").write_text("int main(void) { return 0; }\n")
    compiler = ENVIRONMENT / "bin/x86_64-conda-linux-gnu-gcc"
    linking = [f"-L{ENVIRONMENT}/lib", f"-Wl,--no-as-needed,-rpath,{ENVIRONMENT}/lib"]
    subprocess.check_call([compiler, "main.c", *linking, "-lglog"], cwd=folder)
    add_binary(folder / "a.out", folder / "package/bin/troupe", ENVIRONMENT)


def test_a_moved_package_uses_its_own_libraries(tmp_path: Path) -> None:
    pack_a_program(tmp_path)
    moved = (tmp_path / "package").rename(tmp_path / "moved")

    listing = subprocess.check_output(["ldd", moved / "bin/troupe"], text=True)
    found = dict(re.findall(r"(\S+?)\.so\S* => (\S+)", listing))
    for library in ("libglog", "libgflags", "libstdc++"):
        assert found[library].startswith(str(moved))


def test_a_package_has_the_licence_of_each_library_or_is_not_made(tmp_path):
    pack_a_program(tmp_path)
    package = tmp_path / "package"
    add_notices(package, ENVIRONMENT)
    assert "Redistribution and use" in (package / "licenses/glog/COPYING").read_text()
    assert {"gflags", "libstdcxx", "nlohmann_json"} <= set(os.listdir(package / "licenses"))

    (package / "lib/libunknown.so").touch()
    with pytest.raises(MissingNoticeError, match=r"libunknown\.so"):
        add_notices(package, ENVIRONMENT)


def test_a_wheel_may_need_only_what_its_tag_promises(tmp_path):
    pack_a_program(tmp_path)
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    package = tmp_path / "package"
    lacking = shutil.copytree(package, tmp_path / "lacking")
    assert beyond_the_tag(pack(package, project, tmp_path / "whole")) == []

    for name in ("libstdc++.so.6", "libgflags.so*"):
        next((lacking / "lib").glob(name)).unlink()
    needs = " ".join(beyond_the_tag(pack(lacking, project, tmp_path / "part")))
    assert "GLIBCXX_3.4.26 of libstdc++.so.6" in needs
    assert "libgflags" in needs


def test_a_packed_plugin_takes_nvidias_libraries_from_the_host(tmp_path):
    def link(output, *flags):
        output.parent.mkdir(exist_ok=True)
        compiler = ENVIRONMENT / "bin/x86_64-conda-linux-gnu-gcc"
        subprocess.check_call([compiler, "-shared", "-xc", "/dev/null", "-o", output, *flags])

    def toolkit_of(plugin, **variables):
        listing = subprocess.check_output(["/usr/bin/ldd", plugin], env=variables, text=True)
        return re.search(r"libtoolkit.so => (.*?)(/libtoolkit|$)", listing, re.MULTILINE)[1]

    built, chosen = tmp_path / "built", tmp_path / "chosen"
    for folder in (built, chosen):
        link(folder / "libtoolkit.so")
    link(tmp_path / PLUGIN, f"-L{built}", f"-Wl,--no-as-needed,-rpath,{built}", "-ltoolkit")
    packed = tmp_path / "package/lib" / PLUGIN
    add_binary(tmp_path / PLUGIN, packed, ENVIRONMENT)
    assert toolkit_of(packed) == "not found"

    add_toolkit_folders(tmp_path / PLUGIN, packed, tmp_path / "environment")
    assert toolkit_of(packed) == str(built)
    assert toolkit_of(packed, LD_LIBRARY_PATH=str(chosen)) == str(chosen)


def test_a_packed_troupe_needs_mpi_only_under_mpirun(tmp_path, monkeypatch):
    binary = tmp_path / "bin/troupe"
    add_binary(Path("launcher/troupe").resolve(), binary, ENVIRONMENT)
    assert [path.name for path in (tmp_path / "lib").glob("*mpi*")] == []
    job = tmp_path / "job.txtpb"
    job.write_text("""variable { name: "w" shape: [2] init { constant: 1 } }
                      op { output: "loss" input: "w" sum {} }
                      train { loss: "loss" steps: 1 sgd { lr: 1 } }""")
    subprocess.run([binary, "run", job, "--ranks=2", "--device=cpu"], env={}, check=True)

    version = subprocess.check_output([binary, "--version"], env={}, text=True)
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert version.startswith(f"troupe {project['version']}\nbuilt with: GCC ")
    assert "glibc 2.28" in version
    if "no Open MPI" in version:
        alone = subprocess.run([binary, "run", job], env={"PMIX_RANK": "0"}, capture_output=True)
        assert alone.returncode != 0
        assert b"cannot load Open MPI: libmpi.so.40" in alone.stderr

    monkeypatch.setattr(troupe_binary, "BUNDLE", tmp_path)
    _, variables = troupe_binary.locate()
    assert "MPI: Open MPI v" in subprocess.check_output(
        [binary, "--version"], env=variables, text=True
    )
