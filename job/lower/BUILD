load("@rules_cc//cc:defs.bzl", "cc_library")
load("//tools:unity.bzl", "unity")

package(default_visibility = ["//job:users"])

cc_library(
    name = "lower",
    srcs = unity(
        name = "lower",
        srcs = [
            "actors.cc",
            "emitter.cc",
            "lifetimes.cc",
            "lower.cc",
            "lower_attention.cc",
            "lower_bucket.cc",
            "lower_chunks.cc",
            "lower_loop.cc",
            "lower_nodes.cc",
            "lower_reshard.cc",
            "memory.cc",
            "regions.cc",
        ],
    ),
    hdrs = [
        "actors.h",
        "emitter.h",
        "lifetimes.h",
        "lower.h",
        "lower_attention.h",
        "lower_bucket.h",
        "lower_chunks.h",
        "lower_loop.h",
        "lower_nodes.h",
        "lower_reshard.h",
        "memory.h",
        "regions.h",
    ],
    deps = [
        "//actor:protocol",
        "//base",
        "//job:job_proto",
        "//job/graph",
        "//job/kinds",
        "//job/layout",
        "//job/passes",
        "//job/plan",
        "//job/plan:plan_proto",
        "//job/plan:target",
        "//third_party:abseil",
    ],
)
