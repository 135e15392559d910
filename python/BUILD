load("@rules_python//python:defs.bzl", "py_library")

py_library(
    name = "python",
    srcs = glob(["troupe*/**/*.py"]),
    imports = ["."],
    visibility = ["//tests:__subpackages__"],
)
