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
        ":preflight",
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
    name = "overwrites",
    srcs = ["overwrites.cc"],
    hdrs = ["overwrites.h"],
    deps = [
        ":preflight",
        ":run",
        "//base",
        "//job/format",
        "//runtime:options_proto",
        "//runtime/checkpoint:files",
        "//runtime/data:file_pattern",
        "//runtime/data:image_input",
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
        "//runtime/data:safetensors",
        "//third_party:xxhash",
    ],
)

cc_library(
    name = "process",
    srcs = ["process.cc"],
    hdrs = ["process.h"],
    deps = [
        "//base:notice",
        "//runtime/cuda:backend",
        "//runtime/execute:step",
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
        ":process",
        ":run_log",
        "//base",
        "//base:byte_size",
        "//base:utf8",
        "//comm:host_collectives",
        "//comm:transport",
        "//job:compile",
        "//job/format",
        "//job/lower",
        "//job/optimizers",
        "//job/plan",
        "//job/plan:plan_proto",
        "//runtime:options_proto",
        "//runtime/execute:rank",
        "//runtime/observe:progress",
        "//runtime/session",
        "//runtime/session:tensor_file",
        "//third_party:abseil",
    ],
)

cc_library(
    name = "run_log",
    srcs = ["run_log.cc"],
    hdrs = ["run_log.h"],
    deps = [
        ":process",
        "//base",
        "//base:byte_size",
        "//job/plan",
        "//job/plan:plan_proto",
        "//runtime/cpu:threads",
        "//runtime/execute:rank",
    ],
)
