load("@rules_cc//cc:defs.bzl", "cc_library")

package(default_visibility = ["//runtime:users"])

cc_library(
    name = "average_file",
    srcs = ["average_file.cc"],
    hdrs = ["average_file.h"],
    deps = [
        "//base",
        "//comm:host_collectives",
        "//job/optimizers:state_names",
        "//runtime/session",
        "//runtime/session:tensor_file",
    ],
)

cc_library(
    name = "evaluator",
    srcs = ["evaluator.cc"],
    hdrs = ["evaluator.h"],
    deps = [
        "//base",
        "//job:compile",
        "//job/passes:results",
        "//runtime/data:dataset",
        "//runtime/data:stored_array",
        "//runtime/observe:progress",
        "//runtime/session",
    ],
)

cc_library(
    name = "generate",
    srcs = ["generate.cc"],
    hdrs = ["generate.h"],
    deps = [
        ":run",
        "//base",
        "//comm:host_collectives",
        "//comm:transport",
        "//job:compile",
        "//job/format",
        "//job/lower",
        "//job/passes:decode",
        "//job/plan",
        "//runtime:options_proto",
        "//runtime/session",
    ],
)

cc_library(
    name = "preflight",
    srcs = ["preflight.cc"],
    hdrs = ["preflight.h"],
    deps = [
        "//base",
        "//comm:host_collectives",
        "//comm:transport",
        "//job/format",
        "//job/graph",
        "//job/kinds",
        "//runtime:options_proto",
        "//runtime/data:dataset",
        "//third_party:xxhash",
    ],
)

cc_library(
    name = "run",
    srcs = ["run.cc"],
    hdrs = ["run.h"],
    deps = [
        ":average_file",
        ":evaluator",
        ":preflight",
        "//base",
        "//base:byte_size",
        "//comm:host_collectives",
        "//comm:transport",
        "//job:compile",
        "//job/format",
        "//job/lower",
        "//job/optimizers",
        "//job/plan",
        "//job/plan:plan_proto",
        "//runtime:options_proto",
        "//runtime/cuda:backend",
        "//runtime/execute:rank",
        "//runtime/execute:step",
        "//runtime/observe:progress",
        "//runtime/session",
        "//runtime/session:tensor_file",
        "//third_party:abseil",
    ],
)
