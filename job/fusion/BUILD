load("@rules_cc//cc:defs.bzl", "cc_library")
load("//tools:unity.bzl", "unity")

cc_library(
    name = "fusion",
    srcs = unity(
        name = "fusion",
        srcs = [
            "accumulate.cc",
            "bf16_copies.cc",
            "channels_last.cc",
            "chunk_heads.cc",
            "column_sums.cc",
            "cross_entropy.cc",
            "heads.cc",
            "join_chains.cc",
            "join_chains.h",
            "neighbours.cc",
            "overwrite.cc",
            "pad_classes.cc",
            "rematerialize.cc",
            "rewriter.cc",
            "rewriter.h",
        ],
    ),
    hdrs = ["fusion.h"],
    visibility = ["//job:users"],
    deps = [
        "//job/graph",
        "//job/kinds",
        "//job/ops",
    ],
)
