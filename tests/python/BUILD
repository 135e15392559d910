load("@cuda//:settings.bzl", "CUDA_FOUND")
load("@environment//:paths.bzl", "PREFIX")
load("@rules_python//python:defs.bzl", "py_test")

EMULATOR = ["//tests/emulator:libtroupe_emulated_cuda.so"] if CUDA_FOUND else []

# Two targets, so that they run side by side.
[py_test(
    name = name,
    size = "large",
    srcs = glob(["*.py"]) + ["//tests/tools:main.py"],
    args = ["tests/python/" + file for file in files],
    data = EMULATOR + [
        "//:README.md",
        "//docs:concepts.md",
        "//docs:python.md",
        "//docs:tutorial.md",
        "//examples",
        "//examples:scripts",
        "//launcher:troupe",
        "//tests/cluster:hosts.sh",
    ],
    env = {
        # The first has PyTorch, and the second mpirun.
        "PATH": "{0}/../pytorch/environment/bin:{0}/bin:/usr/bin:/bin".format(PREFIX),
    },
    imports = ["."],
    main = "//tests/tools:main.py",
    tags = ["python"],
    deps = ["//python"],
) for name, files in [
    (
        "import_test",
        glob(
            ["*_test.py"],
            exclude = ["trainer_*"],
        ),
    ),
    (
        "trainer_test",
        glob(["trainer_*_test.py"]),
    ),
]]
