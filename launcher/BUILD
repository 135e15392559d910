load("@rules_cc//cc:defs.bzl", "cc_binary", "cc_library")

package(default_visibility = ["//tests:__subpackages__"])

cc_library(
    name = "command",
    srcs = ["command.cc"],
    hdrs = ["command.h"],
    deps = [
        "//base",
        "//base:nearest",
        "//base:utf8",
        "//third_party:abseil",
        "//third_party:gflags",
    ],
)

cc_binary(
    name = "troupe",
    srcs = [
        "allocator.cc",
        "attach.cc",
        "attach.h",
        "export.cc",
        "generate.cc",
        "main.cc",
        "plan.cc",
        "run.cc",
        "run.h",
        "serve.cc",
        "submit.cc",
        "submit.h",
        "trace.cc",
        "version.cc",
        "version.h",
    ],
    visibility = ["//visibility:public"],
    deps = [
        ":command",
        ":job_flags",
        ":log_file",
        ":ranks",
        ":signals",
        "//base:nearest",
        "//base:notice",
        "//base:utf8",
        "//comm:host_collectives",
        "//comm:mpi_transport",
        "//inspect",
        "//inspect:trace_file",
        "//job/format",
        "//job/passes:import",
        "//job/passes:print",
        "//job/report:forecast",
        "//job/report:format",
        "//launcher/serve:protocol",
        "//runtime/checkpoint:export",
        "//runtime/cpu:device",
        "//runtime/cuda:backend",
        "//runtime/data:atomic_file",
        "//runtime/data:tokenizer",
        "//runtime/drivers:generate",
        "//runtime/drivers:overwrites",
        "//runtime/drivers:run",
        "//runtime/observe:kernel_tally",
        "//runtime/script",
        "//third_party:abseil",
        "//third_party:gflags",
        "//third_party:glog",
        "//third_party:mimalloc",
    ],
)

cc_library(
    name = "job_flags",
    srcs = ["job_flags.cc"],
    hdrs = ["job_flags.h"],
    deps = [
        ":command",
        "//base",
        "//base:byte_size",
        "//base:notice",
        "//job/format",
        "//job/kinds",
        "//job/lower",
        "//job/plan",
        "//job/report:forecast",
        "//job/report:memory_advice",
        "//job/search:annotate",
        "//job/search:auto_strategy",
        "//job/search:strategy",
        "//third_party:gflags",
    ],
)

cc_library(
    name = "log_file",
    srcs = ["log_file.cc"],
    hdrs = ["log_file.h"],
    deps = [
        ":command",
        "//base",
        "//base:utf8",
        "//comm:mpi_transport",
        "//runtime/cpu:device",
        "//runtime/drivers:process",
        "//third_party:glog",
    ],
)

cc_library(
    name = "ranks",
    srcs = ["ranks.cc"],
    hdrs = ["ranks.h"],
    deps = [
        ":command",
        ":job_flags",
        ":log_file",
        ":world",
        "//base",
        "//comm:host_collectives",
        "//comm/control:watched_transport",
        "//job/format",
        "//runtime:options_proto",
        "//runtime/data:dataset",
        "//runtime/drivers:run",
        "//third_party:gflags",
        "//third_party:glog",
    ],
)

cc_library(
    name = "signals",
    srcs = ["signals.cc"],
    hdrs = ["signals.h"],
    deps = ["//third_party:glog"],
)

cc_library(
    name = "world",
    srcs = ["world.cc"],
    hdrs = ["world.h"],
    deps = [
        ":command",
        ":job_flags",
        ":log_file",
        "//base",
        "//base:utf8",
        "//comm:host_collectives",
        "//comm:mpi_transport",
        "//comm:thread_transport",
        "//comm:transport",
        "//comm/control:control_plane",
        "//runtime/drivers:run",
        "//third_party:gflags",
        "//third_party:glog",
    ],
)
