load("@rules_cc//cc:defs.bzl", "cc_test")

cc_test(
    name = "compiler_test",
    size = "medium",
    srcs = [
        "axes_test.cc",
        "passes_test.cc",
        "refusal_test.cc",
        "reshard_test.cc",
        "schedule_test.cc",
        "search_test.cc",
        "verify_test.cc",
    ],
    # The time is in the code under test, so these need only compile quickly.
    copts = ["-Og"],
    deps = [
        "//base:byte_size",
        "//job:compile",
        "//job/format",
        "//job/layout",
        "//job/plan",
        "//job/report",
        "//job/schedule",
        "//job/search",
        "//tests/support:models",
        "//third_party:gtest",
    ],
)
