load("@rules_cc//cc:defs.bzl", "cc_library")

cc_library(
    name = "fusion",
    srcs = [
        "cross_entropy.cc",
        "heads.cc",
        "neighbours.cc",
        "overwrite.cc",
        "pad_classes.cc",
        "rewriter.cc",
        "rewriter.h",
    ],
    hdrs = ["fusion.h"],
    visibility = ["//job:users"],
    deps = [
        "//job:attributes",
        "//job/graph",
        "//job/ops",
    ],
)
