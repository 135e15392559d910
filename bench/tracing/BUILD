load("@rules_cc//cc:defs.bzl", "cc_binary")

cc_binary(
    name = "tracing",
    srcs = ["overhead.cc"],
    copts = ["-Og"],
    deps = [
        "//job:compile",
        "//job/format",
        "//job/lower",
        "//job/search:strategy",
        "//runtime:executor",
        "//runtime:first_values",
        "//runtime:run",
        "//runtime/data:dataset",
        "//runtime/observe:trace",
        "//third_party:gflags",
    ],
)
