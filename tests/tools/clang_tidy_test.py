from pathlib import Path

from tools.clang_tidy import fingerprint, included_files, parsing_flags
from tools.workspace import ROOT, STATE


def test_a_source_is_checked_again_only_if_something_that_it_reads_changes(tmp_path: Path) -> None:
    source = tmp_path / "a.cc"
    source.write_text('#include <vector>\n#include "a.h"\n#include "absl/status.h"\n')
    (tmp_path / "a.h").write_text('#include "b.h"\n')
    (tmp_path / "b.h").write_text('#include "a.h"\n')

    def current(*flags: str) -> str:
        return fingerprint(included_files(source, [tmp_path]), flags)

    first = current()
    (tmp_path / "unrelated.h").write_text("int x;\n")
    assert current() == first
    assert current("-DX") != first
    (tmp_path / "b.h").write_text('#include "a.h"\nint x;\n')
    assert current() != first


def test_keeps_the_flags_that_matter_to_parsing() -> None:
    command = (
        "gcc -Werror -DX=1 -MD -iquote . -iquote bazel-out/bin -isystem/include -Iexternal/cuda"
    )
    assert parsing_flags(command.split(), Path("/base")) == [
        "-DX=1",
        *("-iquote", str(ROOT)),
        *("-iquote", str(STATE / "bazel-out/bin")),
        *("-isystem", "/include"),
        *("-I", "/base/external/cuda"),
    ]
