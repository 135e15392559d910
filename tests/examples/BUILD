load("@environment//:paths.bzl", "PREFIX")
load("@rules_python//python:defs.bzl", "py_test")

py_test(
    name = "examples_test",
    size = "medium",
    srcs = ["examples_test.py"],
    data = [
        "//examples",
        "//examples:gpt",
        "//examples:llama",
        "//examples:resnet50",
        "//launcher:troupe",
    ],
    env = {"PATH": PREFIX + "/bin:/usr/bin:/bin"},
)
