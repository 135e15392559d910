load("@rules_python//python:defs.bzl", "py_library")

py_library(
    name = "tools",
    srcs = glob(["**/*.py"]),
    data = [
        "check_gpu.sh",
        "install_environment.sh",
    ],
    visibility = ["//tests/tools:__pkg__"],
)
