"""Runs the installer on a machine with no conda, against a release served on loopback."""

import functools
import hashlib
import http.server
import shutil
import subprocess
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import pytest

from tools.workspace import ROOT

# Notes how it was called, and makes what marks a folder as an environment.
INSTALLER = b"""#!/bin/sh
echo "${0##*/} $1 $2" >>"$HOME/calls"
while [ "$1" != --prefix ]; do shift; done
mkdir -p "$2/conda-meta" && : >"$2/conda-meta/history"
[ ! -e "$HOME/offline" ]
"""
PROGRAMS = ("awk", "bash", "chmod", "cmp", "cp", "flock", "mkdir", "mv", "rm", "sha256sum", "uname")


@dataclass
class Machine:
    home: Path
    release_url: str

    def lend(self, program: str) -> None:
        path = shutil.which(program)
        if path is None:
            pytest.skip(f"{program} is not installed")
        (self.home / "bin" / program).symlink_to(path)

    def install(self) -> subprocess.CompletedProcess[str]:
        return subprocess.run(
            [ROOT / "tools/install_environment.sh", self.home / "spec.yml", self.home / "state"],
            env={
                "HOME": str(self.home),
                "PATH": str(self.home / "bin"),
                "TROUPE_MICROMAMBA_RELEASE": self.release_url,
            },
            capture_output=True,
            text=True,
            check=False,
        )

    def calls(self) -> list[str]:
        log = self.home / "calls"
        return log.read_text().splitlines() if log.exists() else []


@pytest.fixture
def machine(tmp_path: Path) -> Iterator[Machine]:
    release = tmp_path / "release"
    release.mkdir()
    (release / "micromamba-linux-64").write_bytes(INSTALLER)
    (release / "micromamba-linux-64.sha256").write_text(hashlib.sha256(INSTALLER).hexdigest())
    (tmp_path / "spec.yml").write_text("first")
    (tmp_path / "bin").mkdir()
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=str(release))
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        machine = Machine(tmp_path, f"http://127.0.0.1:{server.server_port}")
        for program in PROGRAMS:
            machine.lend(program)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield machine
        server.shutdown()


@pytest.mark.parametrize("downloader", ["curl", "wget"])
def test_downloads_micromamba_and_installs_once(machine: Machine, downloader: str) -> None:
    machine.lend(downloader)
    for _ in range(2):
        result = machine.install()
        assert (result.returncode, result.stdout) == (0, ""), result.stderr
    assert machine.calls() == ["micromamba create --root-prefix"]


def test_never_runs_a_download_with_the_wrong_checksum(machine: Machine) -> None:
    machine.lend("curl")
    (machine.home / "release/micromamba-linux-64").write_bytes(INSTALLER + b"\n")
    result = machine.install()
    assert result.returncode == 1
    assert f"its release publishes {hashlib.sha256(INSTALLER).hexdigest()}" in result.stderr
    assert machine.calls() == []
    assert not list((machine.home / "state").glob("micromamba*"))


def test_names_a_download_that_fails(machine: Machine) -> None:
    machine.lend("curl")
    (machine.home / "release/micromamba-linux-64.sha256").unlink()
    result = machine.install()
    assert result.returncode == 1
    assert f"cannot download {machine.release_url}/micromamba-linux-64.sha256" in result.stderr


@pytest.mark.parametrize(
    ("name", "create", "update"),
    [
        ("micromamba", "create --root-prefix", "install --root-prefix"),
        ("mamba", "env create", "env update"),
        ("conda", "env create", "env update"),
    ],
)
def test_uses_what_is_there_and_follows_the_specification(
    machine: Machine, name: str, create: str, update: str
) -> None:
    (machine.home / "bin" / name).write_bytes(INSTALLER)
    (machine.home / "bin" / name).chmod(0o755)
    assert machine.install().returncode == 0
    (machine.home / "spec.yml").write_text("second")
    assert machine.install().returncode == 0
    assert machine.calls() == [f"{name} {create}", f"{name} {update}"]


def test_repeats_an_installation_that_failed(machine: Machine) -> None:
    machine.lend("curl")
    (machine.home / "offline").touch()
    assert machine.install().returncode != 0
    (machine.home / "offline").unlink()
    assert machine.install().returncode == 0
    assert len(machine.calls()) == 2
