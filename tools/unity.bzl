"""Compiles a target's sources as one file."""

def unity(name, srcs):
    """Joins C++ sources, for the `srcs` of a library or a binary.

    Most of the time that a small source takes goes to its headers and to templates that its
    neighbours instantiate too, so together they take about a third as long.

    Args:
      name: the joined file is NAME.unity.cc.
      srcs: sources, and any private headers.

    Returns:
      The joined file, and the headers.
    """
    sources = [file for file in srcs if file.endswith(".cc")]
    joined = name + ".unity.cc"
    native.genrule(
        name = name + "_unity",
        srcs = sources,
        outs = [joined],
        # With #line, messages name the source. tools/unity.py reads these lines too.
        cmd = """for source in $(SRCS); do echo "#line 1 \\"$$source\\""; cat $$source; done > $@""",
    )
    return [joined] + [file for file in srcs if file not in sources]
