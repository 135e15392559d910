load("@rules_cc//cc:defs.bzl", "cc_library")

package(default_visibility = ["//runtime:users"])

cc_library(
    name = "gradient_watch",
    srcs = ["gradient_watch.cc"],
    hdrs = ["gradient_watch.h"],
    deps = [
        "//base",
        "//job/passes:results",
        "//job/plan:plan_proto",
    ],
)

cc_library(
    name = "progress",
    srcs = [
        "event_file.cc",
        "progress.cc",
        "progress_lines.cc",
    ],
    hdrs = [
        "event_file.h",
        "progress.h",
        "progress_lines.h",
    ],
    copts = ["-O1"],
    linkopts = ["-labsl_crc32c"],
    deps = [
        "//base",
        "//job:job_proto",
        "//runtime:options_proto",
        "//third_party:abseil",
        "//third_party:json",
        "//third_party:protobuf",
    ],
)

cc_library(
    name = "trace",
    srcs = [
        "clock.cc",
        "describe_rank.cc",
        "span_log.cc",
        "trace.cc",
    ],
    hdrs = [
        "clock.h",
        "describe_rank.h",
        "span_log.h",
        "trace.h",
    ],
    copts = ["-O1"],
    deps = [
        "//actor:runner",
        "//base",
        "//base:host_stream",
        "//comm:host_collectives",
        "//comm:transport",
        "//inspect:trace_file",
        "//job/plan",
        "//job/plan:plan_proto",
        "//runtime:options_proto",
        "//runtime/cuda:profiled_stream",
        "//runtime/data:atomic_file",
        "//runtime/execute:rank",
        "//third_party:abseil",
    ],
)

cc_library(
    name = "kernel_tally",
    srcs = ["kernel_tally.cc"],
    hdrs = ["kernel_tally.h"],
    deps = [
        "//job/kinds",
        "//job/ops",
        "//job/plan",
        "//job/plan:plan_proto",
        "//job/report:forecast",
        "//runtime/execute:interpreter",
        "//runtime/kernels",
    ],
)
