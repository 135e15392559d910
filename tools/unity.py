"""Finds names whose meaning changes when unity.bzl compiles several sources as one file."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

SUFFIX = ".unity.cc"
_SOURCE = re.compile(r'^#line 1 "(.+)"$', re.MULTILINE)
_UNNAMED_NAMESPACE = re.compile(r"^namespace \{$(.*?)^\}  // namespace$", re.MULTILINE | re.DOTALL)
_COMMENT_OR_STRING = re.compile(r'//.*|"(?:\\.|[^"\\\n])*"')
# clang-format leaves only a namespace's own declarations unindented. The name is the first word
# that has a bracket, a value or a base after it, and no class before it. Aliases are left out,
# since the compiler refuses two that differ.
_DECLARATION = re.compile(
    r"^(?!using|namespace|static_assert|[A-Z_]+\()(?=\w)[^(={;\n]*?(?<![\w:])([A-Za-z]\w*)"
    r"(?: final)?(?:\(| =| ?\{| : |;)",
    re.MULTILINE,
)


def sources_of(joined: Path) -> list[str]:
    return _SOURCE.findall(joined.read_text())


def _declared(text: str) -> set[str]:
    return set(_DECLARATION.findall(_COMMENT_OR_STRING.sub("", text)))


def clashes(sources: Sequence[Path], headers: Iterable[Path]) -> list[str]:
    """A message for each private name that a later source could reach in place of another.

    The compiler refuses two equal declarations, but it takes an earlier source's overload, or lets
    one hide a header's function, without a word.
    """
    public = set().union(*(_declared(header.read_text()) for header in headers))
    owners: dict[str, Path] = {}
    messages = []
    for source in sources:
        text = source.read_text()
        used = set(re.findall(r"(?<![\w.:>])\w+", _COMMENT_OR_STRING.sub("", text)))
        for name in sorted(owners.keys() & used & (public | _declared(text))):
            messages.append(
                f"{source}: '{name}' is also private to {owners[name]}, which is compiled with it."
                " Rename one of them"
            )
        for body in _UNNAMED_NAMESPACE.findall(text):
            owners |= dict.fromkeys(_declared(body), source)
    return messages
