load("@rules_cc//cc:defs.bzl", "cc_library")

package(default_visibility = ["//runtime:users"])

cc_library(
    name = "executor",
    srcs = ["executor.cc"],
    hdrs = ["executor.h"],
    deps = [
        ":interpreter",
        ":running_backup",
        ":state_view",
        ":step",
        "//actor:runner",
        "//base",
        "//comm:host_collectives",
        "//job/plan",
        "//runtime/observe:trace",
        "//third_party:abseil",
    ],
)

cc_library(
    name = "fault_watch",
    srcs = ["fault_watch.cc"],
    hdrs = ["fault_watch.h"],
    deps = [
        "//base",
        "//runtime/device",
    ],
)

cc_library(
    name = "interpreter",
    srcs = [
        "bind.cc",
        "interpreter.cc",
    ],
    hdrs = [
        "bind.h",
        "bound_instruction.h",
        "interpreter.h",
    ],
    deps = [
        ":fault_watch",
        ":rank",
        ":step",
        "//actor:runner",
        "//base",
        "//comm:transport",
        "//job/kinds",
        "//job/optimizers",
        "//job/plan",
        "//job/plan:plan_proto",
        "//runtime/device",
        "//runtime/kernels",
        "//runtime/observe:trace",
    ],
)

cc_library(
    name = "rank",
    srcs = ["rank.cc"],
    hdrs = [
        "diagnostics.h",
        "rank.h",
    ],
    deps = [
        "//base",
        "//base:host_stream",
        "//comm:host_collectives",
        "//comm:thread_transport",
        "//comm:transport",
        "//job/kinds",
        "//job/plan:target",
        "//runtime:options_proto",
        "//runtime/cpu:device",
        "//runtime/cpu:threads",
        "//runtime/cuda:backend",
        "//runtime/device",
        "//third_party:abseil",
    ],
)

cc_library(
    name = "running_backup",
    srcs = ["running_backup.cc"],
    hdrs = ["running_backup.h"],
    deps = [
        ":state_view",
        "//base",
        "//job/plan",
        "//runtime/device",
    ],
)

cc_library(
    name = "state_view",
    hdrs = ["state_view.h"],
    deps = ["//job/plan:plan_proto"],
)

cc_library(
    name = "step",
    hdrs = ["step.h"],
    deps = ["//base"],
)
