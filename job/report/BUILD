load("@rules_cc//cc:defs.bzl", "cc_library")

package(default_visibility = ["//job:users"])

cc_library(
    name = "forecast",
    srcs = ["forecast.cc"],
    hdrs = ["forecast.h"],
    deps = [
        ":hardware",
        ":rank_classes",
        ":simulate",
        "//base",
        "//job:compile",
        "//job/format",
        "//job/lower",
        "//job/plan",
        "//job/plan:plan_proto",
    ],
)

cc_library(
    name = "format",
    srcs = ["format.cc"],
    hdrs = ["format.h"],
    deps = [
        ":forecast",
        "//base:byte_size",
        "//base:utf8",
        "//job/plan",
        "//third_party:abseil",
        "//third_party:json",
    ],
)

cc_library(
    name = "hardware",
    srcs = [
        "hardware.cc",
        "presets.cc",
    ],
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

cc_library(
    name = "memory_advice",
    srcs = ["memory_advice.cc"],
    hdrs = ["memory_advice.h"],
    deps = [
        "//base:byte_size",
        "//job/plan:plan_proto",
        "//third_party:abseil",
    ],
)

cc_library(
    name = "rank_classes",
    srcs = ["rank_classes.cc"],
    hdrs = ["rank_classes.h"],
    deps = [
        "//job/graph",
        "//job/layout:reshard",
        "//job/passes:dictated_splits",
    ],
)

cc_library(
    name = "simulate",
    srcs = ["simulate.cc"],
    hdrs = ["simulate.h"],
    deps = [
        ":hardware",
        "//actor:protocol",
        "//base",
        "//job/plan",
        "//job/plan:plan_proto",
    ],
)
