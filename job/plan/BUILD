load("@rules_cc//cc:defs.bzl", "cc_library")
load("//third_party:protobuf.bzl", "protobuf_library")

package(default_visibility = ["//job:users"])

protobuf_library(
    name = "plan_proto",
    imports = [
        "//job:job.proto",
        "//job:ops.proto",
    ],
    source = "plan.proto",
    deps = [
        "//job:job_proto",
        "//job:ops_proto",
    ],
)

cc_library(
    name = "target",
    hdrs = ["target.h"],
    deps = ["//job/kinds"],
)

cc_library(
    name = "plan",
    srcs = ["plan.cc"],
    hdrs = ["plan.h"],
    deps = [
        ":plan_proto",
        "//actor:protocol",
        "//base",
        "//job/kinds",
        "//job/ops",
        "//third_party:abseil",
    ],
)
