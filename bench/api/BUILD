load("@rules_cc//cc:defs.bzl", "cc_binary")

cc_binary(
    name = "eager_benchmark",
    srcs = ["eager_benchmark.cc"],
    deps = [
        "//api",
        "//third_party:benchmark",
    ],
)
