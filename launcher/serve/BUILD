load("@rules_cc//cc:defs.bzl", "cc_library")
load("//third_party:protobuf.bzl", "protobuf_library")

package(default_visibility = [
    "//launcher:__subpackages__",
    "//tests:__subpackages__",
])

protobuf_library(
    name = "serve_proto",
    source = "serve.proto",
)

cc_library(
    name = "job_queue",
    srcs = ["job_queue.cc"],
    hdrs = ["job_queue.h"],
    deps = [
        ":serve_proto",
        "//base",
        "//base:notice",
        "//base:utf8",
        "//runtime/data",
    ],
)

cc_library(
    name = "protocol",
    srcs = ["protocol.cc"],
    hdrs = ["protocol.h"],
    deps = [
        ":job_queue",
        ":serve_proto",
        "//base",
        "//comm/control:switchboard",
    ],
)
