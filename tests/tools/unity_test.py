import pytest

from tools.unity import clashes


def private(text):
    return f"namespace troupe {{\nnamespace {{\n{text}\n}}  // namespace\n}}  // namespace troupe\n"


def found(folder, first, second, header=""):
    files = {"a.cc": private(first), "b.cc": private(second), "shared.h": header}
    for name, text in files.items():
        (folder / name).write_text(text)
    return clashes([folder / "a.cc", folder / "b.cc"], [folder / "shared.h"])


@pytest.mark.parametrize(
    "first",
    [
        "int Size(int count) { return count; }",
        "absl::StatusOr<std::vector<int>> Size(\n    int count) {\n  return {};\n}",
        "class Size final : public Base {\n};",
        "constexpr int Size = 4;",
    ],
)
def test_a_private_name_may_not_overload_or_hide_one_that_a_later_source_uses(tmp_path, first):
    (overload,) = found(tmp_path, first, "int Size(double count) { return 0; }")
    assert f"b.cc: 'Size' is also private to {tmp_path / 'a.cc'}" in overload
    assert len(found(tmp_path, first, "int Use() {\n  return Size(1);\n}", "int Size(long);")) == 1


@pytest.mark.parametrize(
    "second",
    [
        "int Use() {\n  return box.Size() + other->Size() + Box::Size();\n}",
        'auto kName = "Size";  // Size',
        "int Box::Size() const { return 0; }",
    ],
)
def test_members_strings_and_comments_are_no_uses(tmp_path, second):
    assert found(tmp_path, "int Size(int count) { return count; }", second, "int Size(long);") == []
