import pytest

from tests.inspect.workspace import Workspace


@pytest.fixture(scope="session")
def space(tmp_path_factory: pytest.TempPathFactory) -> Workspace:
    """A folder with the job, and its traces data.json and pipeline.json."""
    made = Workspace(tmp_path_factory.mktemp("traces"))
    made.run("--ranks=2", "--trace=data.json", "--trace_ops")
    made.run("--ranks=2", "--trace=pipeline.json", "--layout=pipeline=2", "--micro_batches=2")
    return made
