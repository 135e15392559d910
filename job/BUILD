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

exports_files([
    "job.proto",
    "ops.proto",
])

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

cc_library(
    name = "compile",
    srcs = ["compile.cc"],
    hdrs = ["compile.h"],
    deps = [
        "//base",
        "//job/format",
        "//job/fusion",
        "//job/graph",
        "//job/passes:autograd",
        "//job/passes:buckets",
        "//job/passes:choose_layouts",
        "//job/passes:decode",
        "//job/passes:expand",
        "//job/passes:held_out",
        "//job/passes:import",
        "//job/passes:joint_products",
        "//job/passes:micro_batch",
        "//job/passes:optimizer",
        "//job/passes:own_rows",
        "//job/passes:precision",
        "//job/passes:prune",
        "//job/passes:recompute",
        "//job/passes:reduce_gradients",
        "//job/passes:results",
        "//job/passes:shard_variables",
        "//job/passes:unflatten_losses",
        "//job/passes:verify",
        "//job/plan:target",
        "//job/schedule",
    ],
)
