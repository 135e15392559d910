import os
from pathlib import Path

import pytest
import torch


@pytest.fixture(autouse=True)
def surroundings(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(Path("launcher").absolute()), prepend=os.pathsep)
    monkeypatch.setenv("HOME", str(tmp_path))  # Open MPI needs one.
    monkeypatch.setenv("OMPI_ALLOW_RUN_AS_ROOT", "1")
    monkeypatch.setenv("OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1")
    torch.manual_seed(0)
    torch.set_num_threads(1)
