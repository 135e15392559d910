load("@rules_cc//cc:defs.bzl", "cc_library")
load("//third_party:protobuf.bzl", "protobuf_library")

package(default_visibility = [
    "//bench:__subpackages__",
    "//job:__subpackages__",
    "//launcher:__subpackages__",
    "//runtime:__subpackages__",
    "//tests:__subpackages__",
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
    name = "attributes",
    srcs = ["attributes.cc"],
    hdrs = [
        "attributes.h",
        "device_kind.h",
    ],
    deps = ["//base"],
)
