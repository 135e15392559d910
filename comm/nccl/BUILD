load("@cuda//:settings.bzl", "NEEDS_CUDA")
load("@rules_cc//cc:defs.bzl", "cc_library")

# Only the CUDA plug-in links this. Programs reach it through //runtime/cuda:backend.
cc_library(
    name = "nccl",
    srcs = glob(["*.cc"]),
    hdrs = glob(["*.h"]),
    target_compatible_with = NEEDS_CUDA,
    visibility = ["//runtime/cuda:__pkg__"],
    deps = [
        "//base",
        "//comm:argument_checks",
        "//comm:host_collectives",
        "//comm:pieces",
        "//comm:transport",
        "@cuda//:headers",
    ],
)
