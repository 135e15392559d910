load("@rules_cc//cc:defs.bzl", "cc_test")

filegroup(
    name = "format1",
    srcs = glob(["format1/*"]),
    visibility = ["//tests:__subpackages__"],
)

cc_test(
    name = "input_test",
    size = "medium",
    srcs = [
        "job_file_test.cc",
        "run_test.cc",
    ],
    # The time is in the code under test, so these need only compile quickly.
    copts = ["-Og"],
    data = [
        ":format1",
        "//launcher:troupe",
    ],
    deps = [
        "//job/format",
        "//job/layout",
        "//job/passes",
        "//runtime/drivers",
        "//tests/comm:subprocess",
        "//tests/support:test_job",
        "//third_party:abseil",
        "//third_party:gtest",
        "//third_party:protobuf",
    ],
)
