load("@rules_cc//cc:defs.bzl", "cc_binary")

cc_binary(
    name = "tracing",
    srcs = ["overhead.cc"],
    copts = ["-Og"],
    deps = [
        "//job:compile",
        "//job/format",
        "//job/lower",
        "//job/search",
        "//runtime/data",
        "//runtime/execute",
        "//runtime/observe:trace",
        "//runtime/session",
        "//third_party:gflags",
    ],
)
