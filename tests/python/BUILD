load("@environment//:paths.bzl", "PREFIX")
load("@rules_python//python:defs.bzl", "py_test")

py_test(
    name = "python_test",
    size = "large",
    srcs = glob(["*.py"]) + ["//tests/tools:main.py"],
    args = ["tests/python"],
    data = ["//launcher:troupe"],
    env = {
        # The first has PyTorch, and the second mpirun.
        "PATH": "{0}/../pytorch/environment/bin:{0}/bin:/usr/bin:/bin".format(PREFIX),
    },
    imports = ["."],
    main = "//tests/tools:main.py",
    tags = ["python"],
    deps = ["//python"],
)
