import os
import re
import subprocess
from pathlib import Path

import troupe_binary
from tools.dist import PLUGIN, add_binary, add_toolkit_folders

ENVIRONMENT = Path(os.environ["TROUPE_ENVIRONMENT"])


def pack_a_program(folder):
    (folder / "main.c").write_text("int main(void) { return 0; }\n")
    compiler = ENVIRONMENT / "bin/x86_64-conda-linux-gnu-gcc"
    linking = [f"-L{ENVIRONMENT}/lib", f"-Wl,--no-as-needed,-rpath,{ENVIRONMENT}/lib"]
    subprocess.check_call([compiler, "main.c", *linking, "-lglog", "-lmpi"], cwd=folder)
    add_binary(folder / "a.out", folder / "package/bin/troupe", ENVIRONMENT)


def test_a_moved_package_uses_its_own_libraries_but_not_for_mpi(tmp_path: Path) -> None:
    pack_a_program(tmp_path)
    moved = (tmp_path / "package").rename(tmp_path / "moved")

    listing = subprocess.check_output(["ldd", moved / "bin/troupe"], text=True)
    found = dict(re.findall(r"(\S+?)\.so\S* => (\S+)", listing))
    for library in ("libglog", "libgflags", "libstdc++"):
        assert found[library].startswith(str(moved))
    assert not found["libmpi"].startswith((str(moved), f"{ENVIRONMENT}/lib/"))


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


# This interpreter can load the environment's MPI, which a packed binary cannot.
def test_the_binary_of_a_wheel_loads_without_mpirun(tmp_path, monkeypatch):
    pack_a_program(tmp_path)
    bundle = tmp_path / "package"
    library = ENVIRONMENT / "lib" / troupe_binary.MPI
    add_binary(library, bundle / "mpi/lib" / library.name, ENVIRONMENT)
    monkeypatch.setattr(troupe_binary, "BUNDLE", bundle)
    monkeypatch.setenv("PATH", str(tmp_path))

    binary, environment = troupe_binary.locate()
    assert subprocess.call([binary], env=environment) == 0
