load("@rules_cc//cc:defs.bzl", "cc_library")

package(default_visibility = ["//job:users"])

cc_library(
    name = "annotate",
    srcs = ["annotate.cc"],
    hdrs = ["annotate.h"],
    deps = [
        ":cuts",
        ":expert_split",
        ":mesh",
        ":model_cost",
        ":sequence_split",
        ":tensor_split",
        "//base",
        "//job/format",
        "//job/passes:import",
        "//job/passes:joint_products",
        "//job/passes:prune",
        "//job/report:hardware",
    ],
)

cc_library(
    name = "auto_strategy",
    srcs = ["auto_strategy.cc"],
    hdrs = ["auto_strategy.h"],
    deps = [
        ":candidates",
        ":estimate",
        ":strategy",
        "//base",
        "//base:byte_size",
        "//job/format",
        "//job/lower",
        "//job/plan",
        "//job/report:forecast",
        "//job/report:format",
    ],
)

cc_library(
    name = "cuts",
    srcs = ["cuts.cc"],
    hdrs = ["cuts.h"],
    deps = [
        ":model_cost",
        "//job/ops",
        "//job/report:hardware",
    ],
)

cc_library(
    name = "mesh",
    srcs = ["mesh.cc"],
    hdrs = ["mesh.h"],
    deps = [
        "//base",
        "//base:nearest",
        "//third_party:abseil",
    ],
)

cc_library(
    name = "model_cost",
    srcs = ["model_cost.cc"],
    hdrs = ["model_cost.h"],
    deps = [
        "//base",
        "//job/format",
        "//job/graph",
        "//job/ops",
        "//job/passes:autograd",
        "//job/passes:import",
        "//job/passes:prune",
        "//job/report:hardware",
    ],
)

cc_library(
    name = "strategy",
    srcs = ["strategy.cc"],
    hdrs = ["strategy.h"],
    deps = [
        ":annotate",
        ":mesh",
        "//base",
        "//job/format",
        "//job/report:hardware",
        "//third_party:abseil",
    ],
)

cc_library(
    name = "tensor_split",
    srcs = ["tensor_split.cc"],
    hdrs = ["tensor_split.h"],
    deps = [
        ":model_cost",
        "//job/graph",
        "//job/layout:reshard",
        "//job/ops",
        "//job/passes:joint_products",
        "//job/report:hardware",
    ],
)

cc_library(
    name = "sequence_split",
    srcs = ["sequence_split.cc"],
    hdrs = ["sequence_split.h"],
    deps = [
        ":model_cost",
        ":tensor_split",
        "//job/graph",
        "//job/ops",
    ],
)

cc_library(
    name = "expert_split",
    srcs = ["expert_split.cc"],
    hdrs = ["expert_split.h"],
    deps = [
        ":model_cost",
        "//job/graph",
        "//job/kinds",
    ],
)

cc_library(
    name = "estimate",
    srcs = ["estimate.cc"],
    hdrs = ["estimate.h"],
    deps = [
        ":cuts",
        ":model_cost",
        ":strategy",
        "//job/ops",
        "//job/optimizers",
        "//job/passes:autograd",
        "//job/passes:recompute",
    ],
)

cc_library(
    name = "candidates",
    srcs = ["candidates.cc"],
    hdrs = ["candidates.h"],
    deps = [
        ":annotate",
        ":estimate",
        ":strategy",
    ],
)
