import os
import re
import subprocess
from pathlib import Path

from tools.dist import add_binary


def test_a_moved_package_uses_its_own_libraries_but_not_for_mpi(tmp_path: Path) -> None:
    environment = Path(os.environ["TROUPE_ENVIRONMENT"])
    (tmp_path / "main.c").write_text("int main(void) { return 0; }\n")
    compiler = environment / "bin/x86_64-conda-linux-gnu-gcc"
    linking = [f"-L{environment}/lib", f"-Wl,--no-as-needed,-rpath,{environment}/lib"]
    subprocess.check_call([compiler, "main.c", *linking, "-lglog", "-lmpi"], cwd=tmp_path)

    add_binary(tmp_path / "a.out", tmp_path / "package/bin/program", environment)
    moved = (tmp_path / "package").rename(tmp_path / "moved")

    listing = subprocess.check_output(["ldd", moved / "bin/program"], text=True)
    found = dict(re.findall(r"(\S+?)\.so\S* => (\S+)", listing))
    for library in ("libglog", "libgflags", "libstdc++"):
        assert found[library].startswith(str(moved))
    assert not found["libmpi"].startswith((str(moved), f"{environment}/lib/"))
