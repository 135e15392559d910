"""Runs this folder's tests under Bazel."""

import os
import sys
from pathlib import Path

import pytest

if __name__ == "__main__":
    report = f"--junitxml={os.environ['XML_OUTPUT_FILE']}"
    scratch = f"--basetemp={os.environ['TEST_TMPDIR']}/pytest"
    sys.exit(pytest.main([str(Path(__file__).parent), report, scratch, "-p", "no:cacheprovider"]))
