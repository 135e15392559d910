load("@rules_cc//cc:defs.bzl", "cc_library")
load("//tools:unity.bzl", "unity")

package(default_visibility = ["//runtime:users"])

cc_library(
    name = "observe",
    srcs = unity(
        name = "observe",
        srcs = [
            "event_file.cc",
            "gradient_watch.cc",
            "kernel_tally.cc",
            "progress.cc",
            "progress_lines.cc",
        ],
    ),
    hdrs = [
        "event_file.h",
        "gradient_watch.h",
        "kernel_tally.h",
        "progress.h",
        "progress_lines.h",
    ],
    linkopts = ["-labsl_crc32c"],
    deps = [
        "//base",
        "//job:job_proto",
        "//job/kinds",
        "//job/ops",
        "//job/passes",
        "//job/plan",
        "//job/plan:plan_proto",
        "//job/report",
        "//runtime:options_proto",
        "//runtime/execute",
        "//runtime/kernels",
        "//third_party:abseil",
        "//third_party:json",
        "//third_party:protobuf",
    ],
)

cc_library(
    name = "trace",
    srcs = unity(
        name = "trace",
        srcs = [
            "clock.cc",
            "describe_rank.cc",
            "span_log.cc",
            "trace.cc",
        ],
    ),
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
        "//runtime/data",
        "//runtime/execute:rank",
        "//third_party:abseil",
    ],
)
