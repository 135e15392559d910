load("@rules_cc//cc:defs.bzl", "cc_library")
load("//third_party:protobuf.bzl", "protobuf_library")
load("//tools:unity.bzl", "unity")

package(default_visibility = ["//runtime:users"])

protobuf_library(
    name = "script_proto",
    imports = [
        "//job:job.proto",
        "//job:ops.proto",
    ],
    source = "script.proto",
    deps = [
        "//job:job_proto",
        "//job:ops_proto",
    ],
)

cc_library(
    name = "script",
    srcs = unity(
        name = "script",
        srcs = glob(["*.cc"]),
    ),
    hdrs = glob(["*.h"]),
    deps = [
        ":script_proto",
        "//base",
        "//base:utf8",
        "//comm:host_collectives",
        "//comm:transport",
        "//comm/control:switchboard",
        "//job:compile",
        "//job/format",
        "//job/kinds",
        "//job/layout",
        "//job/lower",
        "//job/optimizers",
        "//job/optimizers:state_names",
        "//job/passes",
        "//job/plan",
        "//job/report:hardware",
        "//job/search",
        "//runtime:options_proto",
        "//runtime/drivers",
        "//runtime/execute:rank",
        "//runtime/session",
    ],
)
