"""docs/extending.md quotes the code as it is, and its walks leave out no file."""

import re
from pathlib import Path

# The checkout itself, so that the search below sees every source.
ROOT = Path(__file__).resolve().parents[2]
PAGE = (ROOT / "docs/extending.md").read_text()
EXCERPTS = re.findall(r"```(?:cpp|proto)\n// (\S+)\n(.*?)```", PAGE, re.DOTALL)


def squeezed(code):
    return "".join(code.split())


def test_every_excerpt_is_in_its_file():
    assert len(EXCERPTS) == len(re.findall("```(?:cpp|proto)", PAGE)) > 0
    for path, excerpt in EXCERPTS:
        source = squeezed((ROOT / path).read_text())
        for part in excerpt.split("// ...\n"):
            assert squeezed(part) in source, f"{path} no longer has:\n{part}"


def test_the_ops_need_no_file_that_the_page_leaves_out():
    sources = [
        path
        for folder in ("job", "runtime", "launcher")
        for path in (ROOT / folder).rglob("*")
        if path.suffix in (".h", ".cc", ".cu", ".cuh", ".proto")
    ]
    quoted = {path for path, _ in EXCERPTS}
    for op in (r"\bkCumsum\b|ops::Cumsum\b", r"\bkMeanSquaredError\b|mean_squared_error"):
        naming = {
            str(path.relative_to(ROOT)) for path in sources if re.search(op, path.read_text())
        }
        assert naming
        assert naming - quoted == set()
