load("@rules_cc//cc:defs.bzl", "cc_test")

cc_test(
    name = "api_test",
    size = "medium",
    srcs = glob([
        "*.cc",
        "*.h",
    ]),
    copts = ["-Og"],
    data = ["//launcher:troupe"],
    deps = [
        "//api",
        "//api:internal",
        "//comm:mpi_transport",
        "//inspect:trace_file",
        "//runtime/cpu:device",
        "//runtime/execute:rank",
        "//tests/comm:subprocess",
        "//third_party:gtest",
    ],
)
