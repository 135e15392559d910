"""Runs the tests in the folder that is named, or else in this one, under Bazel."""

import os
import sys
from pathlib import Path

import pytest

if __name__ == "__main__":
    report = f"--junitxml={os.environ['XML_OUTPUT_FILE']}"
    scratch = f"--basetemp={os.environ['TEST_TMPDIR']}/pytest"
    folders = sys.argv[1:] or [str(Path(__file__).parent)]
    sys.exit(pytest.main([*folders, report, scratch, "-p", "no:cacheprovider"]))
