load("@environment//:paths.bzl", "PREFIX")
load("@rules_python//python:defs.bzl", "py_test")

py_test(
    name = "tools_test",
    size = "medium",
    srcs = glob(["*.py"]),
    data = ["//api:libtroupe.so"],
    env = {
        "PATH": PREFIX + "/bin:/usr/bin:/bin",
        "TROUPE_ENVIRONMENT": PREFIX,
    },
    main = "main.py",
    deps = ["//tools"],
)
