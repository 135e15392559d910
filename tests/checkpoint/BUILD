load("@rules_cc//cc:defs.bzl", "cc_binary", "cc_test")

cc_binary(
    name = "failing_disk.so",
    testonly = True,
    srcs = ["failing_disk.cc"],
    linkshared = True,
)

cc_test(
    name = "checkpoint_test",
    size = "medium",
    srcs = [
        "checkpoint_test.cc",
        "interruption_test.cc",
    ],
    copts = ["-Og"],
    data = [
        ":failing_disk.so",
        "//launcher:troupe",
    ] + glob(["format_*/**"]),
    shard_count = 2,
    deps = [
        "//runtime/checkpoint",
        "//runtime/drivers",
        "//tests/comm:subprocess",
        "//tests/support:models",
        "//third_party:gtest",
    ],
)
