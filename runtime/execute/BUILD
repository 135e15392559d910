load("@rules_cc//cc:defs.bzl", "cc_library")
load("//tools:unity.bzl", "unity")

package(default_visibility = ["//runtime:users"])

cc_library(
    name = "execute",
    srcs = unity(
        name = "execute",
        srcs = [
            "bind.cc",
            "executor.cc",
            "fault_watch.cc",
            "interpreter.cc",
            "running_backup.cc",
        ],
    ),
    hdrs = [
        "bind.h",
        "bound_instruction.h",
        "executor.h",
        "fault_watch.h",
        "interpreter.h",
        "running_backup.h",
        "state_view.h",
        "step.h",
    ],
    deps = [
        ":rank",
        "//actor:runner",
        "//base",
        "//comm:host_collectives",
        "//comm:transport",
        "//job/kinds",
        "//job/optimizers",
        "//job/plan",
        "//job/plan:plan_proto",
        "//runtime/device",
        "//runtime/kernels",
        "//runtime/observe:trace",
        "//third_party:abseil",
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
