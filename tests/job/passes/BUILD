load("@rules_cc//cc:defs.bzl", "cc_test")

cc_test(
    name = "passes_test",
    srcs = glob([
        "*.cc",
        "*.h",
    ]),
    # The tests take far longer to optimise than to run.
    copts = ["-Og"],
    deps = [
        "//job:compile",
        "//job/format",
        "//job/passes",
        "//third_party:abseil",
        "//third_party:gtest",
    ],
)
