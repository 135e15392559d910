load("@environment//:paths.bzl", "PREFIX")
load("@rules_python//python:defs.bzl", "py_test")

py_test(
    name = "docs_test",
    size = "small",
    srcs = glob(["*.py"]) + ["//tests/tools:main.py"],
    args = ["tests/docs"],
    env = {"PATH": PREFIX + "/bin:/usr/bin:/bin"},
    main = "//tests/tools:main.py",
    # It reads the whole checkout, so no earlier result may stand for it.
    tags = [
        "external",
        "python",
    ],
)
