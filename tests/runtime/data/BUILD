load("@rules_cc//cc:defs.bzl", "cc_test")

cc_test(
    name = "data_test",
    size = "small",
    srcs = glob([
        "*.cc",
        "*.h",
    ]),
    # The tests are brief, and take far longer to optimise than to run.
    copts = ["-Og"],
    deps = [
        "//base",
        "//base:utf8",
        "//job:job_proto",
        "//runtime/data",
        "//runtime/data:image",
        "//runtime/data:input_file",
        "//runtime/data:stored_array",
        "//third_party:gtest",
        "//third_party:jpeg",
        "//third_party:png",
        "//third_party:protobuf",
        "//third_party:zlib",
    ],
)
