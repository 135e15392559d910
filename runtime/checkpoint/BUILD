load("@rules_cc//cc:defs.bzl", "cc_library")
load("//third_party:protobuf.bzl", "protobuf_library")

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
    name = "changes",
    srcs = ["changes.cc"],
    hdrs = ["changes.h"],
    deps = [
        ":manifest_proto",
        "//base:list_of",
        "//job:job_proto",
        "//third_party:abseil",
        "//third_party:xxhash",
    ],
)

cc_library(
    name = "checkpointer",
    srcs = ["checkpointer.cc"],
    hdrs = ["checkpointer.h"],
    deps = [
        ":changes",
        ":frozen",
        ":manifest",
        ":store",
        "//base",
        "//comm:host_collectives",
        "//job/plan",
        "//runtime:options_proto",
        "//runtime/execute:rank",
        "//runtime/execute:state_view",
    ],
)

cc_library(
    name = "export",
    srcs = ["export.cc"],
    hdrs = ["export.h"],
    deps = [
        ":manifest",
        ":store",
        "//base",
        "//comm:thread_transport",
    ],
)

cc_library(
    name = "files",
    srcs = ["files.cc"],
    hdrs = ["files.h"],
    deps = [
        ":manifest",
        "//base",
        "//runtime/data:atomic_file",
        "//runtime/data:input_file",
        "//runtime/data:safetensors",
    ],
)

cc_library(
    name = "frozen",
    srcs = ["frozen.cc"],
    hdrs = ["frozen.h"],
    deps = [
        ":manifest",
        ":store",
        "//base",
        "//base:list_of",
        "//comm:host_collectives",
        "//job/plan",
        "//runtime/data:atomic_file",
        "//runtime/execute:rank",
        "//runtime/execute:state_view",
        "//third_party:xxhash",
    ],
)

cc_library(
    name = "manifest",
    srcs = ["manifest.cc"],
    hdrs = ["manifest.h"],
    deps = [
        ":manifest_proto",
        "//base",
        "//job/plan:plan_proto",
    ],
)

cc_library(
    name = "store",
    srcs = ["store.cc"],
    hdrs = ["store.h"],
    deps = [
        ":files",
        "//base",
        "//comm:host_collectives",
        "//comm:transport",
        "//runtime/data:atomic_file",
    ],
)
