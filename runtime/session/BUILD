load("@rules_cc//cc:defs.bzl", "cc_library")
load("//tools:unity.bzl", "unity")

package(default_visibility = ["//runtime:users"])

cc_library(
    name = "session",
    srcs = unity(
        name = "session",
        srcs = [
            "arena.cc",
            "initialize.cc",
            "session.cc",
            "state_table.cc",
            "tensor_file.cc",
        ],
    ),
    hdrs = [
        "arena.h",
        "initialize.h",
        "session.h",
        "state_table.h",
        "tensor_file.h",
    ],
    deps = [
        "//base",
        "//base:byte_size",
        "//base:host_stream",
        "//base:list_of",
        "//comm:host_collectives",
        "//job/ops",
        "//job/plan",
        "//job/plan:plan_proto",
        "//job/report",
        "//runtime:options_proto",
        "//runtime/checkpoint",
        "//runtime/data",
        "//runtime/device",
        "//runtime/execute",
        "//runtime/execute:rank",
        "//runtime/kernels",
        "//runtime/observe",
        "//runtime/observe:trace",
        "//third_party:abseil",
    ],
)
