load("@rules_cc//cc:defs.bzl", "cc_library")

package(default_visibility = ["//job:users"])

cc_library(
    name = "actors",
    srcs = ["actors.cc"],
    hdrs = ["actors.h"],
    deps = [
        ":emitter",
        "//job/graph",
        "//job/plan",
        "//job/plan:plan_proto",
    ],
)

cc_library(
    name = "emitter",
    srcs = ["emitter.cc"],
    hdrs = ["emitter.h"],
    deps = [
        "//base",
        "//job/graph",
        "//job/plan",
        "//job/plan:plan_proto",
    ],
)

cc_library(
    name = "lifetimes",
    srcs = ["lifetimes.cc"],
    hdrs = ["lifetimes.h"],
    deps = [
        "//job/plan",
        "//job/plan:plan_proto",
    ],
)

cc_library(
    name = "lower",
    srcs = ["lower.cc"],
    hdrs = ["lower.h"],
    deps = [
        ":actors",
        ":lower_nodes",
        ":memory",
        "//actor:protocol",
        "//base",
        "//job:job_proto",
        "//job/graph",
        "//job/kinds",
        "//job/plan",
        "//job/plan:plan_proto",
        "//job/plan:target",
    ],
)

cc_library(
    name = "lower_chunks",
    srcs = ["lower_chunks.cc"],
    hdrs = ["lower_chunks.h"],
    deps = [
        ":emitter",
        "//job/kinds",
        "//third_party:abseil",
    ],
)

cc_library(
    name = "lower_loop",
    srcs = ["lower_loop.cc"],
    hdrs = ["lower_loop.h"],
    deps = [
        ":emitter",
        "//job/graph",
    ],
)

cc_library(
    name = "lower_nodes",
    srcs = ["lower_nodes.cc"],
    hdrs = ["lower_nodes.h"],
    deps = [
        ":emitter",
        ":lower_attention",
        ":lower_bucket",
        ":lower_chunks",
        ":lower_loop",
        ":lower_reshard",
        "//base",
        "//job:job_proto",
        "//job/graph",
        "//job/kinds",
        "//job/layout:reshard",
        "//job/plan:plan_proto",
        "//job/plan:target",
    ],
)

cc_library(
    name = "lower_reshard",
    srcs = ["lower_reshard.cc"],
    hdrs = ["lower_reshard.h"],
    deps = [
        ":emitter",
        ":regions",
        "//job/layout:reshard",
    ],
)

cc_library(
    name = "memory",
    srcs = ["memory.cc"],
    hdrs = ["memory.h"],
    deps = [
        ":lifetimes",
        "//base",
        "//job/kinds",
        "//job/plan:plan_proto",
        "//job/plan:target",
    ],
)

cc_library(
    name = "lower_bucket",
    srcs = ["lower_bucket.cc"],
    hdrs = ["lower_bucket.h"],
    deps = [
        ":emitter",
        ":lower_reshard",
        ":regions",
        "//job/layout:reshard",
    ],
)

cc_library(
    name = "lower_attention",
    srcs = ["lower_attention.cc"],
    hdrs = ["lower_attention.h"],
    deps = [
        ":emitter",
        ":lower_chunks",
        ":lower_reshard",
        ":regions",
        "//job/kinds",
        "//job/passes:dictated_splits",
    ],
)

cc_library(
    name = "regions",
    srcs = ["regions.cc"],
    hdrs = ["regions.h"],
    deps = [
        ":emitter",
        "//job/kinds",
    ],
)
