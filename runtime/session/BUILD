load("@rules_cc//cc:defs.bzl", "cc_library")

package(default_visibility = ["//runtime:users"])

cc_library(
    name = "session",
    srcs = ["session.cc"],
    hdrs = ["session.h"],
    deps = [
        ":arena",
        ":initialize",
        ":state_table",
        "//base",
        "//comm:host_collectives",
        "//job/plan",
        "//job/plan:plan_proto",
        "//runtime:options_proto",
        "//runtime/checkpoint:checkpointer",
        "//runtime/execute:executor",
        "//runtime/observe:gradient_watch",
        "//runtime/observe:trace",
    ],
)

cc_library(
    name = "arena",
    srcs = ["arena.cc"],
    hdrs = ["arena.h"],
    deps = [
        "//base",
        "//base:byte_size",
        "//comm:host_collectives",
        "//job/plan:plan_proto",
        "//job/report:memory_advice",
        "//runtime/execute:rank",
        "//third_party:abseil",
    ],
)

cc_library(
    name = "initialize",
    srcs = ["initialize.cc"],
    hdrs = ["initialize.h"],
    deps = [
        "//base",
        "//base:list_of",
        "//job/ops",
        "//job/plan",
        "//job/plan:plan_proto",
        "//runtime/data:safetensors",
        "//runtime/device",
        "//runtime/execute:state_view",
        "//runtime/kernels",
        "//third_party:abseil",
    ],
)

cc_library(
    name = "state_table",
    srcs = ["state_table.cc"],
    hdrs = ["state_table.h"],
    deps = [
        "//base",
        "//job/plan:plan_proto",
        "//runtime/checkpoint:manifest",
    ],
)

cc_library(
    name = "tensor_file",
    srcs = ["tensor_file.cc"],
    hdrs = ["tensor_file.h"],
    deps = [
        "//base",
        "//base:host_stream",
        "//comm:host_collectives",
        "//job/plan",
        "//job/plan:plan_proto",
        "//runtime/data:safetensors",
        "//runtime/execute:rank",
        "//runtime/execute:state_view",
    ],
)
