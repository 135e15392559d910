load("@rules_cc//cc:defs.bzl", "cc_library")

package(default_visibility = ["//runtime:users"])

cc_library(
    name = "progress",
    srcs = ["progress.cc"],
    hdrs = ["progress.h"],
    deps = [
        "//base",
        "//runtime:evaluator",
        "//runtime:options_proto",
        "//third_party:abseil",
    ],
)

cc_library(
    name = "trace",
    srcs = ["trace.cc"],
    hdrs = ["trace.h"],
    deps = [
        "//actor:runner",
        "//base",
        "//comm:host_collectives",
        "//comm:transport",
        "//job:plan",
        "//job:plan_proto",
        "//runtime:options_proto",
        "//runtime:rank",
        "//runtime/data:atomic_file",
        "//third_party:abseil",
        "//third_party:json",
    ],
)
