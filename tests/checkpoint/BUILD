load("@rules_cc//cc:defs.bzl", "cc_test")

cc_test(
    name = "checkpoint_test",
    size = "medium",
    srcs = [
        "checkpoint_test.cc",
        "interruption_test.cc",
    ],
    copts = ["-Og"],
    data = ["//launcher:troupe"] + glob(["format_1/**"]),
    deps = [
        "//runtime/checkpoint:export",
        "//runtime/checkpoint:manifest",
        "//runtime/drivers:run",
        "//tests/comm:subprocess",
        "//tests/support:models",
        "//third_party:gtest",
    ],
)
