load("@rules_cc//cc:defs.bzl", "cc_library")

cc_library(
    name = "backend",
    srcs = [
        "cuda_backend.cc",
        "plugin.cc",
    ],
    hdrs = [
        "cuda_backend.h",
        "plugin.h",
    ],
    linkopts = ["-ldl"],
    visibility = ["//runtime:users"],
    deps = [
        "//base",
        "//comm:transport",
        "//runtime/device",
    ],
)
