load("@environment//:paths.bzl", "PREFIX")
load("@rules_cc//cc:defs.bzl", "cc_test")
load("@rules_python//python:defs.bzl", "py_test")

cc_test(
    name = "inspect_test",
    size = "medium",
    srcs = [
        "analysis_test.cc",
        "recording_test.cc",
        "traced_run.h",
    ],
    copts = ["-Og"],
    deps = [
        "//base:host_stream",
        "//inspect",
        "//inspect:trace_file",
        "//runtime/drivers",
        "//runtime/observe:trace",
        "//tests/actor:allocation_counter",
        "//tests/support:models",
        "//tests/support:test_job",
        "//third_party:gtest",
    ],
)

# The command, and its page in Chromium.
py_test(
    name = "command_test",
    size = "medium",
    srcs = glob(["*.py"]),
    data = ["//launcher:troupe"],
    env = {"PATH": PREFIX + "/bin:/usr/bin:/bin"},
    main = "main.py",
)
