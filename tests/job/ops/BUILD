load("@rules_cc//cc:defs.bzl", "cc_test")

cc_test(
    name = "ops_test",
    srcs = glob([
        "*.cc",
        "*.h",
    ]),
    # The tests take far longer to optimise than to run.
    copts = ["-Og"],
    data = ["//docs:ops.md"],
    deps = [
        "//job/ops",
        "//job/ops/reference",
        "//tests/support:op_checks",
        "//tests/support:test_job",
        "//third_party:gtest",
    ],
)
