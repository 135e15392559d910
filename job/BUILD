load("@rules_cc//cc:defs.bzl", "cc_library")
load("//third_party:protobuf.bzl", "protobuf_library")

package(default_visibility = [":users"])

package_group(
    name = "users",
    packages = [
        "//api/...",
        "//bench/...",
        "//job/...",
        "//launcher/...",
        "//runtime/...",
        "//tests/...",
    ],
)

protobuf_library(
    name = "ops_proto",
    source = "ops.proto",
)

protobuf_library(
    name = "job_proto",
    imports = ["ops.proto"],
    source = "job.proto",
    deps = [":ops_proto"],
)

protobuf_library(
    name = "plan_proto",
    imports = [
        "job.proto",
        "ops.proto",
    ],
    source = "plan.proto",
    deps = [
        ":job_proto",
        ":ops_proto",
    ],
)

cc_library(
    name = "attributes",
    srcs = [
        "attributes.cc",
        "chain.cc",
        "gpu_workspace.cc",
    ],
    hdrs = [
        "attributes.h",
        "chain.h",
        "device_kind.h",
        "gpu_workspace.h",
        "target.h",
    ],
    deps = ["//base"],
)

cc_library(
    name = "compile",
    srcs = ["compile.cc"],
    hdrs = ["compile.h"],
    deps = [
        ":job_file",
        "//base",
        "//job/fusion",
        "//job/graph",
        "//job/passes:autograd",
        "//job/passes:buckets",
        "//job/passes:choose_layouts",
        "//job/passes:decode",
        "//job/passes:expand",
        "//job/passes:import",
        "//job/passes:micro_batch",
        "//job/passes:optimizer",
        "//job/passes:precision",
        "//job/passes:prune",
        "//job/passes:recompute",
        "//job/passes:reduce_gradients",
        "//job/passes:results",
        "//job/passes:schedule",
        "//job/passes:shard_variables",
        "//job/passes:verify",
    ],
)

cc_library(
    name = "job_file",
    srcs = [
        "job_file.cc",
        "job_outline.cc",
        "job_outline.h",
    ],
    hdrs = ["job_file.h"],
    deps = [
        ":job_proto",
        "//base",
        "//base:nearest",
        "//third_party:abseil",
        "//third_party:protobuf",
        "//third_party:utf8_validity",
    ],
)

cc_library(
    name = "plan",
    srcs = ["plan.cc"],
    hdrs = ["plan.h"],
    deps = [
        ":attributes",
        ":plan_proto",
        "//actor:protocol",
        "//base",
        "//third_party:abseil",
    ],
)
