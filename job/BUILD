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
        "//job/passes",
        "//job/plan:target",
        "//job/schedule",
    ],
)
