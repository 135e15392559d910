load("@rules_cc//cc:defs.bzl", "cc_library")

package(default_visibility = ["//job:users"])

cc_library(
    name = "annotate",
    srcs = ["annotate.cc"],
    hdrs = ["annotate.h"],
    deps = [
        ":cuts",
        ":mesh",
        ":model_cost",
        ":tensor_split",
        "//base",
        "//job/format",
        "//job/passes:autograd",
        "//job/passes:choose_layouts",
        "//job/passes:import",
        "//job/passes:prune",
        "//job/report:hardware",
    ],
)

cc_library(
    name = "auto_strategy",
    srcs = ["auto_strategy.cc"],
    hdrs = ["auto_strategy.h"],
    deps = [
        ":annotate",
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
        "//job/graph",
        "//job/ops",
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
        "//job/report:hardware",
    ],
)
