load("@rules_cc//cc:defs.bzl", "cc_library")
load("//tools:unity.bzl", "unity")

package(default_visibility = ["//job:users"])

cc_library(
    name = "report",
    srcs = unity(
        name = "report",
        srcs = [
            "forecast.cc",
            "format.cc",
            "memory_advice.cc",
            "rank_classes.cc",
            "simulate.cc",
        ],
    ),
    hdrs = [
        "forecast.h",
        "format.h",
        "memory_advice.h",
        "rank_classes.h",
        "simulate.h",
    ],
    deps = [
        ":hardware",
        "//actor:protocol",
        "//base",
        "//base:byte_size",
        "//base:utf8",
        "//job:compile",
        "//job/format",
        "//job/graph",
        "//job/layout",
        "//job/lower",
        "//job/passes",
        "//job/plan",
        "//job/plan:plan_proto",
        "//third_party:abseil",
        "//third_party:json",
    ],
)

cc_library(
    name = "hardware",
    srcs = unity(
        name = "hardware",
        srcs = [
            "hardware.cc",
            "presets.cc",
        ],
    ),
    hdrs = [
        "hardware.h",
        "presets.h",
    ],
    deps = [
        "//base",
        "//job:job_proto",
        "//job/kinds",
    ],
)
