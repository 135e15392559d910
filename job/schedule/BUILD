load("@rules_cc//cc:defs.bzl", "cc_library")
load("//tools:unity.bzl", "unity")

package(default_visibility = ["//job:users"])

cc_library(
    name = "schedule",
    srcs = unity(
        name = "schedule",
        srcs = [
            "chunks.cc",
            "in_flight.cc",
            "list_scheduler.cc",
            "phases.cc",
            "pipeline_model.cc",
            "pipeline_model.h",
            "timetable.cc",
            "weight_gradients.cc",
            "weight_gradients.h",
        ],
    ),
    hdrs = [
        "chunks.h",
        "in_flight.h",
        "list_scheduler.h",
        "phases.h",
        "timetable.h",
    ],
    deps = [
        "//job:job_proto",
        "//job/graph",
        "//job/kinds",
        "//job/ops",
        "//job/report:hardware",
    ],
)
