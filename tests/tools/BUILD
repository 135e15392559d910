load("@environment//:paths.bzl", "PREFIX")
load("@rules_python//python:defs.bzl", "py_test")

exports_files(
    ["main.py"],
    visibility = [
        "//tests/docs:__pkg__",
        "//tests/python:__pkg__",
    ],
)

py_test(
    name = "tools_test",
    size = "medium",
    srcs = glob(["*.py"]),
    data = [
        "//api:libtroupe.so",
        "//examples",
        "//launcher:troupe",
        "//tests/runtime/cuda:cuda_test",
    ],
    env = {
        "PATH": PREFIX + "/bin:/usr/bin:/bin",
        "TROUPE_ENVIRONMENT": PREFIX,
    },
    main = "main.py",
    deps = [
        "//python",
        "//tools",
    ],
)
