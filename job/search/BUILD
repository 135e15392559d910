load("@rules_cc//cc:defs.bzl", "cc_library")
load("//tools:unity.bzl", "unity")

package(default_visibility = ["//job:users"])

cc_library(
    name = "search",
    srcs = unity(
        name = "search",
        srcs = [
            "annotate.cc",
            "auto_strategy.cc",
            "candidates.cc",
            "cuts.cc",
            "estimate.cc",
            "expert_split.cc",
            "mesh.cc",
            "model_cost.cc",
            "sequence_split.cc",
            "strategy.cc",
            "tensor_split.cc",
        ],
    ),
    hdrs = [
        "annotate.h",
        "auto_strategy.h",
        "candidates.h",
        "cuts.h",
        "estimate.h",
        "expert_split.h",
        "mesh.h",
        "model_cost.h",
        "sequence_split.h",
        "strategy.h",
        "tensor_split.h",
    ],
    deps = [
        "//base",
        "//base:byte_size",
        "//base:nearest",
        "//job/format",
        "//job/graph",
        "//job/kinds",
        "//job/layout",
        "//job/lower",
        "//job/ops",
        "//job/optimizers",
        "//job/passes",
        "//job/plan",
        "//job/report",
        "//job/report:hardware",
        "//third_party:abseil",
    ],
)
