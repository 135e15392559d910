"""Lets pip install from a checkout or a git URL, by running `./dev wheel`."""

import os
import subprocess
import tempfile
from pathlib import Path
from shutil import move

ROOT = Path(__file__).resolve().parent.parent


def build_wheel(
    wheel_directory: str, config_settings: object = None, metadata_directory: object = None
) -> str:
    # Pip isolates a build through this variable, which must not reach the environment's Python.
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    with tempfile.TemporaryDirectory() as folder:
        try:
            subprocess.run([ROOT / "dev", "wheel", folder], env=environment, check=True)
        finally:
            subprocess.run([ROOT / "dev", "bazel", "shutdown"], env=environment, check=False)
        (wheel,) = Path(folder).iterdir()
        move(wheel, Path(wheel_directory, wheel.name))
    return wheel.name
