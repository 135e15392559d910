load("@rules_cc//cc:defs.bzl", "cc_library")
load("//third_party:protobuf.bzl", "protobuf_library")
load("//tools:unity.bzl", "unity")

package(default_visibility = ["//runtime:users"])

protobuf_library(
    name = "manifest_proto",
    imports = [
        "//job:job.proto",
        "//job:ops.proto",
    ],
    source = "manifest.proto",
    deps = ["//job:job_proto"],
)

cc_library(
    name = "checkpoint",
    srcs = unity(
        name = "checkpoint",
        srcs = [
            "changes.cc",
            "checkpointer.cc",
            "export.cc",
            "files.cc",
            "frozen.cc",
            "manifest.cc",
            "store.cc",
        ],
    ),
    hdrs = [
        "changes.h",
        "checkpointer.h",
        "export.h",
        "files.h",
        "frozen.h",
        "manifest.h",
        "store.h",
    ],
    deps = [
        ":manifest_proto",
        "//base",
        "//base:list_of",
        "//comm:host_collectives",
        "//comm:thread_transport",
        "//comm:transport",
        "//job:job_proto",
        "//job/plan",
        "//job/plan:plan_proto",
        "//runtime:options_proto",
        "//runtime/data",
        "//runtime/data:input_file",
        "//runtime/execute",
        "//runtime/execute:rank",
        "//third_party:abseil",
        "//third_party:xxhash",
    ],
)
