load("@rules_cc//cc:defs.bzl", "cc_binary")

cc_binary(
    name = "cpu_kernels",
    srcs = ["cpu_kernels.cc"],
    deps = [
        "//runtime/cpu:device",
        "//third_party:benchmark",
    ],
)
