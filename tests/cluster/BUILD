load("@rules_cc//cc:defs.bzl", "cc_binary", "cc_test")

exports_files(
    ["hosts.sh"],
    visibility = ["//tests/python:__pkg__"],
)

cc_binary(
    name = "slow_disk.so",
    testonly = True,
    srcs = ["slow_disk.cc"],
    linkshared = True,
)

cc_test(
    name = "cluster_test",
    size = "medium",
    srcs = [
        "background.h",
        "faults_test.cc",
        "serve_test.cc",
    ],
    # The time is in the code under test, so these need only compile quickly.
    copts = ["-Og"],
    data = [
        "hosts.sh",
        ":slow_disk.so",
        "//launcher:troupe",
    ],
    # Much of the time goes in waiting for timeouts.
    shard_count = 2,
    deps = [
        "//comm:transport",
        "//launcher/serve:protocol",
        "//runtime/cpu:device",
        "//runtime/drivers",
        "//tests/comm:subprocess",
        "//tests/comm:wire",
        "//tests/support:models",
        "//third_party:gtest",
    ],
)
