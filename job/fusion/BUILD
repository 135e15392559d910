load("@rules_cc//cc:defs.bzl", "cc_library")

cc_library(
    name = "fusion",
    srcs = [
        "bf16_copies.cc",
        "channels_last.cc",
        "cross_entropy.cc",
        "heads.cc",
        "join_chains.cc",
        "join_chains.h",
        "join_products.cc",
        "neighbours.cc",
        "overwrite.cc",
        "pad_classes.cc",
        "rewriter.cc",
        "rewriter.h",
    ],
    hdrs = ["fusion.h"],
    visibility = ["//job:users"],
    deps = [
        "//job/graph",
        "//job/kinds",
        "//job/ops",
    ],
)
